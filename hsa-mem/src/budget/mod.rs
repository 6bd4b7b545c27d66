//! A guard against running the host out of memory.
//!
//! Memory that is pinned for a GPU cannot be swapped or reclaimed, and the runtime will hand out
//! nearly all of it. A [`Budget`] refuses a request that would not leave a reserve.

mod allocate;
mod host;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

pub(crate) use allocate::allocate;
pub use host::HostMemory;

use crate::sysfs::ReadError;

/// Why a request does not fit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// It would not leave the reserve.
    #[error(
        "{} of host memory was asked for, but {host} and {} must stay in reserve",
        Mib(*requested_bytes),
        Mib(*reserve_bytes)
    )]
    #[non_exhaustive]
    TooLarge {
        /// What was asked for.
        requested_bytes: u64,
        /// What had to be left.
        reserve_bytes: u64,
        /// What there was.
        host: HostMemory,
    },
    /// Nothing is granted without figures to go by.
    #[error("{} of host memory was asked for, but what is usable is unknown", Mib(*requested_bytes))]
    #[non_exhaustive]
    Unreadable {
        /// What was asked for.
        requested_bytes: u64,
        /// The file that could not be read.
        source: ReadError,
    },
}

/// Admits requests for host memory that leave a reserve of what is usable.
#[derive(Debug)]
pub struct Budget {
    reserve_bytes: u64,
    /// The live GTT memory that was allocated through this budget.
    gtt_bytes: Arc<AtomicU64>,
    /// Held from a check until its allocation, so that two threads cannot take the same room.
    admission: Mutex<()>,
}

impl Default for Budget {
    fn default() -> Self {
        Self::with_reserve(Self::DEFAULT_RESERVE_BYTES)
    }
}

impl Budget {
    /// 2 GiB.
    pub const DEFAULT_RESERVE_BYTES: u64 = 2 << 30;

    /// A budget that leaves `reserve_bytes`.
    pub fn with_reserve(reserve_bytes: u64) -> Self {
        Self {
            reserve_bytes,
            gtt_bytes: Arc::default(),
            admission: Mutex::default(),
        }
    }

    /// What every request must leave.
    pub fn reserve_bytes(&self) -> u64 {
        self.reserve_bytes
    }

    /// The live memory that was allocated through this budget on GPUs whose memory is host RAM.
    pub fn gtt_bytes(&self) -> u64 {
        self.gtt_bytes.load(Ordering::Relaxed)
    }

    /// The host's figures now, with this budget's GTT allocations charged to the cgroup.
    pub fn host(&self) -> Result<HostMemory, ReadError> {
        Ok(HostMemory::read()?.holding_gtt(self.gtt_bytes()))
    }

    /// Whether a request fits now.
    pub fn check(&self, requested_bytes: u64) -> Result<(), Refusal> {
        self.judge(self.host(), requested_bytes)
    }

    /// Whether a request fits in figures that were read earlier.
    pub fn check_against(&self, host: HostMemory, requested_bytes: u64) -> Result<(), Refusal> {
        let reserve_bytes = self.reserve_bytes;
        match host.usable_bytes().checked_sub(requested_bytes) {
            Some(left) if left >= reserve_bytes => Ok(()),
            _ => Err(Refusal::TooLarge {
                requested_bytes,
                reserve_bytes,
                host,
            }),
        }
    }

    fn judge(
        &self,
        host: Result<HostMemory, ReadError>,
        requested_bytes: u64,
    ) -> Result<(), Refusal> {
        let host = host.map_err(|source| Refusal::Unreadable {
            requested_bytes,
            source,
        })?;
        self.check_against(host, requested_bytes)
    }
}

/// A byte count for a message: in MiB, unless it is less than one.
struct Mib(u64);

impl fmt::Display for Mib {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 >> 20 {
            0 => write!(f, "{} bytes", self.0),
            mib => write!(f, "{mib} MiB"),
        }
    }
}
