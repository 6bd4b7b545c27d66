//! The most of each resource that the live objects may cost.
//!
//! Every figure is an upper bound, so that no honest runtime exceeds it. All but that for page tables
//! are zero once nothing is live.

use std::collections::HashMap;

use super::object::Extent;
use crate::machine::{AgentId, MemoryId};

/// ROCr cuts small VRAM requests from blocks of this size, and it and the driver round larger
/// ones up to a multiple of it.
pub const VRAM_BLOCK_BYTES: u64 = 2 << 20;
/// The block of which a worker makes an IPC handle at each start, to set the runtime's IPC up.
pub const IPC_TRIAL_BYTES: u64 = 2 * VRAM_BLOCK_BYTES;
/// Address space for the guard pages of one buffer.
const GUARD_BYTES: u64 = 64 << 10;

/// What one object may cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cost {
    /// The GPU whose memory it takes; none for the host's.
    pub gpu: Option<AgentId>,
    pub memory_bytes: u64,
    pub address_bytes: u64,
    pub mappings: u64,
    pub descriptors: u64,
    /// Only the counters of a whole device show these.
    pub page_table_bytes: u64,
}

impl Cost {
    /// A descriptor.
    pub const DESCRIPTOR: Self = Self {
        descriptors: 1,
        ..Self::NOTHING
    };
    /// A vmem mapping or a lock: it may split the mapping that it lies in.
    pub const SPLIT: Self = Self {
        mappings: 2,
        ..Self::NOTHING
    };
    /// The page tables that an unmap covers only in part, and so leaves: two on each of two levels.
    pub(crate) const LEFTOVER_TABLES: Self = Self {
        page_table_bytes: 16 << 10,
        ..Self::NOTHING
    };
    const NOTHING: Self = Self {
        gpu: None,
        memory_bytes: 0,
        address_bytes: 0,
        mappings: 0,
        descriptors: 0,
        page_table_bytes: 0,
    };

    /// A buffer of the driver's, on a GPU or the host.
    pub fn buffer(gpu: Option<AgentId>, bytes: u64) -> Self {
        let unit = if gpu.is_some() {
            VRAM_BLOCK_BYTES
        } else {
            4096
        };
        let memory_bytes = bytes.div_ceil(unit).saturating_mul(unit);
        Self {
            gpu,
            memory_bytes,
            ..Self::addresses(memory_bytes)
        }
    }

    /// An address range with nothing behind it.
    pub fn addresses(bytes: u64) -> Self {
        Self {
            address_bytes: bytes.saturating_add(GUARD_BYTES),
            ..Self::SPLIT
        }
    }

    /// This and `other`, which is on the same GPU or takes no memory.
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    /// The same, for a sum that is never taken apart again.
    pub fn saturating_plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    fn combine(self, other: Self, how: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            gpu: self.gpu,
            memory_bytes: how(self.memory_bytes, other.memory_bytes),
            address_bytes: how(self.address_bytes, other.address_bytes),
            mappings: how(self.mappings, other.mappings),
            descriptors: how(self.descriptors, other.descriptors),
            page_table_bytes: how(self.page_table_bytes, other.page_table_bytes),
        }
    }
}

/// One pool's fragment allocator.
#[derive(Debug, Default)]
struct Fragments {
    gpu: AgentId,
    /// How many live fragments each block holds.
    blocks: HashMap<u64, u32>,
    /// The most blocks that it may hold, beside the one that is cached before counting starts.
    extra_blocks: u64,
    /// All the bytes asked for since none was live.
    asked_bytes: u64,
}

impl Fragments {
    /// Emptied blocks are cached: one, or up to twice as many as are in use.
    fn cache_limit(&self) -> u64 {
        (3 * self.blocks.len() as u64).saturating_sub(1)
    }

    fn cost(&self) -> Cost {
        // Best fit opens a block only when no other has room, so all but one have been half full.
        let packed = self.asked_bytes / (VRAM_BLOCK_BYTES / 2) + 1;
        // To MEMORY_AVAIL the cached block is free until it is in use.
        let blocks = self.extra_blocks.max(self.blocks.len() as u64).min(packed);
        let one = Cost::buffer(Some(self.gpu), VRAM_BLOCK_BYTES);
        one.combine(one, |each, _| each * blocks)
    }
}

/// The sum of what is live.
#[derive(Debug, Default)]
pub struct Allowance {
    buffers: HashMap<Option<AgentId>, Cost>,
    fragments: HashMap<MemoryId, Fragments>,
    /// The addresses that GPUs may have mapped, and the most that there have been.
    mapped_bytes: u64,
    most_mapped_bytes: u64,
}

impl Allowance {
    pub fn charge(&mut self, cost: Cost) {
        self.change(cost, u64::wrapping_add);
    }

    pub fn refund(&mut self, cost: Cost) {
        self.change(cost, u64::wrapping_sub);
    }

    fn change(&mut self, cost: Cost, how: fn(u64, u64) -> u64) {
        let sum = self.buffers.entry(cost.gpu).or_insert(Cost {
            gpu: cost.gpu,
            ..Cost::NOTHING
        });
        *sum = sum.combine(cost, how);
        let span_bytes = cost
            .memory_bytes
            .saturating_add(cost.mappings * GUARD_BYTES);
        self.mapped_bytes = how(self.mapped_bytes, span_bytes);
        self.most_mapped_bytes = self.most_mapped_bytes.max(self.mapped_bytes);
    }

    /// What the GPU's page tables may take: 8 bytes a page, and a few tables for each mapping. Linux
    /// frees a table only when one update covers all of its range, so they outlive their objects.
    pub fn page_table_bytes(&self) -> u64 {
        /// The upper tables, and those for the addresses of an object that was short-lived.
        const SPARE_BYTES: u64 = 256 << 10;
        self.most_mapped_bytes / 256 + self.total(|_| true).mappings * (8 << 10) + SPARE_BYTES
    }

    pub fn charge_fragment(&mut self, gpu: AgentId, memory: MemoryId, fragment: Extent) {
        let pool = self.fragments.entry(memory).or_insert_with(|| Fragments {
            gpu,
            ..Fragments::default()
        });
        *pool
            .blocks
            .entry(fragment.address / VRAM_BLOCK_BYTES)
            .or_default() += 1;
        let bytes = fragment.bytes.next_multiple_of(4096);
        // A request for a whole block gets a new one, even while others are cached.
        let fresh = u64::from(bytes == VRAM_BLOCK_BYTES);
        pool.extra_blocks = (pool.extra_blocks + fresh).max(pool.blocks.len() as u64 - 1);
        pool.asked_bytes = pool.asked_bytes.saturating_add(bytes);
    }

    pub fn refund_fragment(&mut self, memory: MemoryId, fragment: Extent) {
        let Some(pool) = self.fragments.get_mut(&memory) else {
            return;
        };
        let block = fragment.address / VRAM_BLOCK_BYTES;
        match pool.blocks.get_mut(&block) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(pool.blocks.remove(&block)),
        }
        pool.extra_blocks = pool.extra_blocks.min(pool.cache_limit());
        if pool.blocks.is_empty() {
            pool.asked_bytes = 0;
        }
    }

    /// Drops the bounds that rest on the order of calls, which threads leave unknown.
    pub fn forget_history(&mut self) {
        for pool in self
            .fragments
            .values_mut()
            .filter(|pool| !pool.blocks.is_empty())
        {
            (pool.extra_blocks, pool.asked_bytes) = (pool.cache_limit(), u64::MAX);
        }
    }

    /// What may be held in all by the objects whose memory is on a GPU, or the host, that
    /// `counts`.
    pub fn total(&self, counts: impl Fn(Option<AgentId>) -> bool) -> Cost {
        let all = self
            .buffers
            .values()
            .copied()
            .chain(self.fragments.values().map(Fragments::cost));
        all.filter(|cost| counts(cost.gpu))
            .fold(Cost::NOTHING, Cost::plus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn vram(allowance: &Allowance) -> u64 {
        allowance.total(|gpu| gpu == Some(1)).memory_bytes
    }

    #[test]
    fn a_request_just_over_a_block_may_cost_two() {
        let (mut allowance, cost) = (Allowance::default(), Cost::buffer(Some(1), 2 * MIB + 1));
        allowance.charge(cost);
        allowance.charge(Cost::buffer(None, MIB));
        assert_eq!(vram(&allowance), 4 * MIB);
        allowance.refund(cost);
        assert_eq!(vram(&allowance), 0);
    }

    #[test]
    fn emptied_blocks_may_stay_only_while_others_are_in_use() {
        let mut allowance = Allowance::default();
        let block = |number: u64| Extent::new(number * 2 * MIB, 2 * MIB);
        (0..10).for_each(|number| allowance.charge_fragment(1, 0, block(number)));
        assert_eq!(vram(&allowance), 20 * MIB);
        (1..10).for_each(|number| allowance.refund_fragment(0, block(number)));
        assert_eq!(vram(&allowance), 4 * MIB);
        allowance.refund_fragment(0, block(0));
        assert_eq!(vram(&allowance), 0);
    }

    #[test]
    fn small_fragments_must_share_a_block() {
        let mut allowance = Allowance::default();
        for number in 0..10 {
            allowance.charge_fragment(1, 0, Extent::new(number * 2 * MIB, 4096));
        }
        assert_eq!(vram(&allowance), 2 * MIB);
    }
}
