//! How long each allocate, free, lock and vmem call takes.
//!
//! A [`Grid`] becomes scenarios, each of which runs in several worker processes, in turn with the
//! others. [`Timings`] keeps every round apart, because how much they differ is the noise that a
//! [`TimingComparison`] allows for.

mod compare;
mod grid;
mod show;
#[cfg(test)]
mod tests;
mod timings;

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::Instant;

use hsa_stress_model::machine::Machine;
use hsa_stress_protocol::Timing;
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_scenario::InputError;
use hsa_stress_supervisor::known::KnownFailures;
use hsa_stress_supervisor::{RunEvent, RunOptions, Summary, Target, TrialOptions, run_all};

use crate::FORMAT_VERSION;
use crate::stack::StackRecord;

pub use self::compare::TimingComparison;
pub use self::grid::Grid;
pub use self::timings::Timings;
use self::timings::{Benchmark, Round, TimingRow};

/// Times a grid, one worker at a time. `on_progress` gets the workers done, and their number.
pub fn measure(
    target: &Target,
    machine: &Machine,
    mut stack: StackRecord,
    grid: &Grid,
    known: KnownFailures,
    mut on_progress: impl FnMut(usize, usize),
) -> Result<(Timings, Summary), InputError> {
    stack.add_machine(machine);
    let (workloads, trials): (Vec<_>, Vec<_>) = grid.trials(machine)?.into_iter().unzip();
    let options = RunOptions {
        trial: TrialOptions {
            timing: Timing::Marked,
            ..TrialOptions::default()
        },
        repeat: grid.rounds,
        known,
        ..RunOptions::default()
    };
    let before_ns = calibrate();
    let mut rounds = BTreeMap::<Benchmark, Vec<Round>>::new();
    let mut unmeasured = BTreeMap::new();
    let mut done = 0;
    let Ok(summary) = run_all(target, &trials, &options, |event| {
        if let RunEvent::Finished(trial, outcome) = event {
            match why_unmeasured(&outcome) {
                Some(why) => _ = unmeasured.entry(trial.name.clone()).or_insert(why),
                None => {
                    for latency in &outcome.latencies {
                        let benchmark = workloads[done % trials.len()].benchmark(latency);
                        rounds.entry(benchmark).or_default().push(latency.into());
                    }
                }
            }
            done += 1;
            on_progress(done, trials.len() * grid.rounds as usize);
        }
        Ok::<_, std::convert::Infallible>(())
    });
    let row = |(benchmark, rounds)| TimingRow { benchmark, rounds };
    let timings = Timings {
        version: FORMAT_VERSION,
        tool_version: env!("CARGO_PKG_VERSION").to_owned(),
        stack,
        calibration_ns: before_ns.midpoint(calibrate()),
        rows: rounds.into_iter().map(row).collect(),
        unmeasured,
    };
    Ok((timings, summary))
}

/// A worker that did not pass has timed too few calls, or calls that failed.
fn why_unmeasured(outcome: &Outcome) -> Option<String> {
    let finding = outcome.findings.first();
    (outcome.verdict != Verdict::Passed).then(|| match (finding, &outcome.reason) {
        (Some(finding), _) => format!("{}: {}", finding.signature, finding.actual),
        (None, Some(reason)) => reason.clone(),
        (None, None) => outcome.verdict.to_string(),
    })
}

/// Measures the CPU's current speed: the time of a fixed loop that resembles an allocator's work.
fn calibrate() -> u64 {
    let work = |_| {
        let (started, mut tree) = (Instant::now(), BTreeMap::new());
        for key in 0..1000_u64 {
            tree.insert(black_box(key * 7919 % 1009), key);
        }
        drop(black_box(tree));
        started.elapsed().as_nanos() as u64
    };
    median((0..1001).map(work))
}

/// The middle value; 0 if there is none.
fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or(0)
}
