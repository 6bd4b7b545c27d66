//! The libc shim that puts the emulated driver under a program.
//!
//! Loaded through `LD_PRELOAD`, it stands in for the libc functions that reach `/dev/kfd`, the
//! render nodes and their part of sysfs, and passes everything else on untouched. All decisions
//! are the [driver's](hsa_stress_emulator::driver).

// Every module here either is called from C or calls the kernel.
#![allow(unsafe_code)]
// A test build would interpose on its own test runner.
#![cfg(not(test))]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("the shim defines variadic functions with fixed arguments, as x86-64 glibc allows");

mod control;
mod hooks;
mod instance;
mod journal;
mod linux;
mod real_device;
mod watched;
