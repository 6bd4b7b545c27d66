//! Runs each trial in a fresh worker process, because the thing under test crashes, hangs and
//! aborts. The supervisor never loads the runtime.

mod backtrace;
mod clock;
mod control;
mod crash;
mod explain;
mod health;
pub mod known;
mod lock;
mod process;
mod run;
mod sanitizer;
mod shared_memory;
mod stuck;
mod symbols;
mod trial;
mod tunables;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::release::RocmVersion;
use hsa_stress_model::signature::Signature;
use hsa_stress_protocol::sanitizer::Sanitizer;
use hsa_stress_protocol::{DriverHooks, Timing};
use hsa_stress_scenario::{Check, Need};

pub use self::explain::explain;
pub use self::health::{ailment, ailment_after};
pub use self::lock::acquire as lock_gpus;
pub use self::run::{Conclusion, RunEvent, RunOptions, Summary, run_all};
pub use self::symbols::Symbols;
pub use self::trial::{ProbeError, probe, run_trial};

/// What trials run on.
#[derive(Debug, Clone)]
pub struct Target {
    /// A program whose `main` starts with `hsa_stress_worker::run_if_asked`.
    pub worker: PathBuf,
    /// The runtime's library.
    pub library: PathBuf,
    /// The ROCm release that the library's package names, if it has one.
    pub release: Option<RocmVersion>,
    /// The sanitizer that the library was built with. The device's environment loads it.
    pub sanitizer: Option<Sanitizer>,
    /// The device.
    pub device: Device,
    /// The arguments of `hsa-stress run` that choose this runtime and device again.
    pub replay_arguments: Vec<String>,
}

impl Target {
    /// Why a required check can be made by no scenario here, if it cannot.
    pub fn lacks(&self, check: Check) -> Option<&'static str> {
        (check == Check::Sanitizer && self.sanitizer.is_none())
            .then_some("the `sanitizer` check is required, and the runtime was built without one")
    }
}

/// All that the harness knows of a device. Nothing in it says whether the device is emulated.
#[derive(Debug, Clone, Default)]
pub struct Device {
    /// The environment of workers, on top of the supervisor's own.
    pub env: Vec<(OsString, OsString)>,
    /// Which of [`Need::KernelDispatch`], [`Need::Ipc`] and [`Need::Disruptive`] it offers.
    pub capabilities: BTreeSet<Need>,
    /// The exit code with which it ends a worker that dispatches a kernel, if it cannot run one.
    pub kernel_dispatch_exit_code: Option<i32>,
    /// The exit code with which it ends a worker that it cannot serve, once it has printed why.
    pub refusal_exit_code: Option<i32>,
    /// How to inject faults and read the driver's log, if it can be done.
    pub hooks: Option<DriverHooks>,
    /// The PCI addresses of GPUs that workers share with other processes, and so must lock.
    pub shared_gpus: Vec<String>,
    /// The folder of those locks.
    pub lock_folder: PathBuf,
}

impl Device {
    /// What the device offers, beside the runtime's own features.
    pub fn offers(&self) -> BTreeSet<Need> {
        let injection = self.hooks.as_ref().map(|_| Need::FaultInjection);
        self.capabilities.iter().copied().chain(injection).collect()
    }
}

/// How to run one trial.
#[derive(Debug, Clone, Default)]
pub struct TrialOptions {
    /// The seed of its random choices.
    pub seed: u64,
    /// A time limit in place of the scenario's own.
    pub timeout: Option<Duration>,
    /// Which calls to time.
    pub timing: Timing,
    /// A file to append the driver's log to, where the device has one.
    pub driver_log: Option<PathBuf>,
    /// What to avoid, for a [control run](Circumstance::control).
    pub without: BTreeSet<Circumstance>,
    /// The findings of an earlier run whose causes this one is to look for.
    pub explain: BTreeSet<Signature>,
    /// The line of the step whose process had those, unless the worker itself did.
    pub explain_in: Option<u32>,
}
