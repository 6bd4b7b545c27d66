//! Finds memory bugs in AMD's HSA runtime (ROCr) and the driver beneath it.

mod cache;
mod commands;
mod device;
mod embedded;
mod exit;
mod runtime;
mod stack;

#[doc(hidden)]
pub use commands::main as command_main;
