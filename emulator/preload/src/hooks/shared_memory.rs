//! The named shared memory in which AMD's libraries coordinate processes that share a card.
//!
//! Emulated cards need no such care, so here it is private. Otherwise a killed process would
//! leave it behind in `/dev/shm`, perhaps locked, and in the way of programs on real cards.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

use hsa_stress_emulator::Errno;
use libc::{mode_t, sem_t};

use super::or_errno;
use super::path::PathArgument;
use crate::linux::sys;

/// Stands in for the one semaphore of libhsakmt 5. Only libc ever looks inside.
static mut SEMAPHORE: MaybeUninit<sem_t> = MaybeUninit::uninit();

fn semaphore() -> *mut sem_t {
    (&raw mut SEMAPHORE).cast()
}

fn is_ours(name: PathArgument) -> bool {
    let name = name.bytes();
    name.starts_with(b"/rocm_smi_") || name == b"/hsakmt_shared_mem" || name == b"hsakmt_semaphore"
}

hook!(shm_open: fn(name: PathArgument, flags: c_int, mode: mode_t) -> c_int = |pass| {
    if !is_ours(name) {
        pass()
    } else if flags & libc::O_CREAT == 0 {
        or_errno(Err(Errno::ENOENT), -1)
    } else {
        or_errno(sys::memory_file("emulated shared memory", true), -1)
    }
});

hook!(sem_open: fn(name: PathArgument, flags: c_int, mode: mode_t, value: c_uint) -> *mut sem_t = |pass| {
    if !is_ours(name) {
        return pass();
    }
    // SAFETY: the library opens its semaphore under a lock of its own, and only when it is closed.
    unsafe { libc::sem_init(semaphore(), 0, value) };
    semaphore()
});

hook!(sem_close: fn(open: *mut sem_t) -> c_int = |pass| if open == semaphore() { 0 } else { pass() });
hook!(shm_unlink, sem_unlink: fn(name: PathArgument) -> c_int = |pass| if is_ours(name) { 0 } else { pass() });
