//! What a run prints. Colour and the progress bar appear only on a terminal.
//!
//! No line starts with a user's text, which a CI runner could take for a command.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use hsa_stress_protocol::results::{Excuse, Finding, Outcome, Verdict};
use hsa_stress_scenario::folder::BUGS;
use hsa_stress_supervisor::{Conclusion, Summary};

use super::aggregate::Added;
use super::bug::{Bug, Link, links, title};
use super::folder::PAGE;
use super::words::{self, count, duration, printable, some_of};
use super::{Progress, ReportError, Run, StackGroup};

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();
pub(crate) const RED: Style = AnsiColor::Red.on_default().bold();
pub(crate) const GREEN: Style = AnsiColor::Green.on_default().bold();
const YELLOW: Style = AnsiColor::Yellow.on_default().bold();

/// How many of a failed worker's last lines of output are shown.
const OUTPUT_LINES: usize = 8;

/// How much a command prints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verbosity {
    /// Each bug, and the totals.
    Bugs,
    /// Each trial too.
    Trials,
}

fn plain(styled: &str) -> String {
    anstream::adapter::strip_str(styled).to_string()
}

/// A finding with its source line, as plain lines of text.
pub fn finding_text(finding: &Finding) -> String {
    plain(&styled_finding(finding))
}

/// A bug's worst finding and where else it showed, likewise.
pub(crate) fn bug_text(bug: &Bug) -> String {
    plain(&styled_bug(bug))
}

/// A line under a finding. With no label it goes on from the line above.
fn detail(label: &str, text: &str) -> String {
    let mark = if label.is_empty() { '|' } else { ':' };
    format!(" {DIM}{label:>8}{mark}{DIM:#} {}\n", printable(text))
}

fn styled_bug(bug: &Bug) -> String {
    let others = bug
        .other_symptoms()
        .map(|others| detail("also as", &others));
    styled_finding(bug.lead()) + &detail("seen in", &bug.extent()) + &others.unwrap_or_default()
}

fn last_output(outcome: &Outcome) -> String {
    let lines: Vec<_> = outcome.output.lines().collect();
    let last = &lines[lines.len().saturating_sub(OUTPUT_LINES)..];
    last.iter().map(|line| detail("output", line)).collect()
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
    for (label, line) in words::details(finding) {
        text += &detail(label, &line);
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
        text += &last_output(outcome);
    }
    text
}

/// Of more known failures than this, only the names are printed, unless each trial is.
const FEW_KNOWN: usize = 12;
const NAMES_IN_A_LINE: usize = 4;

/// A line or a name for each bug that does not fail the run, and each other one in full.
fn bug_list(group: &StackGroup, bugs: &[&Bug], verbosity: Verbosity) -> String {
    let mut text = String::new();
    let mut known = Vec::from_iter(bugs.iter().filter(|bug| !bug.is_new()));
    if !known.is_empty() {
        text += &format!("{YELLOW}Known failures{YELLOW:#}\n");
    }
    if known.len() > FEW_KNOWN && verbosity == Verbosity::Bugs {
        let is_listed = |bug: &mut &&Bug| matches!(bug.lead().excuse, Some(Excuse::Known { .. }));
        let names = Vec::from_iter(known.extract_if(.., is_listed).map(|bug| bug.name.as_str()));
        for line in names.chunks(NAMES_IN_A_LINE) {
            text += &format!("  - {}\n", printable(&line.join(", ")));
        }
    }
    for bug in known {
        let baseline = match bug.lead().excuse {
            Some(Excuse::Baseline) => ", in the baseline",
            _ => "",
        };
        let trials = count(bug.by_trial().len(), "scenario");
        let line = format!("{} ({trials}{baseline}): {}", bug.name, bug.title());
        text += &format!("  - {}\n", printable(&line));
    }
    for bug in bugs.iter().filter(|bug| bug.is_new()) {
        let (name, title) = (&bug.name, bug.title());
        text += &format!(
            "\n{RED}Bug {name}{RED:#}: {BOLD}{title}{BOLD:#}\n{}",
            styled_bug(bug)
        );
        let trial = group.get(&bug.sightings[0].trial);
        text.extend(trial.map(|trial| last_output(&trial.worst)));
    }
    text
}

fn group_summary(group: &StackGroup, bugs: &[Bug], verbosity: Verbosity) -> String {
    let mut text = String::new();
    for (heading, reasons) in group.gaps() {
        text += &format!("{BOLD}{heading}{BOLD:#}\n");
        for (reason, names) in reasons {
            let line = format!("{reason} ({})", some_of(&names, names.len()));
            text += &format!("  - {}\n", printable(&line));
        }
    }
    let bugs = Vec::from_iter(bugs.iter().filter(|bug| bug.stack == group.stack));
    text += &bug_list(group, &bugs, verbosity);
    let new = bugs.iter().filter(|bug| bug.is_new()).count();
    if new > 0 {
        text += "\n";
    }
    let listed = group
        .with(Verdict::Failed)
        .filter(|_| verbosity == Verbosity::Trials);
    for (index, trial) in listed.enumerate() {
        if index == 0 {
            text += &format!("{RED}Failed{RED:#}\n");
        }
        let name = printable(&trial.worst.name);
        text += &match trial.failure_rate() {
            Some(rate) => format!("  - {name}: {rate}\n"),
            None => format!("  - {name}\n"),
        };
    }
    if new > 0 {
        text += &format!("{RED}{}{RED:#}; ", count(new, "new bug"));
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

/// Prints each trial with a finding, of runs that have ended.
pub(super) fn print_trials(groups: &[StackGroup]) -> Result<(), ReportError> {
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
    bugs: &[Bug],
    verbosity: Verbosity,
    summary: &Summary,
    took: Duration,
    folder: Option<&Path>,
) -> Result<(), ReportError> {
    let mut text = String::new();
    for group in groups {
        let summary = group_summary(group, bugs, verbosity);
        text += &format!("\n{}", summary.trim_start_matches('\n'));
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
            let folder = folder.to_string_lossy();
            let folder = printable(&shlex::try_quote(&folder).unwrap_or_default());
            text += &format!("Bug reports: {}\n", shown(BUGS));
            text += &format!("To finish them: hsa-stress triage {folder} [RUNTIME...]\n");
        }
    }
    let headline = styled_headline(summary.conclusion, words::headline(summary.conclusion));
    print(&format!("{text}{headline} ({})\n", duration(took)))
}

/// A run as it goes: outcomes on standard output, and its progress on standard error.
pub(super) struct Commentary {
    progress: Progress,
    verbosity: Verbosity,
    running: Vec<String>,
    /// The links of the new findings so far. A finding with none of these is the first of its bug.
    links: HashSet<Link>,
}

impl Commentary {
    /// Prints the run's heading.
    pub fn begin(run: &Run, trials: usize, verbosity: Verbosity) -> Result<Self, ReportError> {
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
        Ok(Self {
            progress: Progress::start(Some(trials as u64 * u64::from(run.repeat))),
            verbosity,
            running: Vec::new(),
            links: HashSet::new(),
        })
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
        self.progress.advance();
        self.show_running();
        if outcome.verdict == Verdict::NotRun || (!added.verdict && added.findings.is_empty()) {
            return Ok(());
        }
        let text = match (self.verbosity, outcome.verdict) {
            (Verbosity::Trials, _) | (_, Verdict::Invalid | Verdict::CouldNotTest) => {
                outcome_text(outcome, added.findings.iter().copied())
            }
            _ => self.first_sightings(outcome),
        };
        self.progress.suspend(|| print(&text))
    }

    /// A line for each bug that this outcome is the first to show.
    fn first_sightings(&mut self, outcome: &Outcome) -> String {
        let mut findings = Vec::from_iter(outcome.new_findings());
        findings.sort_by_key(|it| it.signature_by_cause().severity());
        let mut text = String::new();
        for finding in &findings {
            let links = links(&outcome.name, finding, &findings);
            if !links.iter().any(|link| self.links.contains(link)) {
                let (label, name) = (label(Verdict::Failed), printable(&outcome.name));
                text += &format!("{label} {name}: {}\n", title(finding));
            }
            self.links.extend(links);
        }
        text
    }

    fn show_running(&self) {
        self.progress.show(&format!(
            "running {}",
            some_of(&self.running, self.running.len())
        ));
    }
}

/// Text that GitHub's runner will not take for its older form of command, which it obeys anywhere in
/// a line.
pub(crate) fn inert(text: &str) -> String {
    text.replace("##[", "## [")
}

/// Writes to standard output, without the styles unless that is a terminal.
pub(crate) fn print(text: &str) -> Result<(), ReportError> {
    let mut out = anstream::stdout().lock();
    let written = out
        .write_all(inert(text).as_bytes())
        .and_then(|()| out.flush());
    written.map_err(ReportError::Stdout)
}
