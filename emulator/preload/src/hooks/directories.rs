//! Listing directories.
//!
//! A stream over one of ours is a real `DIR` on a stand-in directory, so `dirfd` and the like work.
//! Only its entries come from the driver.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hsa_stress_emulator::driver::Entry;
use libc::{DIR, dirent64};

use super::descriptors::closing;
use super::open::open_ours;
use super::path::PathArgument;
use super::{or_errno, status};
use crate::instance::with_descriptor;

/// The entry last read from each open stream, which stays valid until the next is.
fn last_entries() -> MutexGuard<'static, BTreeMap<c_int, Box<dirent64>>> {
    static ENTRIES: Mutex<BTreeMap<c_int, Box<dirent64>>> = Mutex::new(BTreeMap::new());
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stream argument: null, or open.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Stream(*mut DIR);

impl Stream {
    fn fd(self) -> c_int {
        if self.0.is_null() {
            return -1;
        }
        // SAFETY: this type is only ever made by a C caller, which libc's contract binds.
        unsafe { libc::dirfd(self.0) }
    }
}

fn publish(fd: c_int, entry: &Entry) -> *mut dirent64 {
    let mut record = dirent64 {
        d_ino: status::inode(entry),
        d_off: 0,
        d_reclen: size_of::<dirent64>() as u16,
        d_type: (status::mode(entry) >> 12) as u8,
        d_name: [0; 256],
    };
    let name = entry.path.rsplit('/').next().unwrap_or_default();
    record
        .d_name
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(out, byte)| *out = byte.cast_signed());
    &raw mut **last_entries()
        .entry(fd)
        .insert_entry(Box::new(record))
        .into_mut()
}

hook!(opendir: fn(path: PathArgument) -> *mut DIR = |pass| {
    let flags = libc::O_DIRECTORY | libc::O_CLOEXEC;
    let Some(fd) = open_ours(libc::AT_FDCWD, path, flags) else { return pass() };
    // SAFETY: the descriptor is new, and is a directory's.
    or_errno(fd.map(|fd| unsafe { libc::fdopendir(fd) }), ptr::null_mut())
});

hook!(readdir, readdir64: fn(stream: Stream) -> *mut dirent64 = |pass| {
    let fd = stream.fd();
    let record = |entry: Option<Entry>| entry.map_or(ptr::null_mut(), |entry| publish(fd, &entry));
    with_descriptor(fd, |driver| driver.next_entry(fd).map(record)).unwrap_or_else(pass)
});

hook!(rewinddir: fn(stream: Stream) -> () = |pass| {
    super::descriptors::rewound(stream.fd());
    pass();
});

hook!(closedir: fn(stream: Stream) -> c_int = |pass| {
    let fd = stream.fd();
    with_descriptor(fd, |_| last_entries().remove(&fd));
    closing(fd, fd, pass)
});
