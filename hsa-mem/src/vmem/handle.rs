//! Physical memory without an address.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use super::serialised;
use crate::{
    Error, MemoryType, Pool, PoolAccess, Result, Runtime, Status,
    raw::{self, Api, attr},
};

/// A reference to VRAM, which goes back once every handle and mapping of it is dropped.
#[derive(Debug)]
pub struct Handle<'rt> {
    pub(super) runtime: &'rt Runtime,
    pub(super) raw: raw::VmemHandle,
    pub(super) size_bytes: usize,
    pub(super) imported: bool,
}

impl<'rt> Handle<'rt> {
    /// `hsa_amd_vmem_handle_create`: whole granules from one of a GPU's pools.
    pub fn new(pool: Pool<'rt>, size_bytes: usize, memory_type: MemoryType) -> Result<Self> {
        const CALL: &str = "hsa_amd_vmem_handle_create";
        let runtime = pool.owner().runtime();
        runtime.require(attr::system::VMEM_SUPPORTED, CALL)?;
        pool.owner().require_gpu()?;
        let _calls = serialised();
        // SAFETY: the borrow of the runtime keeps the pool live.
        match unsafe {
            runtime
                .api()
                .vmem_handle_create(pool.raw(), size_bytes, memory_type, 0)
        }? {
            // ROCm 6.1.0 reports success when VRAM has run out.
            raw::VmemHandle(0) => Err(runtime.api().error(CALL, Status::OUT_OF_RESOURCES)),
            raw => Ok(Self {
                runtime,
                raw,
                size_bytes,
                imported: false,
            }),
        }
    }

    /// `hsa_amd_vmem_import_shareable_handle`
    pub fn import(runtime: &'rt Runtime, shared: &SharedHandle) -> Result<Self> {
        runtime.require(
            attr::system::VMEM_SUPPORTED,
            "hsa_amd_vmem_import_shareable_handle",
        )?;
        let _calls = serialised();
        // SAFETY: the runtime is running, and the lock keeps other vmem calls out.
        let raw = unsafe { runtime.api().vmem_import(shared.fd.as_raw_fd()) }?;
        Ok(Self {
            runtime,
            raw,
            size_bytes: shared.size_bytes,
            imported: true,
        })
    }

    /// `hsa_amd_vmem_export_shareable_handle`
    pub fn export(&self) -> Result<SharedHandle> {
        let _calls = serialised();
        // SAFETY: the lock keeps other vmem calls out, and the descriptor is new.
        let fd = unsafe { OwnedFd::from_raw_fd(self.api().vmem_export(self.raw, 0)?) };
        Ok(SharedHandle {
            fd,
            size_bytes: self.size_bytes,
        })
    }

    /// `hsa_amd_vmem_get_alloc_properties_from_handle`. For an import, the pool is one of the
    /// right GPU's, but need not be the original.
    pub fn properties(&self) -> Result<(Pool<'rt>, MemoryType)> {
        let _calls = serialised();
        // SAFETY: the lock keeps other vmem calls out.
        let (handle, memory_type) = unsafe { self.api().vmem_properties(self.raw) }?;
        for gpu in self.runtime.gpus() {
            // Only its owner reaches VRAM by default. For an import, the runtime may name a pool
            // that no agent lists.
            if gpu.access_to(Pool::new(gpu, handle))? == PoolAccess::BY_DEFAULT {
                let listed = gpu.pools().find(|pool| pool.raw() == handle);
                return Ok((listed.map_or_else(|| gpu.default_pool(), Ok)?, memory_type));
            }
        }
        Err(Error::NoPool)
    }

    /// Its handle, for the [`raw`] layer.
    pub fn raw(&self) -> raw::VmemHandle {
        self.raw
    }

    /// Its size.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// `hsa_amd_vmem_handle_release`: drops this reference now.
    pub fn release(self) -> Result<()> {
        ManuallyDrop::new(self).drop_reference()
    }

    fn api(&self) -> &'rt Api {
        self.runtime.api()
    }

    fn drop_reference(&mut self) -> Result<()> {
        let _calls = serialised();
        // SAFETY: `self` owns one reference, and is not used again.
        unsafe { self.api().vmem_handle_release(self.raw) }
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        self.runtime.defer(self.drop_reference());
    }
}

/// A [`Handle`] as a file descriptor, which keeps the memory alive and can go to another process.
#[derive(Debug)]
pub struct SharedHandle {
    fd: OwnedFd,
    size_bytes: usize,
}

impl SharedHandle {
    /// Takes a descriptor that another process exported.
    ///
    /// # Safety
    /// It must be the export of a vmem handle of `size_bytes`. Any other dmabuf may hold
    /// neighbouring allocations, the runtime's own among them.
    pub unsafe fn from_fd(fd: OwnedFd, size_bytes: usize) -> Self {
        Self { fd, size_bytes }
    }

    /// The size of the memory.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }
}

impl AsFd for SharedHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl From<SharedHandle> for OwnedFd {
    fn from(shared: SharedHandle) -> Self {
        shared.fd
    }
}
