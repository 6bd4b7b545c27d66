//! Runs a stored finding's trial again, on the stack that its replay command names.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use hsa_stress_protocol::results::Outcome;
use hsa_stress_report::bug::{Bug, Sighting};
use hsa_stress_report::words::count;
use hsa_stress_report::{Results, Run};
use hsa_stress_scenario::{Source, Trial};
use hsa_stress_supervisor::TrialOptions;
use hsa_stress_trace::is_trace;
use hsa_stress_triage::{Failure, Runner};

use crate::device::DeviceSpec;
use crate::exit::CannotTest;
use crate::suite;
use crate::target::TargetArgs;

/// How many of the trials that showed a bug are tried, and how often each.
const TRIALS: usize = 3;
const TRIES: usize = 10;
/// A leak of this many bytes is as plain as any larger one.
const PLAIN_BYTES: u64 = 256 << 20;

/// The values that a sighting's replay command gives an option.
fn values(sighting: &Sighting, option: &str) -> Vec<String> {
    let words = shlex::split(&sighting.finding.replay).unwrap_or_default();
    let apart = words
        .windows(2)
        .filter(|pair| pair[0] == option)
        .map(|pair| &*pair[1]);
    let joined = words
        .iter()
        .filter_map(|it| it.strip_prefix(option)?.strip_prefix('='));
    apart.chain(joined).map(str::to_owned).collect()
}

/// The options that `given` has, with those of the bug's own run for the rest. Leave to disturb a GPU
/// is never taken over.
pub(super) fn target_of(bug: &Bug, given: &TargetArgs) -> Result<TargetArgs> {
    let (mut target, stored) = (given.clone(), |option| values(&bug.sightings[0], option));
    let stack = &mut target.stack;
    stack.runtime = stack
        .runtime
        .take()
        .or(stored("--runtime").pop().map(Into::into));
    if let (DeviceSpec::Auto, Some(device)) = (&stack.device, stored("--device").pop()) {
        stack.device = device.parse()?;
    }
    if stack.gpus.is_empty() {
        stack.gpus = stored("--gpu")
            .iter()
            .map(|it| it.parse())
            .collect::<Result<_, _>>()?;
    }
    if stack.inject.is_empty() {
        stack.inject = stored("--inject")
            .iter()
            .map(|it| it.parse())
            .collect::<Result<_, _>>()?;
    }
    Ok(target)
}

/// The trial that an outcome is of. The results hold its text, unless it is a trace.
fn trial_of(run: &Run, outcome: &Outcome) -> Result<Trial> {
    let mut trials = match run.sources.get(&outcome.file) {
        Some(text) if !is_trace(Path::new(&outcome.file)) => Source::new("", text).trials()?,
        _ => suite::load(Path::new(&outcome.file)).context(CannotTest)?,
    };
    // Without the name of its file, that of a trial is its combination.
    trials.retain(|it| outcome.name.ends_with(&it.name[it.source.name.len()..]));
    let trial = trials.pop().context("the results lack its scenario")?;
    Ok(Trial {
        name: outcome.name.clone(),
        ..trial
    })
}

/// Whether a trial that shows a leak has another leak of the same resource, which its counter alone cannot
/// tell from this one.
pub(super) fn shares_its_counter(results: &Results, bug: &Bug) -> bool {
    bug.sightings.iter().any(|sighting| {
        let (own, outcome) = (&sighting.finding, results.outcome_of(bug, sighting));
        let mut others = outcome.iter().flat_map(|(_, outcome)| &outcome.findings);
        own.proven_cause().is_none()
            && others.any(|it| {
                it.signature.resource() == own.signature.resource()
                    && it.proven_cause().is_none()
                    && it.has_other_cause(own)
            })
    })
}

/// Sees a bug again, in the quickest of the trials that showed it at its worst.
pub(super) fn show_again(results: &Results, bug: &Bug, runner: &dyn Runner) -> Result<Failure> {
    let lead = bug.lead();
    let plain = lead.amount.map(|amount| amount.min(PLAIN_BYTES));
    let mut sightings = bug.by_trial();
    sightings.sort_by_key(
        |Sighting {
             finding,
             duration_us,
             ..
         }| {
            let is_lesser = finding.signature != lead.signature || finding.amount < plain;
            (is_lesser, finding.circumstances.len(), *duration_us)
        },
    );
    let (mut runs, mut why) = (0, None);
    for sighting in sightings.into_iter().take(TRIALS) {
        let (run, stored) = results
            .outcome_of(bug, sighting)
            .context("the results are damaged")?;
        let mut trial = trial_of(run, stored)?;
        if let Some(limit) = values(sighting, "--timeout").pop() {
            trial.scenario.timeout = Some(limit.parse()?);
        }
        let options = TrialOptions {
            seed: stored.seed,
            ..TrialOptions::default()
        };
        for _ in 0..TRIES {
            let outcome = runner.run(&trial, &options)?;
            if let Some(failure) = Failure::again(&sighting.finding, &trial, &outcome, |_| true) {
                return Ok(failure);
            } else if outcome.reason.is_some() {
                why = outcome.reason;
                break;
            }
            runs += 1;
        }
    }
    let absent = format!("it did not show again in {}", count(runs, "run"));
    Err(anyhow!(why.filter(|_| runs == 0).unwrap_or(absent))).context(CannotTest)
}
