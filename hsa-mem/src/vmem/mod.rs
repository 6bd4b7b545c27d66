//! Virtual memory: addresses and VRAM, managed apart. Since ROCm 6.0.
//!
//! A [`Reservation`] is a range of addresses, a [`Handle`] is VRAM without one, and a [`Mapping`]
//! joins the two. A mapping keeps both alive, so they may be dropped in any order.
//!
//! ```no_run
//! use hsa_mem::{Memory, MemoryType, Runtime, vmem::{Handle, Reservation}};
//!
//! let runtime = Runtime::new()?;
//! let reservation = Reservation::new(&runtime, 1 << 30)?;
//! let handle = Handle::new(runtime.gpu()?.default_pool()?, 2 << 20, MemoryType::NONE)?;
//! let mut mapping = reservation.map(0, &handle)?;
//! mapping.write_at(0, b"hello")?;
//! # Ok::<(), hsa_mem::Error>(())
//! ```

#![allow(unsafe_code, reason = "owns addresses and handles of ROCr's")]

mod growable;
mod handle;
mod host_pages;
mod mapping;
mod reservation;

use std::sync::{Mutex, MutexGuard};

pub use growable::GrowableBuffer;
pub use handle::{Handle, SharedHandle};
pub use mapping::Mapping;
pub use reservation::Reservation;

/// What the sizes and offsets of virtual memory are multiples of.
pub const PAGE_BYTES: usize = 4096;

/// Held around every vmem call, since ROCr makes four of them without its own lock.
fn serialised() -> MutexGuard<'static, ()> {
    static CALLS: Mutex<()> = Mutex::new(());
    crate::lock(&CALLS)
}
