//! Asking about files: the `stat` family, `access`, `readlink` and `realpath`.

use std::ffi::{c_char, c_int, c_uint};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::{mem, ptr};

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Entry, EntryKind, Result};
use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, mode_t};

use super::or_errno;
use super::path::PathArgument;
use crate::linux::sys;

/// A device number that no real file system has.
const DEVICE_MINOR: u32 = 0xf_ffae;

pub fn inode(entry: &Entry) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(&entry.path) >> 1 | 1
}

pub fn mode(entry: &Entry) -> mode_t {
    match entry.kind {
        EntryKind::Directory => libc::S_IFDIR | 0o555,
        EntryKind::File => libc::S_IFREG | 0o444,
        EntryKind::Link(_) => libc::S_IFLNK | 0o777,
        EntryKind::Device(..) => libc::S_IFCHR | 0o666,
        EntryKind::Dmabuf(_) => 0o600,
    }
}

/// The size, which sysfs gives as a page for every file, and the device numbers.
fn size_and_device(entry: &Entry) -> (u64, (u32, u32)) {
    match entry.kind {
        EntryKind::File => (4096, (0, 0)),
        EntryKind::Dmabuf(bytes) => (bytes, (0, 0)),
        EntryKind::Device(major, minor) => (0, (major, minor)),
        _ => (0, (0, 0)),
    }
}

/// The whole `stat` family. It goes straight to the kernel for other files, since glibc hides the
/// old names from `dlsym` and lacks the new ones before 2.33.
///
/// # Safety
/// `out` is valid for a write.
unsafe fn status(
    directory: c_int,
    path: PathArgument,
    out: *mut libc::stat,
    flags: c_int,
) -> c_int {
    let Some(entry) = path.lookup(directory, flags & AT_SYMLINK_NOFOLLOW == 0) else {
        let arguments = [directory as u64, path.address(), out as u64, flags as u64];
        // SAFETY: `libc::stat` is the kernel's structure on x86-64, and the caller lends `out`.
        return or_errno(
            unsafe { sys::call(libc::SYS_newfstatat, arguments) }.map(|_| 0),
            -1,
        );
    };
    let fill = |entry: Entry| {
        let (size, (major, minor)) = size_and_device(&entry);
        // SAFETY: the structure is all integers.
        let mut status: libc::stat = unsafe { mem::zeroed() };
        (status.st_dev, status.st_ino) = (libc::makedev(0, DEVICE_MINOR), inode(&entry));
        (status.st_mode, status.st_nlink) = (mode(&entry), 1);
        (status.st_size, status.st_blksize) = (size.cast_signed(), 4096);
        status.st_rdev = libc::makedev(major, minor);
        // SAFETY: the caller lends `out`.
        unsafe { out.write(status) };
        0
    };
    or_errno(entry.map(fill), -1)
}

/// Defines a member of the `stat` family under its two modern names and its two old ones, which
/// take a version first.
macro_rules! status_hook {
    ([$($new:ident),*] [$($old:ident),*] $arguments:tt => $call:tt) => {
        $(status_hook!(@one $new [] $arguments $call);)*
        $(status_hook!(@one $old [_version] $arguments $call);)*
    };
    (@one $name:ident [$($version:ident)?] ($($argument:ident: $type:ty),*) $call:tt) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($version: c_int,)? $($argument: $type),*) -> c_int {
            // SAFETY: libc's contract makes our caller lend the structure to fill.
            unsafe { status $call }
        }
    };
}

status_hook!([stat, stat64] [__xstat, __xstat64]
    (path: PathArgument, out: *mut libc::stat) => (AT_FDCWD, path, out, 0));
status_hook!([lstat, lstat64] [__lxstat, __lxstat64]
    (path: PathArgument, out: *mut libc::stat) => (AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW));
// To `fstat`, `AT_FDCWD` is as bad a descriptor as any other negative number.
status_hook!([fstat, fstat64] [__fxstat, __fxstat64]
    (fd: c_int, out: *mut libc::stat) => (fd.max(-1), PathArgument::EMPTY, out, AT_EMPTY_PATH));
status_hook!([fstatat, fstatat64] [__fxstatat, __fxstatat64]
    (directory: c_int, path: PathArgument, out: *mut libc::stat, flags: c_int)
    => (directory, path, out, flags));

hook!(statx:
    fn(directory: c_int, path: PathArgument, flags: c_int, mask: c_uint, out: *mut libc::statx) -> c_int =
    |pass| {
    let Some(entry) = path.lookup(directory, flags & AT_SYMLINK_NOFOLLOW == 0) else { return pass() };
    let fill = |entry: Entry| {
        let (size, device) = size_and_device(&entry);
        // SAFETY: the structure is all integers.
        let mut status: libc::statx = unsafe { mem::zeroed() };
        (status.stx_mask, status.stx_nlink) = (libc::STATX_BASIC_STATS, 1);
        (status.stx_dev_minor, status.stx_ino) = (DEVICE_MINOR, inode(&entry));
        (status.stx_mode, status.stx_size, status.stx_blksize) = (mode(&entry) as u16, size, 4096);
        (status.stx_rdev_major, status.stx_rdev_minor) = device;
        // SAFETY: our caller lends `out`.
        unsafe { out.write(status) };
        0
    };
    or_errno(entry.map(fill), -1)
});

fn access_or(
    pass: impl FnOnce() -> c_int,
    directory: c_int,
    path: PathArgument,
    wanted: c_int,
) -> c_int {
    let check = |entry: Entry| {
        if wanted as mode_t & !mode(&entry) & 0o7 == 0 {
            Ok(0)
        } else {
            Err(Errno::EACCES)
        }
    };
    path.lookup(directory, true)
        .map_or_else(pass, |entry| or_errno(entry.and_then(check), -1))
}

hook!(access, euidaccess, eaccess: fn(path: PathArgument, wanted: c_int) -> c_int =
    |pass| access_or(pass, AT_FDCWD, path, wanted));
hook!(faccessat: fn(directory: c_int, path: PathArgument, wanted: c_int, flags: c_int) -> c_int =
    |pass| access_or(pass, directory, path, wanted));

// `ls -l` asks for security labels, and complains of files that are not there to ask.
hook!(getxattr, lgetxattr:
    fn(path: PathArgument, name: *const c_char, out: *mut u8, room: usize) -> isize =
    |pass| path.lookup(AT_FDCWD, false).map_or_else(pass, |e| or_errno(e.and(Err(Errno::EOPNOTSUPP)), -1)));

/// # Safety
/// `out` is valid for a write of `room` bytes.
unsafe fn copy_link(entry: Result<Entry>, out: *mut u8, room: usize) -> isize {
    let copy = |entry: Entry| {
        let EntryKind::Link(target) = entry.kind else {
            return Err(Errno::EINVAL);
        };
        let length = target.len().min(room);
        // SAFETY: both sides hold `length` bytes, and `target` is our own.
        unsafe { out.copy_from_nonoverlapping(target.as_ptr(), length) };
        Ok(length as isize)
    };
    or_errno(entry.and_then(copy), -1)
}

hook!(readlink, __readlink_chk:
    fn(path: PathArgument, out: *mut u8, room: usize, checked_room: usize) -> isize = |pass| {
    // SAFETY: our caller lends `room` bytes at `out`.
    path.lookup(AT_FDCWD, false).map_or_else(pass, |entry| unsafe { copy_link(entry, out, room) })
});
hook!(readlinkat: fn(directory: c_int, path: PathArgument, out: *mut u8, room: usize) -> isize = |pass| {
    // SAFETY: our caller lends `room` bytes at `out`.
    path.lookup(directory, false).map_or_else(pass, |entry| unsafe { copy_link(entry, out, room) })
});

hook!(realpath, __realpath_chk:
    fn(path: PathArgument, out: *mut c_char, checked_room: usize) -> *mut c_char = |pass| {
    let Some(entry) = path.lookup(AT_FDCWD, true) else { return pass() };
    let copy = |entry: Entry| {
        let text = entry.path + "\0";
        // SAFETY: the text is terminated, and far shorter than the `PATH_MAX` that `out` holds.
        unsafe {
            if out.is_null() { libc::strdup(text.as_ptr().cast()) } else { libc::strcpy(out, text.as_ptr().cast()) }
        }
    };
    or_errno(entry.map(copy), ptr::null_mut())
});
