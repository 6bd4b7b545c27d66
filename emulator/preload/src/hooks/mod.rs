//! Our definitions of libc's functions.
//!
//! Each has the contract of the function that it stands in for, and its caller's duties are the
//! same. It first offers the call to the driver; if the driver has no interest, the next definition
//! in the process, normally libc's, gets the arguments untouched.

/// The next definition of a function, looked up once.
macro_rules! next {
    ($name:ident($($type:ty),*) -> $result:ty) => {{
        static ADDRESS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        let address = $crate::hooks::next_definition(&ADDRESS, concat!(stringify!($name), "\0"));
        // SAFETY: the address is not null, and is that of a C function with this signature.
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(address) }
    }};
}

/// Defines functions that share one signature and body. In the body, the name in bars is a closure
/// that passes the call on.
macro_rules! hook {
    ($($name:ident),+: fn $arguments:tt -> $result:ty = |$pass:ident| $body:expr) => {
        $(hook!(@one $name $arguments $result, $pass, $body);)+
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $result:ty, $pass:ident, $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            let $pass = || {
                let next = next!($name($($type),*) -> $result);
                // SAFETY: these are our caller's own arguments, for the function that it meant.
                unsafe { next($($argument),*) }
            };
            $body
        }
    };
}

mod descriptors;
mod directories;
mod mappings;
mod open;
mod path;
mod scheduling;
mod shared_memory;
mod status;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_emulator::driver::Result;

use crate::linux;

fn next_definition(cache: &AtomicUsize, name: &'static str) -> usize {
    /// Stands in for a function that this glibc is too old to have, if it returns an `int`.
    extern "C" fn missing() -> i64 {
        or_errno(Err(hsa_stress_emulator::Errno::ENOSYS), -1)
    }

    if cache.load(Relaxed) == 0 {
        // SAFETY: `next!` ends the name with a NUL.
        let found = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
        cache.store(
            if found.is_null() {
                missing as *const () as usize
            } else {
                found as usize
            },
            Relaxed,
        );
    }
    cache.load(Relaxed)
}

/// Gives a result as C does: on an error, sets `errno` and returns `failure`.
fn or_errno<T>(result: Result<T>, failure: T) -> T {
    result.unwrap_or_else(|errno| {
        linux::set_errno(errno);
        failure
    })
}
