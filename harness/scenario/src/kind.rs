//! The kinds of object that steps make, and how each is given back.

use crate::op::{Free, On, Start, Undo};
use crate::{Need, Op, Order, Ref, Size};

keywords! {
    /// What a name stands for.
    pub enum Kind: "kind of object" {
        View = "an imported block",
        HandleDescriptor = "an exported handle",
        BlockDescriptor = "an exported block",
        IpcHandle = "an IPC handle",
        Mapping = "a mapping",
        Handle = "a handle",
        Reservation = "a reservation",
        Pages = "a block of ordinary pages",
        Block = "a block",
    }
}

impl Kind {
    /// The operation that gives such objects back, passing `size` in place of a range's own.
    pub fn undo(self, name: Ref, order: Option<Order>, size: Option<Size>) -> Op {
        match self {
            Self::Block | Self::Pages | Self::View => Op::Free(Free {
                name,
                order,
                via: None,
            }),
            Self::Handle => Op::Release(Free {
                name,
                order,
                via: None,
            }),
            Self::Mapping => Op::Unmap(Undo { name, order, size }),
            Self::Reservation => Op::Unreserve(Undo { name, order, size }),
            Self::HandleDescriptor | Self::BlockDescriptor | Self::IpcHandle => {
                Op::Close(On { name })
            }
        }
    }

    /// When everything is given back, lower ranks go first, as they rest on the others.
    pub fn teardown_rank(self) -> u8 {
        match self {
            Self::View => 0,
            Self::HandleDescriptor | Self::BlockDescriptor | Self::IpcHandle => 1,
            Self::Mapping => 2,
            Self::Handle => 3,
            Self::Reservation | Self::Pages | Self::Block => 4,
        }
    }

    /// What a runtime must offer for such objects to exist.
    pub fn need(self) -> Option<Need> {
        match self {
            Self::Reservation | Self::Handle | Self::Mapping | Self::HandleDescriptor => {
                Some(Need::Vmem)
            }
            Self::BlockDescriptor => Some(Need::Dmabuf),
            Self::IpcHandle => Some(Need::Ipc),
            Self::Block | Self::Pages | Self::View => None,
        }
    }

    /// Whether it is a descriptor.
    pub fn is_descriptor(self) -> bool {
        matches!(self, Self::HandleDescriptor | Self::BlockDescriptor)
    }

    /// Whether such objects are the process's, not the runtime's, and so outlive a restart.
    pub fn outlives_runtime(self) -> bool {
        self == Self::Pages || self.is_descriptor()
    }

    /// Whether a process that starts in this way can name such objects of its parent's. Of blocks,
    /// it has only the host's.
    pub fn is_inherited(self, start: Start) -> bool {
        let is_memory = matches!(self, Self::Block | Self::Pages);
        self == Self::IpcHandle || self.is_descriptor() || (is_memory && start == Start::Fork)
    }

    /// How the names that a program makes up for such objects begin.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Block => "block.",
            Self::Pages => "pages.",
            Self::View => "view.",
            Self::Reservation => "range.",
            Self::Handle => "handle.",
            Self::Mapping => "mapping.",
            Self::HandleDescriptor | Self::BlockDescriptor => "fd.",
            Self::IpcHandle => "ipc.",
        }
    }
}
