//! A buffer that grows in place.

use super::{Handle, Mapping, Reservation};
use crate::{
    Memory, MemoryType, Pool, Result, Slice, SliceMut,
    error::check_bounds,
    memory::{Home, Span},
    raw::attr,
};

/// VRAM that grows and shrinks without moving, as an inference engine's cache does.
///
/// It reserves addresses for its greatest size, and maps memory behind them as it grows. So
/// growing copies nothing, and addresses that kernels hold stay valid.
///
/// ```no_run
/// use hsa_mem::{GrowableBuffer, Memory, Runtime};
///
/// let runtime = Runtime::new()?;
/// let mut cache = GrowableBuffer::new(runtime.gpu()?.default_pool()?, 1 << 30)?;
/// let address = cache.address();
/// cache.resize(100 << 20)?;
/// assert_eq!(cache.address(), address);
/// # Ok::<(), hsa_mem::Error>(())
/// ```
#[derive(Debug)]
pub struct GrowableBuffer<'rt> {
    pool: Pool<'rt>,
    reservation: Reservation<'rt>,
    /// End to end, from the start of the reservation.
    mappings: Vec<Mapping<'rt>>,
    granule_bytes: usize,
    size_bytes: usize,
    max_bytes: usize,
}

impl<'rt> GrowableBuffer<'rt> {
    /// An empty buffer on one of a GPU's pools, which can grow to `max_bytes`. See
    /// [`Reservation::new`] for what a large limit costs.
    pub fn new(pool: Pool<'rt>, max_bytes: usize) -> Result<Self> {
        let runtime = pool.owner().runtime();
        runtime.require(attr::system::VMEM_SUPPORTED, "hsa_amd_vmem_address_reserve")?;
        pool.owner().require_gpu()?;
        let granule_bytes = pool
            .get(attr::pool::ALLOC_REC_GRANULE)?
            .max(super::PAGE_BYTES);
        let reserved_bytes = max_bytes
            .min(isize::MAX as usize)
            .next_multiple_of(granule_bytes);
        let reservation = Reservation::new(runtime, reserved_bytes)?;
        Ok(Self {
            pool,
            reservation,
            mappings: Vec::new(),
            granule_bytes,
            size_bytes: 0,
            max_bytes,
        })
    }

    /// The size that it can grow to.
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// The VRAM that it holds, in multiples of the pool's recommended granule.
    pub fn mapped_bytes(&self) -> usize {
        let end =
            |last: &Mapping<'_>| last.address() + last.size_bytes() - self.reservation.address();
        self.mappings.last().map_or(0, end)
    }

    /// Changes its size, keeping its address and contents. New bytes are arbitrary, and a failure
    /// to grow changes nothing.
    ///
    /// Each growth past [`GrowableBuffer::mapped_bytes`] adds one block of VRAM. Shrinking gives
    /// back the blocks that lie wholly past the new end.
    pub fn resize(&mut self, size_bytes: usize) -> Result<()> {
        check_bounds(0, size_bytes, self.max_bytes)?;
        let mapped_bytes = self.mapped_bytes();
        if size_bytes > mapped_bytes {
            let missing_bytes = size_bytes.next_multiple_of(self.granule_bytes) - mapped_bytes;
            let handle = Handle::new(self.pool, missing_bytes, MemoryType::NONE)?;
            self.mappings
                .push(self.reservation.map(mapped_bytes, &handle)?);
        }
        self.size_bytes = size_bytes;
        let end = self.reservation.address() + size_bytes;
        while let Some(mapping) = self.mappings.pop_if(|last| last.address() >= end) {
            mapping.unmap()?;
        }
        Ok(())
    }

    /// Grows it by `bytes`, written at its end.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let offset = self.size_bytes;
        self.resize(offset + bytes.len())?;
        self.write_at(offset, bytes)
            .inspect_err(|_| self.size_bytes = offset)
    }

    fn span(&self) -> Span<'rt> {
        let gpu = self.pool.owner();
        Span {
            address: self.reservation.address(),
            size_bytes: self.size_bytes,
            home: Home::Device(gpu),
            gpus: gpu.as_set(),
        }
    }
}

impl Memory for GrowableBuffer<'_> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: the mappings cover the span, and cannot change while `self` is borrowed.
        unsafe { Slice::new(self.span()) }
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: as for `slice`, and each mapping lets its GPU write.
        unsafe { SliceMut::new(self.span()) }
    }
}
