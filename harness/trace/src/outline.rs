//! A few steps that ask of a machine what a whole trace does.
//!
//! Whether a scenario is skipped, and whether it is safe on a shared GPU, is read off its steps.
//! A stream is too long for that, so its outline stands in: one allocation in each memory that it
//! uses, as large as the most that it holds there.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hsa_stress_replay::PAGE_BYTES;
use hsa_stress_scenario::op::{Alloc, Prefetch, Reserve};
use hsa_stress_scenario::{AgentRef, Grain, MemoryRef, Name, Need, Op, Sizes, Step, Via};

/// Where and how objects are allocated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MemoryKey {
    /// Whether they are vmem handles, and not blocks.
    handles: bool,
    agent: Option<AgentRef>,
    via: Option<Via>,
    grain: Option<Grain>,
}

#[derive(Debug, Default)]
struct Usage {
    live_bytes: u64,
    peak_bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Outline {
    steps: u64,
    memories: BTreeMap<MemoryKey, Usage>,
    live: HashMap<Name, (MemoryKey, u64)>,
    /// A reservation; an aligned one, if the trace has any.
    reservation: Option<Reserve>,
    /// A prefetch, for which a worker must make a signal.
    prefetch: Option<Prefetch>,
    /// What the trace needs, and the outline's steps do not show.
    pub needs: BTreeSet<Need>,
}

impl Outline {
    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn add(&mut self, step: &Step) {
        self.steps += 1;
        let row = step.op.row();
        let needs = row.needs.iter().map(|&(need, _)| need);
        let needs = needs.chain(match &step.op {
            Op::IpcCreate(_) => Some(Need::Ipc),
            Op::Export(_) => Some(Need::Dmabuf),
            _ => None,
        });
        self.needs
            .extend(needs.filter(|need| !matches!(need, Need::Vmem | Need::AlignedReserve)));
        if let Op::Prefetch(keys) = &step.op {
            self.prefetch = Some(keys.clone());
        }
        match &step.op {
            Op::Alloc(keys) | Op::Create(keys) => self.allocate(step, keys),
            Op::Free(keys) | Op::Release(keys) if step.expect.is_none() => {
                if let Some((memory, bytes)) = self.live.remove(&keys.name.name) {
                    let usage = self.memories.entry(memory).or_default();
                    usage.live_bytes = usage.live_bytes.saturating_sub(bytes);
                }
            }
            Op::Reserve(keys) if keys.align.is_some() || self.reservation.is_none() => {
                self.reservation = Some(keys.clone());
            }
            _ => {
                let gpu = row.uses_gpu.then_some(AgentRef::GPU);
                for agent in row.agents.into_iter().chain(gpu) {
                    self.require_agent(agent);
                }
            }
        }
    }

    /// Makes sure that the outline names an agent, though it may allocate nothing there.
    fn require_agent(&mut self, agent: AgentRef) {
        let usual = MemoryKey {
            handles: false,
            agent: Some(agent),
            via: None,
            grain: None,
        };
        self.memories.entry(usual).or_default();
    }

    fn allocate(&mut self, step: &Step, keys: &Alloc) {
        let memory = MemoryKey {
            handles: matches!(step.op, Op::Create(_)),
            agent: keys.agent,
            via: keys.via,
            grain: match keys.memory {
                Some(MemoryRef::Grain(grain)) => Some(grain),
                _ => None,
            },
        };
        // A request that may be refused is left to the memory budget.
        let bytes = match (&keys.size, &step.expect) {
            (Sizes::One(size), None) => size.plain().unwrap_or(0),
            _ => 0,
        };
        let bytes = bytes.div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES);
        let usage = self.memories.entry(memory).or_default();
        usage.live_bytes = usage.live_bytes.saturating_add(bytes);
        usage.peak_bytes = usage.peak_bytes.max(usage.live_bytes);
        self.live.insert(keys.name.clone(), (memory, bytes));
    }

    pub fn into_steps(self) -> Vec<Step> {
        let peak = |((memory, usage), number): ((MemoryKey, Usage), u32)| {
            let keys = Alloc {
                name: Name::numbered("peak.", number),
                size: usage.peak_bytes.into(),
                agent: memory.agent,
                via: memory.via,
                memory: memory.grain.map(MemoryRef::Grain),
                ..Alloc::default()
            };
            if memory.handles {
                Op::Create(keys)
            } else {
                Op::Alloc(keys)
            }
        };
        let peaks = self.memories.into_iter().zip(0..).map(peak);
        let all = peaks.chain(self.reservation.map(Op::Reserve));
        let prefetch = self.prefetch.into_iter().flat_map(|keys| {
            let page = Alloc {
                name: Name::numbered("managed.", 0u32),
                size: PAGE_BYTES.into(),
                via: Some(Via::System),
                ..Alloc::default()
            };
            let keys = Prefetch {
                name: page.name.all(),
                agent: keys.agent,
                ..Prefetch::default()
            };
            [Op::Alloc(page), Op::Prefetch(keys)]
        });
        all.chain(prefetch).map(Step::from).collect()
    }
}
