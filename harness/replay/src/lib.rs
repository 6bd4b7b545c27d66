//! Turns the calls of a real application into steps, whichever form of trace they came from.
//!
//! A worker replays a trace through this crate, and so needs none of the readers of trace files.
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "internal to hsa-stress")]

pub mod entry;
pub mod notes;
mod objects;
pub mod processes;
pub mod spool;
mod stream;
pub mod threads;
pub mod translate;

pub use self::objects::Naming;
pub use self::stream::OpenStream;

/// What ROCr rounds sizes up to, at the least.
pub const PAGE_BYTES: u64 = 4096;
