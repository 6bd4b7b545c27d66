//! Running trials for a long search, with its progress shown.

use std::cell::Cell;

use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_report::Progress;
use hsa_stress_report::words::count;
use hsa_stress_scenario::{Trial, walk};
use hsa_stress_supervisor::{Target, TrialOptions, explain};
use hsa_stress_triage::{Runner, Unhealthy};

/// A target whose every run shows in the progress.
pub(crate) struct Watched<'w> {
    target: &'w Target,
    progress: &'w Progress,
    activity: String,
    runs: Cell<u64>,
    /// Whether each run is followed by a look for its leaks' holders, to tell two leaks apart.
    pub(crate) explains: bool,
}

impl<'w> Watched<'w> {
    pub(crate) fn new(target: &'w Target, progress: &'w Progress, activity: String) -> Self {
        Self {
            target,
            progress,
            activity,
            runs: Cell::new(0),
            explains: false,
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
        let mut outcome = self.target.run(trial, options)?;
        let is_wanted = |it: &Finding| self.explains && it.signature.resource().is_some();
        explain(&mut outcome, is_wanted, self.target, trial, options);
        Ok(outcome)
    }
}
