//! Which descriptors may be the driver's.
//!
//! Calls on any other descriptor take no lock, so they stay as safe in a signal handler as libc's.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// One bit for each descriptor that Linux allows by default. Untouched pages cost nothing.
static BITS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

fn bit(fd: c_int) -> Option<(&'static AtomicU64, u64)> {
    let fd = usize::try_from(fd).ok()?;
    Some((BITS.get(fd / 64)?, 1 << (fd % 64)))
}

pub fn can_hold(fd: c_int) -> bool {
    bit(fd).is_some()
}

pub fn contains(fd: c_int) -> bool {
    bit(fd).is_some_and(|(word, bit)| word.load(Acquire) & bit != 0)
}

pub fn set(fd: c_int, watched: bool) {
    match bit(fd) {
        Some((word, bit)) if watched => word.fetch_or(bit, Release),
        Some((word, bit)) => word.fetch_and(!bit, Release),
        None => 0,
    };
}
