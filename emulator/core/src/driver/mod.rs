//! The driver itself: what one process sees of `/dev/kfd`, the render nodes and sysfs.
//!
//! A [`Driver`] keeps the books and decides every answer. It touches the outside world only through
//! a [`Host`], so it holds no `unsafe` and runs under test without a real process around it.
//! Each process has a `Driver` of its own, and they meet in the host's shared memory.
//! Behaviour follows `amdkfd` and `amdgpu` in Linux 6.12 or 7.2, as the profile chooses.

mod abi;
mod device;
mod drm;
mod engine;
mod events;
mod files;
mod fork;
mod host;
mod inject;
mod ioctl;
mod kernel;
mod memory;
mod numbers;
mod observer;
mod process;
mod ranges;
mod sysfs;
#[cfg(test)]
mod tests;

use std::ops::Range;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use kernel::Kernel;

use crate::{Errno, Fault, Launch};

pub use device::SHARED_WORDS;
pub use fork::Fork;
pub use host::{CopyFault, Host, Location, NewFile, Token};
pub use inject::Caller;
pub use memory::MapRequest;
pub use observer::Observer;
pub use sysfs::{Entry, EntryKind, emulated_path};

/// A file descriptor.
pub type Fd = i32;
/// What a driver call gives.
pub type Result<T = ()> = std::result::Result<T, Errno>;

const PAGE: u64 = 4096;

/// The emulated driver of one process.
pub struct Driver {
    kernel: Mutex<Kernel>,
    /// Wakes the thread in [`run_engines`](Self::run_engines).
    engines: Condvar,

    /// Wakes the threads that wait on sync objects.
    fences: Condvar,
}

impl Driver {
    /// Joins the machine that `launch` describes, booting it if no other process has. Gives `ENOSPC`
    /// if it has no room for another process.
    pub fn new(launch: Launch, host: Arc<dyn Host>) -> Result<Self> {
        Ok(Self {
            kernel: Mutex::new(Kernel::new(launch, host)?),
            engines: Condvar::new(),
            fences: Condvar::new(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Arms a fault that counts only calls made inside a scope.
    pub fn arm(&self, fault: Fault) {
        self.lock().injector.arm(fault, true);
    }

    /// Disarms every fault given to [`arm`](Self::arm).
    pub fn disarm(&self) {
        self.lock().injector.disarm_scoped();
    }

    /// How many faults, armed or disarmed, have failed no call.
    pub fn unfired(&self) -> u64 {
        self.lock().injector.unfired
    }

    /// Finds an absolute path, following a link at its end if `follow` is set.
    pub fn lookup(&self, path: &str, follow: bool) -> Result<Entry> {
        self.lock().view(path).lookup(path, follow)
    }

    /// Opens an absolute path.
    pub fn open(&self, path: &str, write: bool, close_on_exec: bool) -> Result<Fd> {
        self.lock().open(path, write, close_on_exec)
    }

    /// What `fd` was opened as, if it is a device, a directory or a dmabuf of ours.
    pub fn describe(&self, fd: Fd) -> Option<Entry> {
        self.lock().describe(fd)
    }

    /// The next entry of a directory, or `None` if `fd` is not a directory of ours.
    pub fn next_entry(&self, fd: Fd) -> Option<Option<Entry>> {
        self.lock().next_entry(fd)
    }

    /// Starts a directory again, or gives a counter's file the current figure.
    pub fn rewind(&self, fd: Fd) {
        self.lock().rewind(fd);
    }

    /// If `fd` is a counter, runs `read` while its figure is current and holds still.
    pub fn read_afresh<T>(&self, fd: Fd, read: impl FnOnce() -> T) -> Option<T> {
        self.lock().refresh_counter(fd, read)
    }

    /// Notes that `copy` has become a duplicate of `original`, whatever it was before.
    pub fn duplicated(&self, original: Fd, copy: Fd) {
        let mut kernel = self.lock();
        kernel.duplicate(original, copy);
        kernel.reap_orphan();
    }

    /// Notes that the descriptors from `first` to `last` are about to be closed.
    pub fn closing(&self, first: Fd, last: Fd) {
        self.lock().close(first, last);
    }

    /// Notes that those descriptors have now been closed.
    pub fn closed(&self) {
        self.lock().reap_orphan();
    }

    /// Maps part of `fd`, or gives `None` if `fd` is not a device of ours.
    ///
    /// `map` must do what was asked, but with the file and offset that it is given, and return where.
    pub fn mmap(
        &self,
        caller: &mut Caller<'_>,
        fd: Fd,
        request: MapRequest,
        map: impl FnOnce(Fd, u64) -> Result<u64>,
    ) -> Option<Result<u64>> {
        self.lock().mmap(caller, fd, request, map)
    }

    /// Notes that whatever was mapped at `addresses` is going, or has been mapped over.
    pub fn unmapped(&self, addresses: Range<u64>) {
        self.lock().unmapped(addresses);
    }

    /// Notes that the program has mapped ordinary memory at exactly `addresses`.
    pub fn mapped_fixed(&self, addresses: Range<u64>) {
        let mut kernel = self.lock();
        kernel.unmapped(addresses.clone());
        kernel.fixed_mappings.insert(addresses, ());
    }

    /// Notes whether the children of `fork` are to inherit what is mapped at `addresses`.
    pub fn advise_fork(&self, addresses: Range<u64>, is_inherited: bool) -> Result {
        self.lock().advise_fork(addresses, is_inherited)
    }

    /// Runs `change` while no engine is at work, since one remembers which pages it could reach.
    pub fn between_shifts<T>(&self, change: impl FnOnce() -> T) -> T {
        let _kernel = self.lock();
        change()
    }

    /// Runs `remap`, which moves or resizes the mapping at `old` and returns its new addresses.
    pub fn remap(
        &self,
        old: Range<u64>,
        remap: impl FnOnce() -> Result<Range<u64>>,
    ) -> Result<u64> {
        self.lock().remap(old, remap)
    }
}

/// Waits on `condvar`, for at most `timeout` if there is one.
fn sleep<'a>(
    condvar: &Condvar,
    kernel: MutexGuard<'a, Kernel>,
    timeout: Option<std::time::Duration>,
) -> MutexGuard<'a, Kernel> {
    match timeout {
        Some(time) => {
            condvar
                .wait_timeout(kernel, time)
                .unwrap_or_else(PoisonError::into_inner)
                .0
        }
        None => condvar.wait(kernel).unwrap_or_else(PoisonError::into_inner),
    }
}
