//! The stack under test, a runtime on a device, and the options that choose it.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hsa_stress_emulator::{Fault, Launch};
use hsa_stress_report::stack::StackRecord;

use crate::device::visible::{self, Visible};
use crate::device::{Device, DeviceSpec, Emulated, Machine};
use crate::embedded;
use crate::exit::CannotTest;
use crate::runtime::{Loading, Runtime, RuntimeSpec};

/// Tells a program where the runtime's library is, for it to `dlopen`.
const LIBRARY_VARIABLE: &str = "HSA_RUNTIME_LIBRARY";

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "What to test")]
pub(crate) struct StackArgs {
    /// A library file, an install prefix, a ROCm release such as 7.2.4, `debian:SUITE`,
    /// `pip:VERSION` or `apt` [default: the installed ROCm]
    #[arg(long, env = "HSA_STRESS_RUNTIME")]
    pub(crate) runtime: Option<OsString>,

    /// `hardware`, `emulated`, `emulated:PROFILE` (a built-in name or a file), or `auto`, which
    /// emulates only on a machine with no AMD GPU, no /dev/kfd and no /opt/rocm
    #[arg(long, env = "HSA_STRESS_DEVICE", default_value = "auto")]
    pub(crate) device: DeviceSpec,

    /// Use only these GPUs, numbered from 0 as `info` shows them
    #[arg(
        long = "gpu",
        env = "HSA_STRESS_GPU",
        value_name = "INDEX",
        value_delimiter = ','
    )]
    pub(crate) gpus: Vec<usize>,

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
        let spec = self.runtime_spec()?;
        let assemble = || {
            let cards = self.cards(&device, &machine)?;
            self.assemble(self.runtime(spec, &device, &machine)?, device, cards)
        };
        assemble().context(CannotTest)
    }

    /// The addresses of the real GPUs that `device` stands for.
    pub(crate) fn cards(&self, device: &Device, machine: &Machine) -> Result<Vec<String>> {
        match (device, &self.device) {
            (Device::Emulated(_), _) => Ok(Vec::new()),
            (Device::Hardware, DeviceSpec::Auto) => machine.usable_gpus().context(
                "this machine seems meant to have a GPU, so only --device emulated emulates one",
            ),
            (Device::Hardware, _) => Ok(machine.usable_gpus()?),
        }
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

    pub(crate) fn runtime_spec(&self) -> Result<Option<RuntimeSpec>> {
        // CI templates often leave a variable set but empty.
        let text = self.runtime.clone().filter(|text| !text.is_empty());
        text.map(RuntimeSpec::parse).transpose()
    }

    pub(crate) fn runtime(
        &self,
        spec: Option<RuntimeSpec>,
        device: &Device,
        machine: &Machine,
    ) -> Result<Runtime> {
        match spec {
            Some(spec) => Runtime::resolve(&spec, self.offline),
            None => Runtime::installed(machine.root()).or_else(|absent| match device {
                Device::Emulated(_) => Runtime::fetch_default(self.offline),
                Device::Hardware => Err(absent),
            }),
        }
    }

    pub(crate) fn assemble(
        &self,
        runtime: Runtime,
        device: Device,
        cards: Vec<String>,
    ) -> Result<Stack> {
        let mut loading = Loading::of(&runtime, self.offline)?;
        let mut env = vec![(LIBRARY_VARIABLE.into(), runtime.library.clone().into())];
        let mut gpu_count = cards.len();
        if let Device::Emulated(Emulated { launch, .. }) = &device {
            if let Some((major, minor)) = runtime.library_version {
                launch.profile.check_runtime(major, minor)?;
            }
            loading.preload(embedded::PRELOAD.path()?);
            env.extend(launch.env());
            gpu_count = launch.profile.gpu_count() as usize;
        }
        env.extend(loading.env()?);
        env.extend(hsa_stress_write_error::env());
        let mut visible = Visible::inherited(gpu_count);
        if !self.gpus.is_empty() {
            visible = visible.pick(&self.gpus)?;
            env.push((visible::VARIABLE.into(), visible.value().into()));
        }
        Ok(Stack {
            runtime,
            device,
            loading,
            env,
            shared_gpus: visible.among(cards),
        })
    }
}

/// A runtime and a device that are ready to use.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    pub(crate) runtime: Runtime,
    pub(crate) device: Device,
    pub(crate) loading: Loading,
    /// What a process needs in its environment to use them.
    pub(crate) env: Vec<(OsString, OsString)>,
    /// The PCI addresses of the real GPUs in use.
    pub(crate) shared_gpus: Vec<String>,
}

impl Stack {
    /// The emulator's settings. Inside `hsa-stress emulate`, even the hardware is emulated.
    pub(crate) fn launch(&self) -> Option<Launch> {
        match &self.device {
            Device::Emulated(emulated) => Some(emulated.launch.clone()),
            Device::Hardware => Launch::inherited(),
        }
    }

    fn device_name(&self) -> String {
        match self.device {
            Device::Hardware if self.launch().is_some() => "emulated hardware".to_owned(),
            _ => self.device.to_string(),
        }
    }

    /// The stack's names and the emulator's settings, for reports.
    pub(crate) fn record(&self) -> StackRecord {
        let launch = self.launch();
        let mut record = StackRecord::new(
            self.runtime.to_string(),
            self.device_name(),
            launch.is_some(),
        );
        if let Some(folder) = self.loading.newer_libc() {
            record.fact("runtime.c-library", folder.display());
        }
        if let Some(sanitizer) = self.loading.sanitizer() {
            record.fact("runtime.sanitizer", sanitizer);
        }
        if let Some(launch) = launch {
            record.add_profile(&launch.profile.to_string());
            if !launch.faults.is_empty() {
                let faults: Vec<_> = launch.faults.iter().map(Fault::to_string).collect();
                record.fact("emulator.injected-faults", faults.join(","));
            }
        }
        record
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.runtime, self.device_name())
    }
}
