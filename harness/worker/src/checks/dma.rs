//! Reads and writes a GPU's memory by DMA, through a buffer on the host.
//!
//! The CPU cannot reach VRAM behind a small BAR, and reads it very slowly behind a large one.
//! Many copies are in flight at once, each with its own signal, because without PCIe atomics a
//! signal cannot count more than one.

use std::ops::Range;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_scenario::{Call, Check};

use super::{Expectation, Surface};
use crate::cpu;
use crate::hsa::{End, Signal};
use crate::runner::{Runner, Site};

/// A staging buffer and signals. The main thread opens one, and lends parts of it to the others.
#[derive(Default)]
pub struct Channel {
    staging: Option<Extent>,
    signals: Vec<Signal>,
    in_flight: Vec<Transfer>,
    used_bytes: u64,
}

struct Transfer {
    site: Site,
    staged: Extent,
    /// For a read: the offset that it started at, and what it must bring.
    read: Option<(u64, Surface, Expectation)>,
}

impl Channel {
    /// One thread's share of the channel.
    pub fn share(&self, thread: u32, threads: u32) -> Self {
        let (thread, threads) = (thread as usize, threads as usize);
        let staging = self.staging.map(|all| {
            let bytes = all.bytes / threads as u64 / 4096 * 4096;
            Extent {
                address: all.address + bytes * thread as u64,
                bytes,
            }
        });
        let each = self.signals.len() / threads;
        Self {
            staging,
            signals: self.signals[each * thread..][..each].to_vec(),
            ..Self::default()
        }
    }

    /// A signal for a step's own copy, while none of the channel's is in flight.
    pub fn spare_signal(&self) -> Option<Signal> {
        self.signals.first().copied()
    }

    /// The staging buffer, which every GPU of the scenario can reach.
    pub fn staging(&self) -> Option<Extent> {
        self.staging
    }
}

impl Runner<'_> {
    /// Makes the channel, with enough for the scenario's threads.
    pub fn open_channel(&mut self) {
        let world = self.world;
        let threads = u64::from(world.demand.threads);
        let create = |_| self.aside(Site::bare(Call::SignalCreate), |hsa| hsa.signal_create());
        self.channel.signals = (0..threads.max(16)).map_while(create).collect();
        self.channel.in_flight.reserve(self.channel.signals.len());
        let gpus: Vec<AgentId> = world.demand.gpus.iter().copied().collect();
        if gpus.is_empty() {
            return;
        }
        let bytes = (threads * (32 << 10)).max(1 << 20);
        let site = Site::new(Call::PoolAllocate, MemoryKind::Host, [bytes, 0], bytes);
        let address = self.aside(site, |hsa| hsa.pool_allocate(world.cpu.1, bytes, 0));
        let Some(staging) = address
            .filter(|&address| address != 0)
            .map(|address| Extent { address, bytes })
        else {
            return;
        };
        let site = Site::on(Call::AllowAccess, MemoryKind::Host, staging);
        if self
            .aside(site, |hsa| hsa.allow_access(&gpus, staging.address))
            .is_some()
            && self.is_mapped_to(staging, &gpus)
        {
            self.channel.staging = Some(staging);
        }
    }

    pub fn close_channel(&mut self) {
        let channel = std::mem::take(&mut self.channel);
        for signal in channel.signals {
            self.aside(Site::bare(Call::SignalDestroy), |hsa| {
                hsa.signal_destroy(signal)
            });
        }
        if let Some(staging) = channel.staging {
            self.aside(Site::on(Call::PoolFree, MemoryKind::Host, staging), |hsa| {
                hsa.pool_free(staging.address)
            });
        }
    }

    /// Starts to write a pattern into part of a surface, or with `read` to compare it. Returns
    /// whether that could be done.
    pub(super) fn transfer(
        &mut self,
        gpu: AgentId,
        surface: Surface,
        part: Range<u64>,
        pattern: Pattern,
        read: Option<Expectation>,
    ) -> bool {
        let Some(staging) = self
            .channel
            .staging
            .filter(|_| !self.channel.signals.is_empty())
        else {
            self.world.not_checked(Check::Content, || {
                "there is no staging buffer for DMA".into()
            });
            return false;
        };
        let mut offset = part.start;
        while offset < part.end {
            let bytes = (part.end - offset).min(staging.bytes);
            let channel = &self.channel;
            if channel.in_flight.len() == channel.signals.len()
                || channel.used_bytes + bytes > staging.bytes
            {
                self.flush();
            }
            let staged = Extent {
                address: staging.address + self.channel.used_bytes,
                bytes,
            };
            let host = End {
                address: staged.address,
                agent: self.world.cpu.0,
            };
            let device = End {
                address: surface.extent.address + offset,
                agent: gpu,
            };
            // A read that moves nothing must not find an earlier transfer's bytes.
            cpu::write(
                staged,
                if read.is_some() {
                    Pattern::repeating(0xdead_beef)
                } else {
                    pattern
                },
                offset,
            );
            let (to, from) = if read.is_some() {
                (host, device)
            } else {
                (device, host)
            };
            let signal = self.channel.signals[self.channel.in_flight.len()];
            let site = Site::new(
                Call::AsyncCopy,
                surface.kind,
                [device.address, bytes],
                bytes,
            );
            let copy = |hsa: &crate::hsa::Hsa| {
                hsa.signal_reset(signal)?;
                hsa.async_copy(to, from, bytes, signal)
            };
            if self.aside(site, copy).is_none() {
                return false;
            }
            let read = read.map(|expectation| (offset, surface, expectation));
            self.channel.in_flight.push(Transfer { site, staged, read });
            self.channel.used_bytes += bytes.next_multiple_of(64);
            offset += bytes;
        }
        true
    }

    /// Waits for every transfer, and compares what was read.
    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.channel.in_flight.is_empty() {
            self.finish_transfers();
        }
    }

    #[inline(never)]
    fn finish_transfers(&mut self) {
        for (transfer, &signal) in self.channel.in_flight.iter().zip(&self.channel.signals) {
            if self.await_signal(transfer.site, signal)
                && let Some((offset, surface, expectation)) = transfer.read
                && let Some(difference) = cpu::compare(transfer.staged, expectation.pattern, offset)
            {
                self.report_difference(surface, transfer.site, expectation, &difference);
            }
        }
        self.channel.in_flight.clear();
        self.channel.used_bytes = 0;
    }

    /// Waits for the asynchronous call at `site`. Returns whether it worked.
    pub fn await_signal(&self, site: Site, signal: Signal) -> bool {
        let wait = |hsa: &crate::hsa::Hsa| loop {
            // A wait may return early. One that never ends is the supervisor's to report.
            match hsa.signal_wait(signal, u64::MAX) {
                Ok(1..) => {}
                other => break other.unwrap_or(-1),
            }
        };
        let value = self.showing(site, wait);
        if value != 0 {
            let wrong = Discrepancy::new(
                Flaw::SignalFailed,
                "its signal falls from 1 to 0",
                format!("it fell to {value}"),
            );
            self.flag(Check::Status, site, wrong);
        }
        value == 0
    }
}
