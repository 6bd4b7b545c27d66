//! Makes a failing scenario small, keeping its finding.
//!
//! Each pass proposes smaller scenarios, and one that still fails becomes the best so far. The
//! passes go from steps to threads, counts and sizes, and round again until none gains anything.

mod guard;
mod passes;
mod simplify;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use hsa_stress_model::signature::{Flaw, Signature};
use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::{Check, Op, Scenario, Step, Trial, walk};
use hsa_stress_supervisor::TrialOptions;

use super::{Failure, Rate, Runner, Unhealthy, with_subject};

/// A failure that shows this many times in a row is taken to show every time.
const STEADY_RUNS: u32 = 3;
/// The runs that measure the rate of one that does not.
const RATE_RUNS: u32 = 20;
/// How often such a failure must show in a candidate, so that luck does not leave a rarer one.
const FLAKY_HITS: u32 = 3;
/// The most runs that a candidate gets.
const MOST_RUNS: u32 = 60;
/// The least time that a candidate gets before it counts as hung.
const LEAST_TIME: Duration = Duration::from_secs(3);

/// The smallest form of a failure that was found.
#[derive(Debug, Clone)]
pub struct Shrunk {
    /// The failure.
    pub failure: Failure,
    /// The forms that it had on the way, from the original on.
    pub larger: Vec<Failure>,
    /// How often it showed when it was run again.
    pub rate: Rate,
    /// Whether every pass ran out of ideas before the time was up.
    pub finished: bool,
}

/// Shrinks a failure for about `time` at most.
pub fn shrink(runner: &dyn Runner, failure: Failure, time: Duration) -> Result<Shrunk, Unhealthy> {
    let mut shrinker = Shrinker {
        runner,
        deadline: Instant::now() + time,
        signature: failure.finding.signature,
        flaky_runs: None,
        refused: HashSet::new(),
        least_amount: None,
        best: failure.clone(),
        larger: Vec::new(),
    };
    let mut finished = shrinker.reduce()?;
    let mut rate = shrinker.rate()?;
    if rate.failed < rate.runs && shrinker.flaky_runs.is_none() && finished {
        // Single runs have misled it. Start again, with as many as the original needs.
        let lucky = std::mem::replace(&mut shrinker.best, failure);
        let original = shrinker.rate()?;
        shrinker.flaky_runs = Some(runs_for(original));
        shrinker.refused.clear();
        if original.failed == 0 {
            shrinker.best = lucky;
        } else {
            finished = shrinker.reduce()?;
            rate = shrinker.rate()?;
        }
    }
    Ok(Shrunk {
        failure: shrinker.best,
        larger: shrinker.larger,
        rate,
        finished,
    })
}

/// The runs in which a failure of this rate very probably shows [`FLAKY_HITS`] times.
fn runs_for(rate: Rate) -> u32 {
    (2 * FLAKY_HITS * rate.runs / rate.failed.max(1)).min(MOST_RUNS)
}

/// Why shrinking ends early.
enum Interrupt {
    OutOfTime,
    Unhealthy(Unhealthy),
}

struct Shrinker<'r> {
    runner: &'r dyn Runner,
    deadline: Instant,
    signature: Signature,
    /// The runs that a candidate gets, once the failure is known to come and go.
    flaky_runs: Option<u32>,
    /// The text of each candidate that did not fail.
    refused: HashSet<String>,
    /// The least that a candidate must leak.
    least_amount: Option<u64>,
    best: Failure,
    larger: Vec<Failure>,
}

impl Shrinker<'_> {
    /// Runs the passes. Returns whether they finished in time.
    fn reduce(&mut self) -> Result<bool, Unhealthy> {
        if !self.normalise() {
            return Ok(true);
        }
        let checks = self.best.trial.scenario.checks.clone();
        let reduced = self.skip_checks().and_then(|()| self.passes());
        if !matches!(reduced, Err(Interrupt::Unhealthy(_)))
            && self.best.trial.scenario.checks != checks
        {
            self.restore(checks)?;
        }
        match reduced {
            Ok(()) => Ok(true),
            Err(Interrupt::OutOfTime) => Ok(false),
            Err(Interrupt::Unhealthy(unhealthy)) => Err(unhealthy),
        }
    }

    /// Counting resources can run the steps several times over, so do without it where it can. A leak
    /// may need nothing else.
    fn skip_checks(&mut self) -> Result<(), Interrupt> {
        let counts = |check| matches!(check, Check::Leak | Check::Cost);
        let old = &self.best.trial.scenario;
        let is_needed = |&check: &Check| {
            counts(check) == counts(self.signature.check)
                || check == Check::Status
                || check.is_fatal()
        };
        let checks = Check::ALL.iter().copied().filter(|&check| old.runs(check));
        let checks = Some(checks.filter(is_needed).collect());
        self.try_scenario(&Scenario {
            checks,
            ..old.clone()
        })
        .map(drop)
    }

    /// Gives the best its original checks back, if it fails with them.
    fn restore(&mut self, checks: Option<BTreeSet<Check>>) -> Result<(), Unhealthy> {
        let scenario = Scenario {
            checks,
            ..self.best.trial.scenario.clone()
        };
        if let Ok(trial) = Trial::generated(&self.best.trial.name, &scenario) {
            let runs = self.flaky_runs.unwrap_or(STEADY_RUNS);
            let failure = (0..runs)
                .find_map(|_| self.run(&trial).transpose())
                .transpose()?;
            self.best = failure.unwrap_or_else(|| self.best.clone());
        }
        Ok(())
    }

    /// Makes the best a printed scenario, which has a step a line and nothing that describes
    /// the original. Returns whether there is anything to shrink.
    fn normalise(&mut self) -> bool {
        // Any step that is taken away makes the totals wrong.
        if self.signature.check == Check::Expect {
            return false;
        }
        let old = &self.best.trial.scenario;
        let scenario = Scenario {
            tags: Vec::new(),
            expect: None,
            steps: tree::spelt_out(&old.steps, None),
            timeout: old
                .timeout
                .filter(|_| self.signature.check == Check::Timeout),
            ..with_subject(old, &self.best.finding)
        };
        let Ok(trial) = Trial::generated(&self.best.trial.name, &scenario) else {
            return false;
        };
        self.best.move_to(trial);
        true
    }

    fn steps(&self) -> &[Step] {
        &self.best.trial.scenario.steps
    }

    /// Runs a trial, and returns the failure if it shows.
    fn run(&self, trial: &Trial) -> Result<Option<Failure>, Unhealthy> {
        let took = Duration::from_micros(self.best.outcome.duration_us);
        let timeout = match self.signature.mismatch {
            mismatch if mismatch == Flaw::OutOfTime.into() => None,
            mismatch if mismatch == Flaw::Hung.into() => Some(LEAST_TIME),
            _ => Some(LEAST_TIME + took * 4),
        };
        let options = TrialOptions {
            seed: self.best.outcome.seed,
            timeout,
            ..TrialOptions::default()
        };
        let outcome = self.runner.run(trial, &options)?;
        let sound = !self.is_broken_by_edit(&outcome);
        // With a circumstance that it did not have, it may well be a known failure that looks the same.
        let best = &self.best.finding;
        let is_same = |it: &Finding| it.circumstances.is_subset(&best.circumstances);
        Ok(Failure::again(best, trial, &outcome, is_same).filter(|_| sound))
    }

    /// Whether an edit has made the scenario itself wrong.
    fn is_broken_by_edit(&self, outcome: &Outcome) -> bool {
        let before = &self.best.outcome;
        let mut signatures = outcome.findings.iter().map(|finding| finding.signature);
        (outcome.reason.is_some() && before.reason.is_none())
            || (!has_threads(self.steps())
                && signatures.any(|s| guard::rests_on_expect(s) && !before.has(s)))
    }

    /// How often the best fails.
    fn rate(&mut self) -> Result<Rate, Unhealthy> {
        let mut rate = Rate::default();
        let steady = self.flaky_runs.is_none() && !has_threads(self.steps());
        let patience = self.deadline.max(Instant::now() + LEAST_TIME);
        while rate.runs < RATE_RUNS && (rate.runs == 0 || Instant::now() < patience) {
            rate.runs += 1;
            if let Some(failure) = self.run(&self.best.trial)? {
                rate.failed += 1;
                self.best = failure;
            }
            if steady && rate.runs == STEADY_RUNS && rate.failed == rate.runs {
                break;
            }
        }
        Ok(rate)
    }

    /// Tries other steps in place of the best's.
    fn try_steps(&mut self, steps: Vec<Step>) -> Result<bool, Interrupt> {
        if !guard::keeps_meaning(&self.best, &steps) {
            return Ok(false);
        }
        self.try_scenario(&Scenario {
            steps,
            ..self.best.trial.scenario.clone()
        })
    }

    /// Makes a scenario the best, if it still fails.
    fn try_scenario(&mut self, scenario: &Scenario) -> Result<bool, Interrupt> {
        if Instant::now() >= self.deadline {
            return Err(Interrupt::OutOfTime);
        }
        let Ok(trial) = Trial::generated(&self.best.trial.name, scenario) else {
            return Ok(false);
        };
        let text = &trial.source.text;
        if *text == self.best.trial.source.text || self.refused.contains(text) {
            return Ok(false);
        }
        let racy = has_threads(&scenario.steps).then_some(2 * FLAKY_HITS);
        let (runs, needed) = match self.flaky_runs.or(racy) {
            Some(runs) => (runs, FLAKY_HITS),
            None => (1, 1),
        };
        let mut hits = 0;
        for run in 1..=runs {
            let failure = self.run(&trial).map_err(Interrupt::Unhealthy)?;
            let will_do = |it: &Failure| {
                it.finding.amount >= self.least_amount
                    && guard::is_on_undo(it) >= guard::is_on_undo(&self.best)
                    && self.is_on_same_step(it, &scenario.steps)
            };
            if let Some(failure) = failure.filter(will_do) {
                hits += 1;
                if hits == needed {
                    self.larger.push(std::mem::replace(&mut self.best, failure));
                    return Ok(true);
                }
            }
            let hopeless = hits + (runs - run) < needed || (hits == 0 && 2 * run >= runs);
            if hopeless || Instant::now() >= self.deadline {
                break;
            }
        }
        self.refused.insert(text.clone());
        Ok(false)
    }

    /// Whether a wrong status still comes from the step that it came from. `candidate` is what
    /// `failure` ran, with the lines that its steps had in the best.
    fn is_on_same_step(&self, failure: &Failure, candidate: &[Step]) -> bool {
        let step = failure
            .culprit()
            .and_then(|(at, _)| walk(candidate).nth(at));
        let moved = step.is_some_and(|step| ![0, self.best.finding.line].contains(&step.at.line));
        let refusal = step.is_some_and(Step::must_fail);
        !(moved && refusal && guard::rests_on_expect(self.signature))
    }
}

fn has_threads(steps: &[Step]) -> bool {
    walk(steps).any(|step| matches!(&step.op, Op::Parallel(keys) if keys.width() > 1))
}
