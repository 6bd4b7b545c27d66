//! A handle's memory at an address, and who may use it.

use std::{
    io, mem,
    os::fd::AsRawFd,
    ptr,
    sync::{Arc, atomic::Ordering},
};

use super::{Handle, PAGE_BYTES, host_pages, reservation::Range, serialised};
use crate::{
    Agent, Error, Memory, Permission, Pool, Result, Runtime, Slice, SliceMut, Version,
    agent::GpuSet,
    error::{check_bounds, check_multiple},
    memory::{Home, Span},
    require_descriptors,
};

/// A [`Handle`] mapped into a [`Reservation`](super::Reservation), unmapped on drop.
///
/// [`Memory`] reaches it through the handle's GPU, and fails if that has lost its access.
#[derive(Debug)]
pub struct Mapping<'rt> {
    range: Arc<Range<'rt>>,
    pool: Pool<'rt>,
    address: usize,
    /// 0 once it has been unmapped.
    size_bytes: usize,
    /// Every grant so far. Releases differ on whether an agent that is left out keeps its
    /// access, so each call repeats them all.
    grants: Vec<(Agent<'rt>, Permission)>,
    /// Whether the runtime is known to have applied `grants`.
    applied: bool,
    imported: bool,
    /// Whether the runtime mapped the buffer for the CPU unasked: see [`host_pages`].
    mapped_at_once: bool,
}

impl<'rt> Mapping<'rt> {
    pub(super) fn new(range: Arc<Range<'rt>>, offset: usize, handle: &Handle<'rt>) -> Result<Self> {
        let size_bytes = handle.size_bytes;
        check_multiple(offset, PAGE_BYTES)?;
        check_bounds(offset, size_bytes, range.size_bytes)?;
        let (address, (pool, _)) = (range.address + offset, handle.properties()?);
        {
            let _calls = serialised();
            range.check_intact()?;
            // SAFETY: the range is inside a reservation, and ROCr refuses an overlap.
            unsafe {
                handle
                    .runtime
                    .api()
                    .vmem_map(address, size_bytes, 0, handle.raw, 0)
            }?;
        }
        handle
            .runtime
            .0
            .hazards_to_stopping
            .fetch_add(1, Ordering::Relaxed);
        let mut mapping = Self {
            range,
            pool,
            address,
            size_bytes,
            grants: Vec::new(),
            applied: true,
            imported: handle.imported,
            mapped_at_once: false,
        };
        mapping.mapped_at_once = host_pages::is_mapped_at_once(address, handle.imported)?;
        mapping.set_access(pool.owner(), Permission::READ_WRITE)?;
        Ok(mapping)
    }

    /// `hsa_amd_vmem_set_access`: sets what one GPU may do. Other agents keep what they have.
    /// A GPU other than the handle's needs ROCm 6.1.
    pub fn set_access(&mut self, gpu: Agent<'rt>, permission: Permission) -> Result<()> {
        /// Earlier releases map the memory on the handle's GPU, whichever one is named.
        const PEERS_SINCE: Version = Version {
            major: 1,
            minor: 13,
            patch: 0,
        };
        gpu.require_gpu()?;
        let is_old = self
            .runtime()
            .version()?
            .is_some_and(|version| version < PEERS_SINCE);
        if is_old && gpu != self.pool.owner() {
            return Err(Error::Unsupported {
                call: "hsa_amd_vmem_set_access",
            });
        }
        self.grant(gpu, permission)
    }

    /// `hsa_amd_vmem_get_access`: what a GPU may do.
    pub fn access(&self, gpu: Agent<'_>) -> Result<Permission> {
        let handle = gpu.require_gpu()?;
        // ROCm 6.0 fails for a GPU that was never named.
        if !self.grants.iter().any(|(agent, _)| agent.raw() == handle) {
            return Ok(Permission::NONE);
        }
        let _calls = serialised();
        // SAFETY: the agent is live.
        unsafe { self.runtime().api().vmem_get_access(self.address, handle) }
    }

    /// Lets the CPU read and write it until it is unmapped. This needs a large BAR. The result is
    /// a pointer and not a slice, since other mappings may share the memory.
    ///
    /// Up to ROCm 6.4, unmapping then leaves a hole in the reservation for a moment. Should another
    /// thread map something there, the reservation is given up, with [`Error::ReservationLost`].
    pub fn allow_cpu_access(&mut self) -> Result<*mut [u8]> {
        let start = ptr::with_exposed_provenance_mut::<u8>(self.address);
        // The runtime reports success even if its `mmap` failed, which would leave the
        // reservation's own pages there. So close those first, and afterwards ask the kernel.
        if !self.has_cpu_grant() {
            // SAFETY: the pages are in the reservation, and no pointer to them has been given out.
            unsafe { libc::mprotect(start.cast(), self.size_bytes, libc::PROT_NONE) };
        }
        self.grant(self.runtime().cpu()?, Permission::READ_WRITE)?;
        let (_reader, writer) = io::pipe().map_err(Error::os("pipe"))?;
        // SAFETY: `write` fails with `EFAULT` where reading the byte would crash.
        match unsafe { libc::write(writer.as_raw_fd(), start.cast(), 1) } {
            1 => Ok(ptr::slice_from_raw_parts_mut(start, self.size_bytes)),
            _ => Err(Error::NoAccess),
        }
    }

    /// `hsa_amd_vmem_retain_alloc_handle`: a new reference to the memory.
    pub fn retain(&self) -> Result<Handle<'rt>> {
        let runtime = self.runtime();
        let _calls = serialised();
        // SAFETY: the lock keeps other vmem calls out.
        let raw = unsafe { runtime.api().vmem_retain(self.address) }?;
        Ok(Handle {
            runtime,
            raw,
            size_bytes: self.size_bytes,
            imported: self.imported,
        })
    }

    /// `hsa_amd_vmem_unmap`: unmaps it now. If that was the last use of the memory, the VRAM
    /// has gone back to the driver when this succeeds.
    pub fn unmap(mut self) -> Result<()> {
        self.release()
    }

    fn runtime(&self) -> &'rt Runtime {
        self.pool.owner().runtime()
    }

    fn has_cpu_grant(&self) -> bool {
        self.grants.iter().any(|(agent, _)| agent.is_cpu())
    }

    /// The CPU's grant must never change: ROCr would unmap its pages and then overwrite whatever
    /// another thread had mapped there in between.
    fn grant(&mut self, agent: Agent<'rt>, permission: Permission) -> Result<()> {
        agent.require_access_to(self.pool)?;
        if agent.is_gpu() && !self.grants.iter().any(|(other, _)| *other == agent) {
            // ROCr exports the buffer to a new GPU, and does not survive a failure to.
            require_descriptors()?;
        }
        let before = self.grants.clone();
        self.grants.retain(|(other, _)| *other != agent);
        self.grants.push((agent, permission));
        self.apply().inspect_err(|_| {
            self.grants = before;
            _ = self.apply();
        })
    }

    fn apply(&mut self) -> Result<()> {
        let list: Vec<_> = self
            .grants
            .iter()
            .map(|&(agent, may)| (agent.raw(), may))
            .collect();
        let _calls = serialised();
        // SAFETY: the agents are live, no copy borrows the memory, and the CPU loses nothing.
        let result = unsafe {
            self.runtime()
                .api()
                .vmem_set_access(self.address, self.size_bytes, &list)
        };
        self.applied = result.is_ok();
        result
    }

    /// The mapping, for the GPUs that have one of `permissions`.
    fn span(&self, permissions: &[Permission]) -> Span<'rt> {
        let allowed = self
            .grants
            .iter()
            .filter(|(_, may)| self.applied && permissions.contains(may));
        Span {
            address: self.address,
            size_bytes: self.size_bytes,
            home: Home::Device(self.pool.owner()),
            gpus: GpuSet::of(allowed.map(|&(agent, _)| agent)),
        }
    }

    fn release(&mut self) -> Result<()> {
        let size_bytes = mem::take(&mut self.size_bytes);
        if size_bytes == 0 {
            return Ok(());
        }
        let _calls = serialised();
        // SAFETY: `self` owns the mapping, and no copy borrows it.
        let unmapped = unsafe { self.runtime().api().vmem_unmap(self.address, size_bytes) };
        if unmapped.is_ok() {
            self.runtime()
                .0
                .hazards_to_stopping
                .fetch_sub(1, Ordering::Relaxed);
        }
        if !self.mapped_at_once && !self.has_cpu_grant() {
            return unmapped;
        }
        // A call that failed on the way may have left a hole, or may still hold the range.
        unmapped.inspect_err(|_| self.range.give_up())?;
        // SAFETY: this is the range that was just unmapped, and the lock keeps it from being reused.
        unsafe {
            self.range
                .restore(self.address, size_bytes, self.mapped_at_once)
        }
    }
}

impl Memory for Mapping<'_> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: neither the mapping nor its grants change while `self` is borrowed.
        unsafe { Slice::new(self.span(&[Permission::READ_ONLY, Permission::READ_WRITE])) }
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: as for `slice`; another mapping's writes cannot reach a Rust reference.
        unsafe { SliceMut::new(self.span(&[Permission::READ_WRITE])) }
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        self.runtime().defer(self.release());
    }
}
