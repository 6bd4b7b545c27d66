//! Counters, and finding those that follow this process's memory.
//!
//! A GPU's counter may be absent, describe a whole partitioned card, or count another kind of
//! memory. So none is trusted until a trial allocation has moved it.

use std::fs::File;
use std::time::{Duration, Instant};

use hsa_stress_model::Discrepancy;
use hsa_stress_model::allowance::{Allowance, VRAM_BLOCK_BYTES};
use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::signature::{Flaw, MemoryKind, Resource};
use hsa_stress_scenario::{Call, Check, Via};

use super::host::{Heap, word};
use crate::checks::{Expectation, Surface};
use crate::runner::{Runner, Site};

/// The size of a trial allocation: too large for any cache.
const TRIAL_BYTES: u64 = 3 * VRAM_BLOCK_BYTES;
/// How often it is made, while a neighbour moves a counter at the same moment.
const TRIALS: u32 = 4;
/// How long memory may take to come back.
pub const PATIENCE: Duration = Duration::from_millis(1000);

/// Where a count comes from.
pub enum Source {
    /// The kernel or the C library.
    Host,
    /// The driver's count of this process's VRAM.
    Process(File),
    /// The driver's count of a whole device.
    Device(File),
    /// The runtime's `MEMORY_AVAIL`.
    Runtime,
}

pub struct Meter {
    pub resource: Resource,
    pub source: Source,
    /// The GPU that it belongs to.
    pub gpu: Option<AgentId>,
    /// The GPUs whose allocations move it.
    pub follows: Vec<AgentId>,
    /// How long a freed buffer was seen to take to leave it.
    pub lateness: Duration,
    /// Whether something else has been seen to move it.
    pub noisy: bool,
}

impl Meter {
    fn new(resource: Resource, source: Source, gpu: Option<AgentId>) -> Self {
        Self {
            resource,
            source,
            gpu,
            follows: Vec::new(),
            lateness: Duration::ZERO,
            noisy: false,
        }
    }

    /// Whether other processes move it too.
    pub fn is_shared(&self) -> bool {
        matches!(self.source, Source::Device(_) | Source::Runtime)
    }

    /// Who counts, for a message.
    pub fn witness(&self) -> &'static str {
        match self.source {
            Source::Host => "the process's own figures",
            Source::Process(_) => "the driver's count for this process",
            Source::Device(_) => "the driver's count for the device",
            Source::Runtime => "the runtime's MEMORY_AVAIL",
        }
    }

    /// How far above its baseline it may stand.
    pub fn allowed(&self, allowance: &Allowance) -> u64 {
        let all = allowance.total(|_| true);
        let on_gpus = allowance.total(|gpu| gpu.is_some_and(|gpu| self.follows.contains(&gpu)));
        match (self.resource, &self.source) {
            (Resource::AddressSpace, _) => all.address_bytes,
            (Resource::Mappings, _) => all.mappings,
            (Resource::Descriptors, _) => all.descriptors,
            (Resource::Heap | Resource::Threads, _) => 0,
            // Host pools may be GTT too.
            (Resource::Gtt, _) => {
                on_gpus.memory_bytes + allowance.total(|gpu| gpu.is_none()).memory_bytes
            }
            // Page tables are in VRAM: 8 bytes a page, and a few tables for each buffer.
            (Resource::Vram, Source::Device(_)) => {
                on_gpus.memory_bytes + all.memory_bytes / 256 + all.mappings * (8 << 10)
            }
            (Resource::Vram, _) => on_gpus.memory_bytes,
        }
    }
}

impl Runner<'_> {
    pub(super) fn read(&self, meter: &Meter) -> Option<i64> {
        let host = &self.world.host;
        let count = match (&meter.source, meter.resource) {
            (Source::Process(file) | Source::Device(file), _) => word(file, 0),
            (Source::Runtime, _) => return Some(-(self.runtime_free_bytes(meter.gpu?)? as i64)),
            (_, Resource::AddressSpace) => {
                Some(host.address_bytes()?.wrapping_sub(Heap::read().held_bytes))
            }
            (_, Resource::Mappings) => host.mappings()?.checked_sub(Heap::read().mappings),
            (_, Resource::Descriptors) => host.descriptors(),
            (_, Resource::Threads) => host.threads(),
            _ => Some(Heap::read().used_bytes),
        };
        count.map(|count| count as i64)
    }

    /// A block for the checks' own use; none if the memory has no room.
    fn borrow(&mut self, memory: MemoryId, bytes: u64) -> Option<Extent> {
        let site = Site::new(Call::PoolAllocate, MemoryKind::Vram, [bytes, 0], bytes);
        let address = self
            .showing(site, |hsa| hsa.pool_allocate(memory, bytes, 0))
            .ok()?;
        (address != 0).then_some(Extent { address, bytes })
    }

    fn give_back(&mut self, block: Extent) {
        self.aside(Site::on(Call::PoolFree, MemoryKind::Vram, block), |hsa| {
            hsa.pool_free(block.address)
        });
    }

    /// Has the runtime make what it keeps from a first use: a cached block in each GPU pool, and
    /// each GPU's copy queues.
    pub fn warm_up(&mut self) {
        let world = self.world;
        let usual = world
            .demand
            .gpus
            .iter()
            .filter_map(|&gpu| world.machine.place(gpu, Via::Pool, None).ok());
        let mut memories = world.demand.memories.clone();
        memories.extend(usual.map(|place| place.memory));
        for memory in memories {
            let Some(gpu) = world.gpu_of(memory) else {
                continue;
            };
            let Some(extent) = self.borrow(memory, 4096) else {
                continue;
            };
            if self.channel.staging().is_some() {
                let (surface, pattern) = (
                    Surface {
                        extent,
                        kind: MemoryKind::VramFragment,
                        gpu: Some(gpu),
                    },
                    Pattern::of(0),
                );
                self.put(surface, 0..64, pattern);
                self.flush();
                self.look(
                    surface,
                    0..64,
                    Expectation {
                        pattern,
                        flaw: Flaw::Corrupted,
                        blame: None,
                    },
                );
                self.flush();
            }
            self.give_back(extent);
        }
    }

    /// Every counter that can be trusted here.
    pub(super) fn find_meters(&mut self) -> Vec<Meter> {
        let world = self.world;
        let mut meters = Vec::new();
        for &gpu in &world.demand.gpus {
            let open = |path| File::open(path).ok();
            let sysfs = self.sysfs(gpu);
            let file = |path: fn(&hsa_mem::sysfs::Gpu) -> std::path::PathBuf| {
                sysfs.as_ref().map(path).and_then(open)
            };
            // On an APU the runtime's figure is the least of several budgets, and follows none.
            let reports =
                !world.machine.agents[gpu].uses_host_ram && self.runtime_free_bytes(gpu).is_some();
            let sources = [
                (
                    Resource::Vram,
                    file(|gpu| gpu.process_vram_path(std::process::id())).map(Source::Process),
                ),
                (
                    Resource::Vram,
                    file(hsa_mem::sysfs::Gpu::vram_used_path).map(Source::Device),
                ),
                (
                    Resource::Gtt,
                    file(hsa_mem::sysfs::Gpu::gtt_used_path).map(Source::Device),
                ),
                (Resource::Vram, reports.then_some(Source::Runtime)),
            ];
            meters.extend(
                sources.into_iter().filter_map(|(resource, source)| {
                    Some(Meter::new(resource, source?, Some(gpu)))
                }),
            );
        }
        for &gpu in &world.demand.gpus {
            self.calibrate(&mut meters, gpu);
        }
        meters.retain(|meter| meter.gpu.is_some_and(|gpu| meter.follows.contains(&gpu)));
        for &gpu in world
            .demand
            .gpus
            .iter()
            .filter(|&gpu| !meters.iter().any(|meter| meter.follows.contains(gpu)))
        {
            let why = || {
                format!(
                    "no counter follows the memory of {}",
                    world.machine.agents[gpu].label
                )
            };
            [Check::Leak, Check::Cost]
                .into_iter()
                .for_each(|check| world.not_checked(check, why));
        }
        let own = [
            Resource::Threads,
            Resource::Descriptors,
            Resource::AddressSpace,
            Resource::Mappings,
            Resource::Heap,
        ];
        // Private counters come first: what one of them shows, a shared one need not wait for.
        meters.splice(
            ..0,
            own.map(|resource| Meter::new(resource, Source::Host, None)),
        );
        meters
    }

    /// Makes trial allocations on a GPU, and notes which counters they move.
    fn calibrate(&mut self, meters: &mut [Meter], gpu: AgentId) {
        let Ok(place) = self.world.machine.place(gpu, Via::Pool, None) else {
            return;
        };
        let trial = TRIAL_BYTES as i64;
        let mut reported = Vec::new();
        for attempt in 1..=TRIALS {
            let before: Vec<_> = meters.iter().map(|meter| self.read(meter)).collect();
            let Some(block) = self.borrow(place.memory, TRIAL_BYTES) else {
                return;
            };
            let during: Vec<_> = meters.iter().map(|meter| self.read(meter)).collect();
            self.give_back(block);
            let (freed, mut unsure) = (Instant::now(), false);
            for (meter, (before, during)) in meters.iter_mut().zip(before.into_iter().zip(during)) {
                let Some((before, during)) = before.zip(during) else {
                    continue;
                };
                let exact = is_exact(during - before);
                let own = meter.gpu == Some(gpu);
                if own && matches!(meter.source, Source::Runtime) {
                    reported.push(during - before);
                }
                if exact || (own && attempt == TRIALS && during - before >= trial / 2) {
                    meter.follows.push(gpu);
                    while self.read(meter).is_some_and(|now| now == during)
                        && meter.is_shared()
                        && freed.elapsed() < PATIENCE / 4
                    {
                        std::thread::sleep(Duration::from_millis(1));
                        meter.lateness = freed.elapsed();
                    }
                } else if own && during != before && !meter.follows.contains(&gpu) {
                    (meter.noisy, unsure) = (meter.is_shared(), true);
                }
            }
            if !unsure {
                break;
            }
        }
        let by_driver = |meter: &Meter| {
            !matches!(meter.source, Source::Runtime) && meter.follows.contains(&gpu)
        };
        if meters.iter().any(by_driver) && self.runtime_free_bytes(gpu) > Some(TRIAL_BYTES) {
            self.judge_reported(&reported);
        }
    }

    /// Judges how far `MEMORY_AVAIL` fell at each trial. A neighbour would not make it miss by the
    /// same amount every time.
    fn judge_reported(&self, falls: &[i64]) {
        let Some(&fall) = falls.first() else { return };
        if !is_exact(fall) && falls.iter().all(|&other| other == fall) {
            let site = Site {
                memory: Some(MemoryKind::Vram),
                ..Site::bare(Call::AgentInfo)
            };
            let expected =
                format!("MEMORY_AVAIL falls by the {TRIAL_BYTES} bytes of an allocation");
            let actual = format!("it fell by {fall}, while the driver's count followed");
            self.flag(
                Check::Query,
                site,
                Discrepancy::new(Flaw::FreeMemory, expected, actual),
            );
        }
    }
}

/// Whether a counter moved as a trial allocation should move it, page tables included.
fn is_exact(change: i64) -> bool {
    u64::try_from(change)
        .is_ok_and(|change| (TRIAL_BYTES..=TRIAL_BYTES + VRAM_BLOCK_BYTES).contains(&change))
}
