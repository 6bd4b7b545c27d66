//! The things that a scenario holds.

use std::sync::{Arc, LazyLock, Mutex};

use hsa_stress_scenario::{Kind, Permission, Via};

use super::allowance::Cost;
use super::pattern::{Cover, Stamp};
use crate::machine::{AgentId, MemoryId};
use crate::signature::MemoryKind;

/// A member of a group.
#[derive(Debug, Clone)]
pub enum Object {
    Block(Block),
    Reservation(Extent),
    Handle(Handle),
    Mapping(Box<Mapping>),
    Descriptor(Descriptor),
    /// What is left of a freed object, for calls that test stale arguments.
    Tombstone(Extent, MemoryKind),
}

/// An address range. For a handle, `address` is its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub bytes: u64,
}

impl Extent {
    pub const fn new(address: u64, bytes: u64) -> Self {
        Self { address, bytes }
    }

    pub fn end(self) -> u64 {
        self.address.saturating_add(self.bytes)
    }

    pub fn range(self) -> std::ops::Range<u64> {
        self.address..self.end()
    }

    /// The range as a call's two arguments.
    pub fn arguments(self) -> [u64; 2] {
        [self.address, self.bytes]
    }

    /// The range that starts at the same address and has this many bytes.
    pub fn resized(self, bytes: u64) -> Self {
        Self { bytes, ..self }
    }
}

impl From<std::ops::Range<u64>> for Extent {
    fn from(range: std::ops::Range<u64>) -> Self {
        Self::new(range.start, range.end - range.start)
    }
}

/// A live reservation.
#[derive(Debug, Clone, Copy)]
pub struct Reservation {
    pub extent: Extent,
    /// Whether the driver was told of it. If not, it is ordinary memory that the CPU can use.
    pub registered: bool,
}

/// Memory from a region, a pool, the system or an import. There may be millions, so all that
/// most blocks lack is in [`Extras`].
#[derive(Debug, Clone)]
pub struct Block {
    pub extent: Extent,
    pub identity: u64,
    pub extras: Option<Box<Extras>>,
    pub memory: u16,
    pub via: Via,
    pub kind: MemoryKind,
    pub cover: Cover,
    /// Whether it is in the ledger.
    pub listed: bool,
    /// False if it overlaps another or cannot be reached. Such a block is only ever freed.
    pub sound: bool,
}

/// What has been done to a block besides allocating it.
#[derive(Debug, Clone, Default)]
pub struct Extras {
    /// The GPUs that have it mapped, once that is no longer what allocation gave.
    pub gpus: Option<Vec<AgentId>>,
    /// Whether other GPUs may have it mapped too.
    pub maybe_others: bool,
    /// Each lock, as the address that GPUs must use and which of them may.
    pub locks: Vec<(u64, Vec<AgentId>)>,
    pub userdata: u64,
    /// Whether it was allocated with flags, which can change its grain.
    pub flagged: bool,
    /// The token of its deallocation callback, and whether that is registered.
    pub callback: Option<(u64, bool)>,
    /// Its memory, once another object shares it.
    pub backing: Option<Arc<Backing>>,
    /// For an import: how to give it back.
    pub import: Option<Import>,
}

/// How an imported block was made, with the address that the runtime returned.
#[derive(Debug, Clone, Copy)]
pub enum Import {
    Interop(u64),
    Ipc(u64),
}

impl Block {
    /// A block that holds no pattern yet.
    #[inline(always)]
    pub fn new(extent: Extent, memory: MemoryId, via: Via, kind: MemoryKind) -> Self {
        Self {
            extent,
            identity: 0,
            extras: None,
            memory: memory as u16,
            via,
            kind,
            cover: Cover::Nothing,
            listed: false,
            sound: true,
        }
    }

    pub fn extras(&self) -> &Extras {
        static NONE: LazyLock<Extras> = LazyLock::new(Extras::default);
        self.extras.as_deref().unwrap_or_else(|| &NONE)
    }

    pub fn memory(&self) -> MemoryId {
        self.memory.into()
    }

    pub fn extras_mut(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn backing(&self) -> Option<&Arc<Backing>> {
        self.extras.as_ref()?.backing.as_ref()
    }

    pub fn stamp(&self) -> Stamp {
        let own = Stamp {
            identity: self.identity,
            cover: self.cover,
            len: self.extent.bytes,
        };
        self.backing().map_or(own, |backing| backing.state().stamp)
    }
}

/// Physical memory that several objects can refer to. It is due back when the last has gone.
#[derive(Debug)]
pub struct Backing {
    pub memory: MemoryId,
    pub bytes: u64,
    state: Mutex<BackingState>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct BackingState {
    pub stamp: Stamp,
    pub cost: Cost,
    /// Whether it may now belong to something else, so that it must not be touched.
    pub forfeit: bool,
    /// Whether a descriptor of it has been imported.
    pub imported: bool,
    /// Whether it has been mapped into a reservation.
    pub was_mapped: bool,
    /// How many blocks and mappings show it.
    pub aliases: u32,
}

impl Backing {
    pub fn new(memory: MemoryId, bytes: u64, stamp: Stamp, cost: Cost) -> Arc<Self> {
        let state = Mutex::new(BackingState {
            stamp,
            cost,
            ..BackingState::default()
        });
        Arc::new(Self {
            memory,
            bytes,
            state,
        })
    }

    pub fn state(&self) -> std::sync::MutexGuard<'_, BackingState> {
        crate::lock(&self.state)
    }
}

/// One reference to a vmem handle.
#[derive(Debug, Clone)]
pub struct Handle {
    pub value: u64,
    pub backing: Arc<Backing>,
    /// The type that it was created with; none for an import or a retained reference.
    pub pinned: Option<bool>,
}

/// A handle mapped into a reservation.
#[derive(Debug, Clone)]
pub struct Mapping {
    pub extent: Extent,
    pub handle: u64,
    pub backing: Arc<Backing>,
    /// Each agent's permission; none once the model has lost track of it.
    pub access: Vec<Option<Permission>>,
    /// Whether a CPU has been given a permission, so that the process's own mapping has changed.
    pub seen_by_cpu: bool,
    /// Whether it may have, since a call that failed part of the way named a CPU too.
    pub maybe_seen_by_cpu: bool,
}

/// An exported descriptor.
#[derive(Debug, Clone)]
pub struct Descriptor {
    pub fd: u64,
    pub backing: Arc<Backing>,
    /// For a block: where it starts in the exported buffer. None for a handle.
    pub offset: Option<u64>,
}

impl Object {
    pub fn is_live(&self) -> bool {
        !matches!(self, Self::Tombstone(..))
    }

    pub fn extent(&self) -> Extent {
        match self {
            Self::Block(Block { extent, .. })
            | Self::Reservation(extent)
            | Self::Tombstone(extent, _) => *extent,
            Self::Mapping(mapping) => mapping.extent,
            Self::Handle(handle) => Extent::new(handle.value, handle.backing.bytes),
            Self::Descriptor(held) => Extent::new(held.fd, held.backing.bytes),
        }
    }

    pub fn memory_kind(&self) -> MemoryKind {
        match self {
            Self::Block(Block { kind, .. }) | Self::Tombstone(_, kind) => *kind,
            Self::Reservation(_) | Self::Handle(_) | Self::Mapping(_) => MemoryKind::Vmem,
            Self::Descriptor(_) => MemoryKind::Shared,
        }
    }

    /// Its kind, while it is live.
    pub fn kind(&self) -> Option<Kind> {
        Some(match self {
            Self::Block(block) if block.kind == MemoryKind::Shared => Kind::View,
            Self::Block(block) if block.kind == MemoryKind::System => Kind::Pages,
            Self::Block(_) => Kind::Block,
            Self::Reservation(_) => Kind::Reservation,
            Self::Handle(_) => Kind::Handle,
            Self::Mapping(_) => Kind::Mapping,
            Self::Descriptor(Descriptor { offset: None, .. }) => Kind::HandleDescriptor,
            Self::Descriptor(_) => Kind::BlockDescriptor,
            Self::Tombstone(..) => return None,
        })
    }

    /// Whether another block or mapping shows the same memory.
    pub fn has_alias(&self) -> bool {
        self.backing()
            .is_some_and(|backing| backing.state().aliases > 1)
    }

    /// Whether its memory may now belong to something else.
    pub fn is_forfeit(&self) -> bool {
        self.backing()
            .is_some_and(|backing| backing.state().forfeit)
    }

    /// The memory behind it.
    pub fn memory(&self) -> Option<MemoryId> {
        match self {
            Self::Block(block) => Some(block.memory()),
            _ => self.backing().map(|backing| backing.memory),
        }
    }

    /// Its memory, where other objects may share that.
    pub fn backing(&self) -> Option<&Arc<Backing>> {
        match self {
            Self::Block(block) => block.backing(),
            Self::Mapping(mapping) => Some(&mapping.backing),
            Self::Handle(Handle { backing, .. }) | Self::Descriptor(Descriptor { backing, .. }) => {
                Some(backing)
            }
            Self::Reservation(_) | Self::Tombstone(..) => None,
        }
    }

    /// What was last written to its memory.
    pub fn stamp(&self) -> Stamp {
        match self {
            Self::Block(block) => block.stamp(),
            _ => self
                .backing()
                .map(|backing| backing.state().stamp)
                .unwrap_or_default(),
        }
    }

    /// Whether the model is unsure who can reach it, through no fault of the scenario's.
    pub fn is_doubtful(&self) -> bool {
        match self {
            _ if self.is_forfeit() => true,
            Self::Block(block) => !block.sound || block.extras().maybe_others,
            Self::Mapping(mapping) => mapping.access.contains(&None),
            _ => false,
        }
    }

    /// Leaves a tombstone in the object's place.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let tombstone = Self::Tombstone(self.extent(), self.memory_kind());
        std::mem::replace(self, tombstone)
    }
}

const _: () = assert!(size_of::<Object>() <= 40);
