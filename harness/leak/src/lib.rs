//! Decides from resource counters whether a series of steps leaks. Nothing here does I/O.
//!
//! [`Detector::calibrate`] finds the counters to trust. Each pass through the steps then starts
//! with [`Detector::begin_pass`], calls [`Detector::read`] after any step for which
//! [`Detector::count_calls`] asks, and ends with [`Detector::end_pass`], which may ask for another.
//! Once there is a leak, [`Holdings`] says what holds it.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "internal to hsa-stress")]

mod calibrate;
mod counter;
mod detector;
mod evidence;
mod holdings;
mod rate;
mod stale;
#[cfg(test)]
mod tests;
mod verdict;

use std::time::Duration;

pub use self::calibrate::TRIAL_BYTES;
pub use self::counter::Metric;
pub use self::detector::{Detector, THREAD_TIMEOUT, wipe_time};
pub use self::holdings::{Held, Holdings, Overdue, Source};
pub use self::rate::Samples;
pub use self::stale::{Occasion, Stale};
pub use self::verdict::{Conclusion, Excess, PassInfo, RETAINED_BYTES, Symptom};

/// The caller's number for a GPU.
pub type Gpu = usize;

pub trait Clock {
    /// The time since any fixed moment.
    fn now(&self) -> Duration;
    fn sleep(&self, time: Duration);
}

/// The system under test.
pub trait Counters: Clock {
    /// A counter's value, if it exists. It rises as the resource is used.
    fn read(&self, metric: Metric, gpu: Option<Gpu>) -> Option<i64>;
    /// How far the live objects may raise a counter that follows the memory of `gpus`.
    fn allowed(&self, metric: Metric, gpus: &[Gpu]) -> u64;
    /// How many mappings and descriptors the live objects may have. Each slows a reading.
    fn live_entries(&self) -> u64;
    /// Whether a thread of the runtime's may close descriptors after their call has returned.
    fn closes_descriptors_late(&self) -> bool {
        false
    }
    /// Allocates on a GPU, calls `during` and frees. Returns `None` if the allocation fails.
    fn trial<T>(&mut self, gpu: Gpu, bytes: u64, during: impl FnOnce(&Self) -> T) -> Option<T>;
}

/// A step that a counter's rise can be blamed on.
pub trait Blame: Copy {
    /// Whether the step releases resources.
    fn releases(&self) -> bool;
    /// Whether two steps are of the same kind, so that their rises add up.
    fn is_like(&self, other: &Self) -> bool;
}
