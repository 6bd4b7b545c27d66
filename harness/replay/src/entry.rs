//! One call of an application, whichever form of trace it came from.

use std::path::PathBuf;

use hsa_stress_scenario::op::{FreeVia, ImportVia};
use hsa_stress_scenario::{AgentRef, Grain, Permission, Status, Via};
use serde::{Deserialize, Serialize};

/// A shard stores a digest of the JSON of a trace's entries. If a field or a variant is renamed,
/// new shards no longer merge with earlier ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Its process, numbered in order of appearance.
    pub process: u32,
    /// Its thread; 0 if the trace does not say.
    pub thread: u64,
    /// Its line in the file; in JSON and SQLite, its number among the records.
    pub line: u32,
    pub call: Request,
    pub ending: Ending,
    /// The address, handle or descriptor that it made, or 0.
    pub result: u64,
    /// That of the IPC handle or the dmabuf that it made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
}

/// A line that the recorder wrote: a call's beginning, its end, or both.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub process: u32,
    pub thread: u64,
    pub call: Option<Request>,
    pub status: Option<Status>,
    #[serde(default)]
    pub result: u64,
    pub identity: Option<Identity>,
    /// Only `emulate --check` asks for it.
    pub origin: Option<Origin>,
}

/// The function that a program called, and from where.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Origin {
    pub function: String,
    /// A file, and an address in it.
    pub caller: Option<(PathBuf, u64)>,
}

/// What tells an IPC handle or a dmabuf from others, in every process.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity(String);

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Succeeded,
    /// With this status, if the trace has statuses.
    Failed(Option<Status>),
    /// The program ended inside the call.
    Never,
}

/// How a request fails for want of memory: it is above what is free, or above the pool's size.
pub const OUT_OF_MEMORY: [Status; 2] = [Status::OUT_OF_RESOURCES, Status::INVALID_ALLOCATION];

impl Ending {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed(_))
    }
}

/// An attribute of managed memory.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SvmAttribute {
    Accessible(AgentRef),
    InPlace(AgentRef),
    NoAccess(AgentRef),
    Preferred(AgentRef),
    Coarse(bool),
    ReadOnly(bool),
    ReadMostly(bool),
    HiveLocal(bool),
    GpuExec(bool),
    Granularity(u64),
}

impl SvmAttribute {
    fn agent_mut(&mut self) -> Option<&mut AgentRef> {
        match self {
            Self::Accessible(agent)
            | Self::InPlace(agent)
            | Self::NoAccess(agent)
            | Self::Preferred(agent) => Some(agent),
            _ => None,
        }
    }
}

/// A pool or a region.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PoolName {
    pub agent: AgentRef,
    /// Its kind, if the trace says.
    pub memory: Option<Grain>,
}

/// What a call asked for. Recordings store this, so a change must still read earlier ones.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    /// The runtime has started, in a recording of version 1.
    Start,
    /// The runtime has started, in a later recording.
    Init {
        /// The value of `HSA_ENABLE_IPC_MODE_LEGACY`.
        #[serde(rename = "legacy-ipc")]
        legacy_ipc: Option<u32>,
    },
    /// The runtime has stopped.
    ShutDown,
    Alloc {
        place: PoolName,
        via: Via,
        size: u64,
        flags: u32,
    },
    Free {
        address: u64,
    },
    AllowAccess {
        address: u64,
        agents: Vec<AgentRef>,
    },
    Lock {
        address: u64,
        size: u64,
        agents: Vec<AgentRef>,
        place: Option<PoolName>,
    },
    Unlock {
        address: u64,
    },
    Reserve {
        size: u64,
        align: Option<u64>,
        /// Absent from the earliest recordings.
        #[serde(default)]
        flags: u32,
    },
    Unreserve {
        address: u64,
        size: u64,
    },
    Create {
        place: PoolName,
        size: u64,
        flags: u32,
        pinned: bool,
    },
    Release {
        handle: u64,
    },
    Retain {
        address: u64,
    },
    Map {
        address: u64,
        size: u64,
        offset: u64,
        handle: u64,
    },
    Unmap {
        address: u64,
        size: u64,
    },
    SetAccess {
        address: u64,
        size: u64,
        access: Vec<(AgentRef, Permission)>,
    },
    SvmSet {
        address: u64,
        size: u64,
        attributes: Vec<SvmAttribute>,
    },
    Prefetch {
        address: u64,
        size: u64,
        agent: AgentRef,
    },
    IpcCreate {
        address: u64,
        size: u64,
    },
    IpcAttach {
        identity: Identity,
        size: u64,
        agents: Vec<AgentRef>,
    },
    /// Exports part of a block as a dmabuf.
    Export {
        address: u64,
        size: u64,
        flags: Option<u32>,
    },
    ExportHandle {
        handle: u64,
    },
    Import {
        identity: Identity,
        via: ImportVia,
        agents: Vec<AgentRef>,
    },
    /// Gives back an attached or imported block.
    Detach {
        address: u64,
        via: FreeVia,
    },
    Close {
        descriptor: u32,
    },
    /// A call with an argument that has no name, such as a pool that the runtime never listed.
    Other,
    /// A call of a function that a replay never makes.
    Unsupported {
        function: String,
        purpose: String,
    },
}

impl Request {
    /// The agents that it names.
    pub fn agents_mut(&mut self) -> Vec<&mut AgentRef> {
        match self {
            Self::Alloc { place, .. } | Self::Create { place, .. } => vec![&mut place.agent],
            // A lock's pool is replayed on the first CPU, whichever it was on.
            Self::AllowAccess { agents, .. }
            | Self::Lock { agents, .. }
            | Self::IpcAttach { agents, .. } => agents.iter_mut().collect(),
            Self::Prefetch { agent, .. } => vec![agent],
            Self::SvmSet { attributes, .. } => {
                Vec::from_iter(attributes.iter_mut().filter_map(SvmAttribute::agent_mut))
            }
            Self::SetAccess { access, .. } => access.iter_mut().map(|(agent, _)| agent).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether the call takes effect as it returns, not as it begins.
    ///
    /// One thread can be given an address while another's free of it has yet to return. Placing
    /// frees at their start and allocations at their end keeps the two in their true order.
    pub fn takes_effect_on_return(&self) -> bool {
        matches!(
            self,
            Self::Alloc { .. }
                | Self::Create { .. }
                | Self::Reserve { .. }
                | Self::Retain { .. }
                | Self::IpcAttach { .. }
                | Self::Import { .. }
                | Self::Export { .. }
                | Self::ExportHandle { .. }
        )
    }
}
