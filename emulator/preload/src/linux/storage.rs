//! The contents of the device's file, which is vast and sparse: storage, then shared memory.
//!
//! We never map storage ourselves, so reading a part that was never written commits no memory.

use std::sync::atomic::AtomicU64;

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Location, Result, SHARED_WORDS};

use super::{CANNOT_EMULATE, device_file, exit, sys};

const BOUNCE_BYTES: u64 = 64 << 10;
const SHARED_BYTES: u64 = 8 * SHARED_WORDS as u64;
const FILE_BYTES: u64 = Location::STORAGE_BYTES + SHARED_BYTES;

/// Gives the file its size, and maps its shared memory for good.
pub fn map_shared_memory() -> Result<&'static [AtomicU64]> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is ours to write.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if limit.rlim_cur < FILE_BYTES {
        exit(
            CANNOT_EMULATE,
            &"emulated VRAM is a vast sparse file: lift the limit on file sizes with `ulimit -f unlimited`",
        );
    }
    let (fd, protection) = (device_file::fd(), libc::PROT_READ | libc::PROT_WRITE);
    sys::truncate(fd, FILE_BYTES)?;
    let start = sys::map(
        SHARED_BYTES,
        protection,
        libc::MAP_SHARED,
        fd,
        Location::STORAGE_BYTES,
    )?;
    // A core dump would fill in every page.
    sys::advise(start..start + SHARED_BYTES, libc::MADV_DONTDUMP)?;
    // SAFETY: the mapping is aligned, lies within the file and is never unmapped. Every process
    // reaches it only through atomics.
    Ok(unsafe { std::slice::from_raw_parts(start as *const AtomicU64, SHARED_WORDS) })
}

/// Copies from storage to an address of the process.
///
/// # Safety
/// Whatever is mapped at those addresses may be overwritten.
pub unsafe fn read(offset: u64, address: u64, length: u64) -> Result {
    // SAFETY: the caller's duty.
    unsafe { transfer(libc::SYS_pread64, offset, address, length) }
}

/// Copies from an address of the process to storage.
pub fn write(offset: u64, address: u64, length: u64) -> Result {
    // SAFETY: the kernel only reads the addresses, and refuses those that it cannot.
    unsafe { transfer(libc::SYS_pwrite64, offset, address, length) }
}

/// # Safety
/// As for [`read`], if `number` reads.
unsafe fn transfer(number: i64, offset: u64, address: u64, length: u64) -> Result {
    let (fd, mut done) = (device_file::fd() as u64, 0);
    while done < length {
        let arguments = [fd, address.wrapping_add(done), length - done, offset + done];
        // SAFETY: the caller's duty.
        match unsafe { sys::call(number, arguments) }? {
            0 => return Err(Errno::EFAULT),
            step => done += step,
        }
    }
    Ok(())
}

/// Copies within storage. What was never written stays free at the other end too.
pub fn copy(to: u64, from: u64, length: u64) -> Result {
    let first_data = sys::seek(device_file::fd(), from, libc::SEEK_DATA);
    if first_data.map_or_else(|errno| errno == Errno::ENXIO, |data| data >= from + length) {
        return discard(to, length);
    }
    let mut bounce = vec![0u8; length.min(BOUNCE_BYTES) as usize];
    for done in (0..length).step_by(BOUNCE_BYTES as usize) {
        let step = (length - done).min(BOUNCE_BYTES);
        // SAFETY: `bounce` is ours, and holds at least `step` bytes.
        unsafe { read(from + done, bounce.as_mut_ptr() as u64, step) }?;
        write(to + done, bounce.as_ptr() as u64, step)?;
    }
    Ok(())
}

/// Makes a range zero, and gives back its memory.
pub fn discard(offset: u64, length: u64) -> Result {
    let mode = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as u64;
    // SAFETY: it takes no pointer.
    unsafe {
        sys::call(
            libc::SYS_fallocate,
            [device_file::fd() as u64, mode, offset, length],
        )
    }
    .map(drop)
}
