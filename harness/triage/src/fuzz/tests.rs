//! What every generated case must be, on machines with and without each feature.

use hsa_stress_model::machine::Reach;
use hsa_stress_scenario::{Need, Op, walk};

use super::*;

const GIB: u64 = 1 << 30;
const FEATURES: [Need; 4] = [Need::Vmem, Need::AlignedReserve, Need::Dmabuf, Need::Svm];
const HARDWARE: [Need; 2] = [Need::KernelDispatch, Need::Ipc];
const EMULATOR: [Need; 2] = [Need::Disruptive, Need::FaultInjection];

/// A CPU and a GPU with one memory of 8 GiB each.
fn machine(features: &[Need], cpu_reach: Reach) -> Machine {
    let mut machine = Machine::example();
    machine.features.extend(features);
    (machine.ram_bytes, machine.host_budget_bytes) = (8 * GIB, 4 * GIB);
    machine.agents[1].free_bytes = Some(8 * GIB);
    for memory in &mut machine.memories {
        (memory.size_bytes, memory.max_bytes) = (8 * GIB, 8 * GIB);
    }
    machine.memories[1].reach[0] = cpu_reach;
    machine
}

/// Checks many cases, and returns the operations in them.
fn operations(machine: &Machine, offered: &[Need]) -> BTreeSet<&'static str> {
    let offered = offered.iter().copied().collect();
    let mut used = BTreeSet::new();
    for seed in 0..120 {
        let case = generate(seed, machine, &offered);
        let steps = || walk(&case.scenario.steps);
        if let Some(Err(error)) = steps()
            .next()
            .map(|_| Trial::generated("case", &case.scenario))
        {
            panic!("case {seed} is invalid: {error}");
        }
        assert_eq!(
            unmet(&case.scenario, machine, &offered),
            None,
            "case {seed}"
        );
        assert_eq!(steps().count(), case.situations.len());
        used.extend(steps().map(|step| step.op.word()));
    }
    used
}

#[test]
fn cases_are_valid_and_cover_every_operation() {
    let machine = machine(&FEATURES, Reach::OnRequest);
    let used = operations(&machine, &[HARDWARE, EMULATOR].concat());
    assert_eq!(used, Op::WORDS.iter().copied().collect());
}

#[test]
fn cases_need_nothing_that_is_not_on_offer() {
    let polite = operations(&machine(&FEATURES, Reach::Never), &HARDWARE);
    assert!(!polite.contains("fault") && !polite.contains("inject"));
    let old = operations(&machine(&[], Reach::Never), &EMULATOR);
    assert!(!old.contains("map") && old.contains("alloc"));
}

#[test]
fn without_leave_no_case_asks_for_much_memory() {
    let machine = machine(&FEATURES, Reach::OnRequest);
    for seed in 0..300 {
        let case = generate(seed, &machine, &HARDWARE.into());
        for step in walk(&case.scenario.steps) {
            let may_succeed = step
                .expect
                .as_ref()
                .is_none_or(|e| e.contains(&hsa_stress_scenario::Status::SUCCESS));
            if let (Op::Alloc(keys) | Op::Create(keys), true) = (&step.op, may_succeed) {
                let bytes = keys.size.written()[0].plain().zip(keys.objects());
                assert!(
                    bytes.is_some_and(|(each, count)| each * count <= GIB / 4),
                    "{step}"
                );
            }
        }
    }
}

#[test]
fn a_seed_gives_its_case_whatever_is_free() {
    let mut machine = machine(&FEATURES, Reach::OnRequest);
    let text = |machine: &Machine, seed| {
        let steps = generate(seed, machine, &EMULATOR.into()).scenario.steps;
        steps.iter().map(ToString::to_string).collect::<String>()
    };
    let first = text(&machine, 7);
    (machine.host_budget_bytes, machine.agents[1].free_bytes) = (GIB, Some(GIB));
    assert_eq!(text(&machine, 7), first);
    assert_ne!(text(&machine, 8), first);
}

#[test]
fn what_has_been_tried_is_less_novel() {
    let machine = machine(&FEATURES, Reach::OnRequest);
    let case = generate(1, &machine, &EMULATOR.into());
    let trial = Trial::generated("case", &case.scenario).unwrap();
    let mut coverage = Coverage::default();
    let before = coverage.novelty(&case);
    coverage.record(&case, &Outcome::not_run(&trial, 0));
    assert!(coverage.novelty(&case) < before);
}
