//! All of the driver's state. Other modules add the methods that answer each family of calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::abi::Layout;
use super::drm::{Client, ClientId};
use super::engine::Queue;
use super::events::Events;
use super::files::Descriptor;
use super::inject::Injector;
use super::memory::{Allocation, Budgets, Buffers, CpuMapping, SvmRange};
use super::numbers::Numbers;
use super::ranges::Ranges;
use super::sysfs::Tree;
use super::{Fd, Host, Location, Observer, Result};
use crate::{Errno, Launch, Profile};

/// One of the machine's GPUs, by its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GpuIndex(pub usize);

impl GpuIndex {
    /// A PCI domain of our own keeps emulated cards apart from any real ones.
    pub const PCI_DOMAIN: u32 = 0xae;

    pub fn all(profile: &Profile) -> impl Iterator<Item = Self> + use<> {
        (0..profile.gpus as usize).map(Self)
    }

    /// The kernel's `gpu_id`. It is a hash there, so here too it is unlike any index.
    pub fn id(self) -> u32 {
        41_017 + 1_223 * self.0 as u32
    }

    pub fn render_minor(self) -> u32 {
        128 + self.0 as u32
    }

    pub fn pci_bus(self) -> u32 {
        3 + 8 * self.0 as u32
    }

    pub fn unique_id(self) -> u64 {
        0xe301_a7ed_0000_0001 + self.0 as u64
    }

    /// This GPU in a set of GPUs.
    pub fn bit(self) -> u32 {
        1 << self.0
    }
}

/// What the process has on one GPU.
#[derive(Default)]
pub(super) struct Gpu {
    /// The open render node whose page table the process's queues use.
    pub vm: Option<ClientId>,
    /// The figure in `vram_GPUID`.
    pub process_vram_bytes: u64,
    /// Where the process last mapped its doorbells.
    pub doorbell_address: u64,
    /// A page fault stops the process's queues on this GPU for good.
    pub faulted: bool,
}

pub(super) struct Kernel {
    pub host: Arc<dyn Host>,
    pub profile: Profile,
    pub logging: bool,
    pub observer: Option<Observer>,
    pub injector: Injector,
    pub tree: Tree,
    pub descriptors: BTreeMap<Fd, Descriptor>,
    pub clients: BTreeMap<ClientId, Client>,
    pub gpus: Vec<Gpu>,
    pub budgets: Budgets,
    pub buffers: Buffers,
    /// By KFD handle.
    pub allocations: BTreeMap<u64, Allocation>,
    pub handle_numbers: Numbers,
    pub cpu_mappings: Ranges<CpuMapping>,
    pub svm: Ranges<SvmRange>,
    pub events: Events,
    pub queues: BTreeMap<u32, Queue>,
    /// When a queue was last made, or last did any work.
    pub queues_last_active: std::time::Duration,
    /// When a thread of the program last did their work.
    pub queues_last_lent: std::time::Duration,
    /// The ordinary memory that the program has mapped at addresses of its own choosing. Unlike the C
    /// library's heap, that goes only by a call which we see.
    pub fixed_mappings: Ranges<()>,
    pub xnack: bool,
    pub runtime_enabled: bool,
}

impl Kernel {
    pub fn new(launch: Launch, host: Arc<dyn Host>) -> Self {
        let Launch {
            profile,
            faults,
            log,
        } = launch;
        let ram_bytes = profile.ram_bytes.unwrap_or_else(|| host.ram_bytes());
        let profile = profile.booted_with(ram_bytes);
        let budgets = Budgets::new(&profile, ram_bytes);
        let mut kernel = Self {
            logging: log.is_some(),
            observer: None,
            injector: Injector::new(faults),
            tree: Tree::new(&profile, &budgets, ram_bytes, host.cpu_count()),
            descriptors: BTreeMap::new(),
            clients: BTreeMap::new(),
            gpus: GpuIndex::all(&profile).map(|_| Gpu::default()).collect(),
            budgets,
            buffers: Buffers::default(),
            allocations: BTreeMap::new(),
            handle_numbers: Numbers::starting_at(0),
            cpu_mappings: Ranges::default(),
            svm: Ranges::default(),
            events: Events::default(),
            queues: BTreeMap::new(),
            queues_last_active: host.now(),
            queues_last_lent: std::time::Duration::ZERO,
            fixed_mappings: Ranges::default(),
            xnack: false,
            runtime_enabled: false,
            profile,
            host,
        };
        kernel.add_other_processes();
        kernel
    }

    pub fn gpu(&self, gpu_id: u32) -> Result<GpuIndex> {
        GpuIndex::all(&self.profile)
            .find(|gpu| gpu.id() == gpu_id)
            .ok_or(Errno::EINVAL)
    }

    /// The process's page table on `gpu`, which it must have acquired.
    pub fn vm(&self, gpu: GpuIndex) -> Result<ClientId> {
        self.gpus[gpu.0].vm.ok_or(Errno::ENODEV)
    }

    /// Reads an array from the program.
    pub fn read_array<T: Layout>(&self, address: u64, count: u32) -> Result<Vec<T>> {
        /// The most that `kmalloc` gives.
        const MOST_BYTES: usize = 4 << 20;
        if T::BYTES * count as usize > MOST_BYTES {
            return Err(Errno::ENOMEM);
        }
        let mut bytes = vec![0; T::BYTES * count as usize];
        self.host.read(Location::Process(address), &mut bytes)?;
        Ok(bytes.chunks_exact(T::BYTES).map(T::decode).collect())
    }

    pub fn write_array<T: Layout>(&self, address: u64, items: &[T]) -> Result {
        let bytes: Vec<u8> = items.iter().flat_map(T::to_bytes).collect();
        self.host.write(Location::Process(address), &bytes)
    }
}
