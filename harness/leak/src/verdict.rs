//! Draws conclusions at the end of a pass, and decides whether the steps must run again.

use std::time::Duration;

use crate::Metric::*;
use crate::counter::Counter;

use crate::evidence::{self, Judgement, Pass};
use crate::{Blame, Counters, Detector, Gpu, Metric};

/// The allocator's own caches move the heap by about this much.
const HEAP_FLOOR_BYTES: u64 = 64 << 10;
/// The runtime may retain less memory or address space than this with no visible reason.
pub const RETAINED_BYTES: u64 = 4 << 20;
/// The same for the heap, where the harness's own tables keep their capacity.
const RETAINED_HEAP_BYTES: u64 = 16 << 20;
/// How long a counter that has been noisy is watched, to see whether another moves with it.
const NOISE_TIMEOUT: Duration = Duration::from_millis(250);
const NOISE_POLL: Duration = Duration::from_millis(1);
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
    /// This GPU refused the trial allocation, so none of its counters is trusted.
    NoRoom(Gpu),
    /// Other processes move every one of this GPU's counters.
    Noisy(Gpu),
    /// This GPU has no private counter, and the time for waiting between steps ran out.
    Slow(Gpu),
    /// This shared counter rose by this much once and for good, as another process may have made it.
    RoseOnce(Metric, u64),
    /// This counter could not be read at the end of a pass.
    Unreadable(Metric),
    /// This counter rose, and there is no time for another pass.
    OutOfTime(Metric),
}

/// A counter that stood above its allowance.
#[derive(Debug, PartialEq)]
pub struct Excess<B> {
    pub symptom: Symptom,
    pub metric: Metric,
    pub amount: u64,
    /// What each pass left, from the first.
    pub residuals: Vec<i64>,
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
    /// The amount stayed for good, but not every pass added to it. Usually only the first did.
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
}

impl<B: Blame> Detector<B> {
    /// Judges a pass once everything is released. Also returns whether another must run.
    pub fn end_pass(
        &mut self,
        counters: &impl Counters,
        info: PassInfo,
    ) -> (Vec<Conclusion<B>>, bool) {
        let mut conclusions = self.read_residuals(counters);
        self.passes += 1;
        // The first pass only raises a suspicion, and may be long.
        if self.passes > 1 {
            self.measure_drift(counters, info);
        }
        self.prefer_quiet(counters);
        conclusions.extend(self.close_decided());
        let Some(undecided) = self.counters.iter().find(|c| c.active) else {
            let gap = |all: &[Counter<B>]| match all[0].gpu? {
                gpu if all.iter().all(|c| c.noisy) => Some(Conclusion::Noisy(gpu)),
                gpu => all
                    .iter()
                    .all(|c| c.noisy || c.missed_steps)
                    .then_some(Conclusion::Slow(gpu)),
            };
            conclusions.extend(self.by_gpu().filter_map(gap));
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

    fn read_residuals(&mut self, counters: &impl Counters) -> Vec<Conclusion<B>> {
        let mut unreadable = Vec::new();
        for index in 0..self.counters.len() {
            let counter = &mut self.counters[index];
            if !counter.active {
                continue;
            }
            // An excess that has outlasted one long wait is not waited for again.
            let known = match counter.history.last() {
                Some(last) if !evidence::is_deciding(self.passes) => last.residual.max(0) as u64,
                _ => counter.excess,
            };
            counter.excess = if counter.is_shared() { known } else { 0 };
            self.settle(counters, index, true);
            let counter = &mut self.counters[index];
            if (1..=known).contains(&counter.excess) {
                counter.excess = 0;
                counter.poll(counters, |it, _| it.settle_time());
            }
            if counter.unreadable {
                counter.active = false;
                unreadable.push(Conclusion::Unreadable(counter.metric));
            }
            let mut pass = std::mem::replace(&mut counter.pass, Pass::left(0));
            pass.residual = counter.level - counter.allowed(counters) as i64;
            let fell = counter.level < -FOREIGN_FALL_BYTES;
            counter.noisy |= counter.is_shared() && fell;
            counter.history.push(pass);
        }
        unreadable
    }

    /// Drops a GPU's noisy counters if another shared one is seen to hold still while they rise.
    fn prefer_quiet(&mut self, counters: &impl Counters) {
        let mut dropped = Vec::new();
        for group in self.counters.chunk_by_mut(|a, b| a.gpu == b.gpu) {
            let mut shared = Vec::from_iter(group.iter_mut().filter(|c| c.is_shared()));
            if shared.iter().all(|c| c.noisy) || !shared.iter().any(|c| c.noisy) {
                continue;
            }
            let read_all = || Vec::from_iter(shared.iter().map(|c| c.read(counters)));
            let (started, mut before) = (counters.now(), read_all());
            let mut rises = vec![0; shared.len()];
            // A second rise shows that the first did not fall between two counters' readings.
            while counters.now() - started < NOISE_TIMEOUT && rises.iter().all(|&count| count < 2) {
                counters.sleep(NOISE_POLL);
                let now = read_all();
                for (count, (now, before)) in rises.iter_mut().zip(now.iter().zip(before)) {
                    *count += u32::from(*now > before);
                }
                before = now;
            }
            let has_shown = rises.contains(&2);
            shared
                .iter_mut()
                .zip(rises)
                .for_each(|(c, count)| c.noisy |= count > 0 || !has_shown);
            if shared.iter().any(|c| !c.noisy) {
                dropped.push(shared[0].gpu);
            }
        }
        self.counters
            .retain(|c| !(c.noisy && dropped.contains(&c.gpu)));
    }

    /// Pauses for as long as the pass took, to see what suspect shared counters do by themselves.
    fn measure_drift(&mut self, counters: &impl Counters, info: PassInfo) {
        let suspects: Vec<_> = (self.counters.iter_mut())
            .filter(|c| c.active && c.is_shared() && !matches!(c.judge(), Judgement::Cleared))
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
    fn close_decided(&mut self) -> Vec<Conclusion<B>> {
        let (mut conclusions, mut reported) = (Vec::new(), Vec::new());
        // A counter that a dropped cache has lowered sees no step rise, where another still does.
        let culprits = Vec::from_iter(self.counters.iter().filter_map(|counter| {
            let last = counter.history.last()?;
            let is_witness = counter.active && !counter.noisy && last.residual > 0;
            Some((counter.resource(), last.culprit().filter(|_| is_witness)?))
        }));
        for counter in self.counters.iter_mut().filter(|c| c.active) {
            let resource = counter.resource();
            let is_new = !reported.contains(&resource);
            let judgement = if is_new {
                counter.judge()
            } else {
                Judgement::Cleared
            };
            counter.active = matches!(judgement, Judgement::Open);

            let mut report = |symptom, amount, step| {
                reported.push(resource);
                conclusions.push(Conclusion::Excess(Excess {
                    symptom,
                    metric: counter.metric,
                    amount,
                    residuals: Vec::from_iter(counter.history.iter().map(|pass| pass.residual)),
                    step,
                }));
            };
            match judgement {
                Judgement::Grows { least, culprit } => {
                    let seen = culprits.iter().find(|it| it.0 == resource);
                    report(Symptom::Grows, least, culprit.or(seen.map(|it| it.1)));
                }
                Judgement::Holds(rises) => {
                    for rise in rises {
                        let symptom = match rise.step.releases() {
                            true => Symptom::ReleasedLate,
                            false => Symptom::Costly,
                        };
                        report(symptom, rise.amount, Some(rise.step));
                    }
                }
                Judgement::Cleared if is_new && let Some(amount) = counter.retained() => {
                    match counter.is_shared() {
                        true => conclusions.push(Conclusion::RoseOnce(counter.metric, amount)),
                        false => report(Symptom::Retained, amount, counter.history[0].culprit()),
                    }
                }
                Judgement::Cleared | Judgement::Open => {}
            }
        }
        conclusions
    }
}

impl<B: Blame> Counter<B> {
    /// What it counts. Several count a GPU's VRAM.
    fn resource(&self) -> (Option<Gpu>, Metric) {
        match self.metric {
            DeviceVram | RuntimeVram => (self.gpu, ProcessVram),
            metric => (self.gpu, metric),
        }
    }

    fn judge(&self) -> Judgement<B> {
        // The C library's caches of small blocks take a few passes to fill, so the heap needs as
        // many as a shared counter.
        match self.metric {
            Heap => evidence::judge(&self.history, true, HEAP_FLOOR_BYTES),
            _ => evidence::judge(&self.history, self.is_shared(), 0),
        }
    }

    /// What the passes left for good in all. That is a leak which does not always recur, or a cache
    /// bounded only by its first size.
    fn retained(&self) -> Option<u64> {
        let least = match self.metric {
            ProcessVram | AddressSpace => RETAINED_BYTES,
            _ if self.is_shared() && !self.noisy => RETAINED_BYTES,
            Heap => RETAINED_HEAP_BYTES,
            Descriptors => 1,
            _ => return None,
        };
        let amount = u64::try_from(self.carried + self.history.last()?.residual);
        amount.ok().filter(|&amount| amount >= least)
    }
}
