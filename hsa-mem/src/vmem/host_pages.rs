//! The CPU's side of a reservation, which no release of ROCr leaves as it found it.
//!
//! A runtime has one of two designs:
//!
//! - It maps the buffer for the CPU only when the CPU is given access, and `munmap`s it at the
//!   unmap. That leaves a hole in the reservation, for any thread's `mmap` to land in (up to 6.4).
//! - It maps the buffer for the CPU at the map, with no permissions, and never leaves a hole. If
//!   the unmap leaves that mapping behind, it keeps the VRAM allocated (7.2).
//!
//! The process's memory map shows which design is in use, so no version is consulted.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    ops::Range,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{Error, Result};

/// Whether the runtime has put the buffer in the CPU's address space, asked straight after it has
/// mapped a handle at `address`.
pub(super) fn is_mapped_at_once(address: usize, imported: bool) -> Result<bool> {
    /// Kept, since a process has one runtime and its memory map can be very long.
    static ANSWER: OnceLock<bool> = OnceLock::new();
    if let Some(&answer) = ANSWER.get() {
        return Ok(answer);
    }
    let answer = File::open("/proc/self/maps")
        .and_then(|maps| is_shared(BufReader::new(maps), address))
        .map_err(Error::os("reading /proc/self/maps"))?;
    // Sources later than 7.2 leave imported memory out, so a "no" for an import proves nothing.
    if answer || !imported {
        _ = ANSWER.set(answer);
    }
    Ok(answer)
}

/// Whether `address` is in a shared mapping, as a buffer's is and a reservation's own is not.
fn is_shared(maps: impl BufRead, address: usize) -> io::Result<bool> {
    let parse = |line: &str| {
        let mut fields = line.split(['-', ' ']);
        let mut bound = || usize::from_str_radix(fields.next()?, 16).ok();
        let range = bound()?..bound()?;
        let permissions = line.split(' ').nth(1)?;
        range.contains(&address).then(|| permissions.ends_with('s'))
    };
    // A line ends with a file's name, which need not be UTF-8.
    for line in maps.split(b'\n') {
        if let Some(shared) = parse(&String::from_utf8_lossy(&line?)) {
            return Ok(shared);
        }
    }
    Ok(false)
}

/// Puts anonymous pages with `protection` back where the runtime had mapped a buffer for the CPU.
/// Fails with [`Error::ReservationLost`] if there was a hole, and something else has taken it.
///
/// # Safety
/// `range` must be that of a mapping that has just been unmapped, in the caller's reservation, and
/// `mapped_at_once` what [`is_mapped_at_once`] said of it.
pub(super) unsafe fn restore(
    range: Range<usize>,
    protection: libc::c_int,
    mapped_at_once: bool,
) -> Result<()> {
    /// Once the runtime has been seen to leave a hole, whatever is found in one is foreign.
    static LEAVES_HOLES: AtomicBool = AtomicBool::new(false);
    let start = ptr::without_provenance_mut(range.start);
    let map = |placement| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | placement;
        // SAFETY: `MAP_FIXED_NOREPLACE` touches no existing mapping. `MAP_FIXED` is used only
        // where the runtime leaves no hole, so it replaces the caller's own pages.
        unsafe { libc::mmap(start, range.len(), protection, flags, -1, 0) == start }
    };
    if map(libc::MAP_FIXED_NOREPLACE) {
        LEAVES_HOLES.store(true, Ordering::Relaxed);
    } else if !mapped_at_once || LEAVES_HOLES.load(Ordering::Relaxed) {
        return Err(Error::ReservationLost);
    } else if !map(libc::MAP_FIXED) {
        return Err(Error::MemoryKept(io::Error::last_os_error()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_told_from_a_reservation() {
        let maps: &[u8] = b"1000-2000 r--p 00000000 08:01 7 /not-utf-8-\xff\n\
            2000-4000 ---p 00000000 00:00 0\n\
            4000-6000 ---s 1a2b3000 00:05 411 /dev/dri/renderD128\n";
        let shared =
            [0x1000, 0x3fff, 0x4000, 0x5fff, 0x6000].map(|at| is_shared(maps, at).unwrap());
        assert_eq!(shared, [false, false, true, true, false]);
    }

    #[test]
    fn foreign_pages_in_a_hole_are_left_alone() {
        #[repr(align(4096))]
        struct Page([u8; 4096]);
        let foreign = Box::new(Page([7; 4096]));
        let start = foreign.0.as_ptr().addr();
        // SAFETY: for a runtime that leaves holes, nothing that is mapped is ever replaced.
        let restored = unsafe { restore(start..start + 4096, libc::PROT_NONE, false) };
        assert!(matches!(restored, Err(Error::ReservationLost)));
        assert_eq!(*std::hint::black_box(&foreign.0), [7; 4096]);
    }
}
