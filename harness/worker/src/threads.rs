//! Keeps what the C library holds for threads from looking like a leak.
//!
//! It gives a thread an arena of 64 MiB when that first allocates, and caches the stacks of threads
//! that have ended. So a worker has one arena, and stacks of one size that are cached beforehand. The
//! supervisor lifts the limit of that cache, so that the same stacks stay in it.

#![allow(unsafe_code, reason = "configures the C library")]

use std::hash::RandomState;
use std::io;
use std::mem::MaybeUninit;
use std::sync::{Barrier, RwLock};
use std::thread::Builder;

use crate::fatal_signal::with_signal_stack;

/// The stack of each thread that asks for no particular size, the runtime's too.
const STACK_BYTES: usize = 1 << 20;

unsafe extern "C" {
    fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> libc::c_int;
}

/// Must come before the process's second thread.
pub fn configure() {
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the first call takes no pointer. The second initialises `attributes` for the others,
    // which keep no pointer to it. With these arguments none can fail.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
        pthread_setattr_default_np(attributes.as_ptr());
    }
}

pub fn builder() -> Builder {
    Builder::new().stack_size(STACK_BYTES)
}

/// Runs each job on a thread of its own. Every thread is started before any job begins, and if one
/// cannot be, no job does. No thread ends before every job has, since the scheduler's figures for it
/// would go with it. A job that panics leaves none waiting, as a worker's panic hook ends the process.
pub fn run_together<T: Send>(
    jobs: impl IntoIterator<Item = impl FnOnce() -> T + Send>,
) -> io::Result<Vec<T>> {
    let jobs = Vec::from_iter(jobs);
    let (all_started, all_done) = (&RwLock::new(false), &Barrier::new(jobs.len()));
    std::thread::scope(|scope| {
        let mut gate = all_started.write().expect("the lock is new");
        let start = |job| {
            builder().spawn_scoped(scope, move || {
                let may_begin = all_started.read().is_ok_and(|started| *started);
                may_begin.then(|| {
                    let result = with_signal_stack(job);
                    all_done.wait();
                    result
                })
            })
        };
        let threads: Vec<_> = jobs.into_iter().map(start).collect::<io::Result<_>>()?;
        *gate = true;
        drop(gate);
        Ok(threads
            .into_iter()
            .filter_map(|it| it.join().ok()?)
            .collect())
    })
}

/// Has this many threads live at once. That leaves their stacks in the cache, and likewise the state
/// that a newer C library maps for each thread which asks for random bytes, as a hash map does.
pub fn rehearse(count: u32) -> io::Result<()> {
    let job = || std::hint::black_box(RandomState::new());
    run_together((0..count).map(|_| job)).map(drop)
}
