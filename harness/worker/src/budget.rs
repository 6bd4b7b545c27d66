//! Keeps a scenario from taking more of the machine than it may.
//!
//! It counts the scenario's own bytes, because memory that the driver pins escapes the cgroup's
//! figures.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hsa_mem::budget::HostMemory;
use hsa_stress_model::machine::{Machine, MemoryId};
use hsa_stress_scenario::text::bytes;

/// The most bytes that patterns may cover at once.
const MOST_TOUCHED_BYTES: u64 = 2 << 30;
/// From this size, a request is also held against the host's figures as they are now.
const LARGE_BYTES: u64 = 64 << 20;

/// Fills in the host's figures, and returns the reserve that the budget leaves.
pub fn measure_host(machine: &mut Machine) -> u64 {
    // With no figures the budget stays at 0, and refuses everything.
    let Ok(host) = HostMemory::read() else {
        return 0;
    };
    let reserve = hsa_mem::Budget::DEFAULT_RESERVE_BYTES.min(host.usable_bytes() / 4);
    machine.ram_bytes = host.total_bytes;
    machine.host_budget_bytes = host.usable_bytes() - reserve;
    reserve
}

struct Purse {
    held_bytes: AtomicU64,
    limit_bytes: u64,
}

impl Purse {
    fn of(limit_bytes: u64) -> Self {
        Self {
            held_bytes: AtomicU64::new(0),
            limit_bytes,
        }
    }

    fn left(&self) -> u64 {
        self.limit_bytes
            .saturating_sub(self.held_bytes.load(Relaxed))
    }
}

/// What the scenario holds, against what it may.
pub struct Budget {
    /// The host's purse, and then one for each agent.
    purses: Vec<Purse>,
    /// Each memory's purse; none where it may be filled.
    purse_of: Vec<Option<usize>>,
    touched: Purse,
    host: hsa_mem::Budget,
    disruptive: bool,
}

impl Budget {
    pub fn new(machine: &Machine, reserve_bytes: u64, disruptive: bool) -> Self {
        let share = |free: u64| if disruptive { free } else { free / 4 };
        let gpus = machine
            .agents
            .iter()
            .map(|agent| share(agent.free_bytes.unwrap_or(u64::MAX)));
        let purse_of = machine.memories.iter().map(|memory| {
            match machine.agents[memory.owner].uses_host_ram {
                true => Some(0),
                false => (!disruptive).then_some(memory.owner + 1),
            }
        });
        Self {
            purses: [share(machine.host_budget_bytes)]
                .into_iter()
                .chain(gpus)
                .map(Purse::of)
                .collect(),
            purse_of: purse_of.collect(),
            touched: Purse::of(MOST_TOUCHED_BYTES.min(machine.host_budget_bytes / 2)),
            host: hsa_mem::Budget::with_reserve(reserve_bytes),
            disruptive,
        }
    }

    /// Whether a request fits, or else the figures.
    #[inline(always)]
    pub fn admit(&self, memory: MemoryId, request_bytes: u64) -> Result<(), String> {
        match self.purse_of[memory] {
            Some(purse) if request_bytes > self.purses[purse].left() => {
                Err(self.refusal(purse, request_bytes))
            }
            Some(0) if request_bytes >= LARGE_BYTES => {
                self.host.check(request_bytes).map_err(|no| no.to_string())
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn refusal(&self, purse: usize, request_bytes: u64) -> String {
        let Purse {
            held_bytes,
            limit_bytes,
        } = &self.purses[purse];
        let rule = if self.disruptive {
            "the memory budget"
        } else {
            "without --disruptive, a quarter of free memory"
        };
        let (asked, held, limit) = (
            bytes(request_bytes),
            bytes(held_bytes.load(Relaxed)),
            bytes(*limit_bytes),
        );
        format!("{asked} on top of {held} held is more than the {limit} allowed ({rule})")
    }

    /// What is left of the host's budget.
    pub fn host_left(&self) -> u64 {
        self.purses[0].left()
    }

    #[inline]
    pub fn take(&self, memory: MemoryId, request_bytes: u64) {
        if let Some(purse) = self.purse_of[memory] {
            self.purses[purse]
                .held_bytes
                .fetch_add(pages(request_bytes), Relaxed);
        }
    }

    #[inline]
    pub fn give_back(&self, memory: MemoryId, request_bytes: u64) {
        if let Some(purse) = self.purse_of[memory] {
            self.purses[purse]
                .held_bytes
                .fetch_sub(pages(request_bytes), Relaxed);
        }
    }

    /// Changes how many bytes of an object its pattern covers, unless that is too many. Touched
    /// VRAM is charged to the host too, since it may be backed there.
    pub fn touch(&self, memory: MemoryId, old_bytes: u64, new_bytes: u64) -> bool {
        let (old, new) = (pages(old_bytes), pages(new_bytes));
        let host = (self.purse_of[memory] != Some(0)).then(|| &self.purses[0]);
        let purses = || [&self.touched].into_iter().chain(host);
        let fits = purses().all(|purse| new.saturating_sub(old) <= purse.left());
        if fits && new != old {
            purses()
                .for_each(|purse| _ = purse.held_bytes.fetch_add(new.wrapping_sub(old), Relaxed));
        }
        fits
    }

    pub fn touch_limit_bytes(&self) -> u64 {
        self.touched.limit_bytes
    }
}

fn pages(count: u64) -> u64 {
    count.saturating_add(4095) / 4096 * 4096
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn without_leave_only_a_quarter_of_free_memory_is_granted() {
        let (host, vram) = (0, 1);
        let polite = Budget::new(&Machine::example(), 0, false);
        polite.take(vram, 1 << 20);
        assert_eq!(polite.admit(vram, 3 << 20), Ok(()));
        assert!(
            polite
                .admit(vram, (3 << 20) + 1)
                .unwrap_err()
                .contains("--disruptive")
        );
        polite.give_back(vram, 1 << 20);
        assert_eq!(polite.admit(vram, 4 << 20), Ok(()));

        let disruptive = Budget::new(&Machine::example(), 0, true);
        assert_eq!(disruptive.admit(vram, u64::MAX), Ok(()));
        assert!(
            disruptive
                .admit(host, 33 << 20)
                .unwrap_err()
                .contains("32 MiB allowed")
        );
    }

    #[test]
    fn touched_vram_is_capped_and_charged_to_the_host() {
        let budget = Budget::new(&Machine::example(), 0, true);
        assert!(budget.touch(1, 0, 10 << 20));
        assert_eq!(budget.host_left(), 22 << 20);
        assert!(!budget.touch(1, 0, 10 << 20));
        assert!(budget.touch(1, 10 << 20, 0));
        assert_eq!(budget.host_left(), 32 << 20);
    }
}
