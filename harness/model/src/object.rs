//! The things that a scenario holds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Weak};

use hsa_stress_scenario::{Kind, Permission, Via};

use serde::{Deserialize, Serialize};

use super::pattern::{Cover, Stamp};
use crate::action::SvmFlag;
use crate::backing::{Backing, Physical};
use crate::machine::{AgentId, Machine, MemoryId};
use crate::signature::MemoryKind;

/// A member of a group.
#[derive(Debug, Clone)]
pub enum Object {
    Block(Block),
    Reservation(Extent),
    Handle(Handle),
    Mapping(Box<Mapping>),
    Descriptor(Descriptor),
    IpcHandle(Box<IpcHandle>),
    Tombstone(Tombstone),
}

/// What is left of a freed object, for calls that test stale arguments.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Tombstone {
    pub extent: Extent,
    pub memory: MemoryKind,
    pub kind: Kind,
    /// Whether it was attached through IPC.
    pub was_attached: bool,
    /// This is followed only for blocks.
    pub vacated: Vacated,
}

/// When a block gave up its address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vacated {
    In(Epoch),
    /// The runtime was stopped with the block alive, and has left it mapped.
    Never,
}

impl Vacated {
    /// At a time that is not known, so possibly in the first epoch.
    pub const EARLIER: Self = Self::In(Epoch(0));
}

/// A time in which the runtime has made no buffer for its own use, or for the checks'. Such a buffer
/// may take a freed block's address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch(pub(crate) u32);

/// An address range. For a handle, `address` is its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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

    pub fn range(self) -> Range<u64> {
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

    /// The addresses at these offsets from its start.
    pub fn part(self, part: &Range<u64>) -> Self {
        Self::new(
            self.address.saturating_add(part.start),
            part.end - part.start,
        )
    }
}

impl From<Range<u64>> for Extent {
    fn from(range: Range<u64>) -> Self {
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
    pub locks: Vec<Lock>,
    /// The SVM flags that have ever been set on any of its pages.
    pub svm_flags: Vec<SvmFlag>,
    /// Whether any of them has ever been prefetched.
    pub was_prefetched: bool,
    /// Whether GPUs may only read some of it.
    pub is_read_only: bool,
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

/// A lock of a block, or of part of one.
#[derive(Debug, Clone)]
pub struct Lock {
    pub part: Range<u64>,
    /// The address at which GPUs find that part, and which of them may.
    pub alias: u64,
    pub gpus: Vec<AgentId>,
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
    /// The agents that a `set-access` has named, if only to give them no access.
    pub named: BTreeSet<AgentId>,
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

/// An `hsa_amd_ipc_memory_t`.
#[derive(Debug, Clone)]
pub struct IpcHandle {
    pub words: [u64; 4],
    /// The kind of block that it was made from.
    pub kind: MemoryKind,
    pub physical: Arc<Physical>,
    pub exporter: Weak<Backing>,
    /// Whether another process made it.
    pub is_inherited: bool,
}

impl IpcHandle {
    /// The buffer that it names, for as long as any block shows that. Its header promises no more.
    pub fn buffer(&self) -> Option<Arc<Backing>> {
        self.is_valid().then(|| self.exporter.upgrade())?
    }

    pub fn is_valid(&self) -> bool {
        self.physical.state().aliases > 0
    }
}

impl Object {
    pub fn is_live(&self) -> bool {
        !matches!(self, Self::Tombstone(..))
    }

    pub fn extent(&self) -> Extent {
        match self {
            Self::Block(Block { extent, .. })
            | Self::Reservation(extent)
            | Self::Tombstone(Tombstone { extent, .. }) => *extent,
            Self::IpcHandle(handle) => Extent::new(handle.words[0], handle.physical.bytes),
            Self::Mapping(mapping) => mapping.extent,
            Self::Handle(handle) => Extent::new(handle.value, handle.backing.bytes),
            Self::Descriptor(held) => Extent::new(held.fd, held.backing.bytes),
        }
    }

    pub fn memory_kind(&self) -> MemoryKind {
        match self {
            Self::Block(Block { kind, .. }) | Self::Tombstone(Tombstone { memory: kind, .. }) => {
                *kind
            }
            Self::Reservation(_) | Self::Handle(_) | Self::Mapping(_) => MemoryKind::Vmem,
            Self::Descriptor(_) | Self::IpcHandle(_) => MemoryKind::Shared,
        }
    }

    /// What it is, or was.
    #[inline]
    pub fn kind(&self) -> Kind {
        match self {
            Self::Block(block) if block.kind == MemoryKind::Shared => Kind::View,
            Self::Block(block) if block.kind == MemoryKind::System => Kind::Pages,
            Self::Block(_) => Kind::Block,
            Self::Reservation(_) => Kind::Reservation,
            Self::Handle(_) => Kind::Handle,
            Self::Mapping(_) => Kind::Mapping,
            Self::Descriptor(Descriptor { offset: None, .. }) => Kind::HandleDescriptor,
            Self::Descriptor(_) => Kind::BlockDescriptor,
            Self::IpcHandle(_) => Kind::IpcHandle,
            Self::Tombstone(tombstone) => tombstone.kind,
        }
    }

    /// Whether it is, or was, a block attached through IPC.
    #[inline]
    pub fn is_attached(&self) -> bool {
        match self {
            Self::Block(Block {
                extras: Some(extras),
                ..
            }) => {
                matches!(extras.import, Some(Import::Ipc(_)))
            }
            Self::Tombstone(tombstone) => tombstone.was_attached,
            _ => false,
        }
    }

    /// Whether it is an IPC handle that another process made, and so owes nothing to this runtime.
    pub fn is_inherited_handle(&self) -> bool {
        matches!(self, Self::IpcHandle(handle) if handle.is_inherited)
    }

    /// Whether it is live, and is gone once the runtime stops.
    pub fn ends_with_runtime(&self) -> bool {
        self.is_live() && !self.kind().outlives_runtime() && !self.is_inherited_handle()
    }

    /// Whether both show the same memory.
    pub fn is_alias_of(&self, other: &Self) -> bool {
        let backings = self.backing().zip(other.backing());
        std::ptr::eq(self, other)
            || backings.is_some_and(|(a, b)| Arc::ptr_eq(&a.physical, &b.physical))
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
            Self::Reservation(_) | Self::IpcHandle(_) | Self::Tombstone(..) => None,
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

    /// The GPU that owns its memory.
    pub fn gpu(&self, machine: &Machine) -> Option<AgentId> {
        machine.gpu_of(self.memory()?)
    }

    /// Whether it is a mapping or an attached block to which that GPU has no access.
    pub fn bars_owner(&self, machine: &Machine) -> bool {
        self.gpu(machine).is_some_and(|owner| match self {
            Self::Mapping(mapping) => mapping.access[owner] == Some(Permission::None),
            Self::Block(view) if self.is_attached() => {
                (view.extras().gpus.as_ref()).is_some_and(|gpus| !gpus.contains(&owner))
            }
            _ => false,
        })
    }

    /// Whether it shows a fragment whose exporter has freed it.
    pub fn is_freed_fragment(&self) -> bool {
        self.backing().is_some_and(|it| it.state().freed_fragment)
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

    #[inline(always)]
    pub fn tombstone(&self) -> Tombstone {
        Tombstone {
            extent: self.extent(),
            memory: self.memory_kind(),
            kind: self.kind(),
            was_attached: self.is_attached(),
            vacated: Vacated::EARLIER,
        }
    }

    /// Leaves a tombstone in the object's place.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let tombstone = Self::Tombstone(self.tombstone());
        std::mem::replace(self, tombstone)
    }
}

const _: () = assert!(size_of::<Object>() <= 40);
