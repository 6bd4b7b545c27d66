//! The search, against rules that say which scenarios fail.

use std::cell::Cell;

use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::op::Random;
use hsa_stress_scenario::{Source, Workload};

use super::*;

const MISALIGNED: &str = "alignment/hsa_amd_memory_pool_allocate/vram/misaligned";

/// Fails with a signature on the line that a rule picks.
struct Rule<F>(&'static str, F);

impl<F: Fn(&[Step]) -> Option<u32>> Runner for Rule<F> {
    fn run(&self, trial: &Trial, _: &TrialOptions) -> Result<Outcome, Unhealthy> {
        let mut outcome = Outcome::not_run(trial, 0);
        let [call, expected, actual] = Default::default();
        let finding = Finding::new(self.0.parse().unwrap(), call, expected, actual);
        let placed = self.1(&trial.scenario.steps).map(|line| Finding { line, ..finding });
        outcome.findings.extend(placed);
        Ok(outcome)
    }
}

fn shrunk(rule: &dyn Runner, text: &str) -> (Vec<String>, Rate) {
    let trial = Source::new("t", text).trials().unwrap().remove(0);
    let runs = std::iter::repeat_with(|| rule.run(&trial, &TrialOptions::default()).unwrap());
    let outcome = runs.take(9).find(|o| !o.findings.is_empty()).unwrap();
    let failure = Failure::new(&trial, &outcome, &outcome.findings[0]);
    let shrunk = shrink(rule, failure, Duration::from_secs(600)).unwrap();
    let steps = walk(&shrunk.failure.trial.scenario.steps);
    (steps.map(Step::to_string).collect(), shrunk.rate)
}

fn churn(times: u64) -> String {
    let keys = Random {
        times: Some(times),
        size: 12_345.into(),
        ..Random::default()
    };
    let steps = Workload::new(&keys, 1, 0).collect();
    let scenario = Scenario {
        steps,
        ..Scenario::default()
    };
    scenario.to_string()
}

/// The line of the step that makes the `nth` allocation.
fn nth_allocation(steps: &[Step], nth: u64) -> Option<u32> {
    let mut made = 0;
    let step = steps.iter().find(|step| {
        if let Op::Alloc(keys) = &step.op {
            made += keys.objects().unwrap();
        }
        made >= nth
    });
    step.map(|step| step.at.line)
}

#[test]
fn a_long_history_becomes_a_count() {
    let rule = Rule(MISALIGNED, |steps: &[Step]| nth_allocation(steps, 77));
    let (steps, rate) = shrunk(&rule, &churn(400));
    assert_eq!(steps.len(), 1);
    assert!(
        steps[0].ends_with(r#"size = "4 KiB", count = 77 }"#),
        "{steps:?}"
    );
    assert_eq!(rate.failed, rate.runs);
}

#[test]
fn a_failure_that_comes_and_goes_is_retried_and_rated() {
    let runs = Cell::new(0);
    let rule = Rule(MISALIGNED, |steps: &[Step]| {
        runs.set(runs.get() + 1);
        nth_allocation(steps, 1).filter(|_| runs.get() % 4 == 0)
    });
    let (steps, rate) = shrunk(&rule, &churn(40));
    assert_eq!(steps.len(), 1);
    assert_eq!(rate.to_string(), "5 of 20 runs");
}

#[test]
fn threads_faults_and_settings_go_when_they_do_not_matter() {
    let text = "env = { HSA_XNACK = 0 }
        steps = [
          { op = 'inject', call = 'mmap' },
          { op = 'parallel', threads = 8, steps = [
            { op = 'repeat', times = 9, steps = [
              { op = 'alloc', name = 'a', size = ['3 MiB', 7], count = 5, flags = 'pcie' },
              { op = 'free', name = 'a', order = 'random' },
            ] },
          ] },
        ]";
    let rule = Rule(MISALIGNED, |steps: &[Step]| {
        let alloc = walk(steps).find(|step| matches!(step.op, Op::Alloc(_)));
        alloc.map(|step| step.at.line)
    });
    let (steps, _) = shrunk(&rule, text);
    assert_eq!(steps, [r#"{ op = "alloc", name = "a", size = "4 KiB" }"#]);
}

#[test]
fn a_refusal_keeps_the_reason_for_it() {
    let text = "steps = [
          { op = 'reserve', name = 'r', size = '8 MiB' },
          { op = 'alloc', name = 'other', size = 1 },
          { op = 'create', name = 'h', size = '2 MiB' },
          { op = 'map', name = 'm', handle = 'h', at = 'r' },
          { op = 'unreserve', name = 'r', expect = 'RESOURCE_FREE' },
        ]";
    let succeeds = "status/hsa_amd_vmem_address_free/vmem/returned-SUCCESS";
    let rule = Rule(succeeds, |steps: &[Step]| {
        let last = steps.last().filter(|s| matches!(s.op, Op::Unreserve(_)));
        last.map(|step| step.at.line)
    });
    let (steps, _) = shrunk(&rule, text);
    assert_eq!(steps.len(), 4, "{steps:?}");
    assert!(steps[2].contains(r#"op = "map""#));
}
