//! A failure's folder: the scenario, the runtime's output, and a bug report ready to paste.

use hsa_stress_protocol::results::{Finding, Outcome};

use super::markdown::{block, folded, span};
use super::{Run, finding_text};
use crate::stack::Redactor;

const SCENARIO: &str = "scenario.toml";

/// The files of the folder.
pub(super) const FILES: [&str; 3] = [SCENARIO, "output.txt", "bug-report.md"];

/// The most of a scenario, an output or a log to quote. GitHub takes 64 KiB in an issue.
const QUOTED_BYTES: usize = 8 << 10;

/// The text of each of [`FILES`]. `rate` says how often the trial failed, if it ran more than once.
pub(super) fn render(run: &Run, outcome: &Outcome, rate: Option<String>) -> [String; 3] {
    let redactor = Redactor::current();
    let scenario = run.sources.get(&outcome.file).cloned().unwrap_or_default();
    let output = redactor.redact(&outcome.output);
    let mut text = heading(run, outcome, rate, &redactor);

    text += "## What happened\n\n";
    for finding in outcome.new_findings() {
        let in_folder = Finding {
            file: SCENARIO.to_owned(),
            replay: String::new(),
            ..finding.clone()
        };
        text += &block("text", &finding_text(&in_folder));
    }

    text += "## To reproduce\n\n";
    if scenario.len() <= QUOTED_BYTES {
        text += &format!("Save this as `{SCENARIO}`:\n\n{}", block("toml", &scenario));
    } else {
        text += &format!("Use the attached `{SCENARIO}`. `hsa-stress shrink` can shorten it.\n\n");
    }
    let first = outcome.findings.first();
    let replay = first.and_then(|finding| replay(finding, &redactor));
    text += &block("sh", &replay.unwrap_or_default());

    if !output.is_empty() {
        let end = &output[output.ceil_char_boundary(output.len().saturating_sub(QUOTED_BYTES))..];
        text += &format!("## The runtime's output\n\n{}", block("text", end));
    }
    text += &kernel_log(run);
    text += &stack(run);
    [scenario, output, text]
}

fn heading(run: &Run, outcome: &Outcome, rate: Option<String>, redactor: &Redactor) -> String {
    let first = outcome.new_findings().next();
    let signature = span(&first.map(|f| f.signature.to_string()).unwrap_or_default());
    let mut text = format!("# {signature} in {}\n\n", span(&run.stack.runtime));
    text += &format!(
        "The scenario {} {} with {}, under hsa-stress {}.\n\n",
        span(&redactor.redact_path(&outcome.name)),
        rate.as_deref().unwrap_or("failed"),
        span(&run.stack.to_string()),
        span(&run.tool_version),
    );
    if run.stack.emulated {
        text += "**The device was emulated.** The runtime was real and unmodified, but it talked \
                 to hsa-stress's model of the kernel driver, and not to a GPU.\n\n";
    }
    text
}

/// A finding's replay command, for the copy of the scenario in the folder.
fn replay(finding: &Finding, redactor: &Redactor) -> Option<String> {
    let words = shlex::split(&finding.replay)?;
    // The first three are `hsa-stress run` and the scenario.
    let options = words.iter().skip(3);
    let options: Vec<_> = options.map(|word| redactor.redact_path(word)).collect();
    let options = shlex::try_join(options.iter().map(String::as_str)).ok()?;
    Some(format!("hsa-stress run {SCENARIO} {options}"))
}

fn kernel_log(run: &Run) -> String {
    let body = match &run.kernel_log {
        None if run.stack.emulated => return String::new(),
        None => "It was not readable. Add the output of `sudo dmesg`.\n\n".to_owned(),
        Some(lines) if lines.is_empty() => {
            "The driver logged nothing during the run.\n\n".to_owned()
        }
        Some(lines) => {
            let log = lines.join("\n");
            block("text", &log[..log.floor_char_boundary(QUOTED_BYTES)])
        }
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
