//! The stack under test, a runtime on a device, and the options that choose it.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hsa_stress_emulator::Fault;

use crate::device::{self, Device, DeviceSpec, Machine};
use crate::exit::CannotTest;
use crate::runtime::{Runtime, RuntimeSpec};

/// Tells a program where the runtime's library is, for it to `dlopen`.
const LIBRARY_VARIABLE: &str = "HSA_RUNTIME_LIBRARY";

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "What to test")]
pub(crate) struct StackArgs {
    /// A library file, an install prefix, a release such as 6.3.3, or `apt` [default: the
    /// installed ROCm]
    #[arg(long, env = "HSA_STRESS_RUNTIME")]
    pub(crate) runtime: Option<OsString>,

    /// `hardware`, `emulated`, `emulated:PROFILE` (a built-in name or a file), or `auto`, which
    /// emulates only on a machine with no AMD GPU, no /dev/kfd and no /opt/rocm
    #[arg(long, env = "HSA_STRESS_DEVICE", default_value = "auto")]
    pub(crate) device: DeviceSpec,

    /// Never fetch a runtime
    #[arg(long, env = "HSA_STRESS_OFFLINE", value_parser = clap::builder::FalseyValueParser::new())]
    pub(crate) offline: bool,

    /// Make a call to the emulated driver fail, as in alloc-memory-of-gpu:3+:ENOMEM
    #[arg(long, value_name = "CALL[:NTH[+]][:ERRNO]", value_delimiter = ',')]
    pub(crate) inject: Vec<Fault>,

    /// Write each call to the emulated driver to this file
    #[arg(long, value_name = "FILE")]
    pub(crate) driver_log: Option<PathBuf>,
}

impl StackArgs {
    /// Checks the device and finds the runtime, fetching it if need be.
    pub(crate) fn resolve(&self) -> Result<Stack> {
        let machine = Machine::current();
        let device = self.device(&machine)?;
        if let Device::Hardware = device {
            let why = match self.device {
                DeviceSpec::Auto => {
                    "this machine seems meant to have a GPU, so only --device emulated emulates one"
                }
                _ => "the hardware is unusable",
            };
            machine.check().context(why).context(CannotTest)?;
        }
        let runtime = self.runtime(&device, &machine).context(CannotTest)?;
        Stack::new(runtime, device).context(CannotTest)
    }

    /// The device, which may yet prove unusable.
    pub(crate) fn device(&self, machine: &Machine) -> Result<Device> {
        let mut device = Device::choose(&self.device, machine)?;
        match &mut device {
            Device::Emulated(emulated) => {
                if let Some(log) = &self.driver_log {
                    File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
                }
                emulated.launch.faults.clone_from(&self.inject);
                emulated.launch.log.clone_from(&self.driver_log);
            }
            Device::Hardware if !self.inject.is_empty() || self.driver_log.is_some() => {
                bail!("--inject and --driver-log need an emulated device")
            }
            Device::Hardware => {}
        }
        Ok(device)
    }

    pub(crate) fn runtime(&self, device: &Device, machine: &Machine) -> Result<Runtime> {
        // CI templates often leave a variable set but empty.
        match self.runtime.clone().filter(|text| !text.is_empty()) {
            Some(text) => Runtime::resolve(&RuntimeSpec::from(text), self.offline),
            None => Runtime::installed(machine.root()).or_else(|absent| match device {
                Device::Emulated(_) => Runtime::fetch_default(self.offline),
                Device::Hardware => Err(absent),
            }),
        }
    }
}

/// A runtime and a device that are ready to use.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    pub(crate) runtime: Runtime,
    pub(crate) device: Device,
    /// What a process needs in its environment to use them.
    pub(crate) env: Vec<(OsString, OsString)>,
}

impl Stack {
    pub(crate) fn new(runtime: Runtime, device: Device) -> Result<Self> {
        let emulate = matches!(device, Device::Emulated(_));
        let mut env = device::loader_env(runtime.folder(), emulate)?;
        env.push((LIBRARY_VARIABLE.into(), runtime.library.clone().into()));
        if let Device::Emulated(emulated) = &device {
            if let Some((major, minor)) = runtime.library_version() {
                emulated.launch.profile.check_runtime(major, minor)?;
            }
            env.extend(emulated.launch.env());
        }
        Ok(Self {
            runtime,
            device,
            env,
        })
    }
}
