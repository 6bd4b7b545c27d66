//! The counters of the kernel, the C library and the driver, and the allowance for each.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;

use hsa_stress_leak::Metric::{self, *};
use hsa_stress_model::allowance::{Allowance, VRAM_BLOCK_BYTES};
use hsa_stress_model::machine::AgentId;

use super::host::{Heap, Host, word};
use crate::executor::Thread;
use crate::sanitizer;

/// The driver's counters in sysfs.
#[derive(Default)]
pub struct Files(HashMap<(Metric, AgentId), File>);

impl Files {
    /// Opens those that a GPU has.
    pub fn open(&mut self, thread: &mut Thread, gpu: AgentId, sysfs: &hsa_mem::sysfs::Gpu) {
        for (metric, file) in [
            (ProcessVram, own_counter(thread, gpu, sysfs)),
            (DeviceVram, File::open(sysfs.vram_used_path()).ok()),
            (DeviceGtt, File::open(sysfs.gtt_used_path()).ok()),
        ] {
            self.0.extend(file.map(|file| ((metric, gpu), file)));
        }
    }

    /// Closes those that are not wanted, since a scenario may be short of descriptors.
    pub fn retain(&mut self, is_wanted: impl Fn(Metric) -> bool) {
        self.0.retain(|&(metric, _), _| is_wanted(metric));
    }

    /// Reads any counter but the runtime's.
    pub fn read(&self, host: &Host, metric: Metric, gpu: Option<AgentId>) -> Option<u64> {
        match metric {
            _ if is_moved_by_sanitizer(metric) => None,
            Threads => host.threads(),
            Descriptors => host.descriptors(),
            AddressSpace => Some(host.address_bytes()?.wrapping_sub(Heap::read().held_bytes)),
            Mappings => beside_heap(host.mappings()),
            Metric::Heap => sanitizer::heap_bytes().or_else(|| Some(Heap::read().used_bytes)),
            _ => word(self.0.get(&(metric, gpu?))?, 0),
        }
    }
}

/// A count of mappings that was taken just now, without those of the heap.
pub fn beside_heap(mappings: Option<u64>) -> Option<u64> {
    let mappings = mappings.filter(|_| !is_moved_by_sanitizer(Mappings))?;
    mappings.checked_sub(Heap::read().mappings)
}

/// Whether a counter says nothing of the runtime, as a sanitizer moves it too. The supervisor says so.
pub fn is_moved_by_sanitizer(metric: Metric) -> bool {
    match metric {
        AddressSpace | Mappings => sanitizer::is_attached(),
        Descriptors => sanitizer::has_reported(),
        _ => false,
    }
}

/// The driver's count of this process's VRAM. It is filed under the host's PID, which a container
/// does not know, so it is found as the only one that follows our allocations.
fn own_counter(thread: &mut Thread, gpu: AgentId, sysfs: &hsa_mem::sysfs::Gpu) -> Option<File> {
    let any = sysfs.process_vram_path(0);
    let processes = any.ancestors().nth(2)?.read_dir().ok()?.flatten();
    let pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut candidates = Vec::from_iter(pids.map(|pid| sysfs.process_vram_path(pid)));
    let read = |path: &PathBuf| word(&File::open(path).ok()?, 0);
    // Sizes that differ, so that a neighbour is unlikely to match them all.
    for blocks in [3, 5, 4] {
        if candidates.len() <= 1 {
            break;
        }
        let before = Vec::from_iter(candidates.iter().map(read));
        let block = thread.trial_block(gpu, blocks * VRAM_BLOCK_BYTES)?;
        let mut expected = before.into_iter().map(|bytes| Some(bytes? + block.bytes));
        candidates.retain(|path| {
            expected
                .next()
                .flatten()
                .is_some_and(|it| read(path) == Some(it))
        });
        thread.trial_free(block);
    }
    let [own] = &candidates[..] else { return None };
    File::open(own).ok()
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
        DeviceVram => on_gpus.memory_bytes + allowance.page_table_bytes(),
        // Host pools may be GTT too, and on MI300A so are page tables.
        DeviceGtt => {
            on_gpus.memory_bytes
                + allowance.total(|gpu| gpu.is_none()).memory_bytes
                + allowance.page_table_bytes()
        }
    }
}
