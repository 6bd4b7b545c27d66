//! How often the counters are read, and how many readings are kept.

/// Calls for each reading. A later pass reads only the undecided counters, so it can afford the
/// small batch that finds the call at fault.
const FIRST_BATCH: u64 = 251;
const LATER_BATCH: u64 = 3;
/// Readings that a pass may take before it is held to that rate.
const FIRST_BURST: u64 = 48;
const LATER_BURST: u64 = 4000;
/// How many samples make [`Samples`] drop half.
const SAMPLES: usize = 512;

/// A token bucket, since a reading takes as long as hundreds of small calls. A call adds a token.
#[derive(Default)]
pub struct RateLimit {
    batch: u64,
    capacity: u64,
    tokens: u64,
    /// The tokens that the next reading takes.
    cost: u64,
}

impl RateLimit {
    pub fn new(first_pass: bool) -> Self {
        let batch = if first_pass { FIRST_BATCH } else { LATER_BATCH };
        let burst = if first_pass { FIRST_BURST } else { LATER_BURST };
        Self {
            batch,
            capacity: batch * burst,
            tokens: batch * burst,
            cost: batch,
        }
    }

    /// Returns whether a reading is due.
    #[inline]
    pub fn count_calls(&mut self, calls: u64) -> bool {
        self.tokens = (self.tokens + calls).min(self.capacity.max(self.cost));
        self.tokens >= self.cost
    }

    /// Counts as much as a whole batch of calls.
    pub fn count_batch(&mut self) {
        self.count_calls(self.batch);
    }

    /// The more mappings and descriptors there are to list, the later the next reading is.
    pub fn count_reading(&mut self, live_entries: u64) {
        self.tokens = self.tokens.saturating_sub(self.cost);
        self.cost = self.batch + live_entries * self.batch / FIRST_BATCH;
    }
}

/// A bounded series of samples, evenly spread over any number of readings.
pub struct Samples<T> {
    pub kept: Vec<T>,
    readings: u64,
    /// One reading in `stride` is sampled.
    stride: u64,
}

impl<T> Default for Samples<T> {
    fn default() -> Self {
        Self {
            kept: Vec::new(),
            readings: 0,
            stride: 1,
        }
    }
}

impl<T: Clone> Samples<T> {
    /// Counts a reading, and may keep its samples. Every reading must have equally many.
    pub fn offer(&mut self, samples: impl FnOnce() -> Vec<T>) {
        self.readings += 1;
        if !self.readings.is_multiple_of(self.stride) {
            return;
        }
        let fresh = samples();
        let width = fresh.len().max(1);
        self.kept.extend(fresh);
        if self.kept.len() >= SAMPLES {
            let half = self.kept.chunks(width).step_by(2);
            self.kept = half.flatten().cloned().collect();
            self.stride *= 2;
        }
    }
}
