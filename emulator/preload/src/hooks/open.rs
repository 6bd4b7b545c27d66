//! Opening files.

use std::ffi::{c_char, c_int};
use std::ptr;

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{EntryKind, Result};
use libc::{AT_FDCWD, FILE, mode_t};

use super::or_errno;
use super::path::PathArgument;
use crate::real_device::is_accelerator;

/// The answer to opening a path that leads into the driver, or to a real accelerator.
pub fn open_ours(directory: c_int, path: PathArgument, flags: c_int) -> Option<Result<c_int>> {
    path.claim(directory, |driver, path| {
        if flags & libc::O_DIRECTORY != 0 && driver.lookup(path, true)?.kind != EntryKind::Directory
        {
            return Err(Errno::ENOTDIR);
        }
        driver.open(
            path,
            flags & libc::O_ACCMODE != libc::O_RDONLY,
            flags & libc::O_CLOEXEC != 0,
        )
    })
    .or_else(|| is_accelerator(directory, path.as_c_str()).then_some(Err(Errno::ENOENT)))
}

fn open_or(
    pass: impl FnOnce() -> c_int,
    directory: c_int,
    path: PathArgument,
    flags: c_int,
) -> c_int {
    open_ours(directory, path, flags).map_or_else(pass, |fd| or_errno(fd, -1))
}

hook!(open, open64, __open, __open64, __open_2, __open64_2:
    fn(path: PathArgument, flags: c_int, mode: mode_t) -> c_int =
    |pass| open_or(pass, AT_FDCWD, path, flags));

hook!(openat, openat64, __openat_2, __openat64_2:
    fn(directory: c_int, path: PathArgument, flags: c_int, mode: mode_t) -> c_int =
    |pass| open_or(pass, directory, path, flags));

hook!(openat2: fn(directory: c_int, path: PathArgument, how: *const u64, size: usize) -> c_int = |pass| {
    // SAFETY: our caller lends a `struct open_how`, which begins with the flags.
    let flags = unsafe { how.as_ref() }.map_or(0, |&flags| flags as c_int);
    open_or(pass, directory, path, flags)
});

hook!(creat, creat64: fn(path: PathArgument, mode: mode_t) -> c_int =
    |pass| open_or(pass, AT_FDCWD, path, libc::O_WRONLY));

// Only libc can point a stream at another file, and it would open the machine's own.
hook!(freopen, freopen64: fn(path: PathArgument, mode: PathArgument, stream: *mut FILE) -> *mut FILE = |pass| {
    match path.lookup(AT_FDCWD, true) {
        Some(entry) => or_errno(entry.and(Err(Errno::EOPNOTSUPP)), ptr::null_mut()),
        None if is_accelerator(AT_FDCWD, path.as_c_str()) => or_errno(Err(Errno::ENOENT), ptr::null_mut()),
        None => pass(),
    }
});

hook!(fopen, fopen64: fn(path: PathArgument, mode: PathArgument) -> *mut FILE = |pass| {
    let letters = mode.bytes();
    let read_only = letters.starts_with(b"r") && !letters.contains(&b'+');
    let flags = if read_only { libc::O_RDONLY } else { libc::O_RDWR }
        | if letters.contains(&b'e') { libc::O_CLOEXEC } else { 0 };
    let Some(fd) = open_ours(AT_FDCWD, path, flags) else { return pass() };
    // SAFETY: the descriptor is new, and `mode` is our caller's C string.
    let stream = fd.map(|fd| unsafe { libc::fdopen(fd, mode.address() as *const c_char) });
    or_errno(stream, ptr::null_mut())
});
