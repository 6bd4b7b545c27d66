//! The limits on a scenario. Each is far above real use, and input past one is refused at once.

use std::time::Duration;

/// The size of a file.
pub const FILE_BYTES: u64 = 16 << 20;
/// Steps inside steps.
pub const NESTING: usize = 16;
/// Threads at once, in all processes together.
pub const THREADS: u32 = 4096;
/// Processes of one `parallel`.
pub const PROCESSES: u32 = 64;
/// Copies of one `chain`.
pub const CHAIN: usize = 16;
/// The pages that migrate at once, as a power of two. ROCr lowers a larger one to this.
pub const GRANULARITY: u8 = 18;
/// Objects that one step makes, and live objects of a `random` workload.
pub const COUNT: u64 = 10_000_000;
/// Trials that a `[matrix]` makes.
pub const TRIALS: usize = 1024;
/// A file's size times the trials that it makes.
pub const EXPANDED_BYTES: u64 = 64 << 20;

/// How many agents or pools the default time-out allows an `each` to go through.
pub(super) const EACH_ITEMS: u32 = 64;
/// Where the default time-out stops growing.
pub(super) const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
