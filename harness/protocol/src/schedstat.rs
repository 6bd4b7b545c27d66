//! How long threads have run, and waited for a CPU. Neither side counts that wait against the runtime.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

/// What the scheduler has counted of a thread.
#[derive(Clone, Copy, Default)]
pub struct Schedstat {
    /// Its time on a CPU.
    pub run_time: Duration,
    /// Its time ready to run, and not running.
    pub run_delay: Duration,
}

impl Schedstat {
    /// That of the thread with this folder in `/proc`.
    #[cold]
    pub fn of_thread(task: &Path) -> Option<Self> {
        let figures = fs::read_to_string(task.join("schedstat")).ok()?;
        let figure = |index| figures.split(' ').nth(index)?.parse().ok();
        Some(Self {
            run_time: Duration::from_nanos(figure(0)?),
            run_delay: Duration::from_nanos(figure(1)?),
        })
    }

    /// That of each thread of the process with this folder in `/proc`, by its id.
    #[cold]
    pub fn of_process(process: &Path) -> BTreeMap<i32, Self> {
        let tasks = fs::read_dir(process.join("task")).into_iter().flatten();
        let read = |task: fs::DirEntry| {
            let id = task.file_name().to_str()?.parse().ok()?;
            Some((id, Self::of_thread(&task.path())?))
        };
        tasks.flatten().filter_map(read).collect()
    }
}
