//! What can go wrong in a call to the runtime.

use std::{io, path::PathBuf};

use crate::{DeviceType, Status, budget::Refusal, sysfs::ReadError};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the runtime, or a request that this crate would not pass on to it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library could not be opened.
    #[error("cannot load the HSA runtime {}", path.display())]
    #[non_exhaustive]
    Load {
        /// The path or name that was tried.
        path: PathBuf,
        /// The loader's reason.
        source: hsa_sys::LoadError,
    },
    /// Another copy of the runtime is already in use. Two cannot share the driver.
    #[error("this process already uses the HSA runtime {}", path.display())]
    #[non_exhaustive]
    AlreadyLoaded {
        /// The copy that is in use.
        path: PathBuf,
    },
    /// The loaded release lacks this call, or has it switched off for this driver.
    #[error("this HSA runtime does not support {call}")]
    #[non_exhaustive]
    Unsupported {
        /// The C function.
        call: &'static str,
    },
    /// The loaded release predates a flag, which it might otherwise ignore without a word.
    #[error("this HSA runtime does not support the flag {flag} of {call}")]
    #[non_exhaustive]
    UnsupportedFlag {
        /// The C function.
        call: &'static str,
        /// The flag's C name.
        flag: &'static str,
    },
    /// A call returned a status other than success.
    #[error("{call} returned {status}: {text}")]
    #[non_exhaustive]
    Call {
        /// The C function.
        call: &'static str,
        /// What it returned.
        status: Status,
        /// The runtime's own description of the status.
        text: Box<str>,
    },
    /// There is no agent of the kind needed, or the one given is of another kind.
    #[error("a {0:?} agent is needed")]
    NeedsAgent(DeviceType),
    /// The agent has no pool of the kind needed.
    #[error("the agent has no such memory pool")]
    NoPool,
    /// An agent cannot reach the memory, or has not been given the access needed.
    #[error("the agent has no access to this memory")]
    NoAccess,
    /// A range does not lie inside the memory.
    #[error("{size_bytes} bytes at offset {offset} do not fit in {limit_bytes} bytes")]
    #[non_exhaustive]
    OutOfBounds {
        /// Where the range starts.
        offset: usize,
        /// The range's size.
        size_bytes: usize,
        /// The memory's size.
        limit_bytes: usize,
    },
    /// The two sides of a copy differ in size.
    #[error("cannot copy {from_bytes} bytes into {to_bytes} bytes")]
    #[non_exhaustive]
    SizeMismatch {
        /// The destination's size.
        to_bytes: usize,
        /// The source's size.
        from_bytes: usize,
    },
    /// A size or offset is not a multiple of what it must be.
    #[error("{value} is not a multiple of {alignment}")]
    #[non_exhaustive]
    Misaligned {
        /// The size or offset.
        value: usize,
        /// What it must be a multiple of.
        alignment: usize,
    },
    /// A copy or prefetch did not finish, because the GPU faulted or reported a failure.
    #[error("the GPU failed before the transfer ended")]
    TransferFailed,
    /// Something else in the process took part of a vmem reservation: see
    /// [`Mapping::allow_cpu_access`](crate::vmem::Mapping::allow_cpu_access).
    #[error("part of the reservation was lost to another mapping")]
    ReservationLost,
    /// vmem was unmapped, but the CPU mapping that the runtime left behind could not be removed.
    /// The VRAM stays allocated until the process ends.
    #[error("the VRAM stays allocated, since its CPU mapping could not be removed")]
    MemoryKept(#[source] io::Error),
    /// The tracker has no block at this address.
    #[error("no tracked block holds {0:#x}")]
    NotTracked(usize),
    /// The tracker does not own a block that starts at this address.
    #[error("{0:#x} is not the start of a block that the tracker allocated")]
    NotOwned(usize),
    /// A block at this address would be empty, wrap around, or overlap a tracked one.
    #[error("the block at {0:#x} is empty or overlaps another")]
    Untrackable(usize),
    /// A system call failed.
    #[error("{call} failed")]
    #[non_exhaustive]
    Os {
        /// The system call.
        call: &'static str,
        /// Its error.
        source: io::Error,
    },
    /// The memory budget refused the request.
    #[error(transparent)]
    Budget(#[from] Refusal),
    /// A file of the kernel's could not be read.
    #[error(transparent)]
    Read(#[from] ReadError),
}

impl Error {
    /// The status that the runtime returned, if it was the runtime that refused.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Call { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// The C function that failed or is missing.
    pub fn call(&self) -> Option<&'static str> {
        match self {
            Self::Call { call, .. }
            | Self::Unsupported { call }
            | Self::UnsupportedFlag { call, .. } => Some(call),
            _ => None,
        }
    }

    pub(crate) fn os(call: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Os { call, source }
    }
}

/// Checks that `size_bytes` at `offset` lie inside `limit_bytes`.
pub(crate) fn check_bounds(offset: usize, size_bytes: usize, limit_bytes: usize) -> Result<()> {
    match offset.checked_add(size_bytes) {
        Some(end) if end <= limit_bytes => Ok(()),
        _ => Err(Error::OutOfBounds {
            offset,
            size_bytes,
            limit_bytes,
        }),
    }
}

pub(crate) fn check_multiple(value: usize, alignment: usize) -> Result<()> {
    match value.is_multiple_of(alignment) {
        true => Ok(()),
        false => Err(Error::Misaligned { value, alignment }),
    }
}
