//! A copy between any two kinds of memory, on any GPUs that have access, is valid and leaks nothing.

use std::collections::BTreeSet;

use hsa_stress_protocol::results::Verdict;

use crate::checks::outcome;
use crate::support::Sandbox;

const ON_EIGHT_GPUS: [&str; 2] = ["--runtime=6.3.3", "--device=emulated:mi300x-8"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Memory {
    Block,
    Mapping,
    Attached,
}

impl Memory {
    /// Steps that make 4 MiB of a GPU's memory, and give `users` access.
    fn steps(self, name: &str, owner: u32, users: BTreeSet<u32>) -> String {
        let users = Vec::from_iter(users.iter().map(|gpu| format!("gpu:{gpu}")));
        let place = format!("agent = 'gpu:{owner}', size = '4 MiB'");
        match self {
            Self::Block => format!(
                "{{ op = 'alloc', name = '{name}', {place} }},
                {{ op = 'allow-access', name = '{name}', agents = {users:?} }}"
            ),
            Self::Mapping => format!(
                "{{ op = 'reserve', name = '{name}-range', size = '4 MiB' }},
                {{ op = 'create', name = '{name}-handle', {place} }},
                {{ op = 'map', name = '{name}', handle = '{name}-handle', at = '{name}-range' }},
                {{ op = 'set-access', name = '{name}', access = {{ '{}' = 'rw' }} }}",
                users.join("' = 'rw', '")
            ),
            Self::Attached => format!(
                "{{ op = 'alloc', name = '{name}-block', {place} }},
                {{ op = 'ipc-attach', name = '{name}', from = '{name}-block', agents = {users:?} }}"
            ),
        }
    }
}

/// The runtime makes a queue at the first copy on each route, and keeps it. The warm-up makes all
/// but those for a peer's attached block.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn no_copy_between_gpus_is_refused_or_has_its_queue_taken_for_a_leak() {
    let sandbox = Sandbox::new();
    let kinds = [Memory::Block, Memory::Mapping, Memory::Attached];
    let mut files = Vec::new();
    for (from, to) in kinds.into_iter().flat_map(|a| kinds.map(|b| (a, b))) {
        for [source, target] in [[0, 1], [1, 0], [1, 2], [1, 1]] {
            // The owner of a block takes part in its copy. Otherwise any GPU may copy.
            let ends = [(from, source), (to, target)].into_iter();
            let mut copiers =
                BTreeSet::from_iter(ends.filter(|it| it.0 == Memory::Block).map(|it| it.1));
            copiers.extend(copiers.is_empty().then_some(1 - source));
            // The first GPU has access to shared memory too, but may have none to the other end.
            for bystander in [None, Some(0)] {
                let users = |kind| {
                    let more = bystander.filter(|_| kind != Memory::Block);
                    BTreeSet::from_iter(copiers.iter().copied().chain(more))
                };
                let file = format!("{from:?}{source}-{to:?}{target}-{}.toml", files.len());
                let steps = [
                    from.steps("a", source, users(from)),
                    to.steps("b", target, users(to)),
                ];
                sandbox.write(&file, copy_after(&steps));
                files.push(file);
            }
        }
    }
    assert_sound(&sandbox, &files, |name| name.starts_with("Attached"));
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn the_queues_for_a_groups_earlier_members_are_no_leak() {
    let sandbox = Sandbox::new();
    let on = |kind: Memory, name, owner| kind.steps(name, owner, [0, 1].into());
    let small = "{ op = 'alloc', name = 'a', size = 4096 }".to_owned();
    let host = "{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 MiB' },
        { op = 'allow-access', name = 'a', agents = ['gpu:0', 'gpu:1'] }";
    let mut files = Vec::new();
    for (first, later) in [
        (Memory::Block, small),
        (Memory::Block, host.to_owned()),
        (Memory::Block, on(Memory::Block, "a", 1)),
        (
            Memory::Attached,
            on(Memory::Attached, "a", 1).replace("a-block", "other"),
        ),
    ] {
        let file = format!("{first:?}-{}.toml", files.len());
        let steps = [on(first, "a", 0), later, on(Memory::Block, "b", 0)];
        sandbox.write(&file, copy_after(&steps));
        files.push(file);
    }
    assert_sound(&sandbox, &files, |_| false);
}

/// A scenario that copies from `a` to `b`.
fn copy_after(steps: &[String]) -> String {
    format!(
        "env = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}
        steps = [{}, {{ op = 'copy', from = 'a', to = 'b' }}]",
        steps.join(", ")
    )
}

/// Each scenario is valid, finds nothing new, and makes every check, but for a leak check that `may_waive`.
fn assert_sound(sandbox: &Sandbox, files: &[String], may_waive: fn(&str) -> bool) {
    let mut run = sandbox.hsa_stress(["run"]);
    let outcomes = sandbox.outcomes(run.args(ON_EIGHT_GPUS).args(files));
    assert_eq!(outcomes.len(), files.len());
    for outcome in outcomes {
        let is_green = matches!(outcome.verdict, Verdict::Passed | Verdict::KnownFailure);
        let is_waived = |why: &String| may_waive(&outcome.name) && why.contains("may be the queue");
        assert!(
            is_green && outcome.not_checked.values().all(is_waived),
            "{outcome:?}"
        );
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_synchronous_copy_of_an_attached_block_needs_its_owner_to_reach_the_other_end() {
    let host = "{ op = 'alloc', name = 'b', agent = 'cpu', size = '4 MiB' },
        { op = 'allow-access', name = 'b', agents = 'gpu:0' }";
    let steps = [
        Memory::Attached.steps("a", 1, [0, 1].into()),
        host.to_owned(),
    ];
    let scenario = copy_after(&steps).replace("to = 'b'", "to = 'b', how = 'sync'");
    let outcome = outcome(&scenario, &ON_EIGHT_GPUS);
    assert_eq!(outcome.verdict, Verdict::Invalid, "{outcome:?}");
    assert!(outcome.reason.unwrap().contains("gpu:1 has no access"));
}
