//! Sharing memory with other drivers and processes: dmabufs and IPC handles.

use std::{os::fd::RawFd, ptr};

use hsa_sys as sys;

use super::{Agent, Api, list, pointer};
use crate::{DmabufFlags, Result};

/// An `hsa_amd_ipc_memory_t`: plain data that names an allocation to another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IpcHandle(pub [u32; 8]);

/// Where [`Api::interop_map`] put a dmabuf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InteropBuffer {
    /// The address of its first byte, for the GPUs.
    pub address: usize,
    /// The size of the whole dmabuf.
    pub size_bytes: usize,
}

impl Api {
    /// `hsa_amd_portable_export_dmabuf`: returns a descriptor, and the range's offset in it.
    /// Since ROCm 6.0.
    ///
    /// # Safety
    /// The descriptor may cover neighbouring allocations, which its users must leave alone.
    #[inline]
    pub unsafe fn export_dmabuf(&self, address: usize, size: usize) -> Result<(RawFd, u64)> {
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the outputs are locals.
        unsafe {
            call!(
                self,
                hsa_amd_portable_export_dmabuf(pointer(address), size, &mut fd, &mut offset)
            )
        }?;
        Ok((fd, offset))
    }

    /// `hsa_amd_portable_export_dmabuf_v2`: [`Api::export_dmabuf`] with flags. Since ROCm 7.0.
    ///
    /// # Safety
    /// As for [`Api::export_dmabuf`].
    #[inline]
    pub unsafe fn export_dmabuf_v2(
        &self,
        address: usize,
        size: usize,
        flags: DmabufFlags,
    ) -> Result<(RawFd, u64)> {
        let (address, flags) = (pointer(address), flags.bits());
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the outputs are locals.
        unsafe {
            call!(
                self,
                hsa_amd_portable_export_dmabuf_v2(address, size, &mut fd, &mut offset, flags)
            )
        }?;
        Ok((fd, offset))
    }

    /// `hsa_amd_portable_close_dmabuf`
    ///
    /// # Safety
    /// The caller must own `fd`.
    #[inline]
    pub unsafe fn close_dmabuf(&self, fd: RawFd) -> Result<()> {
        // SAFETY: the descriptor is the caller's to close.
        unsafe { call!(self, hsa_amd_portable_close_dmabuf(fd)) }
    }

    /// `hsa_amd_interop_map_buffer`: maps a dmabuf for some GPUs.
    ///
    /// # Safety
    /// The agents must be live.
    #[inline]
    pub unsafe fn interop_map(
        &self,
        agents: &[Agent],
        fd: RawFd,
        flags: u32,
    ) -> Result<InteropBuffer> {
        let (mut size_bytes, mut start) = (0, ptr::null_mut());
        // SAFETY: the agents are live, the outputs are locals, and the metadata is optional.
        unsafe {
            call!(
                self,
                hsa_amd_interop_map_buffer(
                    agents.len() as u32,
                    list(agents),
                    fd,
                    flags,
                    &mut size_bytes,
                    &mut start,
                    ptr::null_mut(),
                    ptr::null_mut(),
                )
            )
        }?;
        let address = start as usize;
        Ok(InteropBuffer {
            address,
            size_bytes,
        })
    }

    /// `hsa_amd_interop_unmap_buffer`
    ///
    /// # Safety
    /// `address` must have come from [`Api::interop_map`], and nothing may be using it.
    #[inline]
    pub unsafe fn interop_unmap(&self, address: usize) -> Result<()> {
        // SAFETY: the caller gives the mapping up.
        unsafe { call!(self, hsa_amd_interop_unmap_buffer(pointer(address))) }
    }

    /// `hsa_amd_ipc_memory_create`
    ///
    /// # Safety
    /// `address` must be in a live allocation: a foreign one can fail an assertion in ROCr.
    #[inline]
    pub unsafe fn ipc_create(&self, address: usize, size: usize) -> Result<IpcHandle> {
        let mut handle = sys::hsa_amd_ipc_memory_t::default();
        // SAFETY: the allocation is live, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_ipc_memory_create(pointer(address), size, &mut handle)
            )
        }?;
        Ok(IpcHandle(handle.handle))
    }

    /// `hsa_amd_ipc_memory_attach`. No agents means all.
    ///
    /// # Safety
    /// The agents must be live, and `handle` and `size` must be those of a live export.
    #[inline]
    pub unsafe fn ipc_attach(
        &self,
        handle: IpcHandle,
        size: usize,
        agents: &[Agent],
    ) -> Result<usize> {
        let handle = sys::hsa_amd_ipc_memory_t { handle: handle.0 };
        let (count, agents) = (agents.len() as u32, list(agents));
        let mut start = ptr::null_mut();
        // SAFETY: the export and the `count` agents are live, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_ipc_memory_attach(&handle, size, count, agents, &mut start)
            )
        }?;
        Ok(start as usize)
    }

    /// `hsa_amd_ipc_memory_detach`
    ///
    /// # Safety
    /// `address` must have come from [`Api::ipc_attach`], and nothing may be using it.
    #[inline]
    pub unsafe fn ipc_detach(&self, address: usize) -> Result<()> {
        // SAFETY: the caller gives the attachment up.
        unsafe { call!(self, hsa_amd_ipc_memory_detach(pointer(address))) }
    }
}
