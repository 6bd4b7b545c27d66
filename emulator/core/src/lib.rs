//! An emulated amdgpu and KFD kernel driver, in safe Rust.
//!
//! A [`Profile`] describes a machine, a [`Fault`] a driver call that should fail, and a [`Launch`]
//! turns both into the environment of a process that has `hsa-stress-preload` in `LD_PRELOAD`.
//! That library passes the process's calls to the [`driver`].

#![forbid(unsafe_code)]

mod call;
pub mod driver;
mod errno;
mod fault;
mod launch;
mod names;
mod profile;

pub use call::Call;
pub use errno::Errno;
pub use fault::{Fault, FaultError};
pub use launch::{
    CANNOT_EMULATE_EXIT_CODE, DEVICE_VARIABLE, DRIVER_LOG_VARIABLE, FAULTS_VARIABLE, INJECT_SYMBOL,
    INJECTED_SYMBOL, KERNEL_DISPATCH_EXIT_CODE, Kernels, Launch, LaunchError, OBSERVE_SYMBOL,
    PROFILE_VARIABLE, SCOPE_SYMBOL, SPARE_SYMBOL, SPIN_SYMBOL, UNFIRED_SYMBOL,
};
pub use names::UnknownName;
pub use profile::{Profile, ProfileError, RuntimeTooOld};
