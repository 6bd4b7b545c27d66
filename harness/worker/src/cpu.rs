//! The CPU's own view of memory that the runtime hands out.
//!
//! Addresses here come from the runtime or from [`map_pages`], and the ledger has found them apart
//! from each other, so no Rust value lives at one. If the runtime lies about one, the worker
//! crashes, and that is a finding.

#![allow(unsafe_code, reason = "touches memory by address")]

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::{Difference, Pattern};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, MsyncFlags, ProtFlags};

fn pointer(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// Writes the part of a pattern that starts at `offset` into memory that the CPU may write.
pub fn write(at: Extent, pattern: Pattern, offset: u64) {
    // SAFETY: the model holds the range to be writable, and gives it to one thread at a time.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(pointer(at.address).cast(), at.bytes as usize) };
    pattern.write(offset, bytes);
}

/// Compares memory that the CPU may read with the part of a pattern that starts at `offset`.
pub fn compare(at: Extent, pattern: Pattern, offset: u64) -> Option<Difference> {
    // SAFETY: the model holds the range to be readable, with no copy into it in flight.
    let bytes =
        unsafe { std::slice::from_raw_parts(pointer(at.address).cast(), at.bytes as usize) };
    pattern.compare(offset, bytes)
}

/// Takes ordinary pages from the system.
pub fn map_pages(bytes: u64) -> io::Result<u64> {
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::NORESERVE,
    );
    // SAFETY: the kernel picks an address that nothing uses.
    let address =
        unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes as usize, access, flags) }?;
    Ok(address.expose_provenance() as u64)
}

/// Gives back what [`map_pages`] took. It goes through libc, as a program's call would, so that a
/// driver that lives in a preloaded library learns of it as the kernel does.
pub fn unmap_pages(pages: Extent) {
    // SAFETY: the model has dropped the block. It fails only on the limit on mappings, and the
    // leak check then shows the pages.
    unsafe { libc::munmap(pointer(pages.address), pages.bytes as usize) };
}

/// Whether every page of a range is mapped in this process, with whatever permission.
pub fn is_held(range: Extent) -> bool {
    let start = range.address / 4096 * 4096;
    // SAFETY: an asynchronous `msync` does nothing on Linux but look the range up.
    let synced = unsafe {
        mm::msync(
            pointer(start),
            (range.end() - start) as usize,
            MsyncFlags::ASYNC,
        )
    };
    synced != Err(rustix::io::Errno::NOMEM)
}

/// Whether a descriptor is open.
pub fn is_open(fd: u64) -> bool {
    // SAFETY: it only reads the descriptor's flags.
    unsafe { libc::fcntl(fd as i32, libc::F_GETFD) >= 0 }
}

/// A second descriptor for what an open one refers to.
pub fn duplicate(fd: u64) -> Option<u64> {
    // SAFETY: it takes no pointer, and the model owns the result.
    u64::try_from(unsafe { libc::fcntl(fd as i32, libc::F_DUPFD_CLOEXEC, 3) }).ok()
}

/// Fills a hole in a reservation with inaccessible pages, as the runtime should have.
pub fn plug(hole: Extent) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: with `FIXED_NOREPLACE` the kernel refuses to cover anything that is mapped.
    unsafe {
        mm::mmap_anonymous(
            pointer(hole.address),
            hole.bytes as usize,
            ProtFlags::empty(),
            flags,
        )
    }
    .is_ok()
}

/// Replaces whatever is mapped in part of a reservation with inaccessible pages. It goes through
/// libc, as [`unmap_pages`] does.
pub fn cover(range: Extent) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
    let (start, length) = (pointer(range.address), range.bytes as usize);
    // SAFETY: the range lies in a live reservation, where the model has nothing mapped. If this
    // fails, the mapping stays, and the leak check shows what it holds.
    unsafe { libc::mmap(start, length, libc::PROT_NONE, flags, -1, 0) };
}

/// Finds out what the CPU may do at an address, by having the kernel copy a byte to and from a
/// file. A forbidden access is then an error and not a signal.
pub struct Prober(OwnedFd);

/// What the CPU may do at an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
}

impl Prober {
    pub fn new() -> io::Result<Self> {
        let file = memfd_create("hsa-stress-probe", MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, u64::from(hsa_stress_scenario::limits::THREADS) + 1)?;
        Ok(Self(file))
    }

    /// Probes one byte, and leaves it as it was. Each thread uses its own byte of the file.
    pub fn rights(&self, address: u64, thread: Option<u32>) -> Rights {
        let (file, own) = (
            self.0.as_raw_fd(),
            thread.map_or(0, |thread| i64::from(thread) + 1),
        );
        // SAFETY: the kernel checks the address. Where it can be read, the same byte goes back.
        unsafe {
            let read = libc::pwrite(file, pointer(address), 1, own) == 1;
            Rights {
                read,
                write: libc::pread(file, pointer(address), 1, own) == 1,
            }
        }
    }
}
