//! The C functions through which a test harness steers fault injection, and watches the driver.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use hsa_stress_emulator::driver::{Caller, Driver};

use crate::instance::{with_booted, with_driver};

thread_local! {
    static SCOPE: Cell<*const c_char> = const { Cell::new(ptr::null()) };
    static SPARED: Cell<bool> = const { Cell::new(false) };
    static INJECTED: Cell<u64> = const { Cell::new(0) };
}

/// Makes a driver call on behalf of this thread.
pub fn as_caller<T>(call: impl FnOnce(&mut Caller<'_>) -> T) -> T {
    let label = SCOPE.get();
    // SAFETY: whoever set the label promised that it stays a valid string until the next is set.
    let label = (!label.is_null()).then(|| unsafe { CStr::from_ptr(label) }.to_string_lossy());
    let mut caller = Caller {
        scope: label.as_deref(),
        is_spared: SPARED.get(),
        injected: false,
    };
    let result = call(&mut caller);
    INJECTED.set(INJECTED.get() + u64::from(caller.injected));
    result
}

/// See [`hsa_stress_emulator::INJECT_SYMBOL`].
///
/// # Safety
/// `spec` is null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_stress_driver_inject(spec: *const c_char) -> c_int {
    if spec.is_null() {
        with_driver(Driver::disarm);
        return 0;
    }
    // SAFETY: it is not null, so the caller vouches for it.
    let fault = unsafe { CStr::from_ptr(spec) }
        .to_string_lossy()
        .parse()
        .ok();
    fault
        .and_then(|fault| with_booted(|driver| driver.arm(fault)))
        .map_or(-1, |()| 0)
}

/// See [`hsa_stress_emulator::SCOPE_SYMBOL`].
///
/// # Safety
/// `label` is null, or a C string that stays valid until this thread next calls this function.
#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_stress_driver_scope(label: *const c_char) {
    SCOPE.set(label);
}

/// See [`hsa_stress_emulator::SPARE_SYMBOL`].
#[unsafe(no_mangle)]
extern "C" fn hsa_stress_driver_spare(is_spared: bool) {
    SPARED.set(is_spared);
}

/// See [`hsa_stress_emulator::INJECTED_SYMBOL`].
#[unsafe(no_mangle)]
extern "C" fn hsa_stress_driver_injected() -> u64 {
    INJECTED.get()
}

/// See [`hsa_stress_emulator::UNFIRED_SYMBOL`].
#[unsafe(no_mangle)]
extern "C" fn hsa_stress_driver_unfired() -> u64 {
    with_driver(Driver::unfired).unwrap_or(0)
}

/// See [`hsa_stress_emulator::SPIN_SYMBOL`].
#[unsafe(no_mangle)]
extern "C" fn hsa_stress_driver_spin(spins: bool) {
    with_driver(|driver| driver.announce_spin(spins));
}

/// See [`hsa_stress_emulator::OBSERVE_SYMBOL`].
///
/// # Safety
/// `observer` may be called with a C string, on any thread, for as long as the process lives.
#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_stress_driver_observe(observer: unsafe extern "C" fn(*const c_char)) {
    let tell = move |line: &str| {
        let line = CString::new(line).unwrap_or_default();
        // SAFETY: the string outlives the call, and the caller has vouched for the rest.
        unsafe { observer(line.as_ptr()) }
    };
    with_booted(|driver| driver.observe(Box::new(tell)));
}
