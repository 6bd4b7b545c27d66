//! The journal: a run's results, a line at a time as they happen.
//!
//! It is all that a killed run leaves; a run that ends replaces it with the reports. Writer and
//! reader build the [`Run`] from the same entries, so the two cannot disagree.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use hsa_stress_model::machine::Machine;
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_scenario::{JOURNAL, Trial};
use hsa_stress_supervisor::{Conclusion, RunEvent, Summary};
use serde::{Deserialize, Serialize};

use super::stored::parse_versioned;
use super::words::some_of;
use super::{FORMAT_VERSION, LoadError, ReportError, Results, Run, folder};
use crate::stack::KernelLog;

/// The first line, and then the state that the other lines bring it to.
#[derive(Serialize, Deserialize)]
struct JournalState {
    version: u32,
    run: Run,
    /// What to show for each trial if it never finishes.
    planned: Vec<Outcome>,
    #[serde(skip)]
    in_flight: Vec<String>,
    #[serde(skip)]
    ended: bool,
}

/// Every other line.
#[derive(Serialize, Deserialize)]
struct JournalLine {
    at_us: u64,
    entry: JournalEvent,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum JournalEvent {
    Machine(Machine),
    Started(String),
    Source { file: String, text: String },
    KernelLog(Vec<String>),
    Finished(Box<Outcome>),
    Ended(Summary),
}

impl JournalState {
    fn apply(&mut self, line: JournalLine) {
        let run = &mut self.run;
        run.duration_us = line.at_us;
        match line.entry {
            JournalEvent::Machine(machine) => {
                run.stack.add_machine(&machine);
                run.machine = Some(machine);
            }
            JournalEvent::Started(name) => self.in_flight.push(name),
            JournalEvent::Source { file, text } => drop(run.sources.insert(file, text)),
            JournalEvent::KernelLog(lines) => run.kernel_log.get_or_insert_default().extend(lines),
            JournalEvent::Finished(outcome) => {
                if let Some(at) = self.in_flight.iter().position(|name| *name == outcome.name) {
                    self.in_flight.remove(at);
                }
                run.summary.add(&outcome);
                run.outcomes.push(*outcome);
            }
            JournalEvent::Ended(summary) => {
                run.summary = summary;
                self.ended = true;
            }
        }
    }

    /// The run, with the trials that it never finished marked as not run.
    fn into_run(self) -> Run {
        let mut run = self.run;
        if self.ended {
            return run;
        }
        run.interrupted = true;
        let finished: HashSet<_> = run.outcomes.iter().map(|done| done.name.clone()).collect();
        let planned = self.planned.len() as u64 * u64::from(run.repeat);
        for mut outcome in self.planned {
            if !finished.contains(&outcome.name) {
                outcome.reason = Some("the run was interrupted".to_owned());
                run.summary.add(&outcome);
                run.outcomes.push(outcome);
            }
        }
        let mut problem = "the run was interrupted".to_owned();
        if !self.in_flight.is_empty() {
            problem += &format!(" during {}", some_of(&self.in_flight, self.in_flight.len()));
        }
        run.summary.problem(Conclusion::CouldNotTest, problem);
        run.summary.count_rest_as_not_run(planned);
        run
    }
}

/// Reads a journal. A last line that a kill or a full disk cut short is left out.
pub(super) fn read(path: &Path, json: &[u8]) -> Result<Run, LoadError> {
    let mut lines = json.split_inclusive(|&byte| byte == b'\n');
    let mut state: JournalState = parse_versioned(path, lines.next().unwrap_or_default())?;
    for line in lines.filter(|line| line.ends_with(b"\n")) {
        let line = serde_json::from_slice(line);
        state.apply(line.map_err(|cause| LoadError::Damaged {
            path: path.to_owned(),
            cause,
        })?);
    }
    Ok(state.into_run())
}

/// The writer of a journal. It holds a lock on the file, and so on the folder.
pub(super) struct Journal {
    folder: PathBuf,
    file: File,
    began: Instant,
    kernel_log: Option<KernelLog>,
    state: JournalState,
}

impl Journal {
    /// Starts a journal in `folder`, and removes the reports of any earlier run there.
    pub fn create(folder: &Path, mut run: Run, trials: &[Trial]) -> Result<Self, ReportError> {
        fs::create_dir_all(folder).map_err(ReportError::at(folder))?;
        let path = folder.join(JOURNAL);
        let file = File::options().create(true).append(true).open(&path);
        let file = file.map_err(ReportError::at(&path))?;
        // Some network file systems have no locks, and are still good for results.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(ReportError::Busy(folder.to_owned()));
        }
        file.set_len(0).map_err(ReportError::at(&path))?;

        let kernel_log = (!run.stack.emulated).then(KernelLog::open).flatten();
        run.kernel_log = kernel_log.as_ref().map(|_| Vec::new());
        let planned = trials.iter().map(|trial| Outcome::not_run(trial, run.seed));
        let state = JournalState {
            version: FORMAT_VERSION,
            planned: planned.collect(),
            run,
            in_flight: Vec::new(),
            ended: false,
        };
        let journal = Self {
            folder: folder.to_owned(),
            file,
            began: Instant::now(),
            kernel_log,
            state,
        };
        // Half a first line would hide the earlier results, which are still whole.
        journal
            .write_line(&journal.state)
            .inspect_err(|_| drop(fs::remove_file(&path)))?;
        folder::clear(folder)?;
        Ok(journal)
    }

    pub fn event(&mut self, event: &RunEvent<'_>) -> Result<(), ReportError> {
        match event {
            RunEvent::Machine(machine) => self.append(JournalEvent::Machine(machine.clone())),
            RunEvent::Started(trial) => self.append(JournalEvent::Started(trial.name.clone())),
            RunEvent::Calls(..) => Ok(()),
            RunEvent::Finished(trial, outcome) => self.finished(trial, outcome.clone()),
        }
    }

    fn finished(&mut self, trial: &Trial, mut outcome: Box<Outcome>) -> Result<(), ReportError> {
        if !self.state.run.sources.contains_key(&outcome.file) {
            let (file, text) = (outcome.file.clone(), trial.source.text.clone());
            self.append(JournalEvent::Source { file, text })?;
        }
        self.copy_kernel_log()?;
        // Thousands of repeats must not each keep a chart that says the same.
        if outcome.attempt > 0 && outcome.verdict == Verdict::Passed {
            outcome.memory = Vec::new();
        }
        outcome.machine = None;
        self.append(JournalEvent::Finished(outcome))
    }

    /// Writes the reports in place of the journal, and returns their folder. A run with no
    /// `summary` was interrupted.
    pub fn close(mut self, summary: Option<&Summary>) -> Result<PathBuf, ReportError> {
        self.copy_kernel_log()?;
        if let Some(summary) = summary {
            self.append(JournalEvent::Ended(summary.clone()))?;
        }
        Results::from(self.state.into_run()).write(&self.folder)?;
        let path = self.folder.join(JOURNAL);
        fs::remove_file(&path).map_err(ReportError::at(&path))?;
        Ok(self.folder)
    }

    fn copy_kernel_log(&mut self) -> Result<(), ReportError> {
        match self.kernel_log.as_mut().map(KernelLog::take_lines) {
            Some(lines) if !lines.is_empty() => self.append(JournalEvent::KernelLog(lines)),
            _ => Ok(()),
        }
    }

    fn append(&mut self, entry: JournalEvent) -> Result<(), ReportError> {
        let at_us = self.began.elapsed().as_micros() as u64;
        let line = JournalLine { at_us, entry };
        self.write_line(&line)?;
        self.state.apply(line);
        Ok(())
    }

    fn write_line(&self, value: &impl Serialize) -> Result<(), ReportError> {
        let write = || {
            let mut line = serde_json::to_vec(value)?;
            line.push(b'\n');
            (&self.file).write_all(&line)?;
            // Only a real driver can take the kernel, and its page cache, down with it.
            if !self.state.run.stack.emulated {
                self.file.sync_data()?;
            }
            Ok(())
        };
        write().map_err(ReportError::at(&self.folder.join(JOURNAL)))
    }
}
