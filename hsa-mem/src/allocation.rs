//! A block from a pool or a region.

#![allow(unsafe_code, reason = "frees and describes memory of ROCr's")]

use std::{ffi::c_void, mem::ManuallyDrop, sync::mpsc::Sender};

use crate::{
    Agent, Memory, Pool, Result, Runtime, Slice, SliceMut,
    agent::GpuSet,
    memory::{Home, Span},
    raw::{self, Api, PointerInfo},
};

/// Which call allocated a block, and so which frees it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Via {
    Pool,
    Region,
}

impl Via {
    /// # Safety
    /// `address` must be an allocation that nothing uses any more.
    #[inline]
    pub(crate) unsafe fn free(self, api: &Api, address: usize) -> Result<()> {
        // SAFETY: the caller gives the allocation up.
        unsafe {
            match self {
                Self::Pool => api.pool_free(address),
                Self::Region => api.memory_free(address),
            }
        }
    }
}

/// Memory from a [`Pool`] or a [`Region`](crate::Region), freed on drop. [`Memory`] reads and
/// writes it.
#[derive(Debug)]
pub struct Allocation<'rt> {
    pool: Pool<'rt>,
    address: usize,
    size_bytes: usize,
    /// The GPUs given access since it was allocated.
    allowed: GpuSet,
    via: Via,
}

impl<'rt> Allocation<'rt> {
    /// # Safety
    /// The block must have just come from `pool`, and have no other owner.
    #[inline]
    pub(crate) unsafe fn new(pool: Pool<'rt>, via: Via, address: usize, size_bytes: usize) -> Self {
        Self {
            pool,
            address,
            size_bytes,
            allowed: GpuSet::NONE,
            via,
        }
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &'rt Runtime {
        self.pool.owner().runtime()
    }

    /// The pool whose memory it is.
    pub fn pool(&self) -> Pool<'rt> {
        self.pool
    }

    /// Frees it now.
    #[inline]
    pub fn free(self) -> Result<()> {
        let api = self.runtime().api();
        let (via, address) = self.into_parts();
        // SAFETY: `self` owned the block, and is gone.
        unsafe { via.free(api, address) }
    }

    /// Gives up ownership, and returns the address for other code to free.
    pub fn into_raw(self) -> usize {
        self.into_parts().1
    }

    #[inline]
    pub(crate) fn into_parts(self) -> (Via, usize) {
        let this = ManuallyDrop::new(self);
        (this.via, this.address)
    }

    /// `hsa_amd_agents_allow_access`: gives more agents access. Earlier grants stay, since the
    /// runtime cannot take them back from a small VRAM block.
    pub fn allow_access(&mut self, agents: &[Agent<'_>]) -> Result<()> {
        for agent in agents {
            agent.require_access_to(self.pool)?;
        }
        let before = self.gpus();
        let kept = self.runtime().gpus().filter(|&gpu| before.contains(gpu));
        let mut list: Vec<_> = kept.chain(agents.iter().copied()).map(Agent::raw).collect();
        list.sort_unstable();
        list.dedup();
        if !agents.is_empty() {
            // SAFETY: the agents are live, and every GPU that had access is among them.
            unsafe { self.runtime().api().allow_access(&list, self.address) }?;
        }
        self.allowed = self.allowed | GpuSet::of(agents.iter().copied());
        Ok(())
    }

    /// Gives access to every GPU that can reach its pool.
    pub fn allow_all_gpus(&mut self) -> Result<()> {
        let reaches = |gpu: &Agent<'_>| gpu.require_access_to(self.pool).is_ok();
        let gpus: Vec<_> = self.runtime().gpus().filter(reaches).collect();
        self.allow_access(&gpus)
    }

    /// `hsa_amd_pointer_info`: the runtime's record of it, and the GPUs that have it mapped.
    pub fn info(&self) -> Result<(PointerInfo, Vec<raw::Agent>)> {
        // SAFETY: the block is live, so the record cannot go while the list is copied.
        unsafe { self.runtime().api().pointer_info_with_agents(self.address) }
    }

    /// Attaches a number, which [`Runtime::pointer_info`] returns for any address inside.
    pub fn set_user_data(&mut self, data: usize) -> Result<()> {
        // SAFETY: the borrow of the runtime keeps it running.
        unsafe { self.runtime().api().set_user_data(self.address, data) }
    }

    /// Sends the block's address when it is freed, by this crate or by any other code.
    pub fn notify_on_free(&self, sender: Sender<usize>) -> Result<()> {
        // SAFETY: sending on an unbounded channel neither blocks nor touches the runtime.
        unsafe { self.on_free(move |address| _ = sender.send(address)) }
    }

    /// `hsa_amd_register_deallocation_callback`: calls `callback` with the block's address from
    /// inside the free, on whichever thread makes it. A panic there aborts the process.
    ///
    /// # Safety
    /// `callback` must not drop the last [`Runtime`], nor wait for the [ordered](crate::ordered)
    /// queue, whose thread may be the one that calls it.
    pub unsafe fn on_free<F: FnOnce(usize) + Send + 'static>(&self, callback: F) -> Result<()> {
        unsafe extern "C" fn call<F: FnOnce(usize)>(address: *mut c_void, callback: *mut c_void) {
            // SAFETY: this is the box from below, and ROCr calls each registration once.
            let callback = unsafe { Box::from_raw(callback.cast::<F>()) };
            callback(address as usize);
        }
        let callback = Box::into_raw(Box::new(callback));
        let api = self.runtime().api();
        // SAFETY: `call::<F>` takes the box back; if it was not registered, nothing else will.
        unsafe {
            api.register_deallocation_callback(self.address, call::<F>, callback.cast())
                .inspect_err(|_| drop(Box::from_raw(callback)))
        }
    }

    fn gpus(&self) -> GpuSet {
        let owner = self.pool.owner();
        match self.via {
            Via::Region if owner.is_cpu() => GpuSet::ALL,
            _ => self.allowed | owner.as_set(),
        }
    }

    pub(crate) fn span(&self) -> Span<'rt> {
        let home = match self.pool.owner() {
            owner if owner.is_cpu() => Home::Host(self.address),
            owner => Home::Device(owner),
        };
        Span {
            address: self.address,
            size_bytes: self.size_bytes,
            home,
            gpus: self.gpus(),
        }
    }
}

impl Memory for Allocation<'_> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: the block stays allocated and unwritten while `self` is borrowed.
        unsafe { Slice::new(self.span()) }
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: the block is reached only through `self`, which is borrowed exclusively.
        unsafe { SliceMut::new(self.span()) }
    }
}

impl Drop for Allocation<'_> {
    #[inline]
    fn drop(&mut self) {
        let runtime = self.runtime();
        // SAFETY: `self` owns the block, and nothing borrows it any more.
        runtime.defer(unsafe { self.via.free(runtime.api(), self.address) });
    }
}
