//! The thread that plays the GPU.

use std::mem::MaybeUninit;
use std::{ptr, thread};

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::Result;

use crate::instance;

const STACK_BYTES: usize = 256 << 10;
/// The default would be several times the shortest nap.
const TIMER_SLACK_NANOS: u64 = 1_000;

/// Starts the thread, with every signal blocked so that none of the program's lands on it.
pub fn spawn() -> Result {
    let engine = || {
        // SAFETY: it takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, TIMER_SLACK_NANOS) };
        instance::with_driver(|driver| driver.run_engines());
    };
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and the kernel writes the old mask to `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let builder = thread::Builder::new()
        .name("emulated-gpu".into())
        .stack_size(STACK_BYTES);
    let spawned = builder.spawn(engine);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned.map(drop).map_err(|_| Errno::ENOMEM)
}
