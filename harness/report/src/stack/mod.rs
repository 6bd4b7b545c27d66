//! The record of a stack: the runtime, driver and host that a run used. ROCm's maintainers ask for
//! it in a bug report, and `compare` needs it to say what changed.
//!
//! People paste this record in public, so it holds no user name, no host name, and no variable
//! but the runtime's own.

mod driver;
mod host;
mod kernel_log;
mod libraries;
mod redact;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use hsa_stress_model::machine::Machine;
use hsa_stress_scenario::text::bytes;
use hsa_stress_supervisor::Target;
use serde::{Deserialize, Serialize};

pub(crate) use self::kernel_log::KernelLog;
pub(crate) use self::redact::Redactor;

/// Values for people to read, by a dotted name such as `kernel.release`.
type Facts = BTreeMap<String, String>;

/// A runtime on a device, and what is known of the machine around them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StackRecord {
    /// The runtime's short name, such as `ROCr 6.3.3`.
    pub runtime: String,
    /// The device, as `--device` takes it.
    pub device: String,
    /// Whether the driver and the GPU were emulated.
    pub emulated: bool,
    /// What stays the same from run to run, until someone changes the machine.
    pub facts: Facts,
    /// What moves by itself, such as free memory. It is shown, and never compared.
    pub readings: Facts,
}

impl StackRecord {
    /// A record that only names the stack. It costs nothing to make.
    pub fn new(runtime: impl Into<String>, device: impl Into<String>, emulated: bool) -> Self {
        Self {
            runtime: runtime.into(),
            device: device.into(),
            emulated,
            ..Self::default()
        }
    }

    /// Adds the facts of the host, the libraries and the driver. It hashes libraries, so call it
    /// only for a record that will be kept.
    ///
    /// What cannot be read is left out, and so is the host's GPU driver if the device is emulated.
    #[must_use]
    pub fn with_system_facts(mut self, target: &Target) -> Self {
        let root = Sysroot("/".into());
        host::describe(&mut self, &root);
        let of_workers = std::env::vars_os().chain(target.device.env.iter().cloned());
        host::variables(&mut self, of_workers);
        libraries::describe(&mut self, target);
        if !self.emulated {
            driver::describe(&mut self, &root);
        }
        let redactor = Redactor::current();
        for value in self.facts.values_mut().chain(self.readings.values_mut()) {
            *value = redactor.redact(value);
        }
        for name in [&mut self.runtime, &mut self.device] {
            *name = redactor.redact_path(name);
        }
        self
    }

    /// Adds what the runtime said of itself and its agents.
    pub(crate) fn add_machine(&mut self, machine: &Machine) {
        self.fact("runtime.release", machine.identity());
        self.fact("runtime.version", &machine.version);
        let features: Vec<_> = machine.features.iter().map(|need| need.word()).collect();
        self.fact("runtime.features", features.join(", "));
        for agent in &machine.agents {
            let label = agent.label;
            let mut names = vec![agent.product.trim(), agent.name.trim()];
            names.retain(|name| !name.is_empty());
            names.dedup();
            self.fact(format!("agent.{label}"), names.join(", "));
            let pools = agent.pools.iter().filter_map(|&id| {
                let pool = machine.memories.get(id)?;
                Some(format!("{} {}", pool.grain?, bytes(pool.size_bytes)))
            });
            let pools: Vec<_> = pools.collect();
            self.fact(format!("agent.{label}.pools"), pools.join(", "));
            self.optional_reading(format!("agent.{label}.free"), agent.free_bytes.map(bytes));
        }
    }

    /// Adds an emulated device's settings, from the tables of its profile.
    pub fn add_profile(&mut self, profile: &str) {
        for (table, settings) in &profile.parse::<toml::Table>().unwrap_or_default() {
            for (key, value) in settings.as_table().into_iter().flatten() {
                let text = value.as_str().map_or(value.to_string(), str::to_owned);
                self.fact(format!("emulator.{table}.{key}"), text);
            }
        }
    }

    /// Records something that stays the same from run to run.
    pub fn fact(&mut self, name: impl Into<String>, value: impl ToString) {
        self.facts.insert(name.into(), value.to_string());
    }

    fn optional_fact(&mut self, name: impl Into<String>, value: Option<String>) {
        self.facts.extend(value.map(|value| (name.into(), value)));
    }

    fn optional_reading(&mut self, name: impl Into<String>, value: Option<String>) {
        self.readings
            .extend(value.map(|value| (name.into(), value)));
    }

    /// `ROCr 6.3.3 on hardware`, without the warning that [`fmt::Display`] adds of an emulated GPU.
    pub(crate) fn name(&self) -> String {
        format!("{} on {}", self.runtime, self.device)
    }

    /// Its names alone, as they would be wherever the runtime and the profile lay.
    pub(crate) fn without_paths(&self) -> Self {
        let runtime = self.runtime.split(" at ").next().unwrap_or_default();
        let device = match (self.device.split_once(':'), self.device.rsplit_once('/')) {
            (Some((kind, _)), Some((_, file))) => format!("{kind}:{file}"),
            _ => self.device.clone(),
        };
        Self::new(runtime, device, self.emulated)
    }

    /// The facts and the readings together, by name.
    pub(crate) fn entries(&self) -> BTreeMap<&String, &String> {
        self.facts.iter().chain(&self.readings).collect()
    }
}

/// The runtime and the device, as every output names them.
impl fmt::Display for StackRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())?;
        if self.emulated {
            f.write_str(" (an emulated GPU, not hardware)")?;
        }
        Ok(())
    }
}

/// The root of a file system whose files may well be absent or unreadable.
struct Sysroot(PathBuf);

impl Sysroot {
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = std::fs::read_to_string(self.0.join(path)).ok()?;
        Some(text.trim().to_owned())
    }

    /// The names in a folder.
    fn list(&self, path: impl AsRef<Path>) -> impl Iterator<Item = String> {
        let entries = std::fs::read_dir(self.0.join(path)).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }
}
