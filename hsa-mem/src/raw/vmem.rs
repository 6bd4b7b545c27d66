//! Virtual memory: addresses and physical memory, managed apart. Since ROCm 6.0.

use std::{os::fd::RawFd, ptr};

use hsa_sys as sys;

use super::{Agent, Api, Pool, VmemHandle, pointer};
use crate::{MemoryType, Permission, Result};

impl Api {
    /// `hsa_amd_vmem_address_reserve`. `hint` is the address wished for, or 0, and `flags` is the
    /// bits of a [`ReserveFlags`](crate::ReserveFlags).
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn vmem_address_reserve(
        &self,
        size: usize,
        hint: usize,
        flags: u64,
    ) -> Result<usize> {
        let mut start = ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_address_reserve(&mut start, size, hint as u64, flags)
            )
        }?;
        Ok(start as usize)
    }

    /// `hsa_amd_vmem_address_reserve_align`. Since ROCm 6.3.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn vmem_address_reserve_align(
        &self,
        size: usize,
        hint: usize,
        alignment: usize,
        flags: u64,
    ) -> Result<usize> {
        let (mut start, hint, alignment) = (ptr::null_mut(), hint as u64, alignment as u64);
        // SAFETY: the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_address_reserve_align(&mut start, size, hint, alignment, flags)
            )
        }?;
        Ok(start as usize)
    }

    /// `hsa_amd_vmem_address_free`
    ///
    /// # Safety
    /// Nothing may use the reservation again, and nothing else may have been mapped into it.
    #[inline]
    pub unsafe fn vmem_address_free(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: the caller gives the range up.
        unsafe { call!(self, hsa_amd_vmem_address_free(pointer(address), size)) }
    }

    /// `hsa_amd_vmem_handle_create`
    ///
    /// # Safety
    /// `pool` must be live.
    #[inline]
    pub unsafe fn vmem_handle_create(
        &self,
        pool: Pool,
        size: usize,
        memory_type: MemoryType,
        flags: u64,
    ) -> Result<VmemHandle> {
        let memory_type = sys::hsa_amd_memory_type_t(memory_type.0);
        let mut handle = Default::default();
        // SAFETY: the pool is live, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_handle_create(pool.into(), size, memory_type, flags, &mut handle)
            )
        }?;
        Ok(handle.into())
    }

    /// `hsa_amd_vmem_handle_release`
    ///
    /// # Safety
    /// The reference that this drops must be the caller's own.
    #[inline]
    pub unsafe fn vmem_handle_release(&self, handle: VmemHandle) -> Result<()> {
        // SAFETY: the caller gives its reference up.
        unsafe { call!(self, hsa_amd_vmem_handle_release(handle.into())) }
    }

    /// `hsa_amd_vmem_map`. ROCr ignores `offset` and `flags`.
    ///
    /// # Safety
    /// The range must be in a reservation of the caller's own.
    #[inline]
    pub unsafe fn vmem_map(
        &self,
        address: usize,
        size: usize,
        offset: usize,
        handle: VmemHandle,
        flags: u64,
    ) -> Result<()> {
        // SAFETY: the range is the caller's to fill.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_map(pointer(address), size, offset, handle.into(), flags)
            )
        }
    }

    /// `hsa_amd_vmem_unmap`
    ///
    /// # Safety
    /// Nothing may be using the mapping.
    #[inline]
    pub unsafe fn vmem_unmap(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: the caller gives the mapping up.
        unsafe { call!(self, hsa_amd_vmem_unmap(pointer(address), size)) }
    }

    /// `hsa_amd_vmem_set_access`
    ///
    /// # Safety
    /// - The agents must be live, and none that loses access may be using the memory.
    /// - Taking the CPU's access away unmaps the host's pages, and a later grant overwrites
    ///   whatever has been mapped there since. That must be nothing.
    #[inline]
    pub unsafe fn vmem_set_access(
        &self,
        address: usize,
        size: usize,
        access: &[(Agent, Permission)],
    ) -> Result<()> {
        let describe =
            |&(agent, permission): &(Agent, Permission)| sys::hsa_amd_memory_access_desc_t {
                permissions: sys::hsa_access_permission_t(permission.0),
                agent_handle: agent.into(),
            };
        let list: Vec<_> = access.iter().map(describe).collect();
        // SAFETY: the list names live agents, and the caller owns the range.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_set_access(pointer(address), size, list.as_ptr(), list.len())
            )
        }
    }

    /// `hsa_amd_vmem_get_access`. ROCr answers only for GPUs.
    ///
    /// # Safety
    /// `agent` must be live.
    #[inline]
    pub unsafe fn vmem_get_access(&self, address: usize, agent: Agent) -> Result<Permission> {
        let mut access = sys::HSA_ACCESS_PERMISSION_NONE;
        // SAFETY: the agent is live, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_get_access(pointer(address), &mut access, agent.into())
            )
        }?;
        Ok(Permission(access.0))
    }

    /// `hsa_amd_vmem_export_shareable_handle`: returns a descriptor for the caller to close.
    ///
    /// # Safety
    /// ROCr takes no lock here, so no other vmem call may run at the same time.
    #[inline]
    pub unsafe fn vmem_export(&self, handle: VmemHandle, flags: u64) -> Result<RawFd> {
        let mut fd = -1;
        // SAFETY: the caller keeps other vmem calls out, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_export_shareable_handle(&mut fd, handle.into(), flags)
            )
        }?;
        Ok(fd)
    }

    /// `hsa_amd_vmem_import_shareable_handle`
    ///
    /// # Safety
    /// The runtime must be running, and no other vmem call may run at the same time.
    #[inline]
    pub unsafe fn vmem_import(&self, fd: RawFd) -> Result<VmemHandle> {
        let mut handle = Default::default();
        // SAFETY: the caller keeps other vmem calls out, and the output is a local.
        unsafe { call!(self, hsa_amd_vmem_import_shareable_handle(fd, &mut handle)) }?;
        Ok(handle.into())
    }

    /// `hsa_amd_vmem_retain_alloc_handle`: a new reference to the handle mapped at `address`.
    ///
    /// # Safety
    /// ROCr takes no lock here, so no other vmem call may run at the same time.
    #[inline]
    pub unsafe fn vmem_retain(&self, address: usize) -> Result<VmemHandle> {
        let mut handle = Default::default();
        // SAFETY: the caller keeps other vmem calls out, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_retain_alloc_handle(&mut handle, pointer(address))
            )
        }?;
        Ok(handle.into())
    }

    /// `hsa_amd_vmem_get_alloc_properties_from_handle`
    ///
    /// # Safety
    /// ROCr takes no lock here, so no other vmem call may run at the same time.
    #[inline]
    pub unsafe fn vmem_properties(&self, handle: VmemHandle) -> Result<(Pool, MemoryType)> {
        let (mut pool, mut kind) = (Default::default(), sys::MEMORY_TYPE_NONE);
        // SAFETY: the caller keeps other vmem calls out, and the outputs are locals.
        unsafe {
            call!(
                self,
                hsa_amd_vmem_get_alloc_properties_from_handle(handle.into(), &mut pool, &mut kind)
            )
        }?;
        Ok((pool.into(), MemoryType(kind.0)))
    }
}
