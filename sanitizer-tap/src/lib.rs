//! Passes what a sanitizer prints to a worker, on the thread that the report is about.
//!
//! A sanitizer calls the first `__sanitizer_on_print` that the loader finds. A worker may be any
//! test program, which exports no functions, so this library is preloaded ahead of the sanitizer.

#![allow(unsafe_code, reason = "exports C functions")]

use std::ffi::c_char;
use std::sync::OnceLock;

type Listener = extern "C" fn(text: *const c_char);

static LISTENER: OnceLock<Listener> = OnceLock::new();

/// Has `listener` be given each piece of text from now on. Only the first call counts.
#[unsafe(no_mangle)]
pub extern "C" fn hsa_stress_sanitizer_listen(listener: Listener) {
    LISTENER.get_or_init(|| listener);
}

/// The sanitizer's hook. It prints the text itself too.
#[unsafe(no_mangle)]
pub extern "C" fn __sanitizer_on_print(text: *const c_char) {
    if let Some(listener) = LISTENER.get() {
        listener(text);
    }
}
