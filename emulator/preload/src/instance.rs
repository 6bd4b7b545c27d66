//! The process's one driver, and the way into it.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use hsa_stress_emulator::driver::{Driver, Fork, Host, Result};
use hsa_stress_emulator::{CANNOT_EMULATE_EXIT_CODE, Errno, Launch};

use crate::linux::{self, Linux, Output, device_file, sys, token};
use crate::{journal, watched};

/// The exit code for settings that cannot be read, as for any bad input to the command.
const BAD_SETTINGS: i32 = 2;

struct Instance {
    driver: Driver,
    host: Arc<Linux>,
    journal: Option<Arc<Output>>,
    /// Linux clears this in every child, so one that is made without `fork`'s handlers starts afresh.
    is_ours: &'static AtomicBool,
}

/// Null until the program first touches an emulated path. Never freed.
static INSTANCE: AtomicPtr<Instance> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// Set while the thread runs our code, whose own libc calls must pass straight through.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    /// The `fork` that the thread is in. It has no destructor, which would cost each thread heap.
    static FORK: Cell<Option<ManuallyDrop<(&'static Instance, Fork<'static>)>>> = const { Cell::new(None) };
}

fn current() -> Option<&'static Instance> {
    // SAFETY: the pointer is null, or comes from a box that `boot` leaked.
    unsafe { INSTANCE.load(Acquire).as_ref() }.filter(|instance| instance.is_ours.load(Relaxed))
}

fn flag_cleared_in_children() -> Result<&'static AtomicBool> {
    let (protection, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    let page = sys::map(4096, protection, flags, -1, 0)?;
    sys::advise(page..page + 4096, libc::MADV_WIPEONFORK)?;
    // SAFETY: the page is new, holds zeros, and is never unmapped.
    Ok(unsafe { AtomicBool::from_ptr(page as *mut bool) })
}

fn join(launch: Launch) -> Result<Instance> {
    let host = Arc::new(Linux::new(launch.log.as_deref())?);
    let is_ours = flag_cleared_in_children()?;
    is_ours.store(true, Relaxed);
    // The command removes it as it ends, which a daemon outlives.
    let journal = launch.journal.as_deref().filter(|path| path.exists());
    let instance = Instance {
        journal: journal.and_then(Output::open).map(Arc::new),
        driver: Driver::new(launch, host.clone())?,
        host,
        is_ours,
    };
    instance.start_journal();
    Ok(instance)
}

impl Instance {
    /// A child of `fork` inherits no observer, and so starts it again.
    fn start_journal(&self) {
        if let Some(output) = &self.journal {
            journal::follow(&self.driver, output);
        }
    }
}

fn boot() -> Option<&'static Instance> {
    /// The PID of the process in which a thread is booting, if one is.
    static BOOTING: AtomicU32 = AtomicU32::new(0);
    static FOLLOWS_FORKS: AtomicBool = AtomicBool::new(false);

    // A mutex could be inherited locked.
    while BOOTING.swap(std::process::id(), Acquire) == std::process::id() {
        std::thread::yield_now();
    }
    // With no descriptor to spare, the program's call goes on to Linux and fails as it would have.
    let can_open = || device_file::reopen(libc::O_CLOEXEC).map(sys::close) != Err(Errno::EMFILE);
    if current().is_none() && can_open() {
        let launch = Launch::from_env().unwrap_or_else(|error| linux::exit(BAD_SETTINGS, &error));
        let instance = join(launch).unwrap_or_else(|errno| {
            let cause = match errno {
                Errno::ENOSPC => "too many processes use it".to_owned(),
                _ => std::io::Error::from_raw_os_error(errno.code()).to_string(),
            };
            let message = format!("cannot reach the emulated GPU: {cause}");
            linux::exit(CANNOT_EMULATE_EXIT_CODE, &message)
        });
        if !FOLLOWS_FORKS.swap(true, Relaxed) {
            // Handlers that come later run earlier before a fork. So the runtime takes its locks
            // before we take ours, and an allocator takes its own afterwards.
            // SAFETY: a preloaded library is never unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        }
        INSTANCE.store(Box::into_raw(Box::new(instance)), Release);
    }
    BOOTING.store(0, Release);
    current()
}

extern "C" fn before_fork() {
    if let Some(instance) = current()
        && !INSIDE.replace(true)
    {
        FORK.set(Some(ManuallyDrop::new((instance, instance.driver.fork()))));
    }
}

fn after_fork(finish: impl FnOnce(&Instance, Fork<'_>)) {
    if let Some((instance, fork)) = FORK.take().map(ManuallyDrop::into_inner) {
        let errno = linux::errno();
        finish(instance, fork);
        linux::set_errno(errno);
        INSIDE.set(false);
    }
}

extern "C" fn in_parent() {
    after_fork(|_, fork| fork.in_parent());
}

extern "C" fn in_child() {
    after_fork(|instance, fork| {
        instance.host.start_process();
        instance.is_ours.store(fork.in_child().is_ok(), Relaxed);
        instance.start_journal();
    });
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

/// As [`with_descriptor`], but also for a dmabuf that has come from another process unannounced.
pub fn with_any_descriptor<T>(
    fd: c_int,
    work: impl FnOnce(&'static Driver) -> Option<T>,
) -> Option<T> {
    let is_dmabuf = || inside(|| token::of(fd)).is_some();
    if watched::contains(fd) && current().is_some() {
        with_driver(work)?
    } else {
        is_dmabuf().then(|| with_booted(work))??
    }
}

/// Tells the driver of a change to the descriptor table, unless this is a child of `vfork`, which
/// shares our memory but has a table of its own.
pub fn change_descriptors(change: impl FnOnce(&'static Driver)) {
    if current().is_some_and(|instance| instance.host.pid() == std::process::id()) {
        with_driver(change);
    }
}
