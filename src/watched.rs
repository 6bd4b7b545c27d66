//! Running trials for a long search, with its progress shown.

use std::cell::Cell;

use hsa_stress_protocol::results::Outcome;
use hsa_stress_report::Progress;
use hsa_stress_report::words::count;
use hsa_stress_scenario::{Trial, walk};
use hsa_stress_supervisor::{Target, TrialOptions};
use hsa_stress_triage::{Runner, Unhealthy};

/// A target whose every run shows in the progress.
pub(crate) struct Watched<'w> {
    target: &'w Target,
    progress: &'w Progress,
    activity: String,
    runs: Cell<u64>,
}

impl<'w> Watched<'w> {
    pub(crate) fn new(target: &'w Target, progress: &'w Progress, activity: String) -> Self {
        Self {
            target,
            progress,
            activity,
            runs: Cell::new(0),
        }
    }
}

impl Runner for Watched<'_> {
    fn run(&self, trial: &Trial, options: &TrialOptions) -> Result<Outcome, Unhealthy> {
        self.runs.update(|runs| runs + 1);
        let steps = count(walk(&trial.scenario.steps).count(), "step");
        let (activity, run) = (&self.activity, self.runs.get());
        self.progress
            .show(&format!("{activity}: run {run}, of {steps}"));
        self.target.run(trial, options)
    }
}
