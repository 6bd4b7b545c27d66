//! Times calls: all of them roughly, to catch stalls, and a sample of them precisely.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use hdrhistogram::Histogram;
use hsa_stress_model::action::Site;
use hsa_stress_model::signature::MemoryKind;
use hsa_stress_protocol::results::Latency;
use hsa_stress_protocol::schedstat::Schedstat;
use hsa_stress_scenario::Call;
use rustix::thread::gettid;
use rustix::time::{ClockId, clock_gettime};

use crate::starvation::{self, Baseline};

/// How many of a thread's first calls are all timed.
const FIRST_CALLS: u64 = 64;
/// Then one call in this many is. It is prime, so that it falls on every step of a loop.
const SAMPLE_EVERY: u64 = 61;
/// The range of each histogram, past which a call counts as hung. It is fixed, so that a long run
/// does not grow with each slower call.
const LONGEST_NS: u64 = 120_000_000_000;

/// Being kept off the CPU takes longer than this.
const SHORTEST_PREEMPTION_NS: u64 = 1_000_000;

/// How often [`AWAKE_NS`] advances.
const HEARTBEAT_NS: u64 = 20_000_000;

/// A clock that costs one load to read. It all but stands still while the whole process does: when
/// that is stopped or frozen, or its machine is paused.
static AWAKE_NS: AtomicU64 = AtomicU64::new(1);
/// The id of the thread that keeps it, for which no call waits.
static HEARTBEAT_THREAD: AtomicI32 = AtomicI32::new(0);

/// Reads [`AWAKE_NS`].
#[inline(always)]
pub fn awake_ns() -> u64 {
    AWAKE_NS.load(Relaxed)
}

/// Starts the thread that keeps [`AWAKE_NS`].
pub fn start_heartbeat() -> std::io::Result<()> {
    let beat = || {
        HEARTBEAT_THREAD.store(gettid().as_raw_pid(), Relaxed);
        loop {
            let before = now_ns();
            std::thread::sleep(Duration::from_nanos(HEARTBEAT_NS));
            AWAKE_NS.fetch_add((now_ns() - before).min(2 * HEARTBEAT_NS), Relaxed);
        }
    };
    crate::threads::builder().spawn(beat).map(drop)
}

#[inline]
fn read(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The monotonic clock.
#[inline]
pub fn now_ns() -> u64 {
    read(ClockId::Monotonic)
}

/// The same clock as of the last timer tick, at a fraction of the cost.
#[inline]
pub fn coarse_ns() -> u64 {
    read(ClockId::MonotonicCoarse)
}

/// How much CPU time the process has had, which a busy machine does not add to.
pub fn cpu_ns() -> u64 {
    read(ClockId::ProcessCPUTime)
}

/// How long this thread has spent ready to run and waiting for a CPU.
#[cold]
fn queued_ns() -> Option<u64> {
    let own = Schedstat::of_thread("/proc/thread-self".as_ref())?;
    Some(own.run_delay.as_nanos() as u64)
}

/// One thread's timings.
#[derive(Default)]
pub struct Stopwatch {
    histograms: HashMap<(Call, Option<MemoryKind>, u64), Histogram<u32>>,
    /// The number of the next call to time precisely.
    next_sample: u64,
    /// [`AWAKE_NS`] as the latest call began, and the wait for a CPU up to that heartbeat.
    awake_ns: u64,
    queued_ns: Option<u64>,
    /// The other threads' waits, from shortly before that.
    others: Option<Arc<Baseline>>,
}

impl Stopwatch {
    /// Whether the call of this number is one to time precisely.
    #[inline(always)]
    pub fn is_due(&self, call: u64) -> bool {
        call >= self.next_sample
    }

    /// Notes that it has been.
    pub fn count_sample(&mut self, call: u64) {
        self.next_sample = call + if call < FIRST_CALLS { 1 } else { SAMPLE_EVERY };
    }

    /// Precedes each call.
    #[inline(always)]
    pub fn start(&mut self) {
        if self.awake_ns != awake_ns() {
            self.refresh();
        }
    }

    #[cold]
    fn refresh(&mut self) {
        self.others = Baseline::latest(now_ns());
        (self.queued_ns, self.awake_ns) = (queued_ns(), awake_ns());
    }

    /// How long the call has taken, to within a heartbeat.
    #[inline(always)]
    pub fn rough_ns(&self) -> u64 {
        awake_ns() - self.awake_ns
    }

    /// What is left of a slow call's time without a pause and without the wait for a CPU, which are no
    /// fault of the runtime's.
    pub fn own_share_ns(&self, mut elapsed_ns: u64) -> u64 {
        if self.rough_ns() + 2 * HEARTBEAT_NS < elapsed_ns {
            elapsed_ns = self.rough_ns().saturating_sub(3 * HEARTBEAT_NS);
        }
        match (self.queued_ns, queued_ns()) {
            (Some(before), Some(now)) if elapsed_ns > SHORTEST_PREEMPTION_NS => {
                elapsed_ns.saturating_sub(now.saturating_sub(before))
            }
            _ => elapsed_ns,
        }
    }

    /// How long the threads that a slow call may have waited for were kept from running.
    pub fn starvation_of_others(&self, elapsed_ns: u64) -> Duration {
        let except = [gettid().as_raw_pid(), HEARTBEAT_THREAD.load(Relaxed)];
        match &self.others {
            Some(others) if elapsed_ns > starvation::RESOLUTION_NS => others.starvation(except),
            _ => Duration::ZERO,
        }
    }

    pub fn record(&mut self, site: Site, elapsed_ns: u64) {
        let class = match site.bytes {
            0 => 0,
            bytes => bytes.checked_next_power_of_two().unwrap_or(u64::MAX),
        };
        let histogram = self.histogram((site.call, site.memory, class));
        histogram.saturating_record(elapsed_ns);
    }

    fn histogram(&mut self, key: (Call, Option<MemoryKind>, u64)) -> &mut Histogram<u32> {
        self.histograms.entry(key).or_insert_with(|| {
            Histogram::new_with_max(LONGEST_NS, 2).expect("the bounds are valid")
        })
    }

    /// Takes in another thread's timings.
    pub fn absorb(&mut self, other: Self) {
        for (key, histogram) in other.histograms {
            *self.histogram(key) += histogram;
        }
    }

    /// The timings so far, which are then forgotten.
    pub fn take(&mut self) -> Vec<Latency> {
        let latency = |((call, memory, size_bytes), histogram): (_, Histogram<u32>)| Latency {
            call,
            memory,
            size_bytes,
            samples: histogram.len(),
            median_ns: histogram.value_at_quantile(0.5),
            p99_ns: histogram.value_at_quantile(0.99),
            worst_ns: histogram.max(),
        };
        let mut all: Vec<Latency> = std::mem::take(&mut self.histograms)
            .into_iter()
            .map(latency)
            .collect();
        all.sort_by_key(|latency| (latency.call, latency.memory, latency.size_bytes));
        all
    }
}
