//! What a runtime says of the machine: its agents and their memories, as plain data.
//!
//! A worker reads this once it has started the runtime. Everything that must not load the
//! runtime, such as deciding what to skip, works from this description.

use std::collections::BTreeSet;

use hsa_stress_scenario::{AgentKind, AgentRef, Grain, MemoryRef, Need, Via, keywords};
use serde::{Deserialize, Serialize};

use crate::release::{Contract, Identity, RocmVersion};

/// The machine, as one runtime sees it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The runtime library's version, such as 1.14.0 in ROCm 6.3.
    pub version: semver::Version,
    /// The ROCm release that the library's package names, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<RocmVersion>,
    /// The major and minor version of AMD's extensions, which ROCr reports from 6.1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<(u16, u16)>,
    /// The optional features that the runtime and driver offer.
    pub features: BTreeSet<Need>,
    /// The host's RAM.
    pub ram_bytes: u64,
    /// The host memory that the budget let a scenario take when the runtime started.
    pub host_budget_bytes: u64,
    /// The CPU and GPU agents, in the runtime's order. Other kinds are left out.
    pub agents: Vec<Agent>,
    /// Every region and pool, once each.
    pub memories: Vec<Memory>,
}

/// An index into [`Machine::agents`].
pub type AgentId = usize;

/// An index into [`Machine::memories`].
pub type MemoryId = usize;

/// A CPU or a GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Agent {
    /// How a scenario names it, such as `gpu:1`.
    pub label: AgentRef,
    /// The runtime's name for it, such as `gfx1030`.
    pub name: String,
    /// Its marketing name.
    pub product: String,
    /// Its node in the driver's topology.
    pub node: u32,
    /// Whether its memory is host RAM: a CPU, or an APU without a carve-out.
    pub uses_host_ram: bool,
    /// A GPU's free memory when the runtime started, where anything reports it.
    pub free_bytes: Option<u64>,
    /// Whether that is the driver's figure, as the runtime gives none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub free_is_drivers: bool,
    /// Its pools, in the runtime's order.
    pub pools: Vec<MemoryId>,
    /// Its regions, in the runtime's order. These include other agents' memories.
    pub regions: Vec<MemoryId>,
}

impl Agent {
    /// Whether this is a GPU.
    pub fn is_gpu(&self) -> bool {
        matches!(self.label, AgentRef::Nth(AgentKind::Gpu, _))
    }
}

keywords! {
    /// Whether an agent can be given access to a memory.
    pub enum Reach: "kind of access" {
        Never = "never",
        ByDefault = "by-default",
        OnRequest = "on-request",
    }
}

/// A region or a pool. The runtime gives both views of one memory the same handle.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// The agent that it belongs to.
    pub owner: AgentId,
    /// Its kind; none for segments that scenarios cannot name, such as scratch.
    pub grain: Option<Grain>,
    /// Its size.
    pub size_bytes: u64,
    /// Whether it can be allocated from.
    pub allocatable: bool,
    /// The largest request that it accepts.
    pub max_bytes: u64,
    /// What sizes are rounded up to.
    pub granule_bytes: u64,
    /// The alignment that it promises.
    pub alignment_bytes: u64,
    /// Each agent's access to it.
    pub reach: Vec<Reach>,
}

/// Where a step allocates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// The agent that the step named.
    pub agent: AgentId,
    /// The call that it allocates with.
    pub via: Via,
    /// The region or pool.
    pub memory: MemoryId,
}

/// Something that a scenario needs and this machine lacks.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("needs {0}")]
pub struct Unmet(pub String);

impl Machine {
    /// Says so if there are not exactly this many GPUs.
    pub fn expect_gpus(&self, expected: usize) -> Result<(), String> {
        match self.agents_of(AgentKind::Gpu).count() {
            found if found == expected => Ok(()),
            found => Err(format!(
                "expected {expected} GPUs, and the runtime sees {found}"
            )),
        }
    }

    /// Which ROCm release the runtime is.
    pub fn identity(&self) -> Identity {
        Identity::new(self.release, (self.version.major, self.version.minor))
            .with_interface(self.interface)
    }

    /// What its headers promise.
    pub fn contract(&self) -> Contract {
        Contract::of((self.version.major, self.version.minor), self.interface)
    }

    /// The agents of one kind.
    pub fn agents_of(&self, kind: AgentKind) -> impl Iterator<Item = AgentId> {
        let wanted = kind == AgentKind::Gpu;
        (0..self.agents.len()).filter(move |&id| self.agents[id].is_gpu() == wanted)
    }

    /// The `index`th agent of a kind.
    pub fn agent(&self, kind: AgentKind, index: u16) -> Result<AgentId, Unmet> {
        self.agents_of(kind).nth(index.into()).ok_or_else(|| {
            let (have, kind) = (self.agents_of(kind).count(), kind.word().to_uppercase());
            Unmet(match index {
                0 => format!("a {kind} agent, and there is none"),
                _ => format!(
                    "{} {kind}s, and the machine has {have}",
                    u32::from(index) + 1
                ),
            })
        })
    }

    /// The memories that `agent` lists for a way of allocating.
    pub fn listed(&self, agent: AgentId, via: Via) -> &[MemoryId] {
        match via {
            Via::Region => &self.agents[agent].regions,
            Via::Pool | Via::System => &self.agents[agent].pools,
        }
    }

    /// Finds a memory of `agent`: the one named, or else its usual one.
    pub fn place(
        &self,
        agent: AgentId,
        via: Via,
        wanted: Option<MemoryRef>,
    ) -> Result<Place, Unmet> {
        let listed = self.listed(agent, via);
        let own = |grain| {
            listed.iter().find(|&&id| {
                self.memories[id].owner == agent && self.memories[id].grain == Some(grain)
            })
        };
        let found = match wanted {
            Some(MemoryRef::Index(index)) => listed.get(usize::from(index)),
            Some(MemoryRef::Grain(grain)) => own(grain).or_else(|| {
                listed
                    .iter()
                    .find(|&&id| self.memories[id].grain == Some(grain))
            }),
            None if self.agents[agent].is_gpu() => own(Grain::Coarse),
            None => own(Grain::Fine).or_else(|| own(Grain::Kernarg)),
        };
        let label = self.agents[agent].label;
        match (found, wanted) {
            (Some(&memory), _) => Ok(Place { agent, via, memory }),
            (None, Some(wanted)) => Err(Unmet(format!("{via} `{wanted}` on {label}"))),
            (None, None) => Err(Unmet(format!("a {via} of {label}'s own memory"))),
        }
    }

    /// The agent that owns a memory.
    pub fn owner(&self, memory: MemoryId) -> &Agent {
        &self.agents[self.memories[memory].owner]
    }

    /// The GPU that owns a memory; none for the host's.
    #[inline]
    pub fn gpu_of(&self, memory: MemoryId) -> Option<AgentId> {
        self.owner(memory)
            .is_gpu()
            .then_some(self.memories[memory].owner)
    }

    /// The GPU whose own VRAM a memory draws on; none if it draws on host RAM, as an APU's may.
    pub fn vram_of(&self, memory: MemoryId) -> Option<AgentId> {
        self.gpu_of(memory)
            .filter(|&gpu| !self.agents[gpu].uses_host_ram)
    }

    /// The usual pool of the first agent of a kind.
    pub fn usual_pool(&self, kind: AgentKind) -> Result<Place, Unmet> {
        self.place(self.agent(kind, 0)?, Via::Pool, None)
    }

    /// Whether `agent` can ever be given access to a memory.
    pub fn can_reach(&self, agent: AgentId, memory: MemoryId) -> bool {
        self.memories[memory].reach[agent] != Reach::Never
    }

    /// A machine for tests: one CPU with 32 MiB to spare, and one GPU with 16 MiB behind a small BAR.
    pub fn example() -> Machine {
        let agent = |label, id: usize| Agent {
            label,
            name: String::new(),
            product: String::new(),
            node: id as u32,
            uses_host_ram: id == 0,
            free_bytes: (id == 1).then_some(16 << 20),
            free_is_drivers: false,
            pools: vec![id],
            regions: vec![id],
        };
        let memory = |owner, grain, reach| Memory {
            owner,
            grain: Some(grain),
            size_bytes: 16 << 20,
            allocatable: true,
            max_bytes: 16 << 20,
            granule_bytes: 4096,
            alignment_bytes: 4096,
            reach,
        };
        Machine {
            version: semver::Version::new(1, 14, 0),
            release: None,
            interface: None,
            features: BTreeSet::new(),
            ram_bytes: 64 << 20,
            host_budget_bytes: 32 << 20,
            agents: vec![agent(AgentRef::CPU, 0), agent(AgentRef::GPU, 1)],
            memories: vec![
                memory(0, Grain::Fine, vec![Reach::ByDefault, Reach::OnRequest]),
                memory(1, Grain::Coarse, vec![Reach::Never, Reach::ByDefault]),
            ],
        }
    }
}
