//! The pages that a process maps from `/dev/kfd`, and where they lie in its part of storage.

use crate::Errno;
use crate::driver::abi::kfd::kfd_offset;
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::{PAGE, Result};

pub(in crate::driver) const EVENT_PAGE_BYTES: u64 = 8 * PAGE;
pub(super) const DOORBELL_BYTES: u64 = 2 * PAGE;

impl Kernel {
    pub fn event_page_offset(&self) -> u64 {
        self.device.process.storage().start
    }

    pub fn doorbell_offset(&self, gpu: GpuIndex) -> u64 {
        self.event_page_offset() + ((1 + gpu.0 as u64) << 16)
    }

    /// The page of remapped registers. Writing to it flushes a cache that we do not have.
    pub(super) fn mmio_offset(&self, gpu: GpuIndex) -> u64 {
        self.doorbell_offset(gpu) + 2 * DOORBELL_BYTES
    }

    /// The offset in storage that `offset` of `/dev/kfd` stands for.
    pub(super) fn kfd_mmap_target(&self, offset: u64, bytes: u64) -> Result<u64> {
        let gpu_id = (offset >> kfd_offset::GPU_ID_SHIFT) as u16;
        let gpu = self.gpu(gpu_id.into()).map_err(|_| Errno::ENODEV);
        let (storage, fits) = match offset & kfd_offset::KIND {
            kfd_offset::EVENTS => (self.event_page_offset(), bytes <= EVENT_PAGE_BYTES),
            kfd_offset::DOORBELL => (self.doorbell_offset(gpu?), bytes == DOORBELL_BYTES),
            kfd_offset::MMIO => (self.mmio_offset(gpu?), bytes == PAGE),
            _ => return Err(Errno::EINVAL),
        };
        if fits {
            Ok(storage)
        } else {
            Err(Errno::EINVAL)
        }
    }
}
