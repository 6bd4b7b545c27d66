//! The kernel's three budgets, VRAM, system memory and TTM, against which KFD admits a buffer.

use std::time::Duration;

use super::neighbour::Neighbour;
use super::returning::{Returning, Wipes};
use super::usage::Placed;
use crate::driver::kernel::GpuIndex;
use crate::driver::{PAGE, Result};
use crate::profile::{Linux, Package};
use crate::{Errno, Profile};

const MIB: u64 = 1 << 20;
/// `AVAILABLE_MEMORY` counts in blocks of this size on a discrete GPU.
pub(super) const BLOCK: u64 = 2 * MIB;
/// VRAM that the driver pins for itself, so that an idle card never reads zero.
const PINNED: u64 = 4 * MIB;
const SYSTEM_RESERVE: u64 = 1536 * MIB;
/// Linux describes each page of VRAM with a `struct page` of this size, in RAM.
const PAGE_STRUCTURE_BYTES: u64 = 64;

/// Memory as the budgets see it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::driver) enum Charge {
    Vram(GpuIndex, u64),
    /// Host memory that the driver allocates.
    Gtt(GpuIndex, u64),
    /// The program's own pages, registered with the driver.
    UserPages(u64),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct GpuUsage {
    vram: u64,
    /// With each buffer rounded up to whole blocks.
    vram_rounded: u64,
    gtt: u64,
}

pub(in crate::driver) struct Budgets {
    profile: Profile,
    /// What each GPU offers to compute programs.
    pub vram_bytes: u64,
    /// The most host memory that the driver allocates.
    pub ttm_limit: u64,
    /// `vram_bytes`, less what is set aside for page tables and pinned memory.
    vram_limit: u64,
    /// Less the page structures of VRAM.
    system_limit: u64,
    pub(super) pinned_bytes: u64,
    gpus: Vec<GpuUsage>,
    system_used: u64,
    ttm_used: u64,
    /// Freed memory that is still charged.
    late: Returning<Charge>,
    /// For each GPU.
    wipes: Vec<Wipes>,
    /// When the VRAM of every buffer admitted so far will have been wiped for it.
    pub(super) wiped_at: Duration,
}

/// The most RAM that programs may have the driver allocate or pin.
fn system_limit(profile: &Profile, ram_bytes: u64) -> u64 {
    let usable = ram_bytes - ram_bytes / 64;
    let limit = if usable < 2 * SYSTEM_RESERVE {
        usable / 2
    } else {
        usable - SYSTEM_RESERVE
    };
    let can_migrate_to_vram = match profile.linux() {
        Linux::V6_12 => !profile.chip.is_apu(),
        Linux::V7_2 => !profile.vram_in_host_ram,
    };
    let pages = profile.vram_bytes.next_multiple_of(BLOCK) / PAGE * u64::from(profile.gpus);
    let page_structures = pages * PAGE_STRUCTURE_BYTES;
    // Nobody builds a machine whose RAM these would fill, but a laptop may pose as one.
    if can_migrate_to_vram && page_structures <= limit / 2 {
        limit - page_structures
    } else {
        limit
    }
}

impl Budgets {
    pub fn new(profile: &Profile, ram_bytes: u64) -> Self {
        let ttm_limit = Profile::ttm_limit(ram_bytes);
        let (vram_bytes, pinned_bytes) = match profile.chip.package {
            Package::UnifiedApu => (ttm_limit / u64::from(profile.cpu_nodes) / PAGE * PAGE, 0),
            _ if profile.vram_in_host_ram => (ttm_limit, PINNED),
            _ => (profile.vram_bytes, PINNED),
        };
        let all_vram = profile.vram_bytes * u64::from(profile.gpus);
        let page_tables = ((ram_bytes + all_vram) >> 14).max(8 * MIB);
        let limited_by_ttm_alone = profile.linux() >= Linux::V7_2
            && profile.chip.package == Package::Apu
            && profile.vram_in_host_ram;
        let set_aside = if limited_by_ttm_alone {
            0
        } else {
            page_tables + pinned_bytes
        };
        Self {
            profile: profile.clone(),
            vram_bytes,
            ttm_limit,
            vram_limit: vram_bytes.saturating_sub(set_aside),
            system_limit: system_limit(profile, ram_bytes),
            pinned_bytes,
            gpus: vec![GpuUsage::default(); profile.gpus as usize],
            system_used: 0,
            ttm_used: 0,
            late: Returning::default(),
            wipes: GpuIndex::all(profile).map(|_| Wipes::default()).collect(),
            wiped_at: Duration::ZERO,
        }
    }

    /// Takes `charge` from every budget that it draws on, or from none.
    pub fn reserve(&mut self, charge: Charge, now: Duration) -> Result {
        self.settle(now);
        if !self.fits(charge, now) {
            // Rather than fail, the kernel waits for memory that is on its way back.
            while let Some((_, late)) = self.late.pop(Duration::MAX) {
                self.uncharge(late, now);
            }
            if !self.fits(charge, now) {
                return Err(Errno::ENOMEM);
            }
        }
        self.apply(charge, |used, bytes| *used += bytes);
        if let Charge::Vram(gpu, _) = charge {
            let room = self.vram_limit - self.gpus[gpu.0].vram;
            self.wiped_at = self.wiped_at.max(self.wipes[gpu.0].reduce_to(room, now));
        }
        Ok(())
    }

    pub fn release(&mut self, charge: Charge, now: Duration) {
        let delay = self.profile.untidy.late_free;
        if delay.is_zero() || matches!(charge, Charge::UserPages(_)) {
            self.uncharge(charge, now);
        } else {
            self.late.push(now + delay, charge);
        }
    }

    fn settle(&mut self, now: Duration) {
        while let Some((due, charge)) = self.late.pop(now) {
            self.uncharge(charge, due);
        }
    }

    /// The budgets have a buffer back before its wipe begins. Only a GPU's own memory is wiped.
    fn uncharge(&mut self, charge: Charge, time: Duration) {
        self.apply(charge, |used, bytes| *used -= bytes);
        let rate = self.profile.untidy.wipe_bytes_per_second;
        if let Charge::Vram(gpu, bytes) = charge
            && rate > 0
            && !self.profile.vram_in_host_ram
        {
            self.wipes[gpu.0].submit(bytes, rate, time);
        }
    }

    /// What `charge` takes from the system and TTM budgets.
    fn host_share(&self, charge: Charge) -> (u64, u64) {
        match charge {
            Charge::Vram(..) if !self.profile.vram_in_host_ram => (0, 0),
            Charge::Vram(_, bytes) | Charge::Gtt(_, bytes) => (bytes, bytes),
            Charge::UserPages(bytes) => (bytes, 0),
        }
    }

    fn fits(&self, charge: Charge, now: Duration) -> bool {
        let (system, ttm) = self.host_share(charge);
        let vram_fits = match charge {
            Charge::Vram(gpu, bytes) => {
                bytes <= self.vram_limit - self.gpus[gpu.0].vram - self.neighbour(gpu, now)
            }
            _ => true,
        };
        vram_fits
            && system <= self.system_limit - self.system_used
            && ttm <= self.ttm_limit - self.ttm_used
    }

    fn apply(&mut self, charge: Charge, change: fn(&mut u64, u64)) {
        let (system, ttm) = self.host_share(charge);
        change(&mut self.system_used, system);
        change(&mut self.ttm_used, ttm);
        if let Charge::Vram(gpu, _) | Charge::Gtt(gpu, _) = charge {
            change(&mut self.gpus[gpu.0].gtt, ttm);
        }
        if let Charge::Vram(gpu, bytes) = charge {
            change(&mut self.gpus[gpu.0].vram, bytes);
            change(
                &mut self.gpus[gpu.0].vram_rounded,
                bytes.next_multiple_of(BLOCK),
            );
        }
    }

    /// The VRAM that the other compute program holds just now.
    pub fn neighbour(&self, gpu: GpuIndex, now: Duration) -> u64 {
        let room = (self.vram_limit - self.gpus[gpu.0].vram) / BLOCK * BLOCK;
        Neighbour::Compute.demand(&self.profile, gpu, now).min(room)
    }

    /// The answer to `AVAILABLE_MEMORY`.
    pub fn available(&mut self, gpu: GpuIndex, now: Duration) -> u64 {
        self.settle(now);
        let (usage, left) = (self.gpus[gpu.0], self.vram_limit - self.neighbour(gpu, now));
        if self.profile.vram_in_host_ram {
            let host = (self.system_limit - self.system_used).min(self.ttm_limit - self.ttm_used);
            (left - usage.vram).min(host) / PAGE * PAGE
        } else {
            left.saturating_sub(usage.vram_rounded) / BLOCK * BLOCK
        }
    }

    /// Where the buffers that KFD has made on `gpu` lie.
    pub(super) fn placed(&mut self, gpu: GpuIndex, now: Duration) -> Placed {
        self.settle(now);
        let (usage, neighbour) = (self.gpus[gpu.0], self.neighbour(gpu, now));
        let (vram, gtt) = if self.profile.vram_in_host_ram {
            (0, usage.gtt + neighbour)
        } else {
            let wiping = self.wipes[gpu.0].pending_bytes(now);
            (usage.vram + neighbour + wiping, usage.gtt)
        };
        Placed { vram, gtt }
    }

    /// What is taken from the system and TTM budgets.
    #[cfg(test)]
    pub fn host_used(&self) -> (u64, u64) {
        (self.system_used, self.ttm_used)
    }
}
