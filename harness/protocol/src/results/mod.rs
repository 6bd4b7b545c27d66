//! What running a scenario yields. These types are stored in results folders, so a change to
//! them must still read what earlier releases wrote.

mod cause;
mod finding;
mod measure;

use std::collections::BTreeMap;

use hsa_stress_model::machine::Machine;
use hsa_stress_model::signature::Signature;
use hsa_stress_scenario::{Check, Scenario, Trial, keywords};
use serde::{Deserialize, Serialize};

pub use self::cause::{Cause, DriverCall, Frame, Holder, Origin, Reference};
pub use self::finding::{Excuse, Finding};
pub use self::measure::{Latency, MemorySample, StepRecord};
pub use hsa_stress_model::ceiling::{Ceiling, Refuser};

/// The tag of a scenario that some release does not survive.
const MAY_END_EARLY: &str = "may-end-early";

keywords! {
    /// How a trial ended.
    pub enum Verdict: "verdict" {
        Passed = "passed",
        /// It has a finding with no excuse.
        Failed = "failed",
        /// All its findings are known failures, or in the baseline.
        KnownFailure = "known-failure",
        /// The machine lacks something that it needs.
        Skipped = "skipped",
        /// It asks for something impossible, which only showed when it ran.
        Invalid = "invalid",
        /// The runtime would not start, or the harness itself failed.
        CouldNotTest = "could-not-test",
        /// The run stopped before its turn.
        NotRun = "not-run",
    }
}

impl Verdict {
    /// Whether the trial ran, and so says something of the runtime.
    pub fn is_result(self) -> bool {
        matches!(self, Self::Passed | Self::Failed | Self::KnownFailure)
    }
}

/// One run of one trial.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The trial's name.
    pub name: String,
    /// Its file.
    pub file: String,
    /// Its description.
    pub description: Option<String>,
    /// Its tags.
    pub tags: Vec<String>,
    /// The seed that it ran with.
    pub seed: u64,
    /// Which of the repeats this is, from 0.
    pub attempt: u32,
    /// How it ended.
    pub verdict: Verdict,
    /// Why it did not run to its end, if that was no finding.
    pub reason: Option<String>,
    /// What went wrong.
    pub findings: Vec<Finding>,
    /// Known failures that this scenario is meant to show on this runtime, and did not.
    pub unexpected_passes: Vec<String>,
    /// Checks that could not be made in full, and why.
    pub not_checked: BTreeMap<Check, String>,
    /// Things worth knowing that are not findings.
    pub notes: Vec<String>,
    /// How far each `until = "refused"` got.
    pub ceilings: Vec<Ceiling>,
    /// What each step did. Empty if the worker died.
    pub steps: Vec<StepRecord>,
    /// How long calls took.
    pub latencies: Vec<Latency>,
    /// Resources over time.
    pub memory: Vec<MemorySample>,
    /// How many HSA calls the steps made, without those of the checks.
    pub calls: u64,
    /// How long the steps took, with their checks.
    pub steps_us: u64,
    /// How long the worker lived.
    pub duration_us: u64,
    /// The most RAM that the worker held, without files and shared memory, as it ended.
    pub peak_rss_bytes: u64,
    /// The end of what the worker and the runtime printed.
    pub output: String,
    /// The verdict if the findings are set aside, for a trial that did not reach its end.
    #[serde(skip)]
    pub stopped: Option<Verdict>,
    /// The machine as this worker saw it, if the runtime started.
    #[serde(skip)]
    pub machine: Option<Machine>,
    /// Whether every step ran, and every check came to its end.
    #[serde(skip)]
    pub is_complete: bool,
    /// Whether the worker survived being killed, which means that the driver is hung.
    #[serde(skip)]
    pub unkillable: bool,
}

/// How a note on a question that threads left out begins.
const LEFT_OUT: &str = "not checked while other threads run: ";

impl Outcome {
    /// The outcome of a trial that has not run.
    pub fn not_run(trial: &Trial, seed: u64) -> Self {
        Self {
            name: trial.name.clone(),
            file: trial.source.file.clone(),
            description: trial.scenario.description.clone(),
            tags: trial.scenario.tags.clone(),
            seed,
            attempt: 0,
            verdict: Verdict::NotRun,
            reason: None,
            findings: Vec::new(),
            unexpected_passes: Vec::new(),
            not_checked: BTreeMap::new(),
            notes: Vec::new(),
            ceilings: Vec::new(),
            steps: Vec::new(),
            latencies: Vec::new(),
            memory: Vec::new(),
            calls: 0,
            steps_us: 0,
            duration_us: 0,
            peak_rss_bytes: 0,
            output: String::new(),
            stopped: None,
            machine: None,
            is_complete: false,
            unkillable: false,
        }
    }

    /// The findings that have no excuse.
    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .filter(|finding| finding.excuse.is_none())
    }

    /// Whether any finding, excused or not, has this signature.
    pub fn has(&self, signature: Signature) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.signature == signature)
    }

    /// The checks that could not be made and that count against `--require-checks`. None does where
    /// a scenario that says that it may end early has done so.
    pub fn unmet_checks(&self, scenario: &Scenario) -> impl Iterator<Item = (&Check, &String)> {
        let is_foreseen = !self.is_complete && scenario.has_tag(MAY_END_EARLY);
        self.not_checked.iter().filter(move |_| !is_foreseen)
    }

    /// Adds a remark, unless it has been made.
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Notes a question that threads left out. It waives no check, as no run of these steps asks it.
    pub fn leave_out(&mut self, what: &str) {
        self.note(format!("{LEFT_OUT}{what}"));
    }

    /// The notes that [`Self::leave_out`] has made.
    pub fn left_out(&self) -> impl Iterator<Item = &String> {
        self.notes.iter().filter(|note| note.starts_with(LEFT_OUT))
    }

    /// Notes that a check could not be made in full. The first reason stands.
    pub fn waive(&mut self, check: Check, why: String) {
        self.not_checked.entry(check).or_insert(why);
    }

    /// Brings the verdict in line with the findings. A new finding outweighs everything else.
    pub fn judge(&mut self) {
        if self.new_findings().next().is_some() {
            self.verdict = Verdict::Failed;
        } else if let Some(stopped) = self.stopped {
            self.verdict = stopped;
        } else if !self.findings.is_empty()
            && matches!(self.verdict, Verdict::Passed | Verdict::Failed)
        {
            self.verdict = Verdict::KnownFailure;
        }
    }
}
