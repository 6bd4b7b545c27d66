//! The time that counts against a worker's limit. A pause and a busy machine are not its fault.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hsa_stress_protocol::schedstat::Schedstat;

/// How often the clock must be advanced.
pub const TICK: Duration = Duration::from_millis(250);
/// However long a worker waits for a CPU, one part in this many counts.
const MOST_STRETCH: u32 = 8;

pub struct Clock {
    /// The worker's folder in `/proc`.
    folder: PathBuf,
    advanced: Instant,
    awake: Duration,
}

impl Clock {
    pub fn start(pid: u32) -> Self {
        Self {
            folder: format!("/proc/{pid}").into(),
            advanced: Instant::now(),
            awake: Duration::ZERO,
        }
    }

    /// Returns the time so far in which neither this process nor the worker was stopped.
    pub fn advance(&mut self) -> Duration {
        let step = std::mem::replace(&mut self.advanced, Instant::now()).elapsed();
        let stat = fs::read_to_string(self.folder.join("stat")).unwrap_or_default();
        let state = stat.rsplit_once(") ").map_or("", |(_, rest)| rest);
        if !state.starts_with(['T', 't']) {
            self.awake += step.min(2 * TICK);
        }
        self.awake
    }

    /// Whether that time is past `limit`, without the longest that a thread has waited for a CPU.
    pub fn has_reached(&self, limit: Duration) -> bool {
        let own = || {
            let threads = Schedstat::of_process(&self.folder).into_values();
            let longest = threads.map(|it| it.run_delay).max();
            self.awake.saturating_sub(longest.unwrap_or_default())
        };
        self.awake >= limit && own().max(self.awake / MOST_STRETCH) >= limit
    }
}
