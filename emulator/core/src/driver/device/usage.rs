//! The device-wide figures, `mem_info_*_used`.
//!
//! They come from TTM, which places every buffer of the device. So they count more than KFD's
//! budgets do.

use super::Transaction;
use super::layout::device::{GTT_USED, VRAM_USED, WIPING_BYTES};
use super::neighbour::Neighbour;
use crate::driver::kernel::GpuIndex;
use crate::profile::Package;

/// The bytes that lie in each of a GPU's two domains.
struct Placed {
    vram: u64,
    gtt: u64,
}

impl Transaction<'_> {
    fn placed(&self, gpu: GpuIndex) -> Placed {
        let profile = &self.budgets.profile;
        let mut placed = Placed {
            vram: Neighbour::GraphicsVram.demand(profile, gpu, self.now),
            gtt: Neighbour::GraphicsGtt.demand(profile, gpu, self.now) + self.get(GTT_USED.of(gpu)),
        };
        if profile.vram_in_host_ram {
            placed.gtt += self.neighbour(gpu);
        } else {
            placed.vram += self.get(VRAM_USED.of(gpu)) + self.get(WIPING_BYTES.of(gpu));
            placed.vram += self.neighbour(gpu);
        }
        if profile.untidy.page_tables {
            // Other APUs keep them in the carve-out, even if no buffer goes there.
            match profile.chip.package {
                Package::UnifiedApu => placed.gtt += self.page_table_bytes(gpu),
                Package::Discrete | Package::Apu => placed.vram += self.page_table_bytes(gpu),
            }
        }
        placed
    }

    /// `mem_info_vram_used`, which covers every partition of the card. What does not fit is evicted.
    pub fn card_vram_used(&self, gpu: GpuIndex) -> u64 {
        let profile = &self.budgets.profile;
        let partitions = profile.untidy.partitions as usize;
        let on_card = |other: &GpuIndex| other.0 / partitions == gpu.0 / partitions;
        let card = GpuIndex::all(profile).filter(on_card);
        let placed: u64 = card.map(|partition| self.placed(partition).vram).sum();
        (self.budgets.pinned_bytes + placed).min(profile.card_vram_bytes())
    }

    /// `mem_info_vis_vram_used`. With a small BAR, only what is pinned lies inside it.
    pub fn card_visible_vram_used(&self, gpu: GpuIndex) -> u64 {
        match self.budgets.profile.bar_bytes {
            Some(bar) => self.budgets.pinned_bytes.min(bar),
            None => self.card_vram_used(gpu),
        }
    }

    /// `mem_info_gtt_used`.
    pub fn gtt_used(&self, gpu: GpuIndex) -> u64 {
        self.placed(gpu).gtt.min(self.budgets.ttm_limit)
    }
}
