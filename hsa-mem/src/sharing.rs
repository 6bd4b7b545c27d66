//! Sharing a GPU's allocation with another driver or process, by dmabuf or by IPC handle.
//!
//! A small allocation is cut from a 2 MiB block, and either export covers the whole block. So
//! taking in memory from elsewhere is `unsafe`: only the exporter knows which part is meant.

#![allow(unsafe_code, reason = "maps memory that others own")]

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    marker::PhantomData,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

pub use crate::raw::IpcHandle;
use crate::{
    Agent, Allocation, DmabufFlags, Error, Memory, Result, Runtime, Slice, SliceMut,
    memory::{Home, Span},
    raw::attr,
    require_descriptors,
};

/// A range of a dmabuf. An exported one borrows its allocation, because the runtime would hand a
/// freed allocation out again while it was still exported:
///
/// ```compile_fail,E0505
/// # let runtime = hsa_mem::Runtime::new()?;
/// let mut block = runtime.gpu()?.default_pool()?.allocate(4096)?;
/// let dmabuf = block.export_dmabuf()?;
/// block.free()?;
/// # Ok::<(), hsa_mem::Error>(())
/// ```
#[derive(Debug)]
pub struct Dmabuf<'a> {
    fd: OwnedFd,
    offset: usize,
    size_bytes: usize,
    allocation: PhantomData<&'a mut ()>,
}

impl Allocation<'_> {
    /// `hsa_amd_portable_export_dmabuf`, for a GPU's memory. Since ROCm 6.0.
    pub fn export_dmabuf(&mut self) -> Result<Dmabuf<'_>> {
        self.export_dmabuf_with(DmabufFlags::empty())
    }

    /// [`Allocation::export_dmabuf`], with flags. Any flag needs
    /// `hsa_amd_portable_export_dmabuf_v2`, of ROCm 7.0.
    pub fn export_dmabuf_with(&mut self, flags: DmabufFlags) -> Result<Dmabuf<'_>> {
        let runtime = self.runtime();
        runtime.require(
            attr::system::DMABUF_SUPPORTED,
            "hsa_amd_portable_export_dmabuf",
        )?;
        let (api, address, size_bytes) = (runtime.api(), self.address(), self.size_bytes());
        // SAFETY: the descriptor is new, and the range is this allocation, which stays borrowed.
        unsafe {
            let (fd, offset) = match flags.is_empty() {
                true => api.export_dmabuf(address, size_bytes),
                false => api.export_dmabuf_v2(address, size_bytes, flags),
            }?;
            let fd = OwnedFd::from_raw_fd(fd);
            Ok(Dmabuf::from_fd(fd, offset as usize, size_bytes))
        }
    }

    /// `hsa_amd_ipc_memory_create`, for a GPU's memory. Returns the two things that
    /// [`Imported::attach`] needs: the handle, and the size as the runtime counts it.
    ///
    /// On ROCm 7.2, an exported allocation's VRAM never returns to the driver, even once it is
    /// freed. A dmabuf has no such fault.
    pub fn export_ipc(&self) -> Result<(IpcHandle, usize)> {
        self.pool().owner().require_gpu()?;
        require_descriptors()?;
        let size_bytes = self.ipc_size()?;
        // SAFETY: the allocation is live.
        let handle = unsafe { self.runtime().api().ipc_create(self.address(), size_bytes) }?;
        let hazards = &self.runtime().0.hazards_to_stopping;
        hazards.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Ok((handle, size_bytes))
    }

    /// The size to export. ROCr takes any size but that of the driver's whole buffer for a
    /// fragment's, and asserts that a fragment's buffer starts at a multiple of 2 MiB. So for any
    /// other buffer this is its whole size, which ROCr accepts or refuses with a status.
    fn ipc_size(&self) -> Result<usize> {
        let (runtime, size_bytes) = (self.runtime(), self.info()?.0.size_bytes);
        // The dmabuf serves only to find the buffer. ROCr 5.2, which has none, rounds sizes up.
        if !runtime.supports(attr::system::DMABUF_SUPPORTED) {
            return Ok(size_bytes);
        }
        // SAFETY: the descriptor is new, and nothing reads or writes through it.
        let (mut buffer, offset) = unsafe {
            let (fd, offset) = runtime.api().export_dmabuf(self.address(), size_bytes)?;
            (File::from_raw_fd(fd), offset as usize)
        };
        match (self.address() - offset).is_multiple_of(2 << 20) {
            true => Ok(size_bytes),
            false => Ok(buffer.seek(SeekFrom::End(0)).map_err(Error::os("lseek"))? as usize),
        }
    }
}

impl Dmabuf<'_> {
    /// Takes a dmabuf from elsewhere, of which `size_bytes` from `offset` are meant.
    ///
    /// # Safety
    /// That range must be the caller's to read and write while this value and its mappings live,
    /// and no Rust reference may point into it.
    pub unsafe fn from_fd(fd: OwnedFd, offset: usize, size_bytes: usize) -> Self {
        Self {
            fd,
            offset,
            size_bytes,
            allocation: PhantomData,
        }
    }

    /// Where the range starts in the dmabuf.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The range's size.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// `hsa_amd_interop_map_buffer`: maps the range on a GPU.
    pub fn map<'a>(&'a self, gpu: Agent<'a>) -> Result<Imported<'a>> {
        // SAFETY: the agent is a live GPU.
        let whole = unsafe {
            gpu.runtime()
                .api()
                .interop_map(&[gpu.require_gpu()?], self.fd.as_raw_fd(), 0)
        }?;
        let mut imported = Imported::new(gpu, Kind::Dmabuf, whole.address, whole.size_bytes);
        imported.span = imported.span.part(self.offset, self.size_bytes)?;
        Ok(imported)
    }
}

/// Does nothing, but makes the compiler keep the allocation borrowed until the descriptor closes.
impl Drop for Dmabuf<'_> {
    fn drop(&mut self) {}
}

impl AsFd for Dmabuf<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Dmabuf,
    Ipc,
}

/// Memory that another owns, mapped on one GPU until this is dropped.
#[derive(Debug)]
pub struct Imported<'a> {
    runtime: &'a Runtime,
    kind: Kind,
    /// The address that the runtime returned, which `span` may start after.
    base: usize,
    span: Span<'a>,
}

impl<'a> Imported<'a> {
    fn new(gpu: Agent<'a>, kind: Kind, address: usize, size_bytes: usize) -> Self {
        let span = Span {
            address,
            size_bytes,
            home: Home::Device(gpu),
            gpus: gpu.as_set(),
        };
        Self {
            runtime: gpu.runtime(),
            kind,
            base: address,
            span,
        }
    }

    /// `hsa_amd_ipc_memory_attach`: maps what another process exported.
    ///
    /// # Safety
    /// `handle` and `size_bytes` must be what [`Allocation::export_ipc`] returned, and that
    /// allocation must outlive this value. The runtime checks neither.
    pub unsafe fn attach(gpu: Agent<'a>, handle: IpcHandle, size_bytes: usize) -> Result<Self> {
        // SAFETY: the agent is a live GPU, and the caller vouches for the export.
        let address = unsafe {
            gpu.runtime()
                .api()
                .ipc_attach(handle, size_bytes, &[gpu.require_gpu()?])
        }?;
        Ok(Self::new(gpu, Kind::Ipc, address, size_bytes))
    }

    /// Unmaps it now.
    pub fn unmap(self) -> Result<()> {
        ManuallyDrop::new(self).release()
    }

    fn release(&mut self) -> Result<()> {
        // SAFETY: `self` made this mapping, no copy borrows it, and it is not used again.
        unsafe {
            match self.kind {
                Kind::Dmabuf => self.runtime.api().interop_unmap(self.base),
                Kind::Ipc => self.runtime.api().ipc_detach(self.base),
            }
        }
    }
}

impl Memory for Imported<'_> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: it stays mapped while `self` is borrowed, and only a GPU touches it.
        unsafe { Slice::new(self.span) }
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: as for `slice`; another mapping's writes cannot reach a Rust reference.
        unsafe { SliceMut::new(self.span) }
    }
}

impl Drop for Imported<'_> {
    fn drop(&mut self) {
        self.runtime.defer(self.release());
    }
}
