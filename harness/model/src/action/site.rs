//! A call as findings and crash reports name it.

use hsa_stress_scenario::{Call, Check};

use crate::circumstance::Circumstance;
use crate::object::Extent;
use crate::signature::{MemoryKind, Mismatch, Signature};

/// A call, and what it acts on.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    pub call: Call,
    pub memory: Option<MemoryKind>,
    /// As [`Call::with_arguments`] reads them.
    pub arguments: [u64; 2],
    /// The size of the object.
    pub bytes: u64,
    /// A circumstance that holds for findings at this call alone.
    pub under: Option<Circumstance>,
}

impl From<Call> for Site {
    fn from(call: Call) -> Self {
        Self::bare(call)
    }
}

impl Site {
    /// The signature of a finding at this call.
    pub fn signature(self, check: Check, mismatch: Mismatch) -> Signature {
        Signature {
            check,
            call: Some(self.call),
            memory: self.memory,
            mismatch,
        }
    }

    /// The same call, under a circumstance if that `holds`.
    pub fn under(self, circumstance: Circumstance, holds: bool) -> Self {
        Self {
            under: holds.then_some(circumstance).or(self.under),
            ..self
        }
    }

    #[inline]
    pub fn new(call: Call, memory: MemoryKind, arguments: [u64; 2], bytes: u64) -> Self {
        Self {
            call,
            memory: Some(memory),
            arguments,
            bytes,
            under: None,
        }
    }

    /// A call on an address range.
    #[inline]
    pub fn on(call: Call, memory: MemoryKind, extent: Extent) -> Self {
        Self::new(call, memory, extent.arguments(), extent.bytes)
    }

    /// A call that asks about one address or handle.
    pub fn at(call: Call, memory: MemoryKind, address: u64) -> Self {
        Self::new(call, memory, [address, 0], 0)
    }

    /// A call on no memory.
    pub fn bare(call: Call) -> Self {
        Self {
            call,
            memory: None,
            arguments: [0; 2],
            bytes: 0,
            under: None,
        }
    }
}
