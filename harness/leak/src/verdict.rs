//! Draws conclusions at the end of a pass, and decides whether the steps must run again.

use std::time::Duration;

use crate::Metric::*;
use crate::counter::Counter;
use crate::detector::FREE_TIMEOUT;
use crate::evidence::{self, Judgement, Pass};
use crate::{Blame, Counters, Detector, Gpu, Metric};

/// The allocator's own caches move the heap by about this much.
const HEAP_FLOOR_BYTES: u64 = 64 << 10;
/// The runtime may retain less memory or address space than this with no visible reason.
const RETAINED_BYTES: u64 = 4 << 20;
const RETAINED_POLL: Duration = Duration::from_millis(20);
/// The address space that the C library reserves for a thread's heap.
const ARENA_BYTES: u64 = 64 << 20;
/// A shared counter that ends further than this below its baseline was moved by another process.
const FOREIGN_FALL_BYTES: i64 = 32 << 20;
/// The longest pause in which drift is measured.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// Another pass starts only if this many would fit before the deadline.
const TIME_MARGIN: u32 = 3;

/// A defect, or a reason why one could be missed.
#[derive(Debug, PartialEq)]
pub enum Conclusion<B> {
    Excess(Excess<B>),
    /// `MEMORY_AVAIL` fell by this wrong amount at every trial, while the driver's count followed.
    WrongFreeMemory {
        fall: i64,
    },
    /// No counter follows this GPU's memory.
    NoCounter(Gpu),
    /// Other processes move this GPU's counters, and it has no private one.
    Noisy(Gpu),
    /// This counter rose, and there is no time for another pass.
    OutOfTime(Metric),
}

/// A counter that stood above its allowance.
#[derive(Debug, PartialEq)]
pub struct Excess<B> {
    pub symptom: Symptom,
    pub metric: Metric,
    pub amount: u64,
    pub passes: usize,
    pub step: Option<B>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Symptom {
    /// Every pass leaves at least the amount behind.
    Grows,
    /// In every pass, the amount outlives the step that should release it, but not the pass.
    ReleasedLate,
    /// In every pass, the step takes the amount beyond its allowance.
    Costly,
    /// The first pass left the amount for good, and later ones added nothing.
    Retained,
}

/// What the caller knows of a pass that has ended.
#[derive(Clone, Copy)]
pub struct PassInfo {
    pub took: Duration,
    /// How much of the first pass is in timed steps, which later passes cut short.
    pub timed: Duration,
    /// When all passes must have ended, on the [`Clock`](crate::Clock).
    pub deadline: Duration,
    /// Whether anything has run that initialises threads or queues at first use, and keeps them.
    pub lazy_init: bool,
}

impl<B: Blame> Detector<B> {
    /// Judges a pass once everything is released. Also returns whether another must run.
    pub fn end_pass(
        &mut self,
        counters: &impl Counters,
        info: PassInfo,
    ) -> (Vec<Conclusion<B>>, bool) {
        self.read_residuals(counters);
        self.passes += 1;
        // The first pass only raises a suspicion, and may be long.
        if self.passes > 1 {
            self.measure_drift(counters, info);
        }
        let mut conclusions = self.close_decided(counters, info);
        let Some(undecided) = self.counters.iter().find(|c| c.active) else {
            let noisy = self
                .by_gpu()
                .filter(|all| all.iter().all(Counter::is_shared) && all.iter().any(|c| c.noisy));
            conclusions.extend(noisy.filter_map(|all| all[0].gpu).map(Conclusion::Noisy));
            return (conclusions, false);
        };
        let expected = match self.passes {
            1 => info.took.saturating_sub(info.timed),
            _ => info.took,
        };
        let fits = counters.now() + expected * TIME_MARGIN <= info.deadline;
        if !fits {
            conclusions.push(Conclusion::OutOfTime(undecided.metric));
        }
        (conclusions, fits)
    }

    fn read_residuals(&mut self, counters: &impl Counters) {
        for index in 0..self.counters.len() {
            let counter = &mut self.counters[index];
            if !counter.active {
                continue;
            }
            let waited_already = counter.is_shared() && !counter.pass.rises.is_empty();
            counter.excess = 0;
            self.settle(counters, index, !waited_already);
            let counter = &mut self.counters[index];
            let mut pass = Pass::left(counter.level - counter.allowed(counters) as i64);
            pass.rises = std::mem::take(&mut counter.pass.rises);
            counter.history.push(pass);
        }
    }

    /// Pauses for as long as the pass took, to see what suspect shared counters do by themselves.
    fn measure_drift(&mut self, counters: &impl Counters, info: PassInfo) {
        let suspects: Vec<_> = (self.counters.iter_mut())
            .filter(|c| c.active && c.is_shared() && !matches!(c.judge(info), Judgement::Cleared))
            .map(|counter| (counter.read(counters), counter))
            .collect();
        if let Some(settle_time) = suspects.iter().map(|(_, c)| c.settle_time()).max() {
            counters.sleep(info.took.min(LONGEST_PAUSE) + settle_time);
        }
        for (before, counter) in suspects {
            let readings = before.zip(counter.read(counters));
            let drift = readings.map_or(0, |(before, now)| now.abs_diff(before));
            counter.noisy |= drift > 0;
            if let Some(pass) = counter.history.last_mut() {
                pass.drift = drift;
            }
        }
    }

    /// Stops reading every counter that is decided. A resource is reported by one counter only.
    fn close_decided(&mut self, counters: &impl Counters, info: PassInfo) -> Vec<Conclusion<B>> {
        let (mut conclusions, mut reported) = (Vec::new(), Vec::new());
        for counter in self.counters.iter_mut().filter(|c| c.active) {
            let resource = match counter.metric {
                DeviceVram | RuntimeVram => (counter.gpu, ProcessVram),
                metric => (counter.gpu, metric),
            };
            let judgement = match reported.contains(&resource) {
                true => Judgement::Cleared,
                false => counter.judge(info),
            };
            counter.active = matches!(judgement, Judgement::Open);
            let fell = |pass: &Pass<B>| pass.residual < -FOREIGN_FALL_BYTES;
            counter.noisy |= counter.is_shared() && counter.history.iter().any(fell);
            let mut report = |symptom, amount, step| {
                reported.push(resource);
                conclusions.push(Conclusion::Excess(Excess {
                    symptom,
                    metric: counter.metric,
                    amount,
                    passes: counter.history.len(),
                    step,
                }));
            };
            match judgement {
                Judgement::Grows { least, culprit } => report(Symptom::Grows, least, culprit),
                Judgement::Holds(rises) => {
                    for rise in rises {
                        let symptom = match rise.step.releases() {
                            true => Symptom::ReleasedLate,
                            false => Symptom::Costly,
                        };
                        report(symptom, rise.amount, Some(rise.step));
                    }
                }
                Judgement::Cleared if let Some(amount) = counter.retained(counters, info) => {
                    report(Symptom::Retained, amount, counter.history[0].culprit());
                }
                Judgement::Cleared | Judgement::Open => {}
            }
        }
        conclusions
    }
}

impl<B: Blame> Counter<B> {
    fn judge(&self, info: PassInfo) -> Judgement<B> {
        // The C library's caches of small blocks and of thread stacks take a few passes to fill,
        // so the counters that they move need as many as a shared one.
        let (cached, floor) = match self.metric {
            Heap => (true, HEAP_FLOOR_BYTES),
            AddressSpace | Mappings => (info.lazy_init, 0),
            _ => (false, 0),
        };
        evidence::judge(&self.history, cached || self.is_shared(), floor)
    }

    /// What the first pass left for good, where a private counter shows it and no first use
    /// explains it. That is a leak which does not recur, or a cache bounded only by its first size.
    fn retained(&self, counters: &impl Counters, info: PassInfo) -> Option<u64> {
        let least = match self.metric {
            _ if info.lazy_init => return None,
            ProcessVram | AddressSpace => RETAINED_BYTES,
            Descriptors => 1,
            _ => return None,
        };
        let significant = |amount: i64| {
            let amount = u64::try_from(amount).ok()?;
            // Any thread of the runtime may be given an arena, whenever it first allocates.
            let is_arenas = |count: u64| amount.abs_diff(count * ARENA_BYTES) < RETAINED_BYTES;
            let explained = self.metric == AddressSpace && (1..=2).any(is_arenas);
            (amount >= least && !explained).then_some(amount)
        };
        let at_end = self.carried + self.history.last()?.residual;
        let mut amount = significant(at_end)?;
        // A thread that is making its arena holds more for a moment, which on a loaded machine can
        // outlast both passes. What is retained is still there after a wait.
        let started = counters.now();
        while counters.now() - started < FREE_TIMEOUT {
            counters.sleep(RETAINED_POLL);
            amount = significant(at_end + self.read(counters)? - (self.baseline + self.level))?;
        }
        Some(amount)
    }
}
