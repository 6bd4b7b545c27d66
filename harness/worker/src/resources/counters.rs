//! The counters of the kernel, the C library and the driver, and the allowance for each.

use std::collections::HashMap;
use std::fs::File;

use hsa_stress_leak::Metric::{self, *};
use hsa_stress_model::allowance::Allowance;
use hsa_stress_model::machine::AgentId;

use super::host::{Heap, Host, word};

/// The driver's counters in sysfs.
#[derive(Default)]
pub struct Files(HashMap<(Metric, AgentId), File>);

impl Files {
    /// Opens those that a GPU has.
    pub fn open(&mut self, gpu: AgentId, sysfs: &hsa_mem::sysfs::Gpu) {
        for (metric, path) in [
            (ProcessVram, sysfs.process_vram_path(std::process::id())),
            (DeviceVram, sysfs.vram_used_path()),
            (DeviceGtt, sysfs.gtt_used_path()),
        ] {
            if let Ok(file) = File::open(path) {
                self.0.insert((metric, gpu), file);
            }
        }
    }

    /// Closes those that are not wanted, since a scenario may be short of descriptors.
    pub fn retain(&mut self, is_wanted: impl Fn(Metric) -> bool) {
        self.0.retain(|&(metric, _), _| is_wanted(metric));
    }

    /// Reads any counter but the runtime's.
    pub fn read(&self, host: &Host, metric: Metric, gpu: Option<AgentId>) -> Option<u64> {
        match metric {
            Threads => host.threads(),
            Descriptors => host.descriptors(),
            AddressSpace => Some(host.address_bytes()?.wrapping_sub(Heap::read().held_bytes)),
            Mappings => host.mappings()?.checked_sub(Heap::read().mappings),
            Metric::Heap => Some(Heap::read().used_bytes),
            _ => word(self.0.get(&(metric, gpu?))?, 0),
        }
    }
}

/// How far the live objects may raise a counter that follows the memory of `gpus`.
pub fn allowed(allowance: &Allowance, metric: Metric, gpus: &[AgentId]) -> u64 {
    let all = allowance.total(|_| true);
    let on_gpus = allowance.total(|gpu| gpu.is_some_and(|gpu| gpus.contains(&gpu)));
    match metric {
        Threads | Metric::Heap => 0,
        Descriptors => all.descriptors,
        AddressSpace => all.address_bytes,
        Mappings => all.mappings,
        ProcessVram | RuntimeVram => on_gpus.memory_bytes,
        // Page tables are in VRAM: 8 bytes a page, and a few tables for each buffer.
        DeviceVram => on_gpus.memory_bytes + all.memory_bytes / 256 + all.mappings * (8 << 10),
        // Host pools may be GTT too.
        DeviceGtt => on_gpus.memory_bytes + allowance.total(|gpu| gpu.is_none()).memory_bytes,
    }
}
