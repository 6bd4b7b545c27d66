//! Has the runtime make, before anything is counted, what the checks need and what it keeps from a
//! first use.

use hsa_stress_model::PAGE_BYTES;
use hsa_stress_model::action::Value::{Address, Bytes, Pool};
use hsa_stress_model::action::{ADDRESS_OUT, Executor, Site, Surface, ZERO};
use hsa_stress_model::machine::MemoryId;
use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_scenario::{Call, Check, Via};

use super::Thread;

impl Thread<'_> {
    /// Makes what the checks need of a runtime that has just started.
    pub fn prepare(&mut self) {
        let world = &self.session.world;
        if world.demand.uses_dma || (world.runs(Check::Content) && !world.demand.gpus.is_empty()) {
            self.open_channel();
        }
        if world.counts() || self.channel.has_staging() {
            self.warm_up();
        }
    }

    /// Has the runtime make a cached block in each GPU pool, and each GPU's copy queues.
    pub fn warm_up(&mut self) {
        let (machine, demand) = (self.session.world.machine, &self.session.world.demand);
        let usual = demand
            .gpus
            .iter()
            .flat_map(|&gpu| machine.place(gpu, Via::Pool, None));
        let mut memories = demand.memories.clone();
        memories.extend(usual.map(|place| place.memory));
        for memory in memories {
            let gpu = machine.gpu_of(memory);
            let Some(extent) = gpu.and_then(|_| self.trial_allocate(memory, PAGE_BYTES)) else {
                continue;
            };
            if self.channel.has_staging() {
                let (kind, pattern) = (MemoryKind::VramFragment, Pattern::Of(0));
                let surface = Surface { extent, kind, gpu };
                self.write(surface, 0..64, pattern);
                self.finish_transfers();
                let site = surface.site(&(0..64), Call::AsyncCopy);
                self.read(site, surface, 0..64, pattern, Flaw::Corrupted);
                self.finish_transfers();
            }
            self.trial_free(extent);
        }
    }

    /// A block of VRAM for the checks' own use; none if the memory has no room.
    pub fn trial_allocate(&mut self, memory: MemoryId, bytes: u64) -> Option<Extent> {
        let values = [Pool(memory), Bytes(bytes), ZERO, ADDRESS_OUT];
        self.arguments
            .set(&self.session.hsa, &values, || self.channel.words());
        let site = Site::new(Call::PoolAllocate, MemoryKind::Vram, [bytes, 0], bytes);
        let [address, _] = self.invoke(&site).ok()?;
        (address != 0).then_some(Extent::new(address, bytes))
    }

    pub fn trial_free(&mut self, block: Extent) {
        let site = Site::on(Call::PoolFree, MemoryKind::Vram, block);
        let _ = self.call(None, &site, &[Address(block.address)]);
    }
}
