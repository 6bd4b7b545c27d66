//! Keeps a scenario from taking more of the machine than it may.
//!
//! It counts the scenario's own bytes, because memory that the driver pins escapes the cgroup's
//! figures.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_scenario::text::bytes;

use crate::PAGE_BYTES;
use crate::machine::{Machine, MemoryId};

/// The most bytes that patterns may cover at once.
const MOST_TOUCHED_BYTES: u64 = 2 << 30;

/// The bytes held against one limit.
struct Quota {
    held_bytes: AtomicU64,
    limit_bytes: u64,
}

impl Quota {
    fn of(limit_bytes: u64) -> Self {
        Self {
            held_bytes: AtomicU64::new(0),
            limit_bytes,
        }
    }

    #[inline]
    fn left(&self) -> u64 {
        self.limit_bytes
            .saturating_sub(self.held_bytes.load(Relaxed))
    }

    #[inline]
    fn change(&self, old_bytes: u64, new_bytes: u64) {
        let change = pages(new_bytes).wrapping_sub(pages(old_bytes));
        self.held_bytes.fetch_add(change, Relaxed);
    }
}

/// The place of the host's quota.
const HOST: usize = 0;

/// What the scenario holds, against what it may.
pub struct Budget {
    /// The host's quota, and then one for each agent.
    quotas: Vec<Quota>,
    /// Each memory's quota; none where it may be filled.
    quota_of: Vec<Option<usize>>,
    touched: Quota,
    disruptive: bool,
}

impl Budget {
    pub(crate) fn new(machine: &Machine, disruptive: bool) -> Self {
        let share = |free: u64| Quota::of(if disruptive { free } else { free / 4 });
        let free = machine
            .agents
            .iter()
            .map(|agent| agent.free_bytes.unwrap_or(u64::MAX));
        let quota_of = |memory| match machine.vram_of(memory) {
            Some(gpu) => (!disruptive).then_some(gpu + 1),
            None => Some(HOST),
        };
        Self {
            quotas: [machine.host_budget_bytes]
                .into_iter()
                .chain(free)
                .map(share)
                .collect(),
            quota_of: (0..machine.memories.len()).map(quota_of).collect(),
            touched: Quota::of(MOST_TOUCHED_BYTES.min(machine.host_budget_bytes / 2)),
            disruptive,
        }
    }

    #[inline]
    fn quota(&self, memory: MemoryId) -> Option<&Quota> {
        Some(&self.quotas[self.quota_of[memory]?])
    }

    /// Whether a request fits, or else the figures.
    #[inline(always)]
    pub(crate) fn admit(&self, memory: MemoryId, request_bytes: u64) -> Result<(), String> {
        match self.quota(memory) {
            Some(quota) if request_bytes > quota.left() => Err(self.refusal(quota, request_bytes)),
            _ => Ok(()),
        }
    }

    #[cold]
    fn refusal(&self, quota: &Quota, request_bytes: u64) -> String {
        let rule = match self.disruptive {
            true => "the memory budget",
            false => "without --disruptive, a quarter of free memory",
        };
        let held = quota.held_bytes.load(Relaxed);
        let [asked, held, limit] = [request_bytes, held, quota.limit_bytes].map(bytes);
        format!("{asked} on top of {held} held is more than the {limit} allowed ({rule})")
    }

    /// What is left of the host's budget.
    pub fn host_left(&self) -> u64 {
        self.quotas[HOST].left()
    }

    #[inline]
    pub(crate) fn take(&self, memory: MemoryId, request_bytes: u64) {
        self.quota(memory)
            .inspect(|quota| quota.change(0, request_bytes));
    }

    #[inline]
    pub(crate) fn release(&self, memory: MemoryId, request_bytes: u64) {
        self.quota(memory)
            .inspect(|quota| quota.change(request_bytes, 0));
    }

    /// Changes how many bytes of an object its pattern covers, unless that is too many. Touched
    /// VRAM is charged to the host too, since it may be backed there.
    pub(crate) fn touch(&self, memory: MemoryId, old_bytes: u64, new_bytes: u64) -> bool {
        let more = pages(new_bytes).saturating_sub(pages(old_bytes));
        let fits = self.touch_quotas(memory).all(|quota| more <= quota.left());
        if fits && new_bytes != old_bytes {
            self.retouch(memory, old_bytes, new_bytes);
        }
        fits
    }

    /// The same for a pattern that another process has written already.
    pub(crate) fn retouch(&self, memory: MemoryId, old_bytes: u64, new_bytes: u64) {
        self.touch_quotas(memory)
            .for_each(|quota| quota.change(old_bytes, new_bytes));
    }

    fn touch_quotas(&self, memory: MemoryId) -> impl Iterator<Item = &Quota> {
        let host = (self.quota_of[memory] != Some(HOST)).then(|| &self.quotas[HOST]);
        [&self.touched].into_iter().chain(host)
    }

    pub(crate) fn touch_limit_bytes(&self) -> u64 {
        self.touched.limit_bytes
    }
}

fn pages(count: u64) -> u64 {
    count.saturating_add(PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn without_leave_only_a_quarter_of_free_memory_is_granted() {
        let (host, vram) = (0, 1);
        let polite = Budget::new(&Machine::example(), false);
        polite.take(vram, 1 << 20);
        assert_eq!(polite.admit(vram, 3 << 20), Ok(()));
        let refusal = polite.admit(vram, (3 << 20) + 1).unwrap_err();
        assert!(refusal.contains("--disruptive"));
        polite.release(vram, 1 << 20);
        assert_eq!(polite.admit(vram, 4 << 20), Ok(()));

        let disruptive = Budget::new(&Machine::example(), true);
        assert_eq!(disruptive.admit(vram, u64::MAX), Ok(()));
        let refusal = disruptive.admit(host, 33 << 20).unwrap_err();
        assert!(refusal.contains("32 MiB allowed"));
    }

    #[test]
    fn touched_vram_is_capped_and_charged_to_the_host() {
        let budget = Budget::new(&Machine::example(), true);
        assert!(budget.touch(1, 0, 10 << 20));
        assert_eq!(budget.host_left(), 22 << 20);
        assert!(!budget.touch(1, 0, 10 << 20));
        assert!(budget.touch(1, 10 << 20, 0));
        assert_eq!(budget.host_left(), 32 << 20);
    }
}
