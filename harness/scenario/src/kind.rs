//! The kinds of object that steps make, and how each is given back.

use crate::op::{Free, On, Undo};
use crate::{Need, Op, Order, Ref, Size};

keywords! {
    /// What a name stands for.
    pub enum Kind: "kind of object" {
        View = "an imported block",
        HandleDescriptor = "an exported handle",
        BlockDescriptor = "an exported block",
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
            Self::Block | Self::Pages | Self::View => Op::Free(Free { name, order }),
            Self::Handle => Op::Release(Free { name, order }),
            Self::Mapping => Op::Unmap(Undo { name, order, size }),
            Self::Reservation => Op::Unreserve(Undo { name, order, size }),
            Self::HandleDescriptor | Self::BlockDescriptor => Op::Close(On { name }),
        }
    }

    /// When everything is given back, lower ranks go first, as they rest on the others.
    pub fn teardown_rank(self) -> u8 {
        match self {
            Self::View => 0,
            Self::HandleDescriptor | Self::BlockDescriptor => 1,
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
            Self::Block | Self::Pages | Self::View => None,
        }
    }

    /// Whether the vmem calls act on it. They document an error for an object that is gone.
    pub fn is_vmem(self) -> bool {
        matches!(self, Self::Reservation | Self::Handle | Self::Mapping)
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
        }
    }
}
