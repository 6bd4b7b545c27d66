//! Writes and reads patterns: by the CPU, or by DMA through a buffer on the host.
//!
//! The CPU cannot reach VRAM behind a small BAR, and reads it very slowly behind a large one.
//! Many copies are in flight at once, each with its own signal, because without PCIe atomics a
//! signal cannot count more than one.

use std::ops::Range;

use hsa_stress_model::action::Value::{Address, Agents, Bytes, Pool};
use hsa_stress_model::action::{ADDRESS_OUT, Executor, NULL, Probe, Site, Surface, Value, ZERO};
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::pointer::Fact;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::{Discrepancy, PAGE_BYTES};
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Call, Check, limits};

use super::Thread;
use crate::cpu;
use crate::hsa::{End, Hsa, Signal};

/// A staging buffer and signals. The main thread opens one, and lends parts of it to the others.
#[derive(Default)]
pub struct Channel {
    staging: Option<Extent>,
    signals: Vec<Signal>,
    /// Each transfer's call and its part of the staging buffer, and for a read what it must bring.
    in_flight: Vec<(Site, Extent, Option<Read>)>,
    used_bytes: u64,
    /// How many threads the process has while ROCr makes no copy within the host, if it is to make any.
    pub threads_at_rest: Option<u64>,
}

/// What memory must hold from an offset on, and what it means if it does not.
#[derive(Clone, Copy)]
struct Read {
    blamed: Site,
    whole: Extent,
    offset: u64,
    pattern: Pattern,
    flaw: Flaw,
}

impl Channel {
    /// One thread's share of the channel.
    pub fn share(&self, thread: u32, threads: u32) -> Self {
        let staging = self.staging.map(|all| {
            let bytes = all.bytes / u64::from(threads) / PAGE_BYTES * PAGE_BYTES;
            Extent::new(all.address + bytes * u64::from(thread), bytes)
        });
        let each = self.signals.len() / threads as usize;
        Self {
            staging,
            signals: self.signals[each * thread as usize..][..each].to_vec(),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn has_staging(&self) -> bool {
        self.staging.is_some()
    }

    /// The signal for a step's own call, while no transfer is in flight.
    pub fn own_signal(&self) -> Option<Signal> {
        self.signals.first().copied()
    }

    pub fn reset_signal(&self, hsa: &Hsa) -> bool {
        self.own_signal()
            .is_some_and(|signal| hsa.signal_reset(signal).is_ok())
    }

    /// That signal and the staging buffer, as arguments.
    pub fn words(&self) -> (u64, u64) {
        let signal = self.own_signal().map_or(0, |signal| signal.0.0);
        (signal, self.staging.map_or(0, |staging| staging.address))
    }
}

impl Thread<'_> {
    /// Makes the channel, with enough for the scenario's threads.
    pub(super) fn open_channel(&mut self) {
        let demand = &self.session.world.demand;
        let threads = u64::from(demand.threads);
        let each = if demand.chains {
            limits::CHAIN as u64 + 1
        } else {
            1
        };
        let signals = (threads.max(1) * each).max(16);
        let create = |_| self.untimed_call(Site::bare(Call::SignalCreate), Hsa::signal_create);
        self.channel.signals = (0..signals).map_while(create).collect();
        self.channel.in_flight.reserve(self.channel.signals.len());
        self.channel.staging = self.make_staging((threads * (32 << 10)).max(1 << 20));
    }

    fn make_staging(&mut self, bytes: u64) -> Option<Extent> {
        let world = &self.session.world;
        let gpus = Vec::from_iter(world.demand.gpus.iter().copied());
        gpus.first()?;
        let site = Site::new(Call::PoolAllocate, MemoryKind::Host, [bytes, 0], bytes);
        let values = [Pool(world.host.memory), Bytes(bytes), ZERO, ADDRESS_OUT];
        let [address, _] = self
            .call(None, &site, &values)
            .ok()
            .filter(|it| it[0] != 0)?;
        let staging = Extent::new(address, bytes);
        let site = |call| Site::on(call, MemoryKind::Host, staging);
        let values = [Value::len_of(&gpus), Agents(&gpus), NULL, Address(address)];
        self.call(None, &site(Call::AllowAccess), &values).ok()?;
        let probe = Probe::PointerInfo(address, &[Fact::Gpus(&gpus, false)]);
        self.probe(site(Call::PointerInfo), probe)
            .then_some(staging)
    }

    pub fn close_channel(&mut self) {
        let channel = std::mem::take(&mut self.channel);
        // ROCr makes each copy within the host on a thread, which still uses its signal after lowering it.
        if let Some(threads) = channel.threads_at_rest {
            self.session.host.await_threads(threads);
        }
        for signal in channel.signals {
            self.untimed_call(Site::bare(Call::SignalDestroy), |hsa| {
                hsa.signal_destroy(signal)
            });
        }
        if let Some(staging) = channel.staging {
            let site = Site::on(Call::PoolFree, MemoryKind::Host, staging);
            let _ = self.call(None, &site, &[Address(staging.address)]);
        }
    }

    /// Sets signals to 1 for a step's own calls. No transfer may start until those have ended.
    pub(super) fn lend_signals(&mut self, count: usize) -> Vec<u64> {
        self.finish_transfers();
        let reset = |&it: &Signal| self.session.hsa.signal_reset(it).is_ok().then_some(it.0.0);
        self.channel
            .signals
            .iter()
            .take(count)
            .map_while(reset)
            .collect()
    }

    pub(super) fn write(&mut self, surface: Surface, part: Range<u64>, pattern: Pattern) -> bool {
        if let Some(gpu) = surface.gpu {
            return self.transfer(gpu, surface, part, pattern, None);
        }
        let (site, at) = (surface.site(&part, Call::CpuWrite), surface.part(&part));
        self.showing(site, |_| cpu::write(at, pattern, part.start));
        true
    }

    pub(super) fn read(
        &mut self,
        blamed: Site,
        surface: Surface,
        part: Range<u64>,
        pattern: Pattern,
        flaw: Flaw,
    ) -> bool {
        let read = Read {
            blamed,
            whole: surface.extent,
            offset: part.start,
            pattern,
            flaw,
        };
        if let Some(gpu) = surface.gpu {
            // A read that moves nothing must not find an earlier transfer's bytes.
            let filler = Pattern::Repeating(0xdead_beef);
            return self.transfer(gpu, surface, part, filler, Some(read));
        }
        let (site, at) = (surface.site(&part, Call::CpuRead), surface.part(&part));
        self.showing(site, |_| self.compare(at, read))
    }

    fn compare(&self, at: Extent, read: Read) -> bool {
        let Some(found) = cpu::compare(at, read.pattern, read.offset) else {
            return true;
        };
        let flaw = match read.pattern {
            Pattern::Repeating(word) if found.actual.iter().all(|&it| it == word as u8) => {
                Flaw::LowByteFill
            }
            _ => read.flaw,
        };
        let [expected, actual] = [found.expected, found.actual]
            .map(|all| Vec::from_iter(all.iter().map(|byte| format!("{byte:02x}"))).join(" "));
        let (offset, size, address) = (found.offset, bytes(read.whole.bytes), read.whole.address);
        let expected = format!("bytes {expected} at offset {offset} of the {size} at {address:#x}");
        let wrong = Discrepancy::new(flaw, expected, format!("bytes {actual}"));
        self.flag(Check::Content, read.blamed, wrong);
        false
    }

    /// Starts to move part of a surface to the staging buffer if it is to be `read`, and else from
    /// there. The buffer first gets `pattern`. Returns whether that could be done.
    fn transfer(
        &mut self,
        gpu: AgentId,
        surface: Surface,
        part: Range<u64>,
        pattern: Pattern,
        read: Option<Read>,
    ) -> bool {
        let Some(staging) = self.channel.own_signal().and(self.channel.staging) else {
            let why = || "there is no staging buffer for DMA".into();
            self.session.not_checked(Check::Content, why);
            return false;
        };
        for offset in part.clone().step_by(staging.bytes as usize) {
            let (channel, bytes) = (&self.channel, (part.end - offset).min(staging.bytes));
            if channel.in_flight.len() == channel.signals.len()
                || channel.used_bytes + bytes > staging.bytes
            {
                self.finish_transfers();
            }
            let staged = Extent::new(staging.address + self.channel.used_bytes, bytes);
            cpu::write(staged, pattern, offset);
            let end = |address, agent| End { address, agent };
            let host = end(staged.address, self.session.world.host.agent);
            let device = end(surface.extent.address + offset, gpu);
            let (to, from) = read.map_or((device, host), |_| (host, device));
            let signal = self.channel.signals[self.channel.in_flight.len()];
            let site = surface.site(&(offset..offset + bytes), Call::AsyncCopy);
            let copy = |hsa: &Hsa| {
                hsa.signal_reset(signal)?;
                hsa.async_copy(to, from, bytes, signal)
            };
            if self.untimed_call(site, copy).is_none() {
                return false;
            }
            let read = read.map(|read| Read { offset, ..read });
            self.slot.show_unawaited(&site, self.position);
            self.channel.in_flight.push((site, staged, read));
            self.channel.used_bytes += bytes.next_multiple_of(64);
        }
        true
    }

    /// Waits for every transfer, and compares what was read. Returns whether none of that differed.
    pub(super) fn finish_transfers(&mut self) -> bool {
        let Channel {
            in_flight, signals, ..
        } = &self.channel;
        if let Some(&(site, ..)) = in_flight.first() {
            self.give_way(site);
        }
        let mut agrees = true;
        for (&(site, staged, read), &signal) in in_flight.iter().zip(signals) {
            if self.await_signal(site, signal)
                && let Some(read) = read
            {
                agrees &= self.compare(staged, read);
            }
        }
        self.slot.forget_unawaited();
        self.channel.in_flight.clear();
        self.channel.used_bytes = 0;
        agrees
    }

    /// The runtime waits by spinning, so others get their turn first.
    fn give_way(&self, site: Site) {
        self.showing(site, |_| std::thread::yield_now());
    }

    pub(super) fn await_own_signal(&self, site: Site) -> bool {
        let signal = self.channel.own_signal();
        self.give_way(site);
        signal.is_some_and(|signal| self.await_signal(site, signal))
    }

    /// Waits for the asynchronous call at `site`. Returns whether it worked.
    pub(super) fn await_signal(&self, site: Site, signal: Signal) -> bool {
        let mut value = 1;
        // A wait may return early. One that never ends is the supervisor's to report.
        self.showing(site, |hsa| {
            while value > 0 {
                value = hsa.signal_wait(signal, u64::MAX).unwrap_or(-1);
            }
        });
        if value != 0 {
            let (expected, actual) = (
                "its signal falls from 1 to 0",
                format!("it fell to {value}"),
            );
            self.flag(
                Check::Status,
                site,
                Discrepancy::new(Flaw::SignalFailed, expected, actual),
            );
        }
        value == 0
    }
}
