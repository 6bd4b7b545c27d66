//! From "something broke" to a few lines of C.
//!
//! [`fuzz`] and [`sweep`] find failures, [`shrink`] makes one small, [`repro`] prints it as a
//! program, and [`bisect`] says where it came in. All of them work on ordinary scenarios.

pub mod bisect;
pub mod fuzz;
pub mod repro;
pub mod shrink;
mod subject;
pub mod sweep;

use std::cmp::Reverse;
use std::fmt;

use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::{Check, Step, Trial, walk};
use hsa_stress_supervisor::{Target, TrialOptions, ailment_after, explain, run_trial};

pub use self::subject::{Subject, with_subject};

/// The device stopped working, so nothing more can be learnt from it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the device became unhealthy after {0}")]
pub struct Unhealthy(pub String);

/// Something that runs trials.
pub trait Runner {
    /// Runs a trial, with no known failure applied.
    fn run(&self, trial: &Trial, options: &TrialOptions) -> Result<Outcome, Unhealthy>;
}

impl Runner for Target {
    fn run(&self, trial: &Trial, options: &TrialOptions) -> Result<Outcome, Unhealthy> {
        let outcome = run_trial(self, trial, options);
        check_health(self, &outcome).map(|()| outcome)
    }
}

/// Fails if a trial has left the device unusable. A runtime that crashes as it starts has run no step,
/// and that crash is the bug to work on.
fn check_health(target: &Target, outcome: &Outcome) -> Result<(), Unhealthy> {
    let is_crash = |finding: &Finding| finding.signature.check == Check::Crash;
    if outcome.machine.is_none() && !outcome.unkillable && outcome.findings.iter().any(is_crash) {
        return Ok(());
    }
    let unhealthy = |ailment| Err(Unhealthy(format!("{}: {ailment}", outcome.name)));
    ailment_after(target, outcome).map_or(Ok(()), unhealthy)
}

/// One finding, with the run that showed it.
#[derive(Debug, Clone)]
pub struct Failure {
    /// What ran.
    pub trial: Trial,
    /// All that the run showed.
    pub outcome: Outcome,
    /// The finding that matters here.
    pub finding: Finding,
}

impl Failure {
    /// One of a run's findings.
    pub fn new(trial: &Trial, outcome: &Outcome, finding: &Finding) -> Self {
        Self {
            trial: trial.clone(),
            outcome: outcome.clone(),
            finding: finding.clone(),
        }
    }

    /// The finding of a run that [`is_same_bug`] as an `earlier` one, and `will_do`. Of several leaks
    /// it is the largest.
    pub fn again(
        earlier: &Finding,
        trial: &Trial,
        outcome: &Outcome,
        will_do: impl Fn(&Finding) -> bool,
    ) -> Option<Self> {
        let same = (outcome.findings.iter()).filter(|it| is_same_bug(earlier, it) && will_do(it));
        let finding = same.min_by_key(|it| Reverse(it.amount))?;
        Some(Self::new(trial, outcome, finding))
    }

    /// Puts another text of the same steps in place of the trial.
    pub fn move_to(&mut self, trial: Trial) {
        let culprit = self.culprit().map(|(index, _)| index);
        let step = culprit.and_then(|index| walk(&trial.scenario.steps).nth(index));
        self.finding.line = step.map_or(0, |step| step.at.line);
        self.trial = trial;
    }

    /// Looks for the finding's cause, by running the trial again.
    pub fn explain(&mut self, target: &Target) {
        let options = TrialOptions {
            seed: self.outcome.seed,
            ..TrialOptions::default()
        };
        let mut alone = Outcome {
            findings: vec![self.finding.clone()],
            ..self.outcome.clone()
        };
        // A backtrace or a report is kept. Holders are found afresh, since the lines may have moved.
        alone.findings[0].cause.take_if(|it| it.holder().is_some());
        explain(&mut alone, |_| true, target, &self.trial, &options);
        let same = alone
            .findings
            .iter()
            .position(|it| it.resembles(&self.finding));
        self.finding = alone.findings.remove(same.unwrap_or(0));
    }

    /// The step that the finding is on, with its place in [`walk`] order.
    fn culprit(&self) -> Option<(usize, &Step)> {
        let steps = walk(&self.trial.scenario.steps).enumerate();
        steps
            .filter(|(_, step)| step.at.line == self.finding.line)
            .last()
    }
}

/// Whether `other`, which may be of another run or release, could have the same cause as `finding`.
pub fn is_same_bug(finding: &Finding, other: &Finding) -> bool {
    // Beside another leak, a leak shows at another call than it does alone.
    let kind = |it: &Finding| (it.signature.check, it.signature.mismatch);
    let is_same_leak = kind(finding) == kind(other) && finding.holders_agree(other) == Some(true);
    (finding.resembles(other) || is_same_leak) && finding.proven_cause() == other.proven_cause()
}

/// How often a failure showed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Rate {
    /// The runs that showed it.
    pub failed: u32,
    /// All the runs.
    pub runs: u32,
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} runs", self.failed, self.runs)
    }
}
