//! The process's one driver, and the way into it.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use hsa_stress_emulator::Launch;
use hsa_stress_emulator::driver::Driver;

use crate::linux::{self, Linux};
use crate::watched;

/// The exit code for settings that cannot be read, as for any bad input to the command.
const BAD_SETTINGS: i32 = 2;

struct Instance {
    driver: Driver,
    pid: u32,
}

/// Null until the program first touches an emulated path. Never freed.
static INSTANCE: AtomicPtr<Instance> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// Set while the thread runs our code, whose own libc calls must pass straight through.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn current() -> Option<&'static Instance> {
    // SAFETY: the pointer is null, or comes from a box that `boot` leaked.
    unsafe { INSTANCE.load(Acquire).as_ref() }
}

fn boot() -> Option<&'static Instance> {
    /// A child of `fork` has none of our threads, and one of them may have held the lock.
    extern "C" fn start_afresh() {
        INSTANCE.store(ptr::null_mut(), Release);
    }

    let launch = Launch::from_env().unwrap_or_else(|error| linux::exit(BAD_SETTINGS, &error));
    let host = Arc::new(Linux::new(launch.log.as_deref()));
    let new = Box::new(Instance {
        driver: Driver::new(launch, host),
        pid: std::process::id(),
    });
    let new = Box::into_raw(new);
    if INSTANCE
        .compare_exchange(ptr::null_mut(), new, AcqRel, Acquire)
        .is_ok()
    {
        // SAFETY: the handler makes one atomic store, and a preloaded library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(start_afresh)) };
    } else {
        // SAFETY: another thread won the race, so nobody else has seen this box.
        drop(unsafe { Box::from_raw(new) });
    }
    current()
}

/// Runs `work` as our own code, keeping `errno`. Gives `None` if the thread is already in there.
fn inside<T>(work: impl FnOnce() -> Option<T>) -> Option<T> {
    if INSIDE.replace(true) {
        return None;
    }
    let errno = linux::errno();
    let result = work();
    linux::set_errno(errno);
    INSIDE.set(false);
    result
}

/// Runs `work` on the driver, booting it first if need be.
pub fn with_booted<T>(work: impl FnOnce(&'static Driver) -> T) -> Option<T> {
    inside(|| Some(work(&current().or_else(boot)?.driver)))
}

/// Runs `work` on the driver, if there is one yet.
pub fn with_driver<T>(work: impl FnOnce(&'static Driver) -> T) -> Option<T> {
    let instance = current()?;
    inside(|| Some(work(&instance.driver)))
}

/// Runs `work` on the driver, if `fd` may be one of its descriptors.
pub fn with_descriptor<T>(fd: c_int, work: impl FnOnce(&'static Driver) -> Option<T>) -> Option<T> {
    watched::contains(fd).then(|| with_driver(work))??
}

/// Tells the driver of a change to the descriptor table, unless this is a child of `vfork`, which
/// shares our memory but has a table of its own.
pub fn change_descriptors(change: impl FnOnce(&'static Driver)) {
    if current().is_some_and(|instance| instance.pid == std::process::id()) {
        with_driver(change);
    }
}
