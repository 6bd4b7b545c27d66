//! The bytes of every buffer: one sparse file in memory.
//!
//! It has no name, so nothing outlives the process. We never map it ourselves, so it adds no
//! mapping, and reading a part that was never written commits no memory.

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Fd, Location, Result};

use super::private::Private;
use super::{CANNOT_EMULATE, exit, sys};

const BOUNCE_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Storage(Private);

impl Storage {
    pub fn fd(&self) -> Result<Fd> {
        self.0.get(|| {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: `limit` is ours to write.
            unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
            if limit.rlim_cur < Location::STORAGE_BYTES {
                exit(CANNOT_EMULATE, &"emulated VRAM is a vast sparse file: lift the limit on file sizes with `ulimit -f unlimited`");
            }
            let fd = sys::memory_file("/dev/dri/emulated", Location::STORAGE_BYTES, true)?;
            let no_atime = [fd, libc::F_SETFL, libc::O_NOATIME].map(|word| word as u64);
            // SAFETY: it takes no pointer. If it fails, reads are only slower.
            _ = unsafe { sys::call(libc::SYS_fcntl, no_atime) };
            Ok(fd)
        })
    }

    /// Copies from storage to an address of the process.
    ///
    /// # Safety
    /// Whatever is mapped at those addresses may be overwritten.
    pub unsafe fn read(&self, offset: u64, address: u64, length: u64) -> Result {
        // SAFETY: the caller's duty.
        unsafe { self.transfer(libc::SYS_pread64, offset, address, length) }
    }

    /// Copies from an address of the process to storage.
    pub fn write(&self, offset: u64, address: u64, length: u64) -> Result {
        // SAFETY: the kernel only reads the addresses, and refuses those that it cannot.
        unsafe { self.transfer(libc::SYS_pwrite64, offset, address, length) }
    }

    /// # Safety
    /// As for [`read`](Self::read), if `number` reads.
    unsafe fn transfer(&self, number: i64, offset: u64, address: u64, length: u64) -> Result {
        let (fd, mut done) = (self.fd()? as u64, 0);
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
    pub fn copy(&self, to: u64, from: u64, length: u64) -> Result {
        let seek = [self.fd()? as u64, from, libc::SEEK_DATA as u64];
        // SAFETY: it takes no pointer.
        let first_data = unsafe { sys::call(libc::SYS_lseek, seek) };
        if first_data.map_or_else(|errno| errno == Errno::ENXIO, |data| data >= from + length) {
            return self.discard(to, length);
        }
        let mut bounce = vec![0u8; length.min(BOUNCE_BYTES) as usize];
        for done in (0..length).step_by(BOUNCE_BYTES as usize) {
            let step = (length - done).min(BOUNCE_BYTES);
            // SAFETY: `bounce` is ours, and holds at least `step` bytes.
            unsafe { self.read(from + done, bounce.as_mut_ptr() as u64, step) }?;
            self.write(to + done, bounce.as_ptr() as u64, step)?;
        }
        Ok(())
    }

    /// Makes a range zero, and gives back its memory.
    pub fn discard(&self, offset: u64, length: u64) -> Result {
        let mode = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as u64;
        // SAFETY: it takes no pointer.
        unsafe {
            sys::call(
                libc::SYS_fallocate,
                [self.fd()? as u64, mode, offset, length],
            )
        }
        .map(drop)
    }
}
