//! Handing a stack to the harness, for the commands that run scenarios.

use std::env;
use std::ffi::CStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::FalseyValueParser;
use hsa_stress_emulator as emulator;
use hsa_stress_protocol::DriverHooks;
use hsa_stress_scenario::Need;
use hsa_stress_supervisor as supervisor;
use hsa_stress_supervisor::Target;

use crate::device::Device;
use crate::exit::CannotTest;
use crate::stack::{Stack, StackArgs};

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct TargetArgs {
    #[command(flatten)]
    pub(crate) stack: StackArgs,

    /// On hardware, permit what disturbs a GPU's other users: page faults, exhaustion, extreme
    /// thread counts, and more than a quarter of free memory
    #[arg(long, env = "HSA_STRESS_DISRUPTIVE", value_parser = FalseyValueParser::new())]
    pub(crate) disruptive: bool,

    /// The folder of the locks through which runs on one machine take turns on a GPU
    #[arg(
        long,
        env = "HSA_STRESS_LOCK_DIR",
        value_name = "DIR",
        default_value = "/tmp"
    )]
    pub(crate) lock_dir: PathBuf,
}

impl TargetArgs {
    /// Finds the stack, and describes it to the harness.
    pub(crate) fn resolve(&self) -> Result<(Stack, Target)> {
        let stack = self.stack.resolve()?;
        let target = self.target(&stack)?;
        Ok((stack, target))
    }

    /// The same, on another runtime.
    pub(crate) fn on(&self, runtime: &Path) -> Self {
        let mut other = self.clone();
        other.stack.runtime = Some(runtime.into());
        other
    }

    pub(crate) fn target(&self, stack: &Stack) -> Result<Target> {
        let mut device = supervisor::Device {
            capabilities: [Need::KernelDispatch, Need::Ipc].into(),
            env: stack.env.clone(),
            shared_gpus: stack.shared_gpus.clone(),
            lock_folder: self.lock_dir.clone(),
            ..Default::default()
        };
        match stack.device {
            Device::Hardware => {
                device
                    .capabilities
                    .extend(self.disruptive.then_some(Need::Disruptive));
            }
            Device::Emulated(_) => {
                device.capabilities.insert(Need::Disruptive);
                device.hooks = Some(emulator_hooks());
            }
        }
        if stack.launch().is_some() {
            device.kernel_dispatch_exit_code = Some(emulator::KERNEL_DISPATCH_EXIT_CODE);
            device.refusal_exit_code = Some(emulator::CANNOT_EMULATE_EXIT_CODE);
        }
        let worker = env::current_exe().context("cannot find this executable, to start workers");
        Ok(Target {
            worker: worker.context(CannotTest)?,
            library: stack.runtime.library.clone(),
            release: stack.runtime.release,
            sanitizer: stack.loading.sanitizer(),
            device,
            replay_arguments: self.replay_arguments(stack),
        })
    }

    fn replay_arguments(&self, stack: &Stack) -> Vec<String> {
        let chosen = [
            ("--runtime", stack.runtime.argument()),
            ("--device", stack.device.to_string()),
        ];
        let gpus = self.stack.gpus.iter().map(|gpu| ("--gpu", gpu.to_string()));
        let faults = self
            .stack
            .inject
            .iter()
            .map(|fault| ("--inject", fault.to_string()));
        (chosen.into_iter().chain(gpus).chain(faults))
            .flat_map(|(option, value)| [option.to_owned(), value])
            .chain(self.disruptive.then(|| "--disruptive".to_owned()))
            .collect()
    }
}

fn emulator_hooks() -> DriverHooks {
    let name = |symbol: &CStr| symbol.to_string_lossy().into_owned();
    DriverHooks {
        inject: name(emulator::INJECT_SYMBOL),
        scope: name(emulator::SCOPE_SYMBOL),
        spare: name(emulator::SPARE_SYMBOL),
        injected: name(emulator::INJECTED_SYMBOL),
        unfired: name(emulator::UNFIRED_SYMBOL),
        spin: name(emulator::SPIN_SYMBOL),
        observe: name(emulator::OBSERVE_SYMBOL),
        faults_variable: emulator::FAULTS_VARIABLE.to_owned(),
        log_variable: emulator::DRIVER_LOG_VARIABLE.to_owned(),
    }
}
