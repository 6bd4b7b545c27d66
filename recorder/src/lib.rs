//! Records an application's HSA memory calls.
//!
//! Every call to ROCr goes through a table of function pointers, which it hands to each library
//! in `HSA_TOOLS_LIB` as it starts. We put our own functions there. Unlike `LD_PRELOAD`, that also
//! reaches programs that `dlopen` the runtime.
//!
//! Each call appends a line of JSON before it begins and another when it returns. Nothing is
//! buffered, so a crash loses nothing, not even the call that crashed. The harness's
//! `trace::recording` module reads the lines.

#![allow(unsafe_code, reason = "stands between C callers and a C library")]

mod arguments;
mod hooks;
mod log;
mod origin;
mod settings;
mod table;
mod topology;

use std::ffi::c_char;

use crate::table::{ApiTable, Tables};
use crate::topology::Topology;

/// Called by ROCr as it starts. Returns whether the library wants to stay loaded.
///
/// # Safety
/// `table` must be ROCr's own table, which no other thread uses during the call.
#[unsafe(no_mangle)]
unsafe extern "C" fn OnLoad(
    table: *const ApiTable,
    _runtime_version: u64,
    _failed_tool_count: u64,
    _failed_tool_names: *const *const c_char,
) -> bool {
    // SAFETY: the caller vouches for the table.
    let Some(tables) = (unsafe { Tables::new(table) }) else {
        log::complain("this runtime's table of functions has an unknown version");
        return false;
    };
    if log::open(Topology::read(&tables)).is_none() {
        return false;
    }
    hooks::install(&tables);
    true
}

/// Called by ROCr as it shuts down. It restores the table by itself.
#[unsafe(no_mangle)]
extern "C" fn OnUnload() {
    log::stop();
}
