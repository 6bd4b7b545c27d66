//! GitHub Actions: an annotation for each new bug, and a job summary.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{self, Path};

use hsa_stress_supervisor::Summary;

use super::aggregate::all_trials;
use super::bug::{Bug, cause};
use super::markdown::{block, span};
use super::words::{self, count, printable, some_of};
use super::{ReportError, StackGroup, terminal};

/// GitHub drops a step's whole summary if it passes 1 MiB, and a step may run us more than once.
const SUMMARY_BYTES: usize = 256 << 10;

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Prints the annotations and appends to the job's summary. Outside GitHub Actions it does nothing.
pub(super) fn publish(
    groups: &[StackGroup],
    bugs: &[Bug],
    summary: &Summary,
) -> Result<(), ReportError> {
    if variable("GITHUB_ACTIONS").is_none_or(|value| value != "true") {
        return Ok(());
    }
    let mut commands: String = bugs
        .iter()
        .filter(|bug| bug.is_new())
        .map(annotation)
        .collect();
    let unchecked = all_trials(groups).flat_map(|(_, trial)| {
        let name = &trial.worst.name;
        (trial.unchecked().into_iter())
            .chain(trial.worst.left_out().cloned())
            .map(move |what| escape_message(&format!("{name}: {what}")))
    });
    // One warning holds them all, since GitHub shows only ten of a step's.
    if let lines @ [_, ..] = &Vec::from_iter(unchecked)[..] {
        commands += &format!("::warning title=Not checked::{}\n", lines.join("%0A"));
    }
    for problem in &summary.problems {
        commands += &format!("::error title=hsa-stress::{}\n", escape_message(problem));
    }
    terminal::print(&commands)?;

    let Some(path) = variable("GITHUB_STEP_SUMMARY") else {
        return Ok(());
    };
    let file = File::options().create(true).append(true).open(&path);
    file.and_then(|mut file| file.write_all(job_summary(groups, bugs, summary).as_bytes()))
        .map_err(ReportError::at(path.as_ref()))
}

/// It stands on the line of the worst finding.
fn annotation(bug: &Bug) -> String {
    let finding = bug.lead();
    let file = in_repository(finding.file.as_ref());
    let file = escape_property(file.as_ref().unwrap_or(&finding.file));
    let line = finding.line.max(1);
    let title = escape_property(&bug.title());
    let mut lines = vec![format!(
        "{}: {}",
        finding.signature,
        words::mismatch(finding)
    )];
    lines.extend(finding.cause.iter().flat_map(cause::lines));
    lines.push(format!("seen in {}", bug.extent()));
    lines.push(format!("with {}", bug.stack));
    lines.push(format!("replay: {}", finding.replay));
    let message = Vec::from_iter(lines.iter().map(|line| escape_message(line))).join("%0A");
    format!("::error file={file},line={line},title={title}::{message}\n")
}

/// A file's path from the repository's root, which GitHub needs to place an annotation.
fn in_repository(file: &Path) -> Option<String> {
    let root = fs::canonicalize(variable("GITHUB_WORKSPACE")?).ok()?;
    let file = file.canonicalize().or_else(|_| path::absolute(file)).ok()?;
    Some(file.strip_prefix(root).ok()?.display().to_string())
}

/// Text as one line of a workflow command's message.
fn escape_message(text: &str) -> String {
    printable(text).replace('%', "%25")
}

/// Text as the value of a workflow command's property.
fn escape_property(text: &str) -> String {
    let escape = |c: char| match c {
        '%' | ':' | ',' | '\r' | '\n' => format!("%{:02X}", c as u32),
        _ => printable(&c.to_string()),
    };
    text.chars().map(escape).collect()
}

fn job_summary(groups: &[StackGroup], bugs: &[Bug], summary: &Summary) -> String {
    let headline = words::headline(summary.conclusion);
    let mut parts = vec![format!("## hsa-stress: {headline}\n\n")];
    for problem in &summary.problems {
        parts.push(format!("**Problem:** {}\n\n", span(problem)));
    }
    for note in &summary.notes {
        parts.push(format!("**Note:** {}\n\n", span(note)));
    }
    for group in groups {
        let stack = span(&group.stack.to_string());
        parts.push(format!("**{}**, with {stack}\n\n", group.totals()));
        let mut heading = "### Known failures\n\n";
        for bug in bugs.iter().filter(|bug| bug.stack == group.stack) {
            parts.push(match &bug.lead().excuse {
                None => format!(
                    "### {}\n\n{}",
                    bug.title(),
                    block("text", &terminal::bug_text(bug))
                ),
                Some(excuse) => {
                    let (excuse, extent) = (span(&words::excuse(excuse)), span(&bug.extent()));
                    format!("{}- {excuse}, in {extent}\n", std::mem::take(&mut heading))
                }
            });
        }
        for (heading, reasons) in group.gaps() {
            parts.push(format!("\n### {heading}\n\n"));
            for (reason, names) in reasons {
                let names = some_of(names.iter().map(|name| span(name)), names.len());
                parts.push(format!("- {}: {names}\n", span(&reason)));
            }
        }
        parts.push("\n".to_owned());
    }

    let mut text = String::new();
    for (index, part) in parts.iter().enumerate() {
        if text.len() + part.len() > SUMMARY_BYTES {
            let rest = count(parts.len() - index, "more item");
            return text + &format!("\nThere is no room here for {rest}; see the job's log.\n");
        }
        text += part;
    }
    text
}
