//! Finds the counters that follow this process's memory.
//!
//! A GPU's counter may be absent, describe a whole partitioned card, or count another kind of
//! memory. So none is trusted until a trial allocation has moved it.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Metric::*;
use crate::counter::Counter;
use crate::{Conclusion, Counters, Detector, Gpu};

/// The size of a trial allocation: three of ROCr's 2 MiB blocks, too large for any cache.
pub const TRIAL_BYTES: u64 = 6 << 20;
/// How far it should move a counter, with up to a block of page tables.
const EXACT: RangeInclusive<i64> = TRIAL_BYTES as i64..=TRIAL_BYTES as i64 + (2 << 20);
/// How often it is made, while another process moves a counter at the same moment.
const TRIALS: u32 = 4;
/// The longest lag that is measured, and the resolution.
const LONGEST_LAG: Duration = Duration::from_millis(250);
const LAG_POLL: Duration = Duration::from_millis(1);
/// How long a counter must be still after a fall, which may have been that of an earlier free.
const STILL_TIME: Duration = Duration::from_millis(50);

impl<B> Detector<B> {
    /// A detector over the process's counters, and those of `gpus` that can be trusted.
    pub fn calibrate(counters: &mut impl Counters, gpus: &[Gpu]) -> (Self, Vec<Conclusion<B>>) {
        // Private counters come first: a shared one need not wait to confirm what they show.
        let own = [Threads, Descriptors, AddressSpace, Mappings, Heap];
        let per_gpu = [ProcessVram, DeviceVram, DeviceGtt, RuntimeVram];
        let of_gpu = |&gpu| per_gpu.map(|metric| Counter::new(metric, Some(gpu)));
        let mut found: Vec<_> = gpus.iter().flat_map(of_gpu).collect();
        let (mut conclusions, mut refused) = (Vec::new(), Vec::new());
        for &gpu in gpus {
            match run_trials(counters, &mut found, gpu) {
                Some(falls) => conclusions.extend(judge_free_memory(counters, &found, gpu, &falls)),
                None => refused.push(gpu),
            }
        }
        found.retain(|c| c.gpu.is_some_and(|gpu| c.follows.contains(&gpu)));
        for &gpu in gpus {
            if !found.iter().any(|c| c.follows.contains(&gpu)) {
                conclusions.push(match refused.contains(&gpu) {
                    true => Conclusion::NoRoom(gpu),
                    false => Conclusion::NoCounter(gpu),
                });
            }
        }
        found.splice(..0, own.map(|metric| Counter::new(metric, None)));
        (Self::new(found), conclusions)
    }
}

/// Notes which counters a GPU's allocations move. Returns how far `MEMORY_AVAIL` fell each time.
fn run_trials<B, C: Counters>(
    counters: &mut C,
    candidates: &mut [Counter<B>],
    gpu: Gpu,
) -> Option<Vec<i64>> {
    let mut falls = Vec::new();
    for attempt in 1..=TRIALS {
        let read_all = |counters: &C| candidates.iter().map(|c| c.read(counters)).collect();
        let before: Vec<_> = read_all(counters);
        let during = counters.trial(gpu, TRIAL_BYTES, read_all)?;
        let (mut unsure, mut late) = (false, Vec::new());
        for (counter, readings) in candidates.iter_mut().zip(before.into_iter().zip(during)) {
            let (Some(before), Some(during)) = readings else {
                continue;
            };
            let (change, own) = (during - before, counter.gpu == Some(gpu));
            if own && counter.metric == RuntimeVram {
                falls.push(change);
            }
            // What this process freed before the first trial may come back during it.
            let may_be_offset = attempt == 1 && change < TRIAL_BYTES as i64;
            let should_move = change != 0 || (may_be_offset && counter.metric == RuntimeVram);
            let roughly = own && attempt == TRIALS && change >= TRIAL_BYTES as i64 / 2;
            if EXACT.contains(&change) || roughly {
                counter.follows.push(gpu);
            } else if own && should_move && !counter.follows.contains(&gpu) {
                counter.noisy |= counter.is_shared() && !may_be_offset;
                unsure = true;
            } else {
                continue;
            }
            // Page tables may stay.
            let is_back =
                |now| (change != 0 && now == before) || now == during - TRIAL_BYTES as i64;
            if counter.is_shared() && !counter.read(counters).is_some_and(is_back) {
                late.push((Some(during), counter));
            }
        }
        measure_lags(counters, late);
        if !unsure {
            break;
        }
    }
    Some(falls)
}

/// Watches counters after a free, until each has come to rest or another process has raised it.
/// Each comes with its reading before the free.
fn measure_lags<B>(counters: &impl Counters, mut watched: Vec<(Option<i64>, &mut Counter<B>)>) {
    let freed = counters.now();
    while !watched.is_empty() {
        counters.sleep(LAG_POLL);
        let waited = (counters.now() - freed).min(LONGEST_LAG);
        watched.retain_mut(|(reading, counter)| {
            let before = std::mem::replace(reading, counter.read(counters));
            if *reading != before || (waited == LONGEST_LAG && counter.lag.is_zero()) {
                counter.lag = counter.lag.max(waited);
            }
            let is_at_rest = !counter.lag.is_zero() && waited >= counter.lag + STILL_TIME;
            *reading <= before && !is_at_rest && waited < LONGEST_LAG
        });
    }
}

/// Another process would not make `MEMORY_AVAIL` miss by the same amount every time.
fn judge_free_memory<B>(
    counters: &impl Counters,
    candidates: &[Counter<B>],
    gpu: Gpu,
    falls: &[i64],
) -> Option<Conclusion<B>> {
    let &fall = falls.first()?;
    let by_driver = |c: &Counter<B>| c.metric != RuntimeVram && c.follows.contains(&gpu);
    let wrong = !EXACT.contains(&fall)
        && falls.iter().all(|&other| other == fall)
        && candidates.iter().any(by_driver)
        && counters.read(RuntimeVram, Some(gpu))?.wrapping_neg() as u64 > TRIAL_BYTES;
    wrong.then_some(Conclusion::WrongFreeMemory { fall })
}
