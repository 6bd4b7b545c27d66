//! The folder of a bug or of a failed trial: the scenario, the runtime's output, and a report ready
//! to paste.

use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::folder::{SCENARIO, SHRUNK};

use super::{Bug, cause, title};
use crate::markdown::{block, folded, span};
use crate::stack::Redactor;
use crate::words::count;
use crate::{Run, finding_text};

pub(crate) const REPORT: &str = "bug-report.md";
pub(crate) const PROGRAM: &str = "repro.c";

/// The files that every folder has.
pub(crate) const FILES: [&str; 3] = [SCENARIO, "output.txt", REPORT];

/// The most of a scenario, an output or a log to quote. GitHub takes 64 KiB in an issue.
const QUOTED_BYTES: usize = 8 << 10;
/// The same for a program.
const PROGRAM_BYTES: usize = 24 << 10;
/// How many of the scenarios that show a bug are listed.
const LISTED_TRIALS: usize = 50;

/// What `hsa-stress triage` has learnt of a bug.
pub struct Triage {
    /// The smallest scenario that shows it, as a file.
    pub scenario: String,
    /// Its finding in that file.
    pub finding: Finding,
    /// How often it showed, and whether shrinking came to its end.
    pub shrinking: String,
    /// What each runtime does, and where the bug came in. Empty if there were none to try.
    pub releases: String,
    /// The C program, or why there is none.
    pub program: Result<Program, String>,
}

/// A C program that shows a bug.
pub struct Program {
    /// Its text.
    pub source: String,
    /// For each time that it was run or could not be, what came of that and what it printed.
    pub runs: Vec<(String, String)>,
}

/// What a report is about.
pub(crate) enum Topic<'a> {
    /// All that one trial showed, with its rate of failure and the names of the bugs behind that.
    Trial(Option<String>, Vec<&'a str>),
    Bug(&'a Bug, Option<&'a Triage>),
}

/// The text of each of [`FILES`], for a topic that `outcome` shows.
pub(crate) fn render(run: &Run, outcome: &Outcome, topic: &Topic) -> [String; 3] {
    let redactor = Redactor::current();
    let scenario = run.sources.get(&outcome.file).cloned().unwrap_or_default();
    let output = redactor.redact(&outcome.output);
    let (mut findings, triage) = match topic {
        Topic::Trial(..) => (Vec::from_iter(outcome.new_findings()), None),
        Topic::Bug(_, Some(triage)) => (vec![&triage.finding], Some(triage)),
        Topic::Bug(bug, None) => (vec![bug.lead()], None),
    };
    findings.sort_by_key(|it| it.signature.severity());
    let (file, source) = match triage {
        Some(triage) => (SHRUNK, redactor.redact(&triage.scenario)),
        None => (SCENARIO, scenario.clone()),
    };

    let lead = findings.first();
    let before_shrinking = match topic {
        Topic::Bug(bug, Some(triage)) if !cause::has_evidence(&triage.finding) => Some(bug.lead()),
        _ => None,
    };
    let before_shrinking = before_shrinking.filter(|it| cause::has_evidence(it));
    let heading = before_shrinking.or(lead.copied()).map(title);
    let mut text = format!("# {}\n\n", heading.unwrap_or_default());
    text += &introduction(run, outcome, topic, &redactor);
    if let Some(triage) = triage.filter(|it| !it.releases.is_empty()) {
        let releases = redactor.redact(&triage.releases);
        text += &format!("## Releases\n\n{}", block("text", &releases));
    }
    text += "## What happened\n\n";
    for finding in &findings {
        let in_folder = Finding {
            file: file.to_owned(),
            replay: String::new(),
            cause: finding.cause.clone().filter(|_| findings.len() > 1),
            ..(*finding).clone()
        };
        text += &block("text", &redactor.redact(&finding_text(&in_folder)));
    }
    if let [only] = findings[..] {
        text += "## The cause\n\n";
        if before_shrinking.is_some() {
            text += &format!(
                "It was seen only before shrinking, so any lines are those of `{SCENARIO}`.\n\n"
            );
        }
        text += &match before_shrinking
            .unwrap_or(only)
            .cause
            .as_ref()
            .map(cause::lines)
        {
            Some(lines) => block("text", start_of(&redactor.redact(&lines.join("\n")))),
            None => "There is no evidence beyond the finding itself.\n\n".to_owned(),
        };
    }

    if let Some(triage) = triage {
        text += &program(&triage.program, &redactor);
    }
    text += "## To reproduce with hsa-stress\n\n";
    text.extend(triage.map(|it| format!("{}.\n\n", it.shrinking)));
    if source.len() <= QUOTED_BYTES {
        text += &format!("Save this as `{file}`:\n\n{}", block("toml", &source));
    } else {
        text += &format!("Use the attached `{file}`. `hsa-stress shrink` can shorten it.\n\n");
    }
    let replay = lead.and_then(|finding| replay(finding, file, &redactor));
    text += &block("sh", &replay.unwrap_or_default());

    if let Topic::Bug(bug, _) = topic {
        text += &sightings(bug, &redactor);
    }
    if !output.is_empty() {
        let end = &output[output.ceil_char_boundary(output.len().saturating_sub(QUOTED_BYTES))..];
        text += &format!("## The runtime's output\n\n{}", block("text", end));
    }
    text += &kernel_log(run);
    text += &stack(run);
    [scenario, output, text]
}

fn start_of(text: &str) -> &str {
    &text[..text.floor_char_boundary(QUOTED_BYTES)]
}

fn introduction(run: &Run, outcome: &Outcome, topic: &Topic, redactor: &Redactor) -> String {
    let what = match topic {
        Topic::Trial(rate, _) => {
            let name = span(&redactor.redact_path(&outcome.name));
            format!(
                "The scenario {name} {}",
                rate.as_deref().unwrap_or("failed")
            )
        }
        Topic::Bug(bug, _) => format!("This showed in {}", count(bug.by_trial().len(), "scenario")),
    };
    let (stack, version) = (span(&run.stack.to_string()), span(&run.tool_version));
    let mut text = format!("{what} with {stack}, under hsa-stress {version}.\n\n");
    if let Topic::Trial(_, bugs) = topic {
        let folders = Vec::from_iter(bugs.iter().map(|name| format!("`bugs/{name}/`")));
        text += &format!(
            "For one report of each bug, see {}.\n\n",
            folders.join(", ")
        );
    }
    if run.stack.emulated {
        text += "**The device was emulated.** The runtime was real and unmodified, but it talked \
                 to hsa-stress's model of the kernel driver, and not to a GPU.\n\n";
    }
    text
}

fn program(program: &Result<Program, String>, redactor: &Redactor) -> String {
    let body = match program {
        Err(why) => block("text", why),
        Ok(Program { source, runs }) => {
            let mut text = match source.len() <= PROGRAM_BYTES {
                true => block("c", &redactor.redact(source)),
                false => format!("It is attached as `{PROGRAM}`.\n\n"),
            };
            for (result, output) in runs {
                text += &block(
                    "text",
                    start_of(&redactor.redact(&format!("{result}\n{output}"))),
                );
            }
            text
        }
    };
    format!("## A program that shows it\n\n{body}")
}

fn sightings(bug: &Bug, redactor: &Redactor) -> String {
    let trials = bug.by_trial();
    let line = |it: &&super::Sighting| {
        let rate = it.rate.as_ref().map(|rate| format!("; {rate}"));
        let name = redactor.redact_path(&it.trial);
        format!(
            "{name}: {}{}\n",
            it.finding.signature,
            rate.unwrap_or_default()
        )
    };
    let mut list: String = trials.iter().take(LISTED_TRIALS).map(line).collect();
    if let Some(more @ 1..) = trials.len().checked_sub(LISTED_TRIALS) {
        list += &format!("and {more} more\n");
    }
    folded("The scenarios that show it", &block("text", &list))
}

/// A finding's replay command, for the copy of the scenario in the folder.
fn replay(finding: &Finding, file: &str, redactor: &Redactor) -> Option<String> {
    let words = shlex::split(&finding.replay)?;
    // The first three are `hsa-stress run` and the scenario.
    let options = words.iter().skip(3);
    let options: Vec<_> = options.map(|word| redactor.redact_path(word)).collect();
    let options = shlex::try_join(options.iter().map(String::as_str)).ok()?;
    Some(format!("hsa-stress run {file} {options}"))
}

fn kernel_log(run: &Run) -> String {
    let body = match &run.kernel_log {
        None if run.stack.emulated => return String::new(),
        None => "It was not readable. Add the output of `sudo dmesg`.\n\n".to_owned(),
        Some(lines) if lines.is_empty() => {
            "The driver logged nothing during the run.\n\n".to_owned()
        }
        Some(lines) => block("text", start_of(&lines.join("\n"))),
    };
    format!("## The kernel's log\n\n{body}")
}

fn stack(run: &Run) -> String {
    let (long, short): (Vec<_>, Vec<_>) = (run.stack.entries().into_iter())
        .partition(|(name, _)| name.contains(".parameter.") || name.contains(".firmware."));
    let listing = |entries: &[(&String, &String)]| {
        let lengths = entries.iter().map(|(name, _)| name.len());
        let width = lengths.max().unwrap_or(0).min(40);
        let line = |(name, value): &_| format!("{name:width$}  {value}\n");
        block("text", &entries.iter().map(line).collect::<String>())
    };
    let mut text = format!("## The stack\n\n{}", listing(&short));
    if !long.is_empty() {
        text += &folded("Firmware and module parameters", &listing(&long));
    }
    text
}
