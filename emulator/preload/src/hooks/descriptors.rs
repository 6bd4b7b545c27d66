//! Calls on open descriptors: `ioctl`, reading a counter, duplicating and closing.

use std::ffi::{c_int, c_uint, c_ulong, c_void};

use hsa_stress_emulator::Errno;
use libc::{FILE, off_t};

use super::or_errno;
use crate::control::as_caller;
use crate::instance::{change_descriptors, with_descriptor};
use crate::linux::sys;
use crate::real_device::is_accelerator;
use crate::watched;

hook!(ioctl: fn(fd: c_int, request: c_ulong, argument: u64) -> c_int = |pass| {
    // Like the kernel, look only at the low half: callers sign-extend it at times.
    with_descriptor(fd, |driver| as_caller(|caller| driver.ioctl(caller, fd, request as u32, argument)))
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
    // SAFETY: asking for the position takes no pointer.
    let position = || unsafe { sys::call(libc::SYS_lseek, [fd as u64, 0, libc::SEEK_CUR as u64]) };
    if !watched::contains(fd) || position() != Ok(0) {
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

/// The driver must hear before the close: afterwards another thread may be given the number.
pub fn closing(fd: c_int) {
    if watched::contains(fd) {
        change_descriptors(|driver| driver.closing(fd, fd));
    }
}

hook!(close: fn(fd: c_int) -> c_int = |pass| {
    closing(fd);
    pass()
});
hook!(fclose: fn(stream: Stream) -> c_int = |pass| {
    closing(stream.fd());
    pass()
});
hook!(closefrom: fn(first: c_int) -> () = |pass| {
    change_descriptors(|driver| driver.closing(first, c_int::MAX));
    pass();
});
hook!(close_range: fn(first: c_uint, last: c_uint, flags: c_uint) -> c_int = |pass| {
    if flags == 0 {
        let clamp = |fd| c_int::try_from(fd).unwrap_or(c_int::MAX);
        change_descriptors(|driver| driver.closing(clamp(first), clamp(last)));
    }
    pass()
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
