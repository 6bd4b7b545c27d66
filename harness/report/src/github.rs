//! GitHub Actions: an annotation on the line of each new finding, and a job summary.

use std::fs::File;
use std::io::Write;
use std::path::{self, Path, PathBuf};

use hsa_stress_protocol::results::{Finding, Verdict};
use hsa_stress_supervisor::Summary;

use super::markdown::{block, span};
use super::words::{self, count, printable, some_of};
use super::{Group, ReportError, finding_text, terminal};

/// GitHub drops a step's whole summary if it passes 1 MiB, and a step may run us more than once.
const SUMMARY_BYTES: usize = 256 << 10;

/// The job that we are running in.
pub(super) struct GitHub {
    summary_file: Option<PathBuf>,
    workspace: Option<PathBuf>,
}

impl GitHub {
    pub fn detect() -> Option<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        (variable("GITHUB_ACTIONS")? == "true").then(|| Self {
            summary_file: variable("GITHUB_STEP_SUMMARY").map(PathBuf::from),
            workspace: variable("GITHUB_WORKSPACE").map(PathBuf::from),
        })
    }

    pub fn publish(&self, groups: &[Group], summary: &Summary) -> Result<(), ReportError> {
        let mut commands = String::new();
        for group in groups {
            for trial in group.tally.trials() {
                for finding in trial.new_findings() {
                    let mut lines = vec![words::mismatch(finding)];
                    lines.extend(trial.failure_rate());
                    lines.extend([
                        format!("with {}", group.stack),
                        format!("replay: {}", finding.replay),
                    ]);
                    commands += &self.annotation(&trial.shown.name, finding, &lines);
                }
            }
        }
        for problem in &summary.problems {
            commands += &format!("::error title=hsa-stress::{}\n", data(problem));
        }
        terminal::print(&commands)?;

        let Some(path) = &self.summary_file else {
            return Ok(());
        };
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(job_summary(groups, summary).as_bytes()))
            .map_err(ReportError::at(path))
    }

    fn annotation(&self, trial: &str, finding: &Finding, lines: &[String]) -> String {
        let file = property(
            &self
                .in_repository(Path::new(&finding.file))
                .to_string_lossy(),
        );
        let title = property(&format!("{trial}: {}", finding.signature));
        let message: Vec<_> = lines.iter().map(|line| data(line)).collect();
        let line = finding.line.max(1);
        format!(
            "::error file={file},line={line},title={title}::{}\n",
            message.join("%0A")
        )
    }

    /// GitHub places an annotation only by a path from the repository's root.
    fn in_repository(&self, file: &Path) -> PathBuf {
        let inside = self.workspace.as_ref().and_then(|root| {
            let file = file.canonicalize().or_else(|_| path::absolute(file)).ok()?;
            Some(
                file.strip_prefix(root.canonicalize().ok()?)
                    .ok()?
                    .to_owned(),
            )
        });
        inside.unwrap_or_else(|| file.to_owned())
    }
}

/// Text as one line of a workflow command's message.
fn data(text: &str) -> String {
    printable(text).replace('%', "%25")
}

/// Text as the value of a workflow command's property.
fn property(text: &str) -> String {
    let escape = |c: char| match c {
        '%' | ':' | ',' | '\r' | '\n' => format!("%{:02X}", c as u32),
        _ => printable(&c.to_string()),
    };
    text.chars().map(escape).collect()
}

fn job_summary(groups: &[Group], summary: &Summary) -> String {
    let mut parts = vec![format!(
        "## hsa-stress: {}\n\n",
        words::headline(summary.conclusion)
    )];
    parts.extend(
        summary
            .problems
            .iter()
            .map(|what| format!("**Problem:** {}\n\n", span(what))),
    );
    for Group { stack, tally } in groups {
        parts.push(format!(
            "**{}**, with {}\n\n",
            tally.totals(),
            span(&stack.to_string())
        ));
        for trial in tally.with(Verdict::Failed) {
            let rate = trial.failure_rate().unwrap_or_else(|| "failed".to_owned());
            let findings: String = trial.new_findings().map(finding_text).collect();
            parts.push(format!(
                "### {} {rate}\n\n{}",
                span(&trial.shown.name),
                block("text", &findings)
            ));
        }
        for (index, trial) in tally.with(Verdict::KnownFailure).enumerate() {
            let heading = if index == 0 {
                "### Known failures\n\n"
            } else {
                ""
            };
            let excuse = trial.findings().find_map(|finding| finding.excuse.as_ref());
            let excuse = span(&excuse.map(words::excuse).unwrap_or_default());
            parts.push(format!(
                "{heading}- {}: {excuse}\n",
                span(&trial.shown.name)
            ));
        }
        for (heading, reasons) in tally.gaps() {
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
