//! The kernel's three budgets, VRAM, system memory and TTM, against which KFD admits a buffer.

use std::time::Duration;

use super::Transaction;
use super::layout::Word;
use super::layout::device::{GTT_USED, SYSTEM_USED, TTM_USED, VRAM_ROUNDED, VRAM_USED};
use super::neighbour::Neighbour;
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
const IDLE_JOB_BYTES: u64 = 6 * MIB;

/// Memory as the budgets see it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Charge {
    Vram(GpuIndex, u64),
    /// Host memory that the driver allocates.
    Gtt(GpuIndex, u64),
    /// The program's own pages, registered with the driver.
    UserPages(u64),
}

/// The limits. What is taken from them is shared between processes.
#[derive(Clone)]
pub(in crate::driver) struct Budgets {
    pub(super) profile: Profile,
    /// What each GPU offers to compute programs.
    pub vram_bytes: u64,
    /// The most host memory that the driver allocates.
    pub ttm_limit: u64,
    /// `vram_bytes`, less what is set aside for page tables and pinned memory.
    pub vram_limit: u64,
    /// Less the page structures of VRAM.
    system_limit: u64,
    pub(super) pinned_bytes: u64,
    /// When the VRAM of every buffer that this process has made will have been wiped for it.
    pub wiped_at: Duration,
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
            wiped_at: Duration::ZERO,
        }
    }

    /// What the idle job beside a container holds of each GPU.
    pub fn idle_job_bytes(&self) -> u64 {
        let untidy = &self.profile.untidy;
        let exists = untidy.container && untidy.per_process_counter;
        (IDLE_JOB_BYTES * u64::from(exists)).min(self.vram_limit)
    }

    /// What `charge` takes from the system and TTM budgets.
    fn host_share(&self, charge: Charge) -> (u64, u64) {
        match charge {
            Charge::Vram(..) if !self.profile.vram_in_host_ram => (0, 0),
            Charge::Vram(_, bytes) | Charge::Gtt(_, bytes) => (bytes, bytes),
            Charge::UserPages(bytes) => (bytes, 0),
        }
    }
}

impl Transaction<'_> {
    /// Checks that every budget that `charge` draws on has room for it.
    pub(super) fn make_room(&mut self, charge: Charge) -> Result {
        self.settle();
        if !self.fits(charge) {
            // Rather than fail, the kernel waits for memory that is on its way back.
            self.reap();
            self.hurry();
            if !self.fits(charge) {
                return Err(Errno::ENOMEM);
            }
        }
        if let Charge::Vram(gpu, bytes) = charge {
            let wiped = self.reduce_wipes_to(gpu, self.vram_left(gpu) - bytes);
            self.budgets.wiped_at = self.budgets.wiped_at.max(wiped);
        }
        Ok(())
    }

    /// What is taken from a GPU's VRAM budget.
    pub fn vram_used(&self, gpu: GpuIndex) -> u64 {
        self.get(VRAM_USED.of(gpu))
    }

    fn vram_left(&self, gpu: GpuIndex) -> u64 {
        self.budgets.vram_limit - self.vram_used(gpu)
    }

    /// What is left of the system and TTM budgets.
    fn host_left(&self) -> (u64, u64) {
        let (system, ttm) = self.host_used();
        (
            self.budgets.system_limit - system,
            self.budgets.ttm_limit - ttm,
        )
    }

    /// What is taken from the system and TTM budgets.
    pub fn host_used(&self) -> (u64, u64) {
        (self.get(SYSTEM_USED), self.get(TTM_USED))
    }

    fn fits(&self, charge: Charge) -> bool {
        let ((system, ttm), (system_left, ttm_left)) =
            (self.budgets.host_share(charge), self.host_left());
        let vram_fits = match charge {
            Charge::Vram(gpu, bytes) => bytes <= self.vram_left(gpu) - self.neighbour(gpu),
            _ => true,
        };
        vram_fits && system <= system_left && ttm <= ttm_left
    }

    pub(super) fn charge(&mut self, charge: Charge) {
        self.apply(charge, Self::add);
    }

    pub(super) fn uncharge(&mut self, charge: Charge) {
        self.apply(charge, Self::subtract);
    }

    fn apply(&mut self, charge: Charge, change: fn(&mut Self, Word, u64)) {
        let (system, ttm) = self.budgets.host_share(charge);
        change(self, SYSTEM_USED, system);
        change(self, TTM_USED, ttm);
        if let Charge::Vram(gpu, _) | Charge::Gtt(gpu, _) = charge {
            change(self, GTT_USED.of(gpu), ttm);
        }
        if let Charge::Vram(gpu, bytes) = charge {
            change(self, VRAM_USED.of(gpu), bytes);
            change(self, VRAM_ROUNDED.of(gpu), bytes.next_multiple_of(BLOCK));
        }
    }

    /// The VRAM that the imaginary compute program holds just now.
    pub fn neighbour(&self, gpu: GpuIndex) -> u64 {
        let demand = Neighbour::Compute.demand(&self.budgets.profile, gpu, self.now);
        demand.min(self.vram_left(gpu) / BLOCK * BLOCK)
    }

    /// The answer to `AVAILABLE_MEMORY`.
    pub fn available(&self, gpu: GpuIndex) -> u64 {
        if self.budgets.profile.vram_in_host_ram {
            let (system, ttm) = self.host_left();
            let vram = self.vram_left(gpu) - self.neighbour(gpu);
            vram.min(system).min(ttm) / PAGE * PAGE
        } else {
            let left = self.budgets.vram_limit - self.neighbour(gpu);
            left.saturating_sub(self.get(VRAM_ROUNDED.of(gpu))) / BLOCK * BLOCK
        }
    }
}
