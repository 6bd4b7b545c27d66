//! A descriptor that we keep for ourselves.

use std::sync::{Mutex, PoisonError};

use hsa_stress_emulator::driver::{Fd, Result};

use super::sys;

/// A descriptor that the program does not know of, and so may close along with all its others.
///
/// Its number may then come to mean one of the program's files, so each use checks it first.
#[derive(Default)]
pub struct Private(Mutex<Option<(Fd, Option<u64>)>>);

impl Private {
    /// The descriptor, from `open` if it has not been opened or is gone.
    pub fn get(&self, open: impl FnOnce() -> Result<Fd>) -> Result<Fd> {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((fd, identity)) = *held
            && identity == sys::identity(fd)
        {
            return Ok(fd);
        }
        let fd = open()?;
        *held = Some((fd, sys::identity(fd)));
        Ok(fd)
    }
}
