//! The driver's state for one process. Other modules add the methods that answer each family of calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::abi::Layout;
use super::device::{Budgets, Device, ProcessUsage};
use super::drm::{Client, ClientId};
use super::engine::{KnownKernels, Queue};
use super::events::Events;
use super::files::Descriptor;
use super::inject::Injector;
use super::memory::{Allocation, Buffers, CpuMapping, SvmRange};
use super::numbers::Numbers;
use super::ranges::Ranges;
use super::sysfs::Tree;
use super::{Fd, Host, Location, Observer, Result, Token};
use crate::{Errno, Fault, Kernels, Launch, Profile};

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
    /// What other processes have been told.
    published: ProcessUsage,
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
    /// The faults with which each process starts.
    pub faults: Vec<Fault>,
    pub injector: Injector,
    pub tree: Tree,
    pub descriptors: BTreeMap<Fd, Descriptor>,
    pub clients: BTreeMap<ClientId, Client>,
    pub gpus: Vec<Gpu>,
    pub device: Device,
    pub has_opened_kfd: bool,
    pub buffers: Buffers,
    /// By KFD handle.
    pub allocations: BTreeMap<u64, Allocation>,
    /// How many allocations refer to each IPC object.
    pub ipc_objects: BTreeMap<Token, u32>,
    pub handle_numbers: Numbers,
    pub cpu_mappings: Ranges<CpuMapping>,
    pub svm: Ranges<SvmRange>,
    pub events: Events,
    pub queues: BTreeMap<u32, Queue>,
    /// What becomes of a GPU kernel that is not recognised.
    pub kernels: Kernels,
    pub known_kernels: KnownKernels,
    /// When a queue was last made, or last did any work.
    pub queues_last_active: std::time::Duration,
    /// When a thread of the program last did their work.
    pub queues_last_lent: std::time::Duration,
    /// When a compute queue last got further.
    pub compute_last_active: std::time::Duration,
    /// How many threads have said that they spin until the queues have run.
    pub spinning_threads: u32,
    /// The ordinary memory that the program has mapped at addresses of its own choosing. Unlike the C
    /// library's heap, that goes only by a call which we see.
    pub fixed_mappings: Ranges<()>,
    pub xnack: bool,
    pub runtime_enabled: bool,
}

impl Kernel {
    pub fn new(launch: Launch, host: Arc<dyn Host>) -> Result<Self> {
        let ram_bytes = (launch.profile.ram_bytes).unwrap_or_else(|| host.ram_bytes());
        let profile = launch.profile.booted_with(ram_bytes);
        let budgets = Budgets::new(&profile, ram_bytes);
        let tree = Tree::new(&profile, &budgets, ram_bytes, host.cpu_count());
        let device = Device::join(Arc::clone(&host), budgets)?;
        Ok(Self {
            logging: launch.log.is_some(),
            kernels: launch.kernels,
            ..Self::empty(host, profile, launch.faults, tree, device)
        })
    }

    /// A process that has nothing open.
    pub fn empty(
        host: Arc<dyn Host>,
        profile: Profile,
        faults: Vec<Fault>,
        tree: Tree,
        device: Device,
    ) -> Self {
        Self {
            logging: false,
            observer: None,
            injector: Injector::new(faults.clone()),
            faults,
            tree,
            descriptors: BTreeMap::new(),
            clients: BTreeMap::new(),
            gpus: GpuIndex::all(&profile).map(|_| Gpu::default()).collect(),
            device,
            has_opened_kfd: false,
            ipc_objects: BTreeMap::new(),
            buffers: Buffers::default(),
            allocations: BTreeMap::new(),
            handle_numbers: Numbers::starting_at(0),
            cpu_mappings: Ranges::default(),
            svm: Ranges::default(),
            events: Events::default(),
            queues: BTreeMap::new(),
            kernels: Kernels::default(),
            known_kernels: KnownKernels::default(),
            queues_last_active: host.now(),
            queues_last_lent: std::time::Duration::ZERO,
            compute_last_active: std::time::Duration::ZERO,
            spinning_threads: 0,
            fixed_mappings: Ranges::default(),
            xnack: false,
            runtime_enabled: false,
            profile,
            host,
        }
    }

    /// Tells other processes of any change to what this one has on each GPU.
    pub fn publish_usage(&mut self) {
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            let clients = self.clients.values().filter(|client| client.gpu.0 == index);
            let usage = ProcessUsage {
                vram_bytes: gpu.process_vram_bytes,
                page_table_bytes: clients.map(Client::page_table_bytes).sum(),
            };
            if std::mem::replace(&mut gpu.published, usage) != usage {
                (self.device).transaction(|shared| shared.publish(GpuIndex(index), usage));
            }
        }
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
