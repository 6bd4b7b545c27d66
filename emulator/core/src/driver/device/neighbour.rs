//! Imaginary programs on the GPU, whose use of memory keeps changing.

use std::time::Duration;

use super::budget::BLOCK;
use crate::Profile;
use crate::driver::kernel::GpuIndex;

/// How often a neighbour changes what it holds.
const PERIOD: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(super) enum Neighbour {
    /// It allocates VRAM through KFD, and so shares our budget.
    Compute,
    /// A graphics client allocates through a render node, and KFD knows nothing of it.
    GraphicsVram,
    GraphicsGtt,
}

impl Neighbour {
    /// What it holds just now, if there is room: an erratic number of blocks.
    pub fn demand(self, profile: &Profile, gpu: GpuIndex, now: Duration) -> u64 {
        let most_bytes = match self {
            Self::Compute => profile.untidy.neighbour_bytes,
            Self::GraphicsVram => profile.untidy.graphics_neighbour_bytes,
            Self::GraphicsGtt => profile.untidy.gtt_neighbour_bytes,
        };
        let phase = gpu.0 as u64 + ((self as u64) << 20);
        let step = (now.as_nanos() / PERIOD.as_nanos()) as u64 + phase;
        let scrambled = step.wrapping_mul(step).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        scrambled % (most_bytes / BLOCK + 1) * BLOCK
    }
}
