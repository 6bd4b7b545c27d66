//! Lets the emulated GPU have the time that a thread gives away.

use std::ffi::c_int;

use hsa_stress_emulator::driver::Driver;

use crate::instance::with_driver;

hook!(sched_yield: fn() -> c_int = |pass| match with_driver(Driver::lend_thread) {
    Some(true) => 0,
    _ => pass(),
});
