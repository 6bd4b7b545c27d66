//! The device-wide figures, `mem_info_*_used`.
//!
//! They come from TTM, which places every buffer of the device. So they count more than KFD's
//! budgets do.

use super::neighbour::Neighbour;
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::profile::Package;

/// The bytes that lie in each of a GPU's two domains.
pub(super) struct Placed {
    pub vram: u64,
    pub gtt: u64,
}

impl Kernel {
    fn placed(&mut self, gpu: GpuIndex) -> Placed {
        let now = self.host.now();
        let mut placed = self.budgets.placed(gpu, now);
        placed.vram += Neighbour::GraphicsVram.demand(&self.profile, gpu, now);
        placed.gtt += Neighbour::GraphicsGtt.demand(&self.profile, gpu, now);
        if self.profile.untidy.page_tables {
            let clients = self.clients.values().filter(|client| client.gpu == gpu);
            let bytes: u64 = clients.map(|client| client.page_table.bytes()).sum();
            // Other APUs keep them in the carve-out, even if no buffer goes there.
            match self.profile.chip.package {
                Package::UnifiedApu => placed.gtt += bytes,
                Package::Discrete | Package::Apu => placed.vram += bytes,
            }
        }
        placed
    }

    /// `mem_info_vram_used`, which covers every partition of the card. What does not fit is evicted.
    pub fn card_vram_used(&mut self, gpu: GpuIndex) -> u64 {
        let partitions = self.profile.untidy.partitions as usize;
        let on_card = |other: &GpuIndex| other.0 / partitions == gpu.0 / partitions;
        let card = GpuIndex::all(&self.profile).filter(on_card);
        let placed: u64 = card.map(|partition| self.placed(partition).vram).sum();
        (self.budgets.pinned_bytes + placed).min(self.profile.card_vram_bytes())
    }

    /// `mem_info_vis_vram_used`. With a small BAR, only what is pinned lies inside it.
    pub fn card_visible_vram_used(&mut self, gpu: GpuIndex) -> u64 {
        match self.profile.bar_bytes {
            Some(bar) => self.budgets.pinned_bytes.min(bar),
            None => self.card_vram_used(gpu),
        }
    }

    /// `mem_info_gtt_used`.
    pub fn gtt_used(&mut self, gpu: GpuIndex) -> u64 {
        self.placed(gpu).gtt.min(self.budgets.ttm_limit)
    }
}
