//! A copy between any two kinds of memory, on any GPUs that have access, is valid and leaks nothing.

use std::collections::BTreeSet;

use hsa_stress_protocol::results::Verdict;

use crate::support::Sandbox;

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

/// The runtime makes a queue at the first copy on each route, and keeps it. The warm-up must foresee that.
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
            copiers.extend(copiers.is_empty().then_some(3));
            // The first GPU has access to shared memory too, but may have none to the other end.
            for bystander in [None, Some(0)] {
                let users = |kind| {
                    let more = bystander.filter(|_| kind != Memory::Block);
                    BTreeSet::from_iter(copiers.iter().copied().chain(more))
                };
                let file = format!("{from:?}{source}-{to:?}{target}-{}.toml", files.len());
                let scenario = format!(
                    "env = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}
                    steps = [{}, {}, {{ op = 'copy', from = 'a', to = 'b' }}]",
                    from.steps("a", source, users(from)),
                    to.steps("b", target, users(to))
                );
                sandbox.write(&file, scenario);
                files.push(file);
            }
        }
    }
    let mut run = sandbox.hsa_stress(["run", "--runtime=6.3.3", "--device=emulated:mi300x-8"]);
    let outcomes = sandbox.outcomes(run.args(&files));
    assert_eq!(outcomes.len(), files.len());
    for outcome in outcomes {
        let is_green = matches!(outcome.verdict, Verdict::Passed | Verdict::KnownFailure);
        assert!(is_green, "{outcome:?}");
    }
}
