//! Checks, as data: what to look at, and what must be found there.

use std::ops::Range;

use hsa_stress_scenario::{Call, Permission};

use super::{Site, SvmAttribute, Value};
use crate::machine::{AgentId, MemoryId};
use crate::object::Extent;
use crate::pattern::Pattern;
use crate::pointer::Fact;
use crate::signature::{Flaw, MemoryKind};

/// A look at the runtime or the process, with what it must find. None makes anything fault.
#[derive(Debug, Clone, PartialEq)]
pub enum Probe<'a> {
    /// `hsa_amd_pointer_info` of an address bears out these facts.
    PointerInfo(u64, &'a [Fact<'a>]),
    /// Every page of a new block is in the process's memory map.
    Usable(Extent),
    /// Every page of part of a reservation is, so that no other mapping can land there.
    Reserved(Extent),
    /// The CPU has exactly this permission at an address.
    CpuAccess(u64, Permission),
    /// `hsa_amd_vmem_get_access` gives exactly this permission for a GPU at an address.
    GpuAccess(u64, AgentId, Permission),
    /// That call refuses an address, which the text describes. An answer has this flaw.
    Unmapped(u64, AgentId, Flaw, &'static str),
    /// A handle's properties are those that it was made with.
    Properties {
        handle: u64,
        pool: MemoryId,
        /// An imported handle may name any pool of the GPU.
        imported: bool,
        pinned: Option<bool>,
    },
    /// Managed memory has these attributes.
    Svm(Extent, &'a [SvmAttribute]),
    /// The deallocation callback with this token has run once with this address, or never.
    Callback(u64, Option<u64>),
    /// Part of a surface holds a pattern, or else has this flaw. By DMA that is known only after
    /// [`Action::Flush`](super::Action::Flush).
    Contents(Surface, Range<u64>, Pattern, Flaw),
    /// The thread's signal falls from 1 to 0.
    Completion,
    /// So does a signal that a call made.
    Signalled(u64),
    /// Such a signal stays at 1 for a moment.
    Pending(u64),
    /// This call refuses these arguments, which name what the text describes.
    Refused(Call, &'a [Value<'a>], &'static str),
    /// A descriptor is open, or is not.
    Descriptor(u64, bool),
    /// A GPU faults at an address.
    Fault(u64),
    /// The attributes of agents and memories agree with each other, and have not changed.
    Attributes,
}

/// A check that the model makes by itself, from the results of calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// An address is a multiple of a power of two.
    Aligned(u64, u64),
    /// A new range, or handle, overlaps no live one.
    Disjoint(Extent),
    /// The range or handle that starts here is live no more.
    Vacated(u64),
    /// Two handles are the same.
    SameHandle(u64, u64),
    /// The request that returned this had to be granted.
    Granted(u64),
    /// It had to be refused.
    Refused(u64),
    /// The next request may be granted only if this GPU reports at least `least_bytes` free, and
    /// refused only if it reports less than `ample_bytes`.
    FreeMemory {
        gpu: AgentId,
        least_bytes: u64,
        ample_bytes: u64,
    },
}

/// Memory, as one agent reaches it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Surface {
    pub extent: Extent,
    pub kind: MemoryKind,
    /// The GPU whose DMA engine goes there; none for the CPU.
    pub gpu: Option<AgentId>,
}

impl Surface {
    /// The addresses of part of it.
    pub fn part(self, part: &Range<u64>) -> Extent {
        self.extent.part(part)
    }

    /// The call that touches part of it, which is `by_cpu` unless a GPU does.
    pub fn site(self, part: &Range<u64>, by_cpu: Call) -> Site {
        let call = self.gpu.map_or(by_cpu, |_| Call::AsyncCopy);
        Site::on(call, self.kind, self.part(part))
    }
}
