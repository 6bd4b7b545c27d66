//! Mapping and unmapping, which the driver follows as the kernel would.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use hsa_stress_emulator::driver::MapRequest;
use libc::{MAP_FAILED, off_t};

use super::or_errno;
use crate::control::as_caller;
use crate::instance::{with_any_descriptor, with_driver};
use crate::linux::{checked, sys};

/// The whole pages that a call names. Empty if the kernel will refuse the call for its range.
fn pages(address: *mut c_void, length: usize) -> Range<u64> {
    let start = address as u64;
    let end = (length as u64)
        .checked_next_multiple_of(4096)
        .and_then(|n| start.checked_add(n));
    start
        ..end
            .filter(|&end| start.is_multiple_of(4096) && end < 1 << 57)
            .unwrap_or(start)
}

/// Makes a call that may take pages away from the engines, which must not be using them.
fn between_shifts<T: Copy + PartialEq>(pages: Range<u64>, pass: impl Fn() -> T, failure: T) -> T {
    let call = || {
        checked::forget(pages);
        Some(pass())
            .filter(|&it| it != failure)
            .ok_or_else(sys::errno)
    };
    with_driver(|driver| driver.between_shifts(call)).map_or_else(&pass, |it| or_errno(it, failure))
}

hook!(mmap, mmap64:
    fn(address: *mut c_void, length: usize, protection: c_int, flags: c_int, fd: c_int, offset: off_t) -> *mut c_void =
    |pass| {
    let map = |storage: c_int, offset: u64| {
        let arguments = [address as u64, length as u64, protection as u64, flags as u64, storage as u64, offset];
        checked::forget(pages(address, length));
        // SAFETY: it is the mapping that our caller asked for, of the file that holds those bytes.
        unsafe { sys::call(libc::SYS_mmap, arguments) }
    };
    let file = if flags & libc::MAP_ANONYMOUS == 0 { fd } else { -1 };
    let request = MapRequest {
        offset: offset as u64,
        length: length as u64,
        copy_on_write: flags & libc::MAP_TYPE == libc::MAP_PRIVATE && protection != libc::PROT_NONE,
    };
    let ours = with_any_descriptor(file, |driver| {
        as_caller(|caller| driver.mmap(caller, fd, request, map))
    });
    if let Some(mapped) = ours {
        return or_errno(mapped.map(|address| address as *mut c_void), MAP_FAILED);
    }
    let mapped = if flags & libc::MAP_FIXED == 0 { pass() } else { between_shifts(pages(address, length), pass, MAP_FAILED) };
    if mapped != MAP_FAILED && flags & libc::MAP_FIXED != 0 && protection != libc::PROT_NONE {
        with_driver(|driver| driver.mapped_fixed(pages(mapped, length)));
    } else if mapped != MAP_FAILED {
        with_driver(|driver| driver.unmapped(pages(mapped, length)));
    }
    mapped
});

// The driver must hear first: afterwards another thread may be given the addresses.
hook!(munmap: fn(address: *mut c_void, length: usize) -> c_int = |pass| {
    with_driver(|driver| driver.unmapped(pages(address, length)));
    between_shifts(pages(address, length), pass, -1)
});

hook!(mprotect: fn(address: *mut c_void, length: usize, protection: c_int) -> c_int = |pass| {
    between_shifts(pages(address, length), pass, -1)
});

hook!(madvise: fn(address: *mut c_void, length: usize, advice: c_int) -> c_int = |pass| {
    let noted = [libc::MADV_DONTFORK, libc::MADV_DOFORK].contains(&advice).then(|| {
        with_driver(|driver| driver.advise_fork(pages(address, length), advice == libc::MADV_DOFORK))
    });
    match noted.flatten() {
        Some(Err(errno)) => or_errno(Err(errno), -1),
        _ => pass(),
    }
});

hook!(mremap:
    fn(address: *mut c_void, length: usize, new_length: usize, flags: c_int, target: *mut c_void) -> *mut c_void =
    |pass| {
    let remap = || {
        checked::forget(0..u64::MAX);
        match pass() {
            MAP_FAILED => Err(sys::errno()),
            moved => Ok(pages(moved, new_length)),
        }
    };
    with_driver(|driver| driver.remap(pages(address, length), remap))
        .map_or_else(pass, |moved| or_errno(moved.map(|address| address as *mut c_void), MAP_FAILED))
});
