//! What every generated case must be, on machines with and without each feature.

use std::collections::HashMap;

use hsa_stress_model::machine::Reach;
use hsa_stress_model::plan::{Demand, Planner};
use hsa_stress_scenario::{Expect, Kind, Need, Op, Part, walk};

use super::*;

const GIB: u64 = 1 << 30;
const FEATURES: [Need; 4] = [Need::Vmem, Need::AlignedReserve, Need::Dmabuf, Need::Svm];
const HARDWARE: [Need; 2] = [Need::KernelDispatch, Need::Ipc];
const EMULATOR: [Need; 3] = [Need::KernelDispatch, Need::Disruptive, Need::FaultInjection];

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
    let used = operations(&machine, &[&HARDWARE[..], &EMULATOR].concat());
    assert_eq!(used, Op::WORDS.iter().copied().collect());
}

/// Many short cases of a machine that has everything.
fn many_cases() -> impl Iterator<Item = Case> {
    let newest = [Need::UnregisteredReserve, Need::DmabufFlags];
    let machine = machine(&[&FEATURES[..], &newest].concat(), Reach::OnRequest);
    let offered = HARDWARE.into_iter().chain(EMULATOR).collect();
    let seeds = (0..6000).filter(|&seed| Theme::of(seed) != Theme::Long);
    seeds.map(move |seed| generate(seed, &machine, &offered))
}

#[test]
fn cases_use_the_keys_that_choose_another_path() {
    let mut unused = Vec::from_iter(
        "copy offset, copy from-offset, copy size, copy chain, fill offset, fill size, \
         lock offset, lock size, export offset, export size, export flags, retain offset, \
         prefetch offset, prefetch size, set-access offset, set-access size, free via, import via, \
         svm-set offset, svm-set size, svm-set in-place, svm-set no-access, svm-set coarse, \
         svm-set read-only, svm-set hive-local, svm-set gpu-exec, svm-set granularity, \
         ipc-create offset, ipc-create size, ipc-attach agents, ipc-attach size, ipc-attach expect, \
         process start, process end, parallel processes, parallel start, parallel end, \
         reinit keep, reinit unload, inject at-start, reserve align, reserve flags"
            .split(", ")
            .filter_map(|pair| pair.split_once(' ')),
    );
    for case in many_cases() {
        for step in walk(&case.scenario.steps) {
            let is_used = |key| {
                let text = step.to_string();
                text.lines()
                    .take(1)
                    .any(|keys| keys.contains(&format!(" {key} = ")))
            };
            unused.retain(|&(word, key)| word != step.op.word() || !is_used(key));
        }
    }
    assert_eq!(unused, []);
}

#[test]
fn cases_pair_every_call_with_every_kind_of_object_that_is_defined() {
    let (mut wanted, mut written) = (BTreeSet::new(), BTreeSet::new());
    for case in many_cases() {
        // The kind of each group, and whether it is gone.
        let mut groups = HashMap::new();
        for step in walk(&case.scenario.steps) {
            let (word, row) = (step.op.word(), step.op.row());
            let operands = || row.operands.into_iter().flatten();
            let states = Vec::from_iter(operands().map(|it| groups[&it.objects.name]));
            written.extend(states.iter().map(|&(kind, is_gone)| (word, kind, is_gone)));
            let is_defined = !(row.trusts_operands || row.has_no_status || word == "fault");
            if is_defined && !states.is_empty() {
                let pairings = Kind::ALL
                    .iter()
                    .flat_map(|&it| [(word, it, false), (word, it, true)]);
                wanted.extend(pairings);
            }
            if let Some((name, made)) = row.result {
                let kind = made.kind(states.first().map(|it| it.0)).unwrap();
                groups.insert(name, (kind, false));
            }
            let ends = step.op.destroys() && !step.must_fail() && step.expect != Some(Expect::Any);
            for ended in operands().filter(|it| ends && it.objects.part == Part::All) {
                groups.get_mut(&ended.objects.name).unwrap().1 = true;
            }
        }
    }
    // Forgetting an IPC handle is no call.
    wanted.remove(&("close", Kind::IpcHandle, true));
    assert!(wanted.len() > 300, "only {} pairings", wanted.len());
    assert_eq!(&wanted - &written, BTreeSet::new());
}

#[test]
fn cases_need_nothing_that_is_not_on_offer() {
    let polite = operations(&machine(&FEATURES, Reach::Never), &HARDWARE);
    assert!(!polite.contains("fault") && !polite.contains("inject"));
    let old = operations(&machine(&[], Reach::Never), &EMULATOR);
    assert!(!old.contains("map") && old.contains("alloc"));
}

#[test]
fn a_case_names_three_gpus_at_most_and_each_gpu_gets_cases() {
    let mut machine = machine(&FEATURES, Reach::OnRequest);
    for id in 2..=8 {
        let (mut gpu, mut vram) = (machine.agents[1].clone(), machine.memories[1].clone());
        gpu.label = format!("gpu:{}", id - 1).parse().unwrap();
        (gpu.pools, gpu.regions, vram.owner) = (vec![id], vec![id], id);
        machine.agents.push(gpu);
        machine.memories.push(vram);
    }
    for memory in &mut machine.memories {
        memory.reach.resize(9, Reach::OnRequest);
    }
    let (offered, mut all) = (
        HARDWARE.into_iter().chain(EMULATOR).collect(),
        BTreeSet::new(),
    );
    for seed in 0..120 {
        let scenario = generate(seed, &machine, &offered).scenario;
        let plan = Planner::new(&machine).plan(&scenario.steps).unwrap();
        let gpus = Demand::of(&scenario, &plan, &machine).gpus;
        assert!(gpus.len() <= 3, "case {seed} names {gpus:?}");
        all.extend(gpus);
    }
    assert_eq!(all.len(), 8);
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
fn a_seed_can_be_given_any_theme() {
    for model in 0..100 {
        let theme = Theme::of(model);
        assert_eq!(Theme::of(theme.near(u32::MAX.into())), theme);
    }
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
