//! Freed memory on its way back.
//!
//! It passes two stages, either of which may take no time. First the buffer's last reference goes
//! late, and until then it counts everywhere. Then KFD's budgets have it back, but VRAM stays with
//! TTM until it is wiped.

use std::collections::VecDeque;
use std::time::Duration;

/// What is in one stage, in the order in which it is due to leave.
pub(super) struct Returning<T>(VecDeque<(Duration, T)>);

impl<T> Default for Returning<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Returning<T> {
    pub fn push(&mut self, due: Duration, item: T) {
        self.0.push_back((due, item));
    }

    /// The next item and when it is due, if that is no later than `time`.
    pub fn pop(&mut self, time: Duration) -> Option<(Duration, T)> {
        if self.0.is_empty() {
            // Or a backlog that has cleared would pass for a leak of the process's heap.
            self.0.shrink_to(16);
        }
        self.0.pop_front_if(|(due, _)| *due <= time)
    }
}

/// The VRAM that a GPU has yet to wipe. It wipes one buffer at a time.
#[derive(Default)]
pub(super) struct Wipes {
    sizes: Returning<u64>,
    bytes: u64,
    busy_until: Duration,
}

impl Wipes {
    pub fn submit(&mut self, bytes: u64, bytes_per_second: u64, now: Duration) {
        let time = Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64);
        self.busy_until = self.busy_until.max(now) + time;
        self.sizes.push(self.busy_until, bytes);
        self.bytes += bytes;
    }

    pub fn pending_bytes(&mut self, now: Duration) -> u64 {
        while self.finish_next(now).is_some() {}
        self.bytes
    }

    /// Gives up buffers until at most `bytes` is left, and says when those will have been wiped.
    pub fn reduce_to(&mut self, bytes: u64, now: Duration) -> Duration {
        let mut wiped = now;
        while self.pending_bytes(now) > bytes
            && let Some(due) = self.finish_next(Duration::MAX)
        {
            wiped = due;
        }
        wiped
    }

    fn finish_next(&mut self, time: Duration) -> Option<Duration> {
        let (due, bytes) = self.sizes.pop(time)?;
        self.bytes -= bytes;
        Some(due)
    }
}
