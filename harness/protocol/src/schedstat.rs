//! How long a thread has waited for a CPU. Neither side counts that time against the runtime.

use std::path::Path;
use std::time::Duration;

/// The time that the thread with this folder in `/proc` has spent ready to run, and not running.
#[cold]
pub fn run_delay(task: &Path) -> Option<Duration> {
    let figures = std::fs::read_to_string(task.join("schedstat")).ok()?;
    let nanos = figures.split(' ').nth(1)?.parse().ok()?;
    Some(Duration::from_nanos(nanos))
}
