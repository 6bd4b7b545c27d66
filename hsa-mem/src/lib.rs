//! Safe access to the memory of AMD GPUs, through ROCm's HSA runtime (ROCr).
//!
//! The runtime is loaded when the program runs, so building needs no ROCm and one binary works
//! with ROCm 5.2 and later. A call that the release lacks is [`Error::Unsupported`].
//!
//! ```no_run
//! use hsa_mem::{Memory, Runtime};
//!
//! let runtime = Runtime::new()?;
//! let mut vram = runtime.gpu()?.default_pool()?.allocate(4096)?;
//! vram.write_at(0, b"hello")?;
//! assert_eq!(vram.to_vec()?[..5], *b"hello");
//! # Ok::<(), hsa_mem::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Find devices and their memory | [`Runtime`], [`Agent`], [`Pool`], [`Region`] |
//! | Own memory | [`Allocation`], [`Locked`], [`Managed`](managed::Managed), [`vmem`] |
//! | Read, write, fill and copy it | [`Memory`], [`copy`], [`copy_scope`] |
//! | Share it | [`sharing`] |
//! | Manage many blocks | [`Tracker`], [`Arena`], [`ordered`], [`GrowableBuffer`] |
//! | See what is left | [`Budget`], [`smi`], [`sysfs`] |
//! | Make any call, unchecked | [`raw`] |
//!
//! Everything borrows the [`Runtime`], so nothing can be used after it has stopped:
//!
//! ```compile_fail,E0505
//! let runtime = hsa_mem::Runtime::new()?;
//! let gpu = runtime.gpu()?;
//! drop(runtime);
//! gpu.name()?;
//! # Ok::<(), hsa_mem::Error>(())
//! ```
//!
//! Dropping an owner frees what it owns, and keeps any failure for [`Runtime::take_errors`].
//! Each owner also has a consuming method that returns the failure.

mod agent;
mod allocation;
pub mod arena;
pub mod budget;
mod error;
pub mod event;
mod locked;
pub mod managed;
mod memory;
pub mod ordered;
mod pool;
pub mod raw;
mod runtime;
pub mod sharing;
mod signal;
pub mod smi;
mod status;
pub mod sysfs;
pub mod tracker;
mod values;
pub mod vmem;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use agent::Agent;
pub use allocation::Allocation;
pub use arena::Arena;
pub use budget::Budget;
pub use error::{Error, Result};
pub use hsa_sys as sys;
pub use locked::{LockError, Locked};
pub use memory::{CopyScope, Memory, Slice, SliceMut, Transfer, copy, copy_scope};
pub use pool::{Pool, Region};
pub use runtime::Runtime;
pub use signal::Signal;
pub use status::Status;
pub use tracker::Tracker;
pub use values::*;
pub use vmem::GrowableBuffer;

/// Checks that two descriptors are free, before a call that would abort or crash for want of one.
/// Another thread may still take them first.
fn require_descriptors() -> Result<()> {
    std::io::pipe().map(drop).map_err(Error::os("pipe"))
}

/// Locks a mutex, poisoned or not: no caller's code runs under this crate's locks, and `Drop`
/// must not panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
