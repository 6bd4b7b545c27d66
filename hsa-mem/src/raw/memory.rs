//! Allocating, freeing, locking, filling and copying.

use std::{ffi::c_int, ptr};

use hsa_sys as sys;

use super::{Agent, Api, Pool, Region, Signal, list, pointer};
use crate::{Permission, Result};

impl Api {
    /// `hsa_memory_allocate`
    ///
    /// # Safety
    /// `region` must be live.
    #[inline]
    pub unsafe fn memory_allocate(&self, region: Region, size: usize) -> Result<usize> {
        let mut block = ptr::null_mut();
        // SAFETY: the region is live, and the output is a local.
        unsafe { call!(self, hsa_memory_allocate(region.into(), size, &mut block)) }?;
        Ok(block as usize)
    }

    /// `hsa_memory_free`
    ///
    /// # Safety
    /// `address` must be 0 or the start of an allocation that nothing uses any more.
    #[inline]
    pub unsafe fn memory_free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller gives the allocation up.
        unsafe { call!(self, hsa_memory_free(pointer(address))) }
    }

    /// `hsa_amd_memory_pool_allocate`
    ///
    /// # Safety
    /// `pool` must be live.
    #[inline]
    pub unsafe fn pool_allocate(&self, pool: Pool, size: usize, flags: u32) -> Result<usize> {
        let mut block = ptr::null_mut();
        // SAFETY: the pool is live, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_memory_pool_allocate(pool.into(), size, flags, &mut block)
            )
        }?;
        Ok(block as usize)
    }

    /// `hsa_amd_memory_pool_free`
    ///
    /// # Safety
    /// `address` must be 0 or the start of an allocation that nothing uses any more.
    #[inline]
    pub unsafe fn pool_free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller gives the allocation up.
        unsafe { call!(self, hsa_amd_memory_pool_free(pointer(address))) }
    }

    /// `hsa_amd_agents_allow_access`: replaces the agents that can reach an allocation.
    ///
    /// # Safety
    /// The agents must be live, and no agent that loses access may be using the memory.
    #[inline]
    pub unsafe fn allow_access(&self, agents: &[Agent], address: usize) -> Result<()> {
        let (count, agents) = (agents.len() as u32, list(agents));
        // SAFETY: the list holds `count` live agents.
        unsafe {
            call!(
                self,
                hsa_amd_agents_allow_access(count, agents, ptr::null(), pointer(address))
            )
        }
    }

    /// `hsa_amd_memory_lock`: returns the address that the agents use. No agents means all.
    ///
    /// # Safety
    /// The agents must be live, and the range must stay mapped until it is unlocked.
    #[inline]
    pub unsafe fn lock(&self, host: usize, size: usize, agents: &[Agent]) -> Result<usize> {
        let (count, agents) = (agents.len() as c_int, list(agents));
        let mut device = ptr::null_mut();
        // SAFETY: the list holds `count` live agents, and the caller keeps the range mapped.
        unsafe {
            call!(
                self,
                hsa_amd_memory_lock(pointer(host), size, agents, count, &mut device)
            )
        }?;
        Ok(device as usize)
    }

    /// `hsa_amd_memory_lock_to_pool`: [`Api::lock`], with the coherence of a CPU's pool.
    ///
    /// # Safety
    /// As for [`Api::lock`], and `pool` must be live.
    #[inline]
    pub unsafe fn lock_to_pool(
        &self,
        host: usize,
        size: usize,
        agents: &[Agent],
        pool: Pool,
        flags: u32,
    ) -> Result<usize> {
        let (count, agents) = (agents.len() as c_int, list(agents));
        let (host, pool, mut device) = (pointer(host), pool.into(), ptr::null_mut());
        // SAFETY: the pool and the `count` agents are live, and the caller keeps the range mapped.
        unsafe {
            call!(
                self,
                hsa_amd_memory_lock_to_pool(host, size, agents, count, pool, flags, &mut device)
            )
        }?;
        Ok(device as usize)
    }

    /// `hsa_amd_memory_unlock`
    ///
    /// # Safety
    /// `host` must have been locked, and no agent may be using that lock.
    #[inline]
    pub unsafe fn unlock(&self, host: usize) -> Result<()> {
        // SAFETY: the caller gives the lock up.
        unsafe { call!(self, hsa_amd_memory_unlock(pointer(host))) }
    }

    /// `hsa_memory_register`
    ///
    /// # Safety
    /// The range must stay mapped until it is deregistered.
    #[inline]
    pub unsafe fn register(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: the caller keeps the range mapped.
        unsafe { call!(self, hsa_memory_register(pointer(address), size)) }
    }

    /// `hsa_memory_deregister`
    ///
    /// # Safety
    /// The range must have been registered.
    #[inline]
    pub unsafe fn deregister(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: the caller registered the range.
        unsafe { call!(self, hsa_memory_deregister(pointer(address), size)) }
    }

    /// `hsa_memory_assign_agent`
    ///
    /// # Safety
    /// `agent` must be live, and the previous owner must have finished with the memory.
    #[inline]
    pub unsafe fn assign_agent(
        &self,
        address: usize,
        agent: Agent,
        access: Permission,
    ) -> Result<()> {
        let access = sys::hsa_access_permission_t(access.0);
        // SAFETY: the agent is live, and the memory is free to change hands.
        unsafe {
            call!(
                self,
                hsa_memory_assign_agent(pointer(address), agent.into(), access)
            )
        }
    }

    /// `hsa_amd_memory_fill`: writes `value` into `words` 32-bit words.
    ///
    /// # Safety
    /// Nothing else may be using the range.
    #[inline]
    pub unsafe fn fill(&self, address: usize, value: u32, words: usize) -> Result<()> {
        // SAFETY: the caller has the range to itself.
        unsafe { call!(self, hsa_amd_memory_fill(pointer(address), value, words)) }
    }

    /// `hsa_memory_copy`
    ///
    /// # Safety
    /// - Each range must lie inside one allocation, or be ordinary host memory.
    /// - They must not overlap, and nothing else may write either or read `to`.
    /// - A GPU that takes part must have access to any host pool memory.
    #[inline]
    pub unsafe fn copy(&self, to: usize, from: usize, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(self, hsa_memory_copy(pointer(to), pointer(from), size)) }
    }

    /// `hsa_amd_memory_async_copy`: starts once every signal in `after` is 0, and then subtracts
    /// 1 from `done`. With a size of 0, `done` never changes.
    ///
    /// # Safety
    /// Until the copy ends:
    /// - the agents and signals must be live, and both agents must be able to reach both ranges;
    /// - the ranges must not overlap, and nothing else may write either or read `to`.
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "mirrors the C function")]
    pub unsafe fn async_copy(
        &self,
        to: usize,
        to_agent: Agent,
        from: usize,
        from_agent: Agent,
        size: usize,
        after: &[Signal],
        done: Signal,
    ) -> Result<()> {
        // SAFETY: the caller keeps the ranges, agents and signals valid for the whole copy.
        unsafe {
            call!(
                self,
                hsa_amd_memory_async_copy(
                    pointer(to),
                    to_agent.into(),
                    pointer(from),
                    from_agent.into(),
                    size,
                    after.len() as u32,
                    list(after),
                    done.into(),
                )
            )
        }
    }
}
