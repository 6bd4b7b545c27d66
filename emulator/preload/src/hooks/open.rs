//! Opening files.

use std::ffi::{c_char, c_int};
use std::ptr;

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{EntryKind, Result};
use libc::{AT_FDCWD, FILE, mode_t};

use super::or_errno;
use super::path::PathArgument;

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
}

fn open_or(
    pass: impl FnOnce() -> c_int,
    directory: c_int,
    path: PathArgument,
    flags: c_int,
) -> c_int {
    open_ours(directory, path, flags).map_or_else(pass, |fd| or_errno(fd, -1))
}

hook!(open, open64, __open_2, __open64_2:
    fn(path: PathArgument, flags: c_int, mode: mode_t) -> c_int =
    |pass| open_or(pass, AT_FDCWD, path, flags));

hook!(openat, openat64, __openat_2, __openat64_2:
    fn(directory: c_int, path: PathArgument, flags: c_int, mode: mode_t) -> c_int =
    |pass| open_or(pass, directory, path, flags));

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
