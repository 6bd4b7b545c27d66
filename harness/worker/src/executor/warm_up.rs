//! Has the runtime make, before anything is counted, what the checks need and what it keeps from a
//! first use.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hsa_stress_model::action::Value::{Address, Agent, Agents, Bytes, Number, Pool, Signal};
use hsa_stress_model::action::{
    ADDRESS_OUT, Executor, NULL, Output, Reply, Site, Surface, Value, ZERO,
};
use hsa_stress_model::allowance::{IPC_TRIAL_BYTES, VRAM_BLOCK_BYTES};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::plan::KERNEL_COPY_BYTES;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::{Discrepancy, Flow, PAGE_BYTES, Stop};
use hsa_stress_protocol::Event;
use hsa_stress_scenario::{Call, Check, Need, Status, Tuning, Via, limits};

use super::Thread;
use crate::{cpu, process, resources, threads};

/// How long a copy engine gets for its first, small copy. One that has died never signals.
const FIRST_COPY_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_COPY_POLL: Duration = Duration::from_millis(100);
/// Enough for ROCr to spread a copy between GPUs over several engines, and too little for a kernel.
const DMA_BYTES: u64 = KERNEL_COPY_BYTES / 16;

impl Thread<'_> {
    /// Makes what the checks need of a runtime that has just started.
    pub fn prepare(&mut self) -> Flow {
        let world = &self.session.world;
        self.lacked_memory = false;
        if world.demand.uses_dma || (world.runs(Check::Content) && !world.demand.gpus.is_empty()) {
            self.open_channel();
        }
        if world.counts() || self.channel.has_staging() {
            // These are the copies that make the queues.
            self.session.sparing(Call::AsyncCopy, || self.warm_up());
        }
        // Its thread keeps a stack, which must not be one of those that are cached next.
        if let Some(&gpu) = world.demand.gpus.first()
            && self.uses_ipc()
        {
            self.start_ipc(gpu)?;
        }
        let copies_on_host = world.demand.copies.contains(&[None, None]);
        if world.counts() {
            // ROCr makes each copy within the host on a thread of its own, which may be slow to exit.
            let in_flight = if world.demand.chains {
                limits::CHAIN as u32
            } else {
                0
            };
            let copiers = (4 + in_flight) * u32::from(copies_on_host);
            let own = world.demand.threads;
            let before = self.session.host.threads();
            // If there is no room for them, the step that needs them says so.
            let _ = threads::rehearse(own + copiers * own.max(1));
            // A thread that has been joined is still counted for a moment.
            before.inspect(|&it| self.session.host.await_threads(it));
        }
        if copies_on_host {
            self.channel.threads_at_rest = self.session.host.threads();
        }
        world.set_warm_up_was_refused(self.lacked_memory);
        Ok(())
    }

    pub fn uses_ipc(&self) -> bool {
        let world = &self.session.world;
        world.demand.has(Need::Ipc) && !world.avoids_ipc()
    }

    /// Whether the scenario's IPC goes by dmabufs, which a thread of the runtime's serves.
    pub fn has_dmabuf_ipc(&self) -> bool {
        let circumstances = self.session.board.circumstances();
        circumstances.contains(&Circumstance::DmabufIpc)
    }

    /// Gives back what the checks hold of a runtime that is about to stop.
    pub fn detach(&mut self) {
        self.close_channel();
        if self.has_dmabuf_ipc() {
            self.session.board.record(Circumstance::IpcServer);
        }
    }

    /// The memories that the scenario and the checks allocate from.
    fn used_memories(&self) -> BTreeSet<MemoryId> {
        let world = &self.session.world;
        let (machine, demand) = (world.machine, &world.demand);
        let usual = demand
            .gpus
            .iter()
            .flat_map(|&gpu| machine.place(gpu, Via::Pool, None));
        let mut memories = demand.memories.clone();
        memories.extend(usual.map(|place| place.memory));
        memories
    }

    /// Has the runtime cache a block in each GPU pool again, before a run's first and last readings. It
    /// drops those when the driver refuses it memory, which would feign or hide a leak of that size.
    pub fn refill_caches(&mut self) {
        for memory in self.used_memories() {
            if let Some(fragment) = self.trial_fragment(memory) {
                self.trial_free(fragment.extent);
            }
        }
    }

    fn trial_fragment(&mut self, memory: MemoryId) -> Option<Surface> {
        Some(Surface {
            gpu: Some(self.session.world.machine.gpu_of(memory)?),
            extent: self.trial_allocate(memory, PAGE_BYTES)?,
            kind: MemoryKind::VramFragment,
        })
    }

    /// Has the runtime make a cached block in each GPU pool, and the queues of the scenario's copies.
    pub fn warm_up(&mut self) {
        let world = &self.session.world;
        let demand = &world.demand;
        for memory in self.used_memories() {
            self.warm_up_pool(memory);
        }
        if !world.counts() {
            return;
        }
        for &ends in &demand.copies {
            if let [Some(from), Some(to)] = ends {
                self.warm_up_route([from, to]);
            }
        }
        if demand.prefetches {
            self.warm_up_prefetch();
        }
        if demand.has(Need::KernelDispatch) {
            demand
                .gpus
                .iter()
                .for_each(|&gpu| self.warm_up_kernels(gpu));
        }
    }

    fn warm_up_pool(&mut self, memory: MemoryId) {
        let Some(surface) = self.trial_fragment(memory) else {
            return;
        };
        let pattern = Pattern::Of(0);
        let site = surface.site(&(0..64), Call::AsyncCopy);
        if self.channel.has_staging() && self.write(surface, 0..64, pattern) {
            self.await_first_copy(site);
            if self.read(site, surface, 0..64, pattern, Flaw::Corrupted) {
                self.await_first_copy(site);
            }
        }
        self.trial_free(surface.extent);
    }

    /// Copies from one GPU to another, or within one.
    fn warm_up_route(&mut self, gpus: [AgentId; 2]) {
        let blocks = gpus.map(|gpu| self.trial_block(gpu, 2 * VRAM_BLOCK_BYTES));
        if let [Some(from), Some(to)] = blocks.map(|block| block.map(|it| Address(it.address))) {
            let grant = |block| [Value::len_of(&gpus), Agents(&gpus), NULL, block];
            let copy = [
                to,
                Agent(gpus[1]),
                from,
                Agent(gpus[0]),
                Bytes(DMA_BYTES),
                ZERO,
                NULL,
                Signal,
            ];
            let site = Site::new(Call::AsyncCopy, MemoryKind::Vram, [0, DMA_BYTES], DMA_BYTES);
            if [from, to].iter().all(|&it| {
                self.try_call(Site::bare(Call::AllowAccess), &grant(it))
                    .is_ok()
            }) && self.channel.reset_signal(self.session.hsa)
                && self.try_call(site, &copy).is_ok()
            {
                self.await_first_copy(site);
            }
        }
        blocks
            .into_iter()
            .flatten()
            .for_each(|it| self.trial_free(it));
    }

    /// Has the runtime start the thread that carries prefetches out.
    fn warm_up_prefetch(&mut self) {
        let Ok(address) = cpu::map_pages(PAGE_BYTES) else {
            return;
        };
        let (page, host) = (
            Extent::new(address, PAGE_BYTES),
            self.session.world.host.agent,
        );
        let site = Site::on(Call::SvmPrefetch, MemoryKind::System, page);
        let values = [
            Address(address),
            Bytes(PAGE_BYTES),
            Agent(host),
            ZERO,
            NULL,
            Signal,
        ];
        if self.channel.reset_signal(self.session.hsa) && self.try_call(site, &values).is_ok() {
            self.await_own_signal(site);
        }
        cpu::unmap_pages(page);
    }

    /// Has a GPU fill and copy by kernel: within its memory, and to and from the host's.
    fn warm_up_kernels(&mut self, gpu: AgentId) {
        let Some(block) = self.trial_block(gpu, 2 * VRAM_BLOCK_BYTES) else {
            return;
        };
        let [low, high] = [0, VRAM_BLOCK_BYTES].map(|offset| Address(block.address + offset));
        let _ = self.try_call(Site::bare(Call::Fill), &[low, ZERO, Number(1)]);
        for (to, from) in [(high, low), (low, Value::Staging), (Value::Staging, low)] {
            let _ = self.try_call(Site::bare(Call::Copy), &[to, from, Bytes(PAGE_BYTES)]);
        }
        self.trial_free(block);
    }

    /// Has the runtime start the thread that serves IPC handles, and finds out if it can make any.
    fn start_ipc(&mut self, gpu: AgentId) -> Flow {
        let Some(block) = self.trial_block(gpu, IPC_TRIAL_BYTES) else {
            return Ok(());
        };
        let site = Site::on(Call::IpcCreate, MemoryKind::Vram, block);
        let made = self.try_call(
            site,
            &[
                Address(block.address),
                Bytes(block.bytes),
                Value::Result(Output::IpcHandle),
            ],
        );
        // Releases differ in their default. The third `u32` of a dmabuf's handle names its server.
        let server = self.arguments.ipc_handle()[1] as u32;
        self.trial_free(block);
        if made.is_ok() {
            self.session
                .board
                .record(match server == std::process::id() {
                    true => Circumstance::DmabufIpc,
                    false => Circumstance::LegacyIpc,
                });
        }
        let world = &self.session.world;
        let may_be_legacy = !world.machine.contract().has_dmabuf_ipc
            || !world.scenario.turns_off(Tuning::EnableIpcModeLegacy);
        if made == Err(Status::INVALID_ARGUMENT) && may_be_legacy && resources::is_mainline_driver()
        {
            let why = "needs IPC: the runtime refuses it, as it does in its legacy mode on a mainline \
                kernel; from ROCm 6.3, HSA_ENABLE_IPC_MODE_LEGACY=0 ends that mode";
            return Err(Stop::Skipped(why.into()));
        }
        Ok(())
    }

    /// Waits for the one copy in flight. If that takes too long, the worker ends with a finding.
    fn await_first_copy(&mut self, site: Site) {
        let ticks = self.session.hsa.ticks_per_second().unwrap_or(0) / 10;
        let mut waited = Duration::ZERO;
        while let (Some(signal), started) = (self.channel.own_signal(), Instant::now())
            && self
                .showing(site, |hsa| hsa.signal_wait(signal, ticks))
                .is_ok_and(|it| it > 0)
        {
            // A pause of the whole process counts as one wait.
            waited += started.elapsed().min(2 * FIRST_COPY_POLL);
            if waited > FIRST_COPY_TIMEOUT {
                let actual = format!("it had not after {FIRST_COPY_TIMEOUT:?}");
                let wrong = Discrepancy::new(Flaw::Hung, "a small copy completes", actual);
                self.flag(Check::Timeout, site, wrong);
                self.session.outbox.send(&Event::Finished);
                process::exit_at_once();
            }
        }
        self.finish_transfers();
    }

    /// Makes a call whose failure is no finding. A step that needs it will show that.
    pub(super) fn try_call(&mut self, site: Site, values: &[Value]) -> Reply {
        self.arguments
            .set(self.session.hsa, values, || self.channel.words());
        self.invoke(&site)
    }

    fn trial_allocate(&mut self, memory: MemoryId, bytes: u64) -> Option<Extent> {
        let site = Site::new(Call::PoolAllocate, MemoryKind::Vram, [bytes, 0], bytes);
        let reply = self.try_call(site, &[Pool(memory), Bytes(bytes), ZERO, ADDRESS_OUT]);
        self.lacked_memory |= reply == Err(Status::OUT_OF_RESOURCES);
        let [address, _] = reply.ok()?;
        (address != 0).then_some(Extent::new(address, bytes))
    }

    /// A block of a GPU's usual pool for the checks' own use; none if that has no room.
    pub fn trial_block(&mut self, gpu: AgentId, bytes: u64) -> Option<Extent> {
        let place = self.session.world.machine.place(gpu, Via::Pool, None);
        self.trial_allocate(place.ok()?.memory, bytes)
    }

    pub fn trial_free(&mut self, block: Extent) {
        let site = Site::on(Call::PoolFree, MemoryKind::Vram, block);
        let _ = self.call(None, &site, &[Address(block.address)]);
    }
}
