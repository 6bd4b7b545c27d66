//! Finds memory bugs in AMD's HSA runtime (ROCr) and the driver beneath it.
//!
//! This package is mainly the `hsa-stress` command. As a library, it offers [`test_scenarios`],
//! which runs a folder of scenarios under `cargo test`.

mod cache;
mod commands;
mod device;
mod embedded;
mod exit;
mod files;
mod note;
mod program;
mod runtime;
mod stack;
mod suite;
mod target;
mod testing;
mod watched;

#[doc(hidden)]
pub use commands::main as command_main;
pub use testing::test_scenarios;
