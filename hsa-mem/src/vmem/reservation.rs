//! Reserved addresses.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{Handle, Mapping, PAGE_BYTES, host_pages, serialised};
use crate::{Error, ReserveFlags, Result, Runtime, Status, error::check_multiple, raw::attr};

/// A range of addresses for mappings, freed once it and its mappings are dropped.
#[derive(Debug)]
pub struct Reservation<'rt>(Arc<Range<'rt>>);

#[derive(Debug)]
pub(super) struct Range<'rt> {
    runtime: &'rt Runtime,
    pub(super) address: usize,
    /// 0 once it has been freed.
    pub(super) size_bytes: usize,
    flags: ReserveFlags,
    /// Whether something else may be mapped inside. Changes only under the vmem lock.
    lost: AtomicBool,
}

impl<'rt> Reservation<'rt> {
    /// `hsa_amd_vmem_address_reserve`, of whole pages.
    ///
    /// ROCm 6.0 to 6.3 register the range with the driver as host memory, so there it counts
    /// against the host's RAM and cannot exceed it.
    pub fn new(runtime: &'rt Runtime, size_bytes: usize) -> Result<Self> {
        Self::reserve(runtime, size_bytes, None, ReserveFlags::empty())
    }

    /// [`Reservation::new`], with flags. One that the release would ignore is
    /// [`Error::UnsupportedFlag`].
    pub fn with_flags(
        runtime: &'rt Runtime,
        size_bytes: usize,
        flags: ReserveFlags,
    ) -> Result<Self> {
        Self::reserve(runtime, size_bytes, None, flags)
    }

    /// `hsa_amd_vmem_address_reserve_align`: starts at a multiple of `alignment`, a power of two
    /// of at least a page. Since ROCm 6.3.
    pub fn aligned(runtime: &'rt Runtime, size_bytes: usize, alignment: usize) -> Result<Self> {
        Self::reserve(runtime, size_bytes, Some(alignment), ReserveFlags::empty())
    }

    fn reserve(
        runtime: &'rt Runtime,
        size_bytes: usize,
        alignment: Option<usize>,
        flags: ReserveFlags,
    ) -> Result<Self> {
        const CALL: &str = "hsa_amd_vmem_address_reserve";
        /// More than any address space. The runtime's padding would overflow near `usize::MAX`.
        const TOO_LARGE: usize = 1 << 57;
        let api = runtime.api();
        runtime.require(attr::system::VMEM_SUPPORTED, CALL)?;
        if flags.contains(ReserveFlags::NO_REGISTER) {
            runtime.require_flag((1, 10), CALL, "HSA_AMD_VMEM_ADDRESS_NO_REGISTER")?;
        }
        check_multiple(size_bytes, PAGE_BYTES)?;
        if let Some(alignment) = alignment {
            let power_of_two = alignment.clamp(PAGE_BYTES, TOO_LARGE).next_power_of_two();
            if alignment != power_of_two {
                return Err(api.error(CALL, Status::INVALID_ARGUMENT));
            }
        }
        if size_bytes >= TOO_LARGE {
            return Err(api.error(CALL, Status::OUT_OF_RESOURCES));
        }
        let _calls = serialised();
        // SAFETY: the borrow keeps the runtime running.
        let address = unsafe {
            match alignment {
                Some(alignment) => {
                    api.vmem_address_reserve_align(size_bytes, 0, alignment, flags.bits())
                }
                None => api.vmem_address_reserve(size_bytes, 0, flags.bits()),
            }
        }?;
        let lost = AtomicBool::new(false);
        Ok(Self(Arc::new(Range {
            runtime,
            address,
            size_bytes,
            flags,
            lost,
        })))
    }

    /// Its first address.
    pub fn address(&self) -> usize {
        self.0.address
    }

    /// Its size.
    pub fn size_bytes(&self) -> usize {
        self.0.size_bytes
    }

    /// `hsa_amd_vmem_map`: maps all of a handle at `offset`, a multiple of a page, and lets the
    /// handle's GPU read and write it. Overlapping another mapping is `INVALID_ARGUMENT`.
    pub fn map(&self, offset: usize, handle: &Handle<'rt>) -> Result<Mapping<'rt>> {
        Mapping::new(Arc::clone(&self.0), offset, handle)
    }

    /// Frees it now, or with the last of its mappings if it has any.
    pub fn free(self) -> Result<()> {
        Arc::into_inner(self.0).map_or(Ok(()), |mut range| range.free())
    }
}

impl Range<'_> {
    pub(super) fn check_intact(&self) -> Result<()> {
        match self.lost.load(Ordering::Relaxed) {
            true => Err(Error::ReservationLost),
            false => Ok(()),
        }
    }

    /// [`host_pages::restore`]. After a failure the reservation is never used or freed again,
    /// since something else may be mapped inside it.
    ///
    /// # Safety
    /// As for that function.
    pub(super) unsafe fn restore(
        &self,
        address: usize,
        size_bytes: usize,
        mapped_at_once: bool,
    ) -> Result<()> {
        let protection = match self.flags.contains(ReserveFlags::NO_REGISTER) {
            true => libc::PROT_READ | libc::PROT_WRITE,
            false => libc::PROT_NONE,
        };
        // SAFETY: the duties are the same.
        unsafe { host_pages::restore(address..address + size_bytes, protection, mapped_at_once) }
            .inspect_err(|_| self.give_up())
    }

    /// Stops using the range, since something foreign may lie inside it.
    pub(super) fn give_up(&self) {
        self.lost.store(true, Ordering::Relaxed);
    }

    fn free(&mut self) -> Result<()> {
        let size_bytes = mem::take(&mut self.size_bytes);
        if size_bytes == 0 {
            return Ok(());
        }
        self.check_intact()?;
        let _calls = serialised();
        // SAFETY: no mapping is left, and nothing foreign lies inside.
        unsafe {
            self.runtime
                .api()
                .vmem_address_free(self.address, size_bytes)
        }
    }
}

impl Drop for Range<'_> {
    fn drop(&mut self) {
        self.runtime.defer(self.free());
    }
}
