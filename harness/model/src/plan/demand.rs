//! What a scenario asks of a machine, read off its plan before anything runs.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Need, Scenario};

use super::Planner;
use crate::machine::{AgentId, Machine, MemoryId, Unmet};

/// What a scenario asks of a machine.
#[derive(Debug, Clone, Default)]
pub struct Demand {
    /// Each feature that it needs, and what for.
    pub needs: BTreeMap<Need, String>,
    /// The most memory that it holds at once, by the GPU that owns it. Host RAM is under `None`.
    pub peak_bytes: BTreeMap<Option<AgentId>, u64>,
    /// The GPUs that it allocates on or names.
    pub gpus: BTreeSet<AgentId>,
    /// The memories that it allocates blocks from.
    pub memories: BTreeSet<MemoryId>,
    /// The GPUs at the two ends of each of its copies; none for the host.
    pub copies: BTreeSet<[Option<AgentId>; 2]>,
    /// The most threads that it runs at once.
    pub threads: u32,
    /// The most processes that one of its steps starts.
    pub processes: u32,
    /// Whether it has copies that depend on one another.
    pub chains: bool,
    /// Whether a step needs a signal or a staging buffer.
    pub uses_dma: bool,
    /// Whether a step prefetches managed memory.
    pub prefetches: bool,
    /// Agents that it expects to reach a memory which they never can.
    pub(super) out_of_reach: Option<(AgentId, MemoryId)>,
}

/// Why a scenario cannot run on a machine with a device that offers `offered`, if it cannot.
pub fn unmet(scenario: &Scenario, machine: &Machine, offered: &BTreeSet<Need>) -> Option<Unmet> {
    let plan = Planner::new(machine).plan(&scenario.steps);
    plan.and_then(|plan| Demand::of(scenario, &plan, machine).check(machine, offered))
        .err()
}

impl Demand {
    /// Whether the scenario needs this feature.
    pub fn has(&self, need: Need) -> bool {
        self.needs.contains_key(&need)
    }

    /// Fails with the first thing that the machine or the device lacks.
    pub fn check(&self, machine: &Machine, offered: &BTreeSet<Need>) -> Result<(), Unmet> {
        let has = |need| offered.contains(&need) || machine.features.contains(&need);
        if let Some((need, why)) = self.needs.iter().find(|&(&need, _)| !has(need)) {
            return Err(lacking(*need, why));
        }
        if let Some((agent, memory)) = self.out_of_reach {
            let (from, to) = (&machine.agents[agent], machine.owner(memory).label);
            let what = if from.is_gpu() {
                "peer access"
            } else {
                "a large BAR"
            };
            return Err(Unmet(format!(
                "{what}: {} cannot reach the memory of {to}",
                from.label
            )));
        }
        for (&owner, &peak) in &self.peak_bytes {
            let (whose, free) = match owner {
                Some(gpu) => (
                    machine.agents[gpu].label.to_string(),
                    machine.agents[gpu].free_bytes,
                ),
                None => ("the host".to_owned(), Some(machine.host_budget_bytes)),
            };
            let Some(free) = free else { continue };
            let figures = format!("{} of memory on {whose}", bytes(peak));
            if peak > free && owner.is_none() {
                return Err(Unmet(format!(
                    "{figures}, and the memory budget allows {}",
                    bytes(free)
                )));
            } else if peak > free {
                let [free, short] = [free, peak - free].map(bytes);
                return Err(Unmet(format!(
                    "{figures}, which has {free} free: {short} too little"
                )));
            } else if peak > free / 4 && !has(Need::Disruptive) {
                let why = format!(
                    "it takes {figures}, over a quarter of the {} free",
                    bytes(free)
                );
                return Err(lacking(Need::Disruptive, &why));
            }
        }
        Ok(())
    }
}

fn lacking(need: Need, why: &str) -> Unmet {
    let what = match need {
        Need::Vmem => "vmem, which this runtime or driver lacks",
        Need::AlignedReserve => "aligned reservation, which this runtime lacks",
        Need::Dmabuf => "dmabuf export, which this runtime or driver lacks",
        Need::UnregisteredReserve => "reservation flags, which came with ROCm 7.0",
        Need::DmabufFlags => "dmabuf export with flags, which came with ROCm 7.0",
        Need::Svm => "managed memory (SVM), which this driver lacks",
        Need::LargeBar => "a large BAR",
        Need::SmallBar => "a small BAR",
        Need::TwoGpus => "two GPUs",
        Need::PeerAccess => "two GPUs with peer access",
        Need::DedicatedVram => "a GPU with memory of its own",
        Need::KernelDispatch => "kernel dispatch, which this device lacks",
        Need::Ipc => "IPC, which this device lacks",
        Need::FaultInjection => "fault injection, which only an emulated device has",
        Need::Disruptive => "--disruptive",
    };
    Unmet(if why.is_empty() {
        what.to_owned()
    } else {
        format!("{what}: {why}")
    })
}

#[cfg(test)]
mod tests {
    use hsa_stress_scenario::Source;

    use super::*;

    /// Why these steps are skipped on a GPU with 16 MiB free, as on hardware with no leave to disturb.
    fn reason(steps: &str) -> Option<String> {
        let trial = Source::new("case", format!("steps = [{steps}]"))
            .trials()
            .unwrap()
            .remove(0);
        unmet(&trial.scenario, &Machine::example(), &BTreeSet::new()).map(|unmet| unmet.0)
    }

    #[test]
    fn memory_adds_up_over_loops_and_threads_unless_it_is_freed() {
        let (take, free) = (
            "{ op = 'alloc', name = 'a', size = '1 MiB' }",
            "{ op = 'free', name = 'a' }",
        );
        let within = |op: &str, body: &str| reason(&format!("{{ op = {op}, steps = [{body}] }}"));
        assert_eq!(within("'repeat', times = 4", take), None);
        assert!(
            within("'repeat', times = 5", take)
                .unwrap()
                .contains("over a quarter")
        );
        assert!(
            within("'repeat', times = 17", take)
                .unwrap()
                .contains("which has 16 MiB free")
        );
        assert_eq!(
            within("'repeat', times = 99", &format!("{take}, {free}")),
            None
        );
        assert!(within("'parallel', threads = 5", &format!("{take}, {free}")).is_some());
    }

    #[test]
    fn what_disturbs_others_needs_leave() {
        for steps in [
            "{ op = 'alloc', name = 'a', size = 1, until = 'refused' }",
            "{ op = 'parallel', threads = 65, steps = [{ op = 'query' }] }",
            "{ op = 'alloc', name = 'a', size = 1, agent = 'cpu' }, { op = 'fault', name = 'a' }",
        ] {
            assert!(
                reason(steps).unwrap().starts_with("--disruptive"),
                "{steps}"
            );
        }
    }
}
