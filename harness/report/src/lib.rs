//! Every output of a run: the terminal, a results folder, and GitHub's annotations.
//!
//! ```text
//!                      .-> terminal, annotations, job summary
//! RunEvent -> Reporter
//!                      '-> journal -> Results -> results.json, junit.xml, report.html, bugs/
//! ```
//!
//! A [`Reporter`] follows a run. [`Results`] reads back what it left, even if it was killed.

mod aggregate;
pub mod bench;
pub mod bug;
pub mod compare;
#[cfg(test)]
mod fixtures;
pub mod folder;
mod github;
mod html;
mod journal;
mod junit;
mod markdown;
mod merge;
mod progress;
mod shard;
mod signals;
pub mod stack;
mod stored;
mod terminal;
#[cfg(test)]
mod tests;
pub mod words;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use hsa_stress_scenario::Trial;
use hsa_stress_supervisor::{RunEvent, RunOptions, Summary, Target};

use self::journal::Journal;
use self::signals::SharedJournal;
use self::terminal::Commentary;
use crate::stack::StackRecord;

use self::aggregate::{StackGroup, TrialResults};
pub use self::progress::Progress;
pub use self::shard::{ScenarioList, Shard};
use self::stored::FORMAT_VERSION;
pub use self::stored::{LoadError, Results, Run};
pub use self::terminal::{Verbosity, finding_text};

/// An output could not be written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ReportError {
    #[error("cannot write {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
    #[error("another run is writing to {}; give each its own --out", .0.display())]
    Busy(PathBuf),
}

impl ReportError {
    /// For `map_err`, on an operation on `path`.
    fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        |cause| Self::File { path, cause }
    }
}

/// The run that is about to start.
pub struct Setup<'a> {
    /// The stack's names, and any facts that only the caller knows. The reporter gathers the
    /// rest if there is a folder to keep them in.
    pub stack: StackRecord,
    /// What the trials run on.
    pub target: &'a Target,
    /// The trials, after sharding.
    pub trials: &'a [Trial],
    /// How they run.
    pub options: &'a RunOptions,
    /// Which part of a larger run this is.
    pub shard: Option<Shard>,
    /// The trials of that larger run.
    pub scenario_list: Option<ScenarioList>,
    /// The results folder, if one is wanted.
    pub out: Option<&'a Path>,
    /// How much to print.
    pub verbosity: Verbosity,
}

/// Follows one run: [`start`](Self::start), [`event`](Self::event) for all that
/// [`run_all`](hsa_stress_supervisor::run_all) sends, and [`finish`](Self::finish).
pub struct Reporter {
    began: Instant,
    group: StackGroup,
    commentary: Commentary,
    verbosity: Verbosity,
    journal: Option<SharedJournal>,
}

impl Reporter {
    /// Opens the folder, in place of any earlier results there, and prints the heading.
    pub fn start(setup: Setup<'_>) -> Result<Self, ReportError> {
        let run = Run {
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            started: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            seed: setup.options.trial.seed,
            repeat: setup.options.repeat.max(1),
            shard: setup.shard,
            scenario_list: setup.scenario_list,
            stack: setup.stack.clone(),
            ..Run::default()
        };
        let mut journal = None;
        if let Some(folder) = setup.out {
            let mut run = run.clone();
            run.stack = run.stack.with_system_facts(setup.target);
            let created = Journal::create(folder, run, setup.trials)?;
            journal = Some(SharedJournal::new(created));
        }
        Ok(Self {
            commentary: Commentary::begin(&run, setup.trials.len(), setup.verbosity)?,
            verbosity: setup.verbosity,
            began: Instant::now(),
            group: StackGroup::new(setup.stack),
            journal,
        })
    }

    /// Takes one event: to the disk first, so that a closed pipe loses nothing.
    pub fn event(&mut self, event: &RunEvent<'_>) -> Result<(), ReportError> {
        if let Some(journal) = &self.journal {
            journal.event(event)?;
        }
        match event {
            RunEvent::Started(trial) => self.commentary.started(&trial.name),
            RunEvent::Finished(_, outcome) => {
                let added = self.group.add(outcome);
                self.commentary.finished(outcome, &added)?;
            }
            RunEvent::Machine(_) | RunEvent::Calls(..) => {}
        }
        Ok(())
    }

    /// Writes the reports and prints the summary.
    pub fn finish(self, summary: &Summary) -> Result<(), ReportError> {
        let took = self.began.elapsed();
        let folder = self
            .journal
            .map_or(Ok(None), |journal| journal.finish(summary));
        drop(self.commentary);
        let groups = [self.group];
        let bugs = bug::bugs(&groups);
        // The summary is still worth reading when the disk is full.
        let written = folder.as_ref().ok().and_then(Option::as_deref);
        let printed =
            terminal::print_summary(&groups, &bugs, self.verbosity, summary, took, written);
        folder?;
        printed?;
        github::publish(&groups, &bugs, summary)
    }
}

/// Prints the bugs and the summary of stored results, and publishes them to GitHub Actions.
/// `written` is the folder that their reports have gone to.
pub fn show(
    results: &Results,
    written: Option<&Path>,
    verbosity: Verbosity,
) -> Result<(), ReportError> {
    let (groups, summary) = (results.groups(), &results.summary);
    let bugs = bug::bugs(&groups);
    if verbosity == Verbosity::Trials {
        terminal::print_trials(&groups)?;
    }
    terminal::print_summary(
        &groups,
        &bugs,
        verbosity,
        summary,
        results.duration(),
        written,
    )?;
    github::publish(&groups, &bugs, summary)
}
