//! Calls on open descriptors: `ioctl`, reading a counter, seeking, duplicating and closing.

use std::ffi::{c_int, c_uint, c_ulong, c_void};

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Driver, EntryKind};
use libc::{FILE, off_t};

use super::or_errno;
use crate::control::as_caller;
use crate::instance::{change_descriptors, with_any_descriptor, with_descriptor};
use crate::linux::{checked, device_file, sys};
use crate::real_device::is_accelerator;
use crate::watched;

hook!(ioctl: fn(fd: c_int, request: c_ulong, argument: u64) -> c_int = |pass| {
    // Like the kernel, look only at the low half: callers sign-extend it at times.
    let answer = |driver: &Driver| as_caller(|caller| driver.ioctl(caller, fd, request as u32, argument));
    checked::with_stack_page(|| with_descriptor(fd, answer))
        .or_else(|| is_accelerator(fd, c"").then_some(Err(Errno::ENODEV)))
        .map_or_else(pass, |result| or_errno(result.map(|()| 0), -1))
});

pub fn rewound(fd: c_int) {
    with_descriptor(fd, |driver| {
        driver.rewind(fd);
        Some(())
    });
}

/// Makes a reading system call that begins at the start of a file, where sysfs makes a new figure.
///
/// # Safety
/// `arguments` are a descriptor, and a buffer and length that the program lent.
unsafe fn read_afresh(number: i64, fd: c_int, arguments: [u64; 4]) -> Option<isize> {
    // SAFETY: the caller's duty.
    let read = || unsafe { sys::call(number, arguments) };
    let length = with_descriptor(fd, |driver| driver.read_afresh(fd, read))?;
    Some(or_errno(length.map(|length| length as isize), -1))
}

hook!(read, __read_chk: fn(fd: c_int, out: *mut c_void, room: usize, checked_room: usize) -> isize = |pass| {
    if !watched::contains(fd) || sys::seek(fd, 0, libc::SEEK_CUR) != Ok(0) {
        return pass();
    }
    // SAFETY: our caller lends `room` bytes at `out`.
    unsafe { read_afresh(libc::SYS_read, fd, [fd as u64, out as u64, room as u64, 0]) }.unwrap_or_else(pass)
});

hook!(pread, pread64, __pread_chk, __pread64_chk:
    fn(fd: c_int, out: *mut c_void, room: usize, offset: off_t, checked_room: usize) -> isize = |pass| {
    if offset != 0 {
        return pass();
    }
    // SAFETY: our caller lends `room` bytes at `out`.
    unsafe { read_afresh(libc::SYS_pread64, fd, [fd as u64, out as u64, room as u64, 0]) }.unwrap_or_else(pass)
});

// A dmabuf has no position. Seeking to its end only gives its size.
hook!(lseek, lseek64: fn(fd: c_int, offset: off_t, whence: c_int) -> off_t = |pass| {
    let kind = with_any_descriptor(fd, |driver| Some(driver.describe(fd)?.kind));
    match (kind, offset, whence) {
        (Some(EntryKind::Dmabuf(_)), 0, libc::SEEK_SET) => 0,
        (Some(EntryKind::Dmabuf(bytes)), 0, libc::SEEK_END) => bytes.cast_signed(),
        (Some(EntryKind::Dmabuf(_)), ..) => or_errno(Err(Errno::EINVAL), -1),
        _ => pass(),
    }
});

/// A stream argument, which is open.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Stream(*mut FILE);

impl Stream {
    fn fd(self) -> c_int {
        let errno = sys::errno();
        // SAFETY: this type is only ever made by a C caller, which libc's contract binds.
        let fd = unsafe { libc::fileno(self.0) };
        sys::set_errno(errno);
        fd
    }
}

// A stream reads without calling `read`, so a counter is brought up to date when it is rewound.
hook!(rewind: fn(stream: Stream) -> () = |pass| {
    rewound(stream.fd());
    pass();
});
hook!(fseek, fseeko, fseeko64: fn(stream: Stream, offset: off_t, whence: c_int) -> c_int = |pass| {
    if (offset, whence) == (0, libc::SEEK_SET) {
        rewound(stream.fd());
    }
    pass()
});

/// Runs `close` on the descriptors from `first` to `last`. The driver must hear before, since
/// afterwards another thread may be given the numbers.
pub fn closing<T>(first: c_int, last: c_int, close: impl FnOnce() -> T) -> T {
    if first == last && !watched::contains(first) {
        return close();
    }
    change_descriptors(|driver| driver.closing(first, last));
    let result = close();
    change_descriptors(Driver::closed);
    result
}

// A program that closes all its descriptors, as before `exec`, does not mean to lose its GPU.
hook!(close: fn(fd: c_int) -> c_int = |pass| match device_file::among(fd, fd) {
    Some(_) => 0,
    None => closing(fd, fd, pass),
});
hook!(fclose: fn(stream: Stream) -> c_int = |pass| closing(stream.fd(), stream.fd(), pass));
hook!(closefrom: fn(first: c_int) -> () = |pass| closing(first, c_int::MAX, || {
    let Some(ours) = device_file::among(first, c_int::MAX) else { return pass() };
    (first..ours).for_each(sys::close);
    let next = next!(closefrom(c_int) -> ());
    // SAFETY: our caller asked for these to be closed.
    unsafe { next(ours + 1) }
}));
hook!(close_range: fn(first: c_uint, last: c_uint, flags: c_uint) -> c_int = |pass| {
    let [low, high] = [first, last].map(|fd| c_int::try_from(fd).unwrap_or(c_int::MAX));
    let close = || {
        let Some(ours) = device_file::among(low, high).map(c_int::cast_unsigned) else { return pass() };
        let next = next!(close_range(c_uint, c_uint, c_uint) -> c_int);
        let parts = [first..ours, ours + 1..last.saturating_add(1)].into_iter();
        // SAFETY: our caller asked for this to be done to these descriptors.
        let results = parts.filter(|it| !it.is_empty()).map(|it| unsafe { next(it.start, it.end - 1, flags) });
        results.min().unwrap_or(0)
    };
    if flags == 0 { closing(low, high, close) } else { close() }
});

fn duplicated(original: c_int, copy: c_int) -> c_int {
    if copy >= 0 && copy != original && (watched::contains(original) || watched::contains(copy)) {
        change_descriptors(|driver| driver.duplicated(original, copy));
    }
    copy
}

hook!(dup: fn(fd: c_int) -> c_int = |pass| duplicated(fd, pass()));
hook!(dup2, dup3: fn(fd: c_int, copy: c_int, flags: c_int) -> c_int = |pass| duplicated(fd, pass()));
hook!(fcntl, fcntl64: fn(fd: c_int, command: c_int, argument: u64) -> c_int = |pass| match command {
    libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(fd, pass()),
    _ => pass(),
});
