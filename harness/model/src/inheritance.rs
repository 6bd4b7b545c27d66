//! What a process is told by the one that starts it, and tells it in return.

use hsa_stress_scenario::Via;
use serde::{Deserialize, Serialize};

use crate::action::Position;
use crate::backing::MemoryState;
use crate::machine::MemoryId;
use crate::object::{Extent, Tombstone};
use crate::pattern::Stamp;
use crate::plan::GroupId;
use crate::signature::MemoryKind;

/// One of the processes that a step starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    /// The step's line.
    pub line: u32,
    /// Its number from 0, if the step starts several.
    pub number: Option<u32>,
}

impl std::fmt::Display for ProcessId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.number {
            Some(number) => write!(f, "process {number} of line {}", self.line),
            None => write!(f, "the process of line {}", self.line),
        }
    }
}

/// All that a process needs to run a step's body.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inheritance {
    pub id: ProcessId,
    pub position: Position,
    /// Which stream of random numbers it draws from, and where the identities of its patterns start.
    pub(crate) stream: u64,
    pub(crate) first_identity: u64,
    /// Whether a call before it failed, so that its steps may lack their objects.
    pub(crate) follows_failure: bool,
    /// Whether it, or an ancestor, is one of several at once.
    pub(crate) races: bool,
    pub(crate) memories: Vec<SharedMemory>,
    pub(crate) objects: Vec<(GroupId, Inherited)>,
}

impl Inheritance {
    /// The descriptors that the process must be given, under the same numbers.
    pub fn descriptors(&self) -> impl Iterator<Item = u64> {
        self.objects.iter().filter_map(|(_, object)| match *object {
            Inherited::Descriptor { fd, .. } => Some(fd),
            _ => None,
        })
    }
}

/// Memory that both processes can reach.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SharedMemory {
    pub memory: MemoryId,
    pub bytes: u64,
    pub state: MemoryState,
}

/// An object of the parent's. `shared` is a place in [`Inheritance::memories`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Inherited {
    Descriptor {
        fd: u64,
        offset: Option<u64>,
        shared: usize,
    },
    IpcHandle {
        words: [u64; 4],
        kind: MemoryKind,
        shared: usize,
    },
    /// Host memory, of which a forked process has a copy.
    Block {
        extent: Extent,
        memory: MemoryId,
        via: Via,
        kind: MemoryKind,
        stamp: Stamp,
    },
    Gone(Tombstone),
}
