//! Loads the runtime's library, and unloads it.

use std::error::Error;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use hsa_mem::raw::Api;
use hsa_stress_scenario::Call;
use libloading::os::unix::{Library, RTLD_LAZY};

use super::{Hsa, invoke};

#[derive(Debug, thiserror::Error)]
#[error("cannot load {}", .0.display())]
struct CannotLoad(PathBuf, #[source] libloading::Error);

/// The loaded library. Readers never wait, since it changes only while one thread runs steps.
pub(super) struct Loaded<'h>(RwLockReadGuard<'h, Option<Api>>);

impl Deref for Loaded<'_> {
    type Target = Api;

    fn deref(&self) -> &Api {
        self.0.as_ref().expect("the library is loaded")
    }
}

impl Hsa {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            api: RwLock::default(),
            functions: Call::ALL.iter().map(|_| AtomicPtr::default()).collect(),
            agents: Vec::new(),
            memories: Vec::new(),
        }
    }

    pub fn load(&self) -> Result<(), Box<dyn Error>> {
        // SAFETY: the user chose this library as the runtime to test.
        let library = unsafe { Library::new(&self.path) };
        let library = library.map_err(|source| CannotLoad(self.path.clone(), source))?;
        for (function, address) in self.functions.iter().zip(invoke::look_up(&library)) {
            function.store(address, Relaxed);
        }
        // SAFETY: likewise. Only `unload` drops it, and a thread that outlives that is under test.
        let api = unsafe { Api::from_table(hsa_sys::Hsa::from_library(library)?, &self.path) };
        *self.api.write().unwrap_or_else(PoisonError::into_inner) = Some(api);
        Ok(())
    }

    /// Closes the library of a runtime that has shut down. Returns whether it has left the process.
    pub fn unload(&self) -> bool {
        for function in &self.functions {
            function.store(std::ptr::null_mut(), Relaxed);
        }
        *self.api.write().unwrap_or_else(PoisonError::into_inner) = None;
        // SAFETY: with `RTLD_NOLOAD`, no code of the library runs.
        unsafe { Library::open(Some(&self.path), libc::RTLD_NOLOAD | RTLD_LAZY) }.is_err()
    }

    pub(super) fn api(&self) -> Loaded<'_> {
        Loaded(self.api.read().unwrap_or_else(PoisonError::into_inner))
    }
}
