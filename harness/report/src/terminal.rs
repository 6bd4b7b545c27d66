//! What a run prints. Colour and the progress bar appear only on a terminal.
//!
//! No line starts with a user's text, which a CI runner could take for a command.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_supervisor::{Conclusion, Summary};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::aggregate::Added;
use super::folder::{FAILURES, PAGE};
use super::words::{self, count, duration, printable, some_of};
use super::{ReportError, Run, StackGroup};

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();
pub(crate) const RED: Style = AnsiColor::Red.on_default().bold();
pub(crate) const GREEN: Style = AnsiColor::Green.on_default().bold();
const YELLOW: Style = AnsiColor::Yellow.on_default().bold();

/// How many of a failed worker's last lines of output are shown.
const OUTPUT_LINES: usize = 8;

/// A finding with its source line, as plain lines of text.
pub fn finding_text(finding: &Finding) -> String {
    anstream::adapter::strip_str(&styled_finding(finding)).to_string()
}

fn styled_finding(finding: &Finding) -> String {
    let (style, label) = match finding.excuse {
        None => (RED, "finding"),
        Some(_) => (YELLOW, "known finding"),
    };
    let location = printable(&words::location(finding));
    let signature = finding.signature;
    let mut text = format!("  {style}{label}{style:#}: {BOLD}{signature}{BOLD:#}\n");
    text += &format!("  {DIM}{:>8}{DIM:#} {location}\n", "-->");
    if finding.line > 0 {
        let source = words::source_line(&finding.source_line);
        text += &format!("  {DIM}{:>6} |{DIM:#} {source}\n", finding.line);
    }
    for (label, detail) in words::details(finding) {
        text += &format!(" {DIM}{label:>8}:{DIM:#} {}\n", printable(&detail));
    }
    text
}

fn label(verdict: Verdict) -> String {
    let (style, word) = match verdict {
        Verdict::Passed => (GREEN, "PASS"),
        Verdict::Failed => (RED, "FAIL"),
        Verdict::KnownFailure => (YELLOW, "KNOWN"),
        Verdict::Skipped => (DIM, "SKIP"),
        Verdict::Invalid => (RED, "INVALID"),
        Verdict::CouldNotTest => (RED, "ERROR"),
        Verdict::NotRun => (DIM, "NOT RUN"),
    };
    format!("{style}{word:<7}{style:#}")
}

/// An outcome's line, with those of its `findings` and whatever else it has to say.
fn outcome_text<'f>(outcome: &Outcome, findings: impl Iterator<Item = &'f Finding>) -> String {
    let mut text = format!("{} {}", label(outcome.verdict), printable(&outcome.name));
    let took = words::micros(outcome.duration_us);
    text += &match (&outcome.reason, outcome.attempt) {
        (Some(reason), _) => format!(": {}\n", printable(reason)),
        (None, 0) => format!(" {DIM}({took}){DIM:#}\n"),
        (None, attempt) => format!(" {DIM}({took}, run {}){DIM:#}\n", u64::from(attempt) + 1),
    };
    for finding in findings {
        text += &match &finding.excuse {
            None => styled_finding(finding),
            Some(excuse) => {
                let why = printable(words::excuse_name(excuse));
                let location = printable(&words::location(finding));
                let signature = finding.signature;
                format!("    {DIM}known:{DIM:#} {why}: {signature} at {location}\n")
            }
        };
    }
    let ceilings = outcome.ceilings.iter().map(words::ceiling);
    for note in outcome.notes.iter().cloned().chain(ceilings) {
        text += &format!("     {DIM}note:{DIM:#} {}\n", printable(&note));
    }
    if matches!(outcome.verdict, Verdict::Failed | Verdict::CouldNotTest) {
        let lines: Vec<_> = outcome.output.lines().collect();
        for line in &lines[lines.len().saturating_sub(OUTPUT_LINES)..] {
            text += &format!("   {DIM}output:{DIM:#} {}\n", printable(line));
        }
    }
    text
}

fn group_summary(group: &StackGroup) -> String {
    let mut text = String::new();
    for (heading, reasons) in group.gaps() {
        text += &format!("{BOLD}{heading}{BOLD:#}\n");
        for (reason, names) in reasons {
            let line = format!("{reason} ({})", some_of(&names, names.len()));
            text += &format!("  - {}\n", printable(&line));
        }
    }
    for (index, trial) in group.with(Verdict::Failed).enumerate() {
        if index == 0 {
            text += &format!("{RED}Failed{RED:#}\n");
        }
        let name = printable(&trial.worst.name);
        text += &match trial.failure_rate() {
            Some(rate) => format!("  - {name}: {rate}\n"),
            None => format!("  - {name}\n"),
        };
    }
    let trials = group.trials();
    let repeats = match trials.map(|trial| trial.attempts).max() {
        Some(most @ 2..) => format!(", run up to {most} times each"),
        _ => String::new(),
    };
    let totals = group.totals();
    let stack = printable(&group.stack.to_string());
    text + &format!("{BOLD}{totals}{BOLD:#}{repeats}, with {stack}\n")
}

/// A line for something that is wrong with a run as a whole.
pub(crate) fn problem_line(problem: &str) -> String {
    format!("{RED}Problem{RED:#}: {}\n", printable(problem))
}

/// A headline, in the colour of its conclusion.
pub(crate) fn styled_headline(conclusion: Conclusion, headline: &str) -> String {
    let clean = conclusion == Conclusion::Clean;
    let style = if clean { GREEN } else { RED };
    format!("{style}{headline}{style:#}")
}

/// Prints the failures of runs that have ended.
pub(super) fn print_failures(groups: &[StackGroup]) -> Result<(), ReportError> {
    let mut text = String::new();
    for group in groups {
        let stack = printable(&group.stack.to_string());
        text += &format!("Results of {BOLD}{stack}{BOLD:#}\n");
        for trial in group.trials() {
            if !trial.distinct_findings.is_empty() {
                text += &outcome_text(&trial.worst, trial.findings());
            }
        }
    }
    print(&text)
}

/// Prints the totals and the conclusion, and where in `folder` the reports are.
pub(super) fn print_summary(
    groups: &[StackGroup],
    summary: &Summary,
    took: Duration,
    folder: Option<&Path>,
) -> Result<(), ReportError> {
    let mut text = String::new();
    for group in groups {
        text += &format!("\n{}", group_summary(group));
    }
    for problem in &summary.problems {
        text += &problem_line(problem);
    }
    for note in &summary.notes {
        text += &format!("{YELLOW}Note{YELLOW:#}: {}\n", printable(note));
    }
    if let Some(folder) = folder {
        let shown = |name| printable(&folder.join(name).to_string_lossy());
        text += &format!("Report: {}\n", shown(PAGE));
        if summary.count(Verdict::Failed) > 0 {
            text += &format!("Bug reports: {}\n", shown(FAILURES));
        }
    }
    let headline = styled_headline(summary.conclusion, words::headline(summary.conclusion));
    print(&format!("{text}{headline} ({})\n", duration(took)))
}

/// A run as it goes: outcomes on standard output, and a progress bar on standard error.
pub(super) struct Progress {
    bar: ProgressBar,
    running: Vec<String>,
}

impl Progress {
    /// Prints the run's heading.
    pub fn begin(run: &Run, trials: usize) -> Result<Self, ReportError> {
        let mut what = count(trials, "scenario");
        if run.repeat > 1 {
            what += &format!(", {} times each", run.repeat);
        }
        if let Some(shard) = run.shard {
            what += &format!(", shard {shard}");
        }
        let stack = printable(&run.stack.to_string());
        let heading = format!("Testing {BOLD}{stack}{BOLD:#}: {what}, seed {}\n", run.seed);
        print(&heading)?;

        let mut bar = ProgressBar::hidden();
        if std::io::stderr().is_terminal() {
            let style =
                ProgressStyle::with_template("{elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}");
            bar = ProgressBar::new(trials as u64 * u64::from(run.repeat))
                .with_style(style.expect("the template is valid").progress_chars("=> "))
                .with_finish(ProgressFinish::AndClear);
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        let running = Vec::new();
        Ok(Self { bar, running })
    }

    pub fn started(&mut self, name: &str) {
        self.running.push(name.to_owned());
        self.show_running();
    }

    /// Prints an outcome, unless it adds nothing to earlier attempts.
    pub fn finished(&mut self, outcome: &Outcome, added: &Added<'_>) -> Result<(), ReportError> {
        if let Some(at) = self.running.iter().position(|name| *name == outcome.name) {
            self.running.remove(at);
        }
        self.bar.inc(1);
        self.show_running();
        if outcome.verdict == Verdict::NotRun || (!added.verdict && added.findings.is_empty()) {
            return Ok(());
        }
        let text = outcome_text(outcome, added.findings.iter().copied());
        self.bar.suspend(|| print(&text))
    }

    /// Removes the progress bar.
    pub fn end(self) {
        self.bar.finish_and_clear();
    }

    fn show_running(&self) {
        self.bar.set_message(printable(&self.running.join(", ")));
    }
}

/// Writes to standard output, without the styles unless that is a terminal.
pub(crate) fn print(text: &str) -> Result<(), ReportError> {
    // GitHub's runner obeys this older form of command anywhere in a line.
    let text = text.replace("##[", "## [");
    let mut out = anstream::stdout().lock();
    let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
    written.map_err(ReportError::Stdout)
}
