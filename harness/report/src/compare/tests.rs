use hsa_stress_model::signature::Resource;
use hsa_stress_protocol::results::{Excuse, Outcome, StepRecord, Verdict};
use hsa_stress_scenario::{Check, Status};
use hsa_stress_supervisor::Conclusion;

use super::*;
use crate::fixtures::{CRASH, LEAK, ended, outcome, run};

fn side(outcomes: impl IntoIterator<Item = Outcome>) -> Side {
    Side::new("folder".into(), run(outcomes).into()).unwrap()
}

fn change(before: Outcome, after: Outcome) -> Change {
    Comparison::new(&side([before]), &side([after])).trials[0].change
}

/// `outcome`, with a record of its `alloc`.
fn allocated(mut outcome: Outcome, status: Status, times: u64, vram: i64) -> Outcome {
    outcome.steps.push(StepRecord {
        index: 0,
        line: 2,
        op: "alloc".into(),
        statuses: [(status, times)].into(),
        cost: Some([(Resource::Vram, vram)].into()),
    });
    outcome
}

#[test]
fn findings_match_by_signature() {
    let cases: [(&[&str], &[&str], Change); 6] = [
        (&[], &[], Change::Same),
        (&[LEAK], &[LEAK], Change::Same),
        (&[], &[LEAK], Change::NewlyFailing),
        (&[LEAK], &[CRASH], Change::NewlyFailing),
        (&[LEAK], &[], Change::Fixed),
        (&[LEAK, CRASH], &[LEAK], Change::Changed),
    ];
    for (before, after, expected) in cases {
        assert_eq!(change(outcome("a", before), outcome("a", after)), expected);
    }
}

#[test]
fn an_excuse_changes_nothing() {
    let mut excused = outcome("a", &[LEAK]);
    excused.findings[0].excuse = Some(Excuse::Baseline);
    excused.judge();
    assert_eq!(
        change(outcome("a", &[]), excused.clone()),
        Change::NewlyFailing
    );
    assert_eq!(change(outcome("a", &[LEAK]), excused), Change::Same);
}

#[test]
fn what_was_not_checked_is_not_fixed() {
    let mut blind = outcome("a", &[]);
    blind.not_checked.insert(Check::Leak, "no counter".into());
    assert_eq!(change(outcome("a", &[LEAK]), blind), Change::Changed);
    assert_eq!(
        change(outcome("a", &[LEAK]), ended("a", Verdict::Skipped)),
        Change::OneSided
    );
}

#[test]
fn a_regression_says_that_the_earlier_side_did_not_look() {
    let mut blind = outcome("a", &[]);
    blind.not_checked.insert(Check::Leak, "no counter".into());
    for (before, says_so) in [(blind, true), (outcome("a", &[]), false)] {
        let (a, b) = (side([before]), side([outcome("a", &[LEAK])]));
        let text = Comparison::new(&a, &b).report(Verbosity::Bugs).text;
        assert_eq!(text.contains("where A did not check"), says_so, "{text}");
    }
}

#[test]
fn addresses_times_and_counts_are_noise() {
    let before = allocated(outcome("a", &[LEAK]), Status::SUCCESS, 10, 4096);
    let mut after = allocated(outcome("a", &[LEAK]), Status::SUCCESS, 99, 4096);
    after.findings[0].call = "free(0x7f00)".into();
    after.duration_us = 5000;
    let (a, mut b) = (side([before]), side([after]));
    b.group
        .stack
        .readings
        .insert("memory.available".into(), "1 GiB".into());
    let comparison = Comparison::new(&a, &b);
    assert_eq!(comparison.totals(), "1 the same");
    assert!(comparison.facts.is_empty());
}

#[test]
fn the_first_divergence_may_come_before_the_finding() {
    let a = side([allocated(outcome("a", &[]), Status::SUCCESS, 1, 4096)]);
    let mut b = side([allocated(
        outcome("a", &[LEAK]),
        Status::OUT_OF_RESOURCES,
        1,
        0,
    )]);
    b.group.stack.fact("kernel.release", "6.12");
    let text = text::render(&Comparison::new(&a, &b), Verbosity::Trials);
    let text = anstream::adapter::strip_str(&text).to_string();
    let expected = "
Stack
  - kernel.release
      A: (none)
      B: 6.12

New in B
  - leak-vram-memory-pool-free: A leak of VRAM shows at hsa_amd_memory_pool_free
    in 1 scenario: a

Newly failing
  - a: passed -> failed
    first diverges at line 2: { op = 'alloc', name = 'a', size = 1 },
      A: returned SUCCESS
      B: returned OUT_OF_RESOURCES
      A: VRAM moved by 4 KiB
      B: VRAM moved by 0
    and at line 3:";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn steps_are_compared_only_when_they_asked_for_the_same() {
    let costing = |vram| allocated(outcome("a", &[]), Status::SUCCESS, 1, vram);
    assert_eq!(change(costing(1), costing(2)), Change::Changed);
    let mut reseeded = costing(2);
    reseeded.seed = 9;
    assert_eq!(change(costing(1), reseeded), Change::Same);

    let (a, mut b) = (side([costing(1)]), side([costing(2)]));
    let text = b.results.runs[0].sources.values_mut().next().unwrap();
    *text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(Comparison::new(&a, &b).totals(), "1 changed");
    for text in b.results.runs[0].sources.values_mut() {
        *text = text.replace('1', "2");
    }
    assert_eq!(Comparison::new(&a, &b).totals(), "1 the same");
}

#[test]
fn a_run_that_stopped_early_is_not_free_of_regressions() {
    let a = side([outcome("a", &[]), outcome("b", &[])]);
    let conclusion = |b: Side| {
        Comparison::new(&a, &b)
            .report(Verbosity::Trials)
            .conclusion()
    };
    let with = |verdict| side([outcome("a", &[]), ended("b", verdict)]);
    assert_eq!(conclusion(with(Verdict::Skipped)), Conclusion::Clean);
    assert_eq!(conclusion(with(Verdict::NotRun)), Conclusion::CouldNotTest);
    assert_eq!(
        conclusion(side([outcome("other", &[])])),
        Conclusion::CouldNotTest
    );

    let mut half = run([outcome("a", &[])]);
    assert_eq!(conclusion(side(half.outcomes.clone())), Conclusion::Clean);
    half.shard = Some(crate::Shard { index: 1, count: 2 });
    assert_eq!(
        conclusion(Side::new("half".into(), half.into()).unwrap()),
        Conclusion::CouldNotTest
    );
}

#[test]
fn a_bug_in_many_trials_is_one_regression() {
    let names = || (0..30).map(|number| format!("trial-{number}"));
    let before = side(names().map(|name| outcome(&name, &[CRASH])));
    let after = side(names().map(|name| outcome(&name, &[LEAK])));
    let report = Comparison::new(&before, &after).report(Verbosity::Bugs);
    assert_eq!(report.regressions.0, 1);
    let lines = Vec::from_iter(report.text.lines().filter(|it| it.starts_with("  - ")));
    assert!(
        matches!(lines[..], [new, gone] if new.contains("leak-vram") && gone.contains("crash-"))
    );
    assert!(report.text.contains("in 30 scenarios"));
}

#[test]
fn another_symptom_of_one_known_failure_is_no_regression() {
    let known = |signature, id: &str| {
        let (mut outcome, (reason, link)) = (outcome("a", &[signature]), Default::default());
        let id = id.to_owned();
        outcome.findings[0].excuse = Some(Excuse::Known { id, reason, link });
        outcome
    };
    assert_eq!(
        change(known(LEAK, "race"), known(CRASH, "race")),
        Change::Same
    );
    assert_eq!(
        change(known(LEAK, "race"), known(CRASH, "other")),
        Change::NewlyFailing
    );
}
