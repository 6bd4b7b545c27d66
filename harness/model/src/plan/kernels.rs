//! When ROCr copies by a GPU kernel, and not by a DMA engine or the CPU.

use hsa_stress_scenario::op::How;

use crate::machine::AgentId;

/// From this size, ROCr copies within one GPU by a kernel.
pub const KERNEL_COPY_BYTES: u64 = 1 << 20;

/// Why a copy takes a kernel, if it does. `gpus` own its two ends, unless the host does.
pub fn copy_kernel(how: How, gpus: [Option<AgentId>; 2], bytes: u64) -> Option<&'static str> {
    match (how, gpus) {
        (_, [None, None]) => None,
        (How::Sync, _) => Some("ROCr makes a synchronous copy of VRAM by a kernel"),
        (How::Async, [from, to]) => (from == to && bytes >= KERNEL_COPY_BYTES)
            .then_some("ROCr copies 1 MiB or more within a GPU by a kernel"),
    }
}
