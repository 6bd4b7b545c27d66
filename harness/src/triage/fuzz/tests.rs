//! What every generated case must be, on machines with and without each feature.

use super::*;
use crate::machine::{Agent, Memory, Reach};
use crate::scenario::{AgentRef, Grain, Need, Op, walk};

const GIB: u64 = 1 << 30;
const FEATURES: [Need; 4] = [Need::Vmem, Need::AlignedReserve, Need::Dmabuf, Need::Svm];
const HARDWARE: [Need; 2] = [Need::KernelDispatch, Need::Ipc];
const EMULATOR: [Need; 2] = [Need::Disruptive, Need::FaultInjection];

/// A CPU and a GPU with one memory each.
fn machine(features: &[Need], cpu_reach: Reach) -> Machine {
    let agent = |label, memory: usize| Agent {
        label,
        name: String::new(),
        product: String::new(),
        node: memory as u32,
        uses_host_ram: label == AgentRef::CPU,
        free_bytes: Some(8 * GIB),
        pools: vec![memory],
        regions: vec![memory],
    };
    let memory = |owner, grain, cpu_reach| Memory {
        owner,
        grain: Some(grain),
        size_bytes: 8 * GIB,
        allocatable: true,
        max_bytes: 8 * GIB,
        granule_bytes: 4096,
        alignment_bytes: 4096,
        reach: vec![cpu_reach, Reach::OnRequest],
    };
    Machine {
        version: semver::Version::new(1, 14, 0),
        release: None,
        interface: None,
        features: features.iter().copied().collect(),
        ram_bytes: 8 * GIB,
        host_budget_bytes: 4 * GIB,
        agents: vec![agent(AgentRef::CPU, 0), agent(AgentRef::GPU, 1)],
        memories: vec![
            memory(0, Grain::Fine, Reach::ByDefault),
            memory(1, Grain::Coarse, cpu_reach),
        ],
    }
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
                .is_none_or(|e| e.contains(&crate::Status::SUCCESS));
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
