//! The fault sweep: fail each driver call that a scenario's steps make, in turn.
//!
//! One run with the driver's log on shows which calls there are. Each then gives two ordinary
//! scenarios that start with an `inject` step: one fails it once, and one from then on.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};

use hsa_stress_scenario::op::Inject;
use hsa_stress_scenario::{Op, Source, Trial};
use hsa_stress_supervisor::{Target, TrialOptions, run_trial};

/// The most calls of one kind that are failed in one scenario. A loop makes the same few again
/// and again, so beyond this they are sampled.
pub const MOST_PER_CALL: u64 = 64;

/// The trials that sweep one scenario.
#[derive(Debug)]
pub struct Sweep {
    /// Two for each call that is failed.
    pub trials: Vec<Trial>,
    /// How many driver calls the steps made.
    pub calls: u64,
}

/// Runs `trial` once to count its driver calls, and returns the trials that fail them. A trial
/// that is skipped or injects faults of its own gives none.
pub fn plan(target: &Target, trial: &Trial, options: &TrialOptions) -> io::Result<Sweep> {
    let mut steps = hsa_stress_scenario::walk(&trial.scenario.steps);
    if steps.any(|step| matches!(step.op, Op::Inject(_))) {
        return variants(trial, &BTreeMap::new());
    }
    let log = tempfile::NamedTempFile::new()?;
    let logged = TrialOptions {
        driver_log: Some(log.path().to_owned()),
        ..options.clone()
    };
    run_trial(target, trial, &logged);
    variants(trial, &count_calls(BufReader::new(log))?)
}

/// How often steps made each driver call. The calls of checks and of start-up have no label.
fn count_calls(log: impl BufRead) -> io::Result<BTreeMap<String, u64>> {
    let mut counts = BTreeMap::new();
    for line in log.lines() {
        let line = line?;
        let mut fields = line.split('\t');
        if let (Some(label), Some(call)) = (fields.next(), fields.next())
            && label.starts_with("step ")
        {
            *counts.entry(call.to_owned()).or_default() += 1;
        }
    }
    Ok(counts)
}

/// Which of `count` calls to fail: all, or the first half of the limit and an even spread.
fn turns(count: u64) -> impl Iterator<Item = u64> {
    let half = MOST_PER_CALL / 2;
    (1..=count.min(MOST_PER_CALL)).map(move |turn| match turn.checked_sub(half) {
        Some(late) if count > MOST_PER_CALL => half + (count - half) * late / half,
        _ => turn,
    })
}

fn variants(trial: &Trial, counts: &BTreeMap<String, u64>) -> io::Result<Sweep> {
    let mut trials = Vec::new();
    for (call, &count) in counts {
        for (nth, persistent) in turns(count).flat_map(|nth| [(nth, None), (nth, Some(true))]) {
            let fault = Inject {
                call: call.clone(),
                nth: Some(nth),
                persistent,
                ..Default::default()
            };
            let name = format!("{}[fault={}]", trial.name, fault.spec());
            let mut scenario = trial.scenario.clone();
            // A refused allocation changes the totals.
            scenario.expect = None;
            scenario.steps.insert(0, Op::Inject(fault).into());
            // No name selects a swept trial, so its replay command sweeps its scenario again.
            let source = Source {
                argument: trial.source.argument.clone(),
                ..Source::new(name, scenario.to_string())
            };
            trials.extend(source.trials().map_err(io::Error::other)?);
        }
    }
    let calls = counts.values().sum();
    Ok(Sweep { trials, calls })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_of_a_step_fails_once_and_from_then_on() {
        let log = "-\tacquire-vm\t\t0\nstep 0 line 1\tmmap\t\t0\nstep 1 line 2\tmmap\t\t0\n";
        let text = "steps = [{ op = 'alloc', name = 'a', size = 1 }]";
        let trial = Source::new("t", text).trials().unwrap().remove(0);
        let sweep = variants(&trial, &count_calls(log.as_bytes()).unwrap()).unwrap();
        let names: Vec<_> = sweep.trials.iter().map(|trial| &trial.name).collect();
        let faults = ["1", "1+", "2", "2+"].map(|nth| format!("t[fault=mmap:{nth}]"));
        assert_eq!(names, faults.each_ref());
    }

    #[test]
    fn many_calls_are_sampled_from_first_to_last() {
        for count in [MOST_PER_CALL, MOST_PER_CALL + 1, 10_000] {
            let turns: Vec<u64> = turns(count).collect();
            assert_eq!(turns.len() as u64, MOST_PER_CALL);
            assert!(turns.is_sorted_by(|a, b| a < b));
            assert_eq!((turns[0], turns[turns.len() - 1]), (1, count));
        }
    }
}
