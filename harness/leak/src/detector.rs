//! Reads the counters during a pass, and waits for late frees.

use std::time::Duration;

use crate::counter::Counter;
use crate::evidence::{self, Rise};
use crate::rate::RateLimit;
use crate::{Blame, Counters, Gpu, Metric};

/// How long memory may take to be released after its free.
pub const FREE_TIMEOUT: Duration = Duration::from_secs(1);
/// What each GiB adds. Linux wipes VRAM before it counts as free.
const WIPE_TIME_PER_GIB: Duration = Duration::from_secs(1);
const LONGEST_WIPE: Duration = Duration::from_secs(60);
/// How long a thread may take to finish what a call has left to it, or to exit.
pub const THREAD_TIMEOUT: Duration = Duration::from_millis(200);

/// How long the driver may take to wipe this much freed VRAM.
pub fn wipe_time(bytes: u64) -> Duration {
    let nanos = (WIPE_TIME_PER_GIB.as_nanos() * u128::from(bytes)) >> 30;
    Duration::from_nanos(nanos as u64).min(LONGEST_WIPE)
}

/// The counters, and what has been read from them. Rises are blamed on a `B`.
pub struct Detector<B> {
    /// The process's, and then each GPU's with the best first.
    pub(crate) counters: Vec<Counter<B>>,
    /// How many passes have ended.
    pub(crate) passes: usize,
    /// What is left of this pass's time for waiting between steps.
    pub(crate) wait_budget: Duration,
    rate: RateLimit,
}

impl<B> Detector<B> {
    pub(crate) fn new(counters: Vec<Counter<B>>) -> Self {
        Self {
            counters,
            passes: 0,
            wait_budget: FREE_TIMEOUT,
            rate: RateLimit::default(),
        }
    }

    /// The counters of each GPU.
    pub(crate) fn by_gpu(&self) -> impl Iterator<Item = &[Counter<B>]> {
        let groups = self.counters.chunk_by(|a, b| a.gpu == b.gpu);
        groups.filter(|group| group[0].gpu.is_some())
    }
}

impl<B: Blame> Detector<B> {
    /// The GPUs on which memory that another process has left would go unseen: they have no quiet
    /// counter of the whole device.
    pub fn blind_to_others(&self) -> impl Iterator<Item = Gpu> {
        let sees = |c: &Counter<B>| c.is_shared() && !c.noisy;
        let blind = self.by_gpu().filter(move |all| !all.iter().any(sees));
        blind.filter_map(|all| all[0].gpu)
    }

    /// Takes the baselines of a pass.
    pub fn begin_pass(&mut self, counters: &impl Counters) {
        self.rate = RateLimit::new(self.passes == 0);
        self.wait_budget = FREE_TIMEOUT;
        // Memory on its way back would raise a baseline.
        let quiet = self.counters.iter().filter(|c| c.active && !c.noisy);
        if let Some(settle_time) = quiet.map(Counter::settle_time).max() {
            counters.sleep(settle_time);
        }
        for counter in self.counters.iter_mut().filter(|counter| counter.active) {
            counter.take_baseline(counters);
        }
    }

    /// Counts a step's calls, and returns whether a reading is due.
    #[inline]
    pub fn count_calls(&mut self, calls: u64) -> bool {
        self.rate.count_calls(calls)
    }

    /// Counts a step that has run for the first time. It earns a reading, however many calls came before.
    pub fn count_new_step(&mut self) {
        self.rate.count_batch();
    }

    /// Reads the counters after a step, and blames any rise on it. A `forced` reading is taken even
    /// when the pass's time for waiting is used up.
    pub fn read(&mut self, counters: &impl Counters, step: B, forced: bool) {
        let is_thorough = self.passes == 0 || evidence::is_deciding(self.passes);
        for index in 0..self.counters.len() {
            let counter = &mut self.counters[index];
            if !(counter.active && counter.between_steps) {
                continue;
            } else if counter.is_shared() && self.wait_budget.is_zero() && !forced {
                counter.missed_steps = true;
                continue;
            }
            let before = counter.excess;
            self.settle(counters, index, is_thorough);
            let counter = &mut self.counters[index];
            if counter.excess > before && !counter.noisy {
                let amount = counter.excess - before;
                counter.pass.add(Rise { step, amount }, counter.excess);
                // Each rise of a shared counter takes a wait to confirm, and one is enough.
                counter.between_steps = !counter.is_shared();
            }
        }
        self.rate.count_reading(counters.live_entries());
    }

    /// Reads one counter, with as long a wait for late frees as it deserves.
    pub(crate) fn settle(&mut self, counters: &impl Counters, index: usize, is_thorough: bool) {
        let (earlier, rest) = self.counters.split_at_mut(index);
        let counter = &mut rest[0];
        let confirms = |c: &Counter<B>| c.active && c.excess > 0 && c.gpu == counter.gpu;
        let confirmed = earlier.iter().any(confirms);
        let is_patient = is_thorough && counter.is_shared() && !confirmed;
        // A noisy counter is too high half the time, so it is waited for only in the pass that decides.
        // That pass cannot go by its lag, which the noise has kept from being measured.
        let is_deciding = evidence::is_deciding(self.passes);
        let timeout = |counter: &Counter<B>, bytes| match counter.metric {
            Metric::Threads => THREAD_TIMEOUT,
            Metric::Descriptors if counters.closes_descriptors_late() => THREAD_TIMEOUT,
            _ if is_patient && (is_deciding || !counter.noisy) => FREE_TIMEOUT + wipe_time(bytes),
            _ => counter.settle_time(),
        };
        let started = counters.now();
        counter.poll(counters, timeout);
        if counter.is_shared() {
            counter.between_steps &= !counter.noisy;
            self.wait_budget = self.wait_budget.saturating_sub(counters.now() - started);
        }
    }

    /// A metric's latest reading less its baseline, summed over the GPUs.
    pub fn level(&self, metric: Metric) -> Option<i64> {
        let matching = self.counters.iter().filter(|c| c.metric == metric);
        matching.map(|c| c.level).reduce(|a, b| a + b)
    }

    /// The level and the allowance of each GPU's memory, summed over the GPUs. Each is given by its best
    /// counter, unless another that can be trusted is further above its allowance.
    pub fn gpu_memory(&self, counters: &impl Counters) -> Option<(i64, i64)> {
        self.by_gpu()
            .filter_map(|group| {
                group
                    .iter()
                    .rev()
                    .max_by_key(|c| if c.noisy { 0 } else { c.excess })
            })
            .map(|counter| (counter.level, counter.allowed(counters) as i64))
            .reduce(|a, b| (a.0 + b.0, a.1 + b.1))
    }
}
