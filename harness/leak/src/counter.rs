//! One counter: what it counts, how it behaves, and what it has shown.

use std::time::Duration;

use crate::evidence::Pass;
use crate::{Counters, Gpu};

/// The interval between polls doubles from the first of these to the second.
const FIRST_POLL: Duration = Duration::from_micros(100);
const LONGEST_POLL: Duration = Duration::from_millis(4);

/// What a counter counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Metric {
    Threads,
    Descriptors,
    AddressSpace,
    Mappings,
    Heap,
    /// The driver's count of this process's VRAM.
    ProcessVram,
    /// The driver's counts for a whole device.
    DeviceVram,
    DeviceGtt,
    /// The runtime's `MEMORY_AVAIL`, negated.
    RuntimeVram,
}

pub struct Counter<B> {
    pub metric: Metric,
    /// The GPU that it belongs to.
    pub gpu: Option<Gpu>,
    /// The GPUs whose allocations move it.
    pub follows: Vec<Gpu>,
    /// How long it was seen to take to fall after a free.
    pub lag: Duration,
    /// Whether another process has been seen to move it.
    pub noisy: bool,
    /// Whether it is still undecided, and so is read in this pass.
    pub active: bool,
    /// Whether this pass still reads it between steps.
    pub between_steps: bool,
    /// Whether a reading between steps was left out, for lack of time to wait for late frees.
    pub missed_steps: bool,
    /// Whether a reading has failed.
    pub unreadable: bool,
    pub baseline: i64,
    /// How far the baseline is above that of the first pass.
    pub carried: i64,
    /// Its latest reading, less the baseline.
    pub level: i64,
    /// How far its latest reading was above the allowance.
    pub excess: u64,
    /// This pass, and those that have ended.
    pub pass: Pass<B>,
    pub history: Vec<Pass<B>>,
}

impl<B> Counter<B> {
    pub fn new(metric: Metric, gpu: Option<Gpu>) -> Self {
        Self {
            metric,
            gpu,
            follows: Vec::new(),
            lag: Duration::ZERO,
            noisy: false,
            active: true,
            between_steps: true,
            missed_steps: false,
            unreadable: false,
            baseline: 0,
            carried: 0,
            level: 0,
            excess: 0,
            pass: Pass::left(0),
            history: Vec::new(),
        }
    }

    /// Whether other processes can move it too.
    pub fn is_shared(&self) -> bool {
        use Metric::{DeviceGtt, DeviceVram, RuntimeVram};
        matches!(self.metric, DeviceVram | DeviceGtt | RuntimeVram)
    }

    /// The time in which an ordinary free shows on it.
    pub fn settle_time(&self) -> Duration {
        self.lag * 2
    }

    pub fn read(&self, counters: &impl Counters) -> Option<i64> {
        counters.read(self.metric, self.gpu)
    }

    pub fn allowed(&self, counters: &impl Counters) -> u64 {
        counters.allowed(self.metric, &self.follows)
    }

    pub fn take_baseline(&mut self, counters: &impl Counters) {
        let baseline = self.read(counters);
        self.unreadable |= baseline.is_none();
        // The harness's own objects are on the heap, so it can be judged only when none is live.
        self.between_steps = self.metric != Metric::Heap && !self.noisy;
        if !self.history.is_empty() {
            self.carried += baseline.unwrap_or(self.baseline) - self.baseline;
        }
        (self.baseline, self.level, self.excess) = (baseline.unwrap_or(0), 0, 0);
    }

    /// Takes a reading. While the excess is greater than before, waits for late frees, for as long as
    /// `timeout` says for this counter and the bytes that are still to come.
    pub fn poll(&mut self, counters: &impl Counters, timeout: impl Fn(&Self, u64) -> Duration) {
        let allowed = self.allowed(counters) as i64;
        let started = counters.now();
        let (mut previous, mut interval, mut most) = (i64::MAX, FIRST_POLL, 0);
        while let Some(now) = self.read(counters) {
            // This process is idle, so another one has raised it.
            self.noisy |= self.is_shared() && now > previous;
            let excess = (now - self.baseline).saturating_sub(allowed).max(0) as u64;
            let waited = counters.now() - started;
            most = excess.saturating_sub(self.excess).max(most);
            if excess <= self.excess || waited >= timeout(self, most) {
                (self.level, self.excess) = (now - self.baseline, excess);
                return;
            }
            counters.sleep(interval);
            (previous, interval) = (now, (interval * 2).min(LONGEST_POLL));
        }
        self.unreadable = true;
    }
}
