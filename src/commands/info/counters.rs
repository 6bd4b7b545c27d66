//! What the driver and ROCm SMI say of each GPU's memory. It is read in a child process, which
//! has the device's environment and may load libraries that crash.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use hsa_mem::smi::Smi;
use hsa_mem::sysfs::Usage;
use hsa_mem::{Agent, Runtime};
use hsa_stress_scenario::text::bytes;
use hsa_stress_supervisor::Target;
use serde::{Deserialize, Serialize};

use crate::commands::print;

/// One GPU's figures as text, or in place of each the reason that there is none.
#[derive(Serialize, Deserialize)]
pub(super) struct Counters {
    pub(super) address: String,
    pub(super) sysfs: String,
    pub(super) smi: String,
}

/// The counters of each GPU, in the runtime's order.
pub(super) fn read(target: &Target) -> Result<Vec<Counters>> {
    let child = Command::new(&target.worker)
        .args(["info", "--counters"])
        .envs(target.device.env.iter().cloned())
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        child.status.success(),
        "their reader ended with {}",
        child.status
    );
    // The libraries may print too, before us or as they stop.
    let mut lines = child.stdout.split(|&byte| byte == b'\n');
    let counters = lines.find_map(|line| serde_json::from_slice(line).ok());
    counters.context("their reader gave no answer")
}

/// The child's side of [`read`].
pub(super) fn answer() -> Result<()> {
    let runtime = Runtime::new()?;
    let smi = Smi::new();
    let of_gpu = |gpu: Agent| {
        let from_smi = || {
            let smi = smi.as_ref().map_err(|error| anyhow!("{error}"))?;
            Ok(describe(smi.vram(gpu.pci_address()?)?, "VRAM"))
        };
        Counters {
            address: or_reason(gpu.pci_address().map(|a| a.to_string()).map_err(Into::into)),
            sysfs: or_reason(from_sysfs(gpu)),
            smi: or_reason(from_smi()),
        }
    };
    let counters: Vec<_> = runtime.gpus().map(of_gpu).collect();
    print(format!("\n{}\n", serde_json::to_string(&counters)?))
}

fn from_sysfs(gpu: Agent) -> Result<String> {
    let files = gpu.sysfs()?;
    let gtt = describe(files.gtt()?, "GTT");
    // An APU with no carve-out has no figures for VRAM.
    Ok(match files.vram() {
        Ok(vram) => format!("{}; {gtt}", describe(vram, "VRAM")),
        Err(_) => gtt,
    })
}

fn describe(usage: Usage, memory: &str) -> String {
    format!(
        "{} free of {} {memory}",
        bytes(usage.free_bytes()),
        bytes(usage.total_bytes)
    )
}

fn or_reason(figure: Result<String>) -> String {
    figure.unwrap_or_else(|error| format!("not available: {error:#}"))
}
