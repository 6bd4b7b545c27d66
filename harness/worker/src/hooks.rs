//! The functions that a device may put into a worker, to inject faults and to watch its driver.

#![allow(unsafe_code, reason = "calls C functions that are looked up by name")]

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_protocol::DriverHooks;
use libloading::os::unix::Library;

/// The device's count of injected failures, where a signal handler can find it.
static INJECTED: OnceLock<unsafe extern "C" fn() -> u64> = OnceLock::new();

/// Whether injection has failed a driver call of this thread. Safe to call from a signal handler.
pub fn has_injected() -> bool {
    // SAFETY: it takes nothing and reads a thread-local counter.
    INJECTED
        .get()
        .is_some_and(|injected| unsafe { injected() } > 0)
}

/// The device's functions. [`DriverHooks`] gives their contracts.
pub struct Hooks {
    inject: unsafe extern "C" fn(*const c_char) -> c_int,
    scope: unsafe extern "C" fn(*const c_char),
    spare: unsafe extern "C" fn(bool),
    injected: unsafe extern "C" fn() -> u64,
    unfired: unsafe extern "C" fn() -> u64,
    spin: unsafe extern "C" fn(bool),
    observe: unsafe extern "C" fn(unsafe extern "C" fn(*const c_char)),
    /// Whether the device is keeping a log, or has faults from the command line.
    always_active: bool,
    armed: AtomicBool,
}

impl Hooks {
    pub fn find(names: &DriverHooks) -> Result<Self, libloading::Error> {
        let process = Library::this();
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        // SAFETY: the device promises these signatures, and preloaded code is never unloaded.
        unsafe {
            let injected = *process.get(names.injected.as_str())?;
            Ok(Self {
                inject: *process.get(names.inject.as_str())?,
                scope: *process.get(names.scope.as_str())?,
                spare: *process.get(names.spare.as_str())?,
                injected: *INJECTED.get_or_init(|| injected),
                unfired: *process.get(names.unfired.as_str())?,
                spin: *process.get(names.spin.as_str())?,
                observe: *process.get(names.observe.as_str())?,
                always_active: is_set(&names.log_variable) || is_set(&names.faults_variable),
                armed: AtomicBool::new(false),
            })
        }
    }

    /// Whether the device needs to know which step a call is in, or may fail a driver call within it.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.always_active || self.armed.load(Relaxed)
    }

    /// Arms a fault. Returns whether the device understood it.
    pub fn inject(&self, spec: &str) -> bool {
        self.armed.store(true, Relaxed);
        // SAFETY: the string outlives the call, which keeps no pointer to it.
        CString::new(spec).is_ok_and(|spec| unsafe { (self.inject)(spec.as_ptr()) } == 0)
    }

    pub fn disarm(&self) {
        if self.armed.swap(false, Relaxed) {
            // SAFETY: null is the documented way to disarm.
            unsafe { (self.inject)(std::ptr::null()) };
        }
    }

    /// Runs `call` as part of a step.
    pub fn within<T>(&self, index: u32, line: u32, call: impl FnOnce() -> T) -> T {
        let label = format!("step {index} line {line}\0");
        // SAFETY: the label ends in a zero byte, and is withdrawn below before it is dropped.
        unsafe { (self.scope)(label.as_ptr().cast()) };
        let result = call();
        // SAFETY: null means outside any step.
        unsafe { (self.scope)(std::ptr::null()) };
        result
    }

    /// Says whether faults are to fail none of this thread's driver calls.
    pub fn spare(&self, is_spared: bool) {
        // SAFETY: it only stores its argument in a thread-local flag.
        unsafe { (self.spare)(is_spared) }
    }

    /// Runs `call`, which may spin until a GPU has worked.
    pub fn spinning<T>(&self, call: impl FnOnce() -> T) -> T {
        // SAFETY: it takes no pointer.
        let announce = |spins| unsafe { (self.spin)(spins) };
        announce(true);
        let result = call();
        announce(false);
        result
    }

    /// Has `observer` given a line for each event in the driver. It must make no driver call.
    pub fn observe(&self, observer: fn(&str)) {
        static OBSERVER: OnceLock<fn(&str)> = OnceLock::new();
        unsafe extern "C" fn pass_on(line: *const c_char) {
            // SAFETY: the device passes a C string that outlives this call.
            let line = unsafe { CStr::from_ptr(line) }.to_string_lossy();
            OBSERVER.get().inspect(|observer| observer(&line));
        }
        OBSERVER.get_or_init(|| observer);
        // SAFETY: `pass_on` takes a C string, on any thread and at any time.
        unsafe { (self.observe)(pass_on) }
    }

    /// How many faults have failed no call.
    pub fn unfired(&self) -> u64 {
        // SAFETY: it takes nothing and reads a counter.
        unsafe { (self.unfired)() }
    }

    /// How many of this thread's driver calls injection has failed.
    pub fn injected(&self) -> u64 {
        // SAFETY: it takes nothing and reads a thread-local counter.
        unsafe { (self.injected)() }
    }
}
