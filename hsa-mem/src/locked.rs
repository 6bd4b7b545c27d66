//! Ordinary host memory, pinned and mapped for GPUs.

#![allow(unsafe_code, reason = "lends a buffer to ROCr")]

use std::{
    fmt,
    mem::{self, ManuallyDrop},
};

use crate::{
    Agent, DeviceType, Error, Memory, Pool, Result, Runtime, Slice, SliceMut, agent::GpuSet,
    memory::Span, raw,
};

/// A buffer that GPUs can reach at [`Memory::address`], unlocked and freed on drop.
///
/// It owns the buffer rather than borrowing it, so that forgetting the lock cannot leave freed
/// pages mapped on a GPU.
pub struct Locked<'rt> {
    runtime: &'rt Runtime,
    bytes: Vec<u8>,
    span: Span<'rt>,
}

/// A failure to lock, with the buffer handed back.
#[derive(thiserror::Error)]
#[error("cannot lock {} bytes", bytes.len())]
#[non_exhaustive]
pub struct LockError {
    /// Why.
    pub source: Error,
    /// The buffer, unchanged.
    pub bytes: Vec<u8>,
}

impl<'rt> Locked<'rt> {
    /// `hsa_amd_memory_lock`: locks a buffer for one or more GPUs, as coarse-grained memory.
    pub fn new(bytes: Vec<u8>, gpus: &[Agent<'rt>]) -> Result<Self, LockError> {
        Self::lock(bytes, gpus, None)
    }

    /// `hsa_amd_memory_lock_to_pool`: the same, with the coherence of one of a CPU's pools.
    pub fn to_pool(bytes: Vec<u8>, gpus: &[Agent<'rt>], pool: Pool<'_>) -> Result<Self, LockError> {
        Self::lock(bytes, gpus, Some(pool))
    }

    fn lock(
        mut bytes: Vec<u8>,
        gpus: &[Agent<'rt>],
        pool: Option<Pool<'_>>,
    ) -> Result<Self, LockError> {
        let plain = Span::plain(bytes.as_mut_ptr().expose_provenance(), bytes.len());
        let lock = || {
            let runtime = gpus
                .first()
                .ok_or(Error::NeedsAgent(DeviceType::GPU))?
                .runtime();
            let mut list: Vec<raw::Agent> = gpus
                .iter()
                .map(|gpu| gpu.require_gpu())
                .collect::<Result<_>>()?;
            list.sort_unstable();
            list.dedup();
            let (api, host, size) = (runtime.api(), plain.address, plain.size_bytes);
            // SAFETY: the handles are live, and the buffer is kept until it is unlocked.
            let address = unsafe {
                match pool {
                    Some(pool) => api.lock_to_pool(host, size, &list, pool.raw(), 0),
                    None => api.lock(host, size, &list),
                }
            }?;
            Ok((
                runtime,
                Span {
                    address,
                    gpus: GpuSet::of(gpus.iter().copied()),
                    ..plain
                },
            ))
        };
        match lock() {
            Ok((runtime, span)) => Ok(Self {
                runtime,
                bytes,
                span,
            }),
            Err(source) => Err(LockError { source, bytes }),
        }
    }

    /// `hsa_amd_memory_unlock`: unlocks the buffer and returns it.
    pub fn unlock(self) -> Result<Vec<u8>> {
        let mut this = ManuallyDrop::new(self);
        this.release()?;
        Ok(mem::take(&mut this.bytes))
    }

    fn release(&mut self) -> Result<()> {
        // SAFETY: `self` locked this buffer, no copy borrows it, and it is not used again.
        unsafe { self.runtime.api().unlock(self.bytes.as_ptr().addr()) }
    }
}

impl Memory for Locked<'_> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: the buffer stays locked and unwritten while `self` is borrowed.
        unsafe { Slice::new(self.span) }
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: the buffer is reached only through `self`, which is borrowed exclusively.
        unsafe { SliceMut::new(self.span) }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.runtime.defer(self.release());
    }
}

impl fmt::Debug for Locked<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Locked").field(&self.span).finish()
    }
}

impl fmt::Debug for LockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockError").field(&self.source).finish()
    }
}

impl From<LockError> for Error {
    fn from(error: LockError) -> Self {
        error.source
    }
}
