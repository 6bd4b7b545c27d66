//! A file that every process of a program appends lines to.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_emulator::driver::Result;

use super::private::Private;
use super::{exit, sys};

/// The exit code when it cannot be written, as for any output of the command.
const CANNOT_WRITE: i32 = 2;

pub struct Output {
    path: CString,
    file: Private,
    has_failed: AtomicBool,
}

impl Output {
    /// Opens it at once, before the program counts its descriptors or runs out of them.
    pub fn open(path: &Path) -> Option<Self> {
        let output = Self {
            path: CString::new(path.as_os_str().as_bytes()).ok()?,
            file: Private::default(),
            has_failed: AtomicBool::new(false),
        };
        output.append("");
        Some(output)
    }

    /// The first failure is reported, and nothing is written after it.
    pub fn append(&self, line: &str) {
        if !self.has_failed.load(Relaxed)
            && let Err(errno) = self.write(line.as_bytes())
        {
            self.has_failed.store(true, Relaxed);
            let path = Path::new(OsStr::from_bytes(self.path.to_bytes()));
            let cause = io::Error::from_raw_os_error(errno.code());
            // Under `emulate`, this process's exit code may be the only one that there is.
            if let Err(message) = hsa_stress_write_error::report(path, &cause) {
                exit(CANNOT_WRITE, &message);
            }
        }
    }

    fn write(&self, mut bytes: &[u8]) -> Result {
        let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND | libc::O_CLOEXEC;
        let fd = self.file.get(|| sys::open(&self.path, flags))?;
        while !bytes.is_empty() {
            let arguments = [fd as u64, bytes.as_ptr() as u64, bytes.len() as u64];
            // SAFETY: the kernel reads only within `bytes`.
            let written = unsafe { sys::call(libc::SYS_write, arguments) }?;
            bytes = &bytes[written as usize..];
        }
        Ok(())
    }
}
