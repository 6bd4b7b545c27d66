//! KFD's memory calls: allocate, free, and map into or out of a GPU's page table.

use std::sync::{Condvar, MutexGuard};

use super::buffer::BufferId;
use super::kfd_pages::DOORBELL_BYTES;
use super::page_table::Pte;
use crate::Errno;
use crate::driver::abi::kfd::{
    AllocMemory, AvailableMemory, Handle, MapMemory, alloc_flags, kfd_offset,
};
use crate::driver::device::Kind;
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::observer::Reference;
use crate::driver::{Driver, PAGE, Result, Token, sleep};

/// What a KFD handle names: a buffer, and the address at which GPUs map it.
#[derive(Clone, Copy)]
pub(in crate::driver) struct Allocation {
    pub buffer: BufferId,
    pub(super) gpu: GpuIndex,
    pub va: u64,
    pub(super) writable: bool,
    /// Whether it is mapped twice, end to end, as some rings are.
    pub(super) doubled: bool,
    /// What it adds to `vram_GPUID`.
    pub(super) process_vram_bytes: u64,
    /// The set of GPUs that have it mapped.
    pub(super) mapped: u32,
    /// What it was exported as, or imported from, by legacy IPC.
    pub(super) ipc_object: Option<Token>,
}

impl Allocation {
    pub(super) fn imported(buffer: BufferId, gpu: GpuIndex, va: u64) -> Self {
        Self {
            buffer,
            gpu,
            va,
            writable: true,
            doubled: false,
            process_vram_bytes: 0,
            mapped: 0,
            ipc_object: None,
        }
    }

    /// The start of each of its mappings, given the buffer's size.
    fn starts(&self, bytes: u64) -> impl Iterator<Item = u64> + use<> {
        [self.va, self.va.saturating_add(bytes)]
            .into_iter()
            .take(1 + usize::from(self.doubled))
    }
}

impl Driver {
    /// A buffer that takes the place of freed ones has to wait until they are wiped.
    pub(in crate::driver) fn alloc_memory<'a>(
        mut kernel: MutexGuard<'a, Kernel>,
        args: &mut AllocMemory,
    ) -> (MutexGuard<'a, Kernel>, Result) {
        let result = kernel.alloc_memory(args);
        let wait = kernel
            .device
            .budgets
            .wiped_at
            .saturating_sub(kernel.host.now());
        if !wait.is_zero() {
            kernel = sleep(&Condvar::new(), kernel, Some(wait));
        }
        (kernel, result)
    }
}

impl Kernel {
    fn alloc_memory(&mut self, args: &mut AllocMemory) -> Result {
        let &mut AllocMemory {
            va,
            size,
            mmap_offset,
            flags,
            ..
        } = args;
        let has = |flag| flags & flag != 0;
        if size == 0 {
            return Err(Errno::EINVAL);
        }
        let managed = |start: u64| self.svm.overlaps(start..start.saturating_add(size));
        if (!(va == 0 && has(alloc_flags::VRAM)) && managed(va))
            || (has(alloc_flags::USERPTR) && managed(mmap_offset))
        {
            return Err(Errno::EADDRINUSE);
        }
        let gpu = self.gpu(args.gpu_id)?;
        if has(alloc_flags::VRAM) && has(alloc_flags::PUBLIC) && !self.profile.large_bar() {
            return Err(Errno::EINVAL);
        }
        self.vm(gpu)?;
        let doubled = has(alloc_flags::AQL_QUEUE_MEM);
        let bytes = (size >> u32::from(doubled)).checked_next_multiple_of(PAGE);
        let bytes = bytes.filter(|&bytes| bytes > 0).ok_or(Errno::EINVAL)?;
        let kind = if has(alloc_flags::VRAM) {
            Kind::Vram
        } else if has(alloc_flags::GTT) {
            Kind::Gtt
        } else if has(alloc_flags::USERPTR) && mmap_offset != 0 {
            Kind::UserPages {
                address: mmap_offset,
            }
        } else if has(alloc_flags::DOORBELL) && size == DOORBELL_BYTES {
            Kind::Registers {
                offset: self.doorbell_offset(gpu),
            }
        } else if has(alloc_flags::MMIO_REMAP) && size == PAGE {
            Kind::Registers {
                offset: self.mmio_offset(gpu),
            }
        } else {
            return Err(Errno::EINVAL);
        };
        let buffer = self.new_buffer(gpu, kind, bytes, flags)?;
        if let Kind::UserPages { address } = kind
            && !self.can_pin(address, bytes)
        {
            self.release_buffer(buffer, 0);
            return Err(Errno::EFAULT);
        }
        args.handle = self.new_allocation(Allocation {
            buffer,
            gpu,
            va,
            writable: has(alloc_flags::WRITABLE),
            doubled,
            process_vram_bytes: if has(alloc_flags::VRAM) { bytes } else { 0 },
            mapped: 0,
            ipc_object: None,
        })?;
        args.mmap_offset = match kind {
            Kind::Registers { offset } if offset == self.mmio_offset(gpu) => {
                kfd_offset::MMIO | u64::from(gpu.id()) << kfd_offset::GPU_ID_SHIFT
            }
            _ => buffer.offset(),
        };
        Ok(())
    }

    /// Whether these are ordinary pages that the process can read, and so can be a user pointer.
    fn can_pin(&self, address: u64, bytes: u64) -> bool {
        let start = address / PAGE * PAGE;
        let pages = start..start.saturating_add(bytes);
        !self.cpu_mappings.overlaps(pages.clone())
            && self.host.is_mapped(pages.clone())
            && self.host.is_readable(pages)
    }

    pub(super) fn new_allocation(&mut self, allocation: Allocation) -> Result<u64> {
        let gpu = allocation.gpu;
        self.buffers.grant(allocation.buffer, self.vm(gpu)?);
        self.gpus[gpu.0].process_vram_bytes += allocation.process_vram_bytes;
        let handle = u64::from(gpu.id()) << 32 | u64::from(self.handle_numbers.take());
        self.allocations.insert(handle, allocation);
        self.observe_allocation(allocation.buffer, allocation.va);
        self.observe_reference(Reference::KfdHandle(handle), allocation.buffer, 1);
        Ok(handle)
    }

    pub fn free_memory(&mut self, args: &mut Handle) -> Result {
        if self.events.page_handle == Some(args.handle) {
            return Err(Errno::EPERM);
        }
        let allocation = *self.allocations.get(&args.handle).ok_or(Errno::EINVAL)?;
        if allocation.mapped != 0 {
            return Err(Errno::EBUSY);
        }
        self.allocations.remove(&args.handle);
        self.handle_numbers.give_back(args.handle as u32);
        self.gpus[allocation.gpu.0].process_vram_bytes -= allocation.process_vram_bytes;
        self.observe_reference(Reference::KfdHandle(args.handle), allocation.buffer, -1);
        if let Some(object) = allocation.ipc_object {
            self.release_ipc_object(object);
        }
        self.revoke_buffer(allocation.buffer, self.vm(allocation.gpu)?);
        Ok(())
    }

    pub fn map_memory(&mut self, args: &mut MapMemory) -> Result {
        self.on_each_device(args, Self::map_on)
    }

    pub fn unmap_memory(&mut self, args: &mut MapMemory) -> Result {
        self.on_each_device(args, Self::unmap_on)
    }

    /// Runs `step` for the listed GPUs in turn. What was done before a failure stays done.
    fn on_each_device(
        &mut self,
        args: &mut MapMemory,
        step: fn(&mut Self, &mut Allocation, GpuIndex) -> Result,
    ) -> Result {
        if args.devices == 0 || args.done > args.devices {
            return Err(Errno::EINVAL);
        }
        let gpu_ids: Vec<u32> = self.read_array(args.gpu_ids_pointer, args.devices)?;
        self.gpu((args.handle >> 32) as u32)?;
        // Oddly, the kernel says ENOMEM for a handle that it does not know.
        let mut allocation = *self.allocations.get(&args.handle).ok_or(Errno::ENOMEM)?;
        let result = gpu_ids[args.done as usize..]
            .iter()
            .try_for_each(|&gpu_id| {
                step(self, &mut allocation, self.gpu(gpu_id)?).map(|()| args.done += 1)
            });
        self.allocations.insert(args.handle, allocation);
        result
    }

    fn map_on(&mut self, allocation: &mut Allocation, gpu: GpuIndex) -> Result {
        let vm = self.vm(gpu)?;
        if allocation.mapped & gpu.bit() != 0 {
            return Ok(());
        }
        let buffer = &self.buffers[allocation.buffer];
        let on_peer = buffer.gpu != gpu && self.is_in_vram(buffer);
        if allocation.va == 0 || (on_peer && !self.profile.peers_reach_vram()) {
            return Err(Errno::EINVAL);
        }
        let pte = Pte {
            location: buffer.location,
            readable: true,
            writable: allocation.writable,
        };
        let (bytes, contiguity) = (buffer.bytes, buffer.contiguity);
        let table = &mut self.client_mut(vm).page_table;
        for start in allocation.starts(bytes) {
            table.map(start, bytes, pte, contiguity).inspect_err(|_| {
                if start != allocation.va {
                    table.unmap(allocation.va);
                }
            })?;
        }
        allocation.mapped |= gpu.bit();
        Ok(())
    }

    fn unmap_on(&mut self, allocation: &mut Allocation, gpu: GpuIndex) -> Result {
        if allocation.mapped & gpu.bit() == 0 {
            return Err(Errno::EINVAL);
        }
        if self
            .queues
            .values()
            .any(|queue| queue.pins(gpu, allocation.va))
        {
            return Err(Errno::EBUSY);
        }
        let bytes = self.buffers[allocation.buffer].bytes;
        let table = &mut self.client_mut(self.vm(gpu)?).page_table;
        allocation
            .starts(bytes)
            .for_each(|start| table.unmap(start));
        allocation.mapped &= !gpu.bit();
        Ok(())
    }

    pub fn available_memory(&mut self, args: &mut AvailableMemory) -> Result {
        let gpu = self.gpu(args.gpu_id)?;
        args.available = self.device.read(|shared| shared.available(gpu));
        Ok(())
    }
}
