//! Making, changing and destroying queues.

use std::ops::Range;

use super::bus::{Bus, Outcome};
use crate::Errno;
use crate::driver::abi::kfd::{
    CreateQueue, CuMask, Id, UpdateQueue, kfd_offset, limits, queue_type,
};
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::{Location, PAGE, Result};
use crate::profile::Linux;

/// What a doorbell holds until the program first rings it.
pub(super) const NEVER_RUNG: u64 = u64::MAX;
/// As many as there are doorbells.
const MOST_QUEUES: u32 = 1024;

/// Offsets in ROCr's `amd_queue_t`, from the `read_dispatch_id` that the driver is told of.
pub(super) mod field {
    pub const WAVE64_LANE_BYTES: u64 = 48;
    pub const PROPERTIES: u64 = 52;
    pub const INACTIVE_SIGNAL: u64 = 64;
}

/// Bits of its `queue_properties`.
pub(super) mod property {
    pub const PROFILING: u32 = 1 << 3;
    pub const USE_SCRATCH_ONCE: u32 = 1 << 4;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Sdma { engine: u32 },
    Aql,
    Pm4,
}

pub(in crate::driver) struct Queue {
    pub(super) gpu: GpuIndex,
    pub(super) format: Format,
    pub(super) enabled: bool,
    pub(super) ring: u64,
    pub(super) ring_bytes: u64,
    pub(super) read_pointer: u64,
    write_pointer: u64,
    /// The offset of its doorbell in the GPU's page of them.
    pub(super) doorbell: u64,
    /// Counts bytes on an SDMA queue, and packets on an AQL queue.
    pub(super) read_index: u64,
    /// How much of a long packet is done.
    pub(super) packet_progress: u64,
    /// Whether its kernel has run, and it waits for the runtime to take the scratch back.
    pub(super) is_returning_scratch: bool,
    /// Whether the kernel holds on to its buffers, as it does from interface 1.17.
    holds_buffers: bool,
}

impl Queue {
    /// The address of a [`field`] of an AQL queue.
    pub(super) fn field(&self, offset: u64) -> u64 {
        self.read_pointer.wrapping_add(offset)
    }

    /// Whether an AQL queue has a [`property`].
    pub(super) fn has(&self, bus: &Bus<'_>, property: u32) -> Outcome<bool> {
        Ok(bus.load_u32(self.field(field::PROPERTIES))? & property != 0)
    }

    /// Whether the queue needs the mapping that begins at `va`.
    pub fn pins(&self, gpu: GpuIndex, va: u64) -> bool {
        let buffers = [self.ring, self.read_pointer, self.write_pointer];
        self.holds_buffers && self.gpu == gpu && buffers.iter().any(|at| at / PAGE == va / PAGE)
    }
}

/// Checks the settings that making and changing a queue share, and gives the ring's size.
fn check_settings(ring_size: u32, percentage: u32, priority: u32) -> Result<u64> {
    if percentage & 0xff > limits::MAX_QUEUE_PERCENTAGE
        || priority > limits::MAX_QUEUE_PRIORITY
        || ring_size.count_ones() > 1
    {
        return Err(Errno::EINVAL);
    }
    Ok(ring_size.max(limits::MIN_QUEUE_RING_SIZE).into())
}

impl Kernel {
    pub fn create_queue(&mut self, args: &mut CreateQueue) -> Result {
        let chip = self.profile.chip;
        let ring_bytes = check_settings(args.ring_size, args.percentage, args.priority)?;
        let metadata_ring_bytes = self.metadata_ring_bytes(args)?;
        let engines = match args.kind {
            queue_type::COMPUTE | queue_type::COMPUTE_AQL => None,
            queue_type::SDMA => Some(chip.pcie_sdma_engines()),
            queue_type::SDMA_XGMI => Some(chip.xgmi_sdma_engines()),
            queue_type::SDMA_BY_ENG_ID if chip.all_sdma_engines().contains(&args.sdma_engine) => {
                Some(args.sdma_engine..args.sdma_engine + 1)
            }
            _ => return Err(Errno::EINVAL),
        };
        let gpu = self.gpu(args.gpu_id)?;
        self.vm(gpu).map_err(|_| Errno::ESRCH)?;
        self.check_queue_buffer(gpu, args.write_pointer, PAGE)?;
        self.check_queue_buffer(gpu, args.read_pointer, PAGE)?;
        let ring_mapping_bytes = match self.profile.linux() {
            Linux::V6_12 => ring_bytes,
            Linux::V7_2 => (ring_bytes + metadata_ring_bytes).next_multiple_of(PAGE),
        };
        self.check_queue_buffer(gpu, args.ring, ring_mapping_bytes)?;
        if engines.is_none() {
            self.check_save_area(args)?;
        }
        let format = match engines {
            Some(engines) => Format::Sdma {
                engine: self.free_engine(gpu, engines)?,
            },
            None if args.kind == queue_type::COMPUTE_AQL => Format::Aql,
            None => Format::Pm4,
        };
        let id = (0..MOST_QUEUES)
            .find(|id| !self.queues.contains_key(id))
            .ok_or(Errno::ENOMEM)?;
        let doorbell = 8 * u64::from(id);
        self.host.write(
            Location::Storage(self.doorbell_offset(gpu) + doorbell),
            &NEVER_RUNG.to_le_bytes(),
        )?;
        let queue = Queue {
            gpu,
            format,
            enabled: args.ring != 0 && args.percentage & 0xff != 0,
            ring: args.ring,
            ring_bytes,
            read_pointer: args.read_pointer,
            write_pointer: args.write_pointer,
            doorbell,
            read_index: 0,
            packet_progress: 0,
            is_returning_scratch: false,
            holds_buffers: self.profile.kfd_minor >= 17,
        };
        self.queues.insert(id, queue);
        self.queues_last_active = self.host.now();
        args.id = id;
        args.doorbell_offset =
            kfd_offset::DOORBELL | u64::from(gpu.id()) << kfd_offset::GPU_ID_SHIFT | doorbell;
        Ok(())
    }

    /// From interface 1.22, a ring of metadata may follow an AQL ring in the same mapping.
    fn metadata_ring_bytes(&self, args: &CreateQueue) -> Result<u64> {
        match args.metadata_ring_size {
            _ if self.profile.kfd_minor < 22 => Ok(0),
            size if size.count_ones() > 1 => Err(Errno::EINVAL),
            size if args.kind == queue_type::COMPUTE_AQL => Ok(size.into()),
            _ => Ok(0),
        }
    }

    /// From interface 1.17, a compute queue must have the room that the topology asks for.
    fn check_save_area(&self, args: &CreateQueue) -> Result {
        let chip = self.profile.chip;
        let fits = args.control_stack_size == chip.control_stack_bytes()
            && args.save_area_size >= chip.save_area_bytes();
        if fits || self.profile.kfd_minor < 17 {
            Ok(())
        } else {
            Err(Errno::EINVAL)
        }
    }

    /// The one of `engines` with the fewest queues, if it has room for another.
    fn free_engine(&self, gpu: GpuIndex, engines: Range<u32>) -> Result<u32> {
        let queues_on = |&engine: &u32| {
            let is_on =
                |queue: &&Queue| queue.gpu == gpu && queue.format == Format::Sdma { engine };
            self.queues.values().filter(is_on).count() as u32
        };
        (engines.min_by_key(queues_on))
            .filter(|engine| queues_on(engine) < self.profile.chip.sdma_queues_per_engine)
            .ok_or(Errno::ENOMEM)
    }

    /// From interface 1.17, each of a queue's buffers must be one whole mapping on its GPU.
    fn check_queue_buffer(&self, gpu: GpuIndex, va: u64, bytes: u64) -> Result {
        let mapping = self.clients[&self.vm(gpu)?].page_table.get(va);
        let whole = mapping.is_some_and(|(range, _)| {
            range.start / PAGE == va / PAGE && (bytes < PAGE || range.end - range.start == bytes)
        });
        if whole || self.profile.kfd_minor < 17 {
            Ok(())
        } else {
            Err(Errno::EINVAL)
        }
    }

    pub fn update_queue(&mut self, args: &mut UpdateQueue) -> Result {
        let ring_bytes = check_settings(args.ring_size, args.percentage, args.priority)?;
        let gpu = self.queues.get(&args.id).ok_or(Errno::EFAULT)?.gpu;
        if args.ring != 0 {
            self.check_queue_buffer(gpu, args.ring, ring_bytes)
                .map_err(|_| Errno::EFAULT)?;
        }
        let queue = self.queues.get_mut(&args.id).ok_or(Errno::EFAULT)?;
        (queue.ring, queue.ring_bytes) = (args.ring, ring_bytes);
        queue.enabled = args.ring != 0 && args.percentage & 0xff != 0;
        Ok(())
    }

    pub fn destroy_queue(&mut self, args: &mut Id) -> Result {
        self.queues.remove(&args.id).map(drop).ok_or(Errno::EINVAL)
    }

    pub fn set_cu_mask(&mut self, args: &mut CuMask) -> Result {
        if args.bits == 0 || !args.bits.is_multiple_of(32) {
            return Err(Errno::EINVAL);
        }
        self.read_array::<u32>(args.mask_pointer, args.bits.min(1024) / 32)?;
        if self.queues.contains_key(&args.id) {
            Ok(())
        } else {
            Err(Errno::EFAULT)
        }
    }
}
