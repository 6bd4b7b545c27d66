//! Decides whether a path is the driver's.

use std::ffi::{CStr, c_char, c_int};

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Driver, Entry, EntryKind, Result, emulated_path};

use crate::instance::{with_any_descriptor, with_booted, with_descriptor};

fn text(path: &[u8]) -> Result<&str> {
    str::from_utf8(path).map_err(|_| Errno::ENOENT)
}

/// A path argument: null, or a C string that outlives the call in progress.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PathArgument(*const c_char);

impl PathArgument {
    pub fn as_c_str(&self) -> &CStr {
        if self.0.is_null() {
            return c"";
        }
        // SAFETY: this type is only ever made by a C caller, which libc's contract binds.
        unsafe { CStr::from_ptr(self.0) }
    }

    pub fn bytes(&self) -> &[u8] {
        self.as_c_str().to_bytes()
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    /// Runs `work` with the absolute path, if the path, taken from `directory`, is the driver's.
    pub fn claim<T>(
        self,
        directory: c_int,
        work: impl FnOnce(&Driver, &str) -> Result<T>,
    ) -> Option<Result<T>> {
        let path = self.bytes();
        if path.starts_with(b"/") {
            let path = emulated_path(path)?;
            return with_booted(|driver| work(driver, text(&path)?));
        }
        with_descriptor(directory, |driver| {
            let base = driver.describe(directory)?.path;
            Some(text(path).and_then(|rest| match rest {
                "" => work(driver, &base),
                _ => work(driver, &format!("{base}/{rest}")),
            }))
        })
    }

    pub fn lookup(self, directory: c_int, follow: bool) -> Option<Result<Entry>> {
        (self.dmabuf(directory, follow).map(Ok))
            .or_else(|| self.claim(directory, |driver, path| driver.lookup(path, follow)))
    }

    /// The dmabuf that the path names, as a descriptor or as its link in `/proc`.
    fn dmabuf(self, directory: c_int, follow: bool) -> Option<Entry> {
        let (fd, follow) = match self.bytes() {
            b"" => (directory, true),
            path => {
                let number = text(path.strip_prefix(b"/proc/self/fd/")?).ok()?;
                (number.parse().ok()?, follow)
            }
        };
        let mut entry = with_any_descriptor(fd, |driver| driver.describe(fd))
            .filter(|entry| matches!(entry.kind, EntryKind::Dmabuf(_)))?;
        if !follow {
            entry.kind = EntryKind::Link("/dmabuf:".to_owned());
        }
        Some(entry)
    }

    /// Stands for the descriptor that it is taken from.
    pub const EMPTY: Self = Self(c"".as_ptr());
}
