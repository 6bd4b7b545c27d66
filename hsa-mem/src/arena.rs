//! Many buffers from few driver allocations, for data that is freed all at once.
//!
//! The runtime rounds an allocation above 2 MiB up to a multiple of 2 MiB, and each costs system
//! calls. An [`Arena`] packs buffers, such as a model's weights, into large blocks instead.

#![allow(unsafe_code, reason = "hands out disjoint parts of its blocks")]

use std::sync::Mutex;

use crate::{Allocation, Budget, Memory, Pool, Result, SliceMut, budget, lock, memory::Span};

/// What every buffer's address is a multiple of.
pub const ALIGNMENT: usize = 256;

/// Which requests share a block. The default is the ds4 inference engine's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// A request of this size or more gets a block of its own size. By default, 256 MiB.
    pub dedicated_from_bytes: usize,
    /// The size of the blocks that smaller requests share. By default, 1792 MiB. A request that
    /// is larger than this also gets its own.
    pub shared_block_bytes: usize,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            dedicated_from_bytes: 256 << 20,
            shared_block_bytes: 1792 << 20,
        }
    }
}

/// What an arena holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The blocks that it has allocated from the runtime.
    pub driver_allocations: usize,
    /// The bytes that it has handed out.
    pub used_bytes: usize,
    /// The rest of its blocks: padding, and tails that no request has filled.
    pub stranded_bytes: usize,
}

/// Hands out parts of large blocks, to any number of threads, and frees them together.
///
/// A buffer cannot outlive a [`reset`](Arena::reset):
///
/// ```compile_fail,E0502
/// # use hsa_mem::{Arena, Memory, Runtime};
/// # let runtime = Runtime::new()?;
/// let mut arena = Arena::new(runtime.gpu()?.default_pool()?);
/// let mut weights = arena.allocate(1024)?;
/// arena.reset()?;
/// weights.fill(0)?;
/// # Ok::<(), hsa_mem::Error>(())
/// ```
#[derive(Debug)]
pub struct Arena<'rt> {
    pool: Pool<'rt>,
    policy: Policy,
    budget: Option<&'rt Budget>,
    blocks: Mutex<Vec<Block<'rt>>>,
}

#[derive(Debug)]
struct Block<'rt> {
    allocation: Allocation<'rt>,
    /// Where the next buffer would start. Everything before it may be in use.
    next_offset: usize,
    used_bytes: usize,
}

impl<'rt> Block<'rt> {
    fn cut(&mut self, size_bytes: usize) -> Result<Span<'rt>> {
        let span = self.allocation.span().part(self.next_offset, size_bytes)?;
        self.next_offset += size_bytes.next_multiple_of(ALIGNMENT);
        self.used_bytes += size_bytes;
        Ok(span)
    }
}

impl<'rt> Arena<'rt> {
    /// An empty arena on a pool, with the default policy.
    pub fn new(pool: Pool<'rt>) -> Self {
        Self::with_policy(pool, Policy::default())
    }

    /// An empty arena on a pool.
    pub fn with_policy(pool: Pool<'rt>, policy: Policy) -> Self {
        Self {
            pool,
            policy,
            budget: None,
            blocks: Mutex::default(),
        }
    }

    /// Allocates its blocks under a budget.
    #[must_use]
    pub fn under(self, budget: &'rt Budget) -> Self {
        Self {
            budget: Some(budget),
            ..self
        }
    }

    /// A buffer with arbitrary contents, from the first block with room or from a new one. An
    /// empty buffer takes no memory.
    pub fn allocate(&self, size_bytes: usize) -> Result<SliceMut<'_>> {
        if size_bytes == 0 {
            return Ok(SliceMut::from(&mut [][..]));
        }
        let Policy {
            dedicated_from_bytes,
            shared_block_bytes,
        } = self.policy;
        let shares = size_bytes < dedicated_from_bytes && size_bytes <= shared_block_bytes;
        let mut blocks = lock(&self.blocks);
        let spare = shares.then(|| {
            blocks
                .iter_mut()
                .find_map(|block| block.cut(size_bytes).ok())
        });
        let span = match spare.flatten() {
            Some(span) => span,
            None => {
                let block_bytes = if shares {
                    shared_block_bytes
                } else {
                    size_bytes
                };
                let allocation = budget::allocate(self.budget, self.pool, block_bytes)?;
                blocks
                    .push_mut(Block {
                        allocation,
                        next_offset: 0,
                        used_bytes: 0,
                    })
                    .cut(size_bytes)?
            }
        };
        // SAFETY: no span is cut twice, and blocks are freed only through `&mut self`.
        Ok(unsafe { SliceMut::new(span) })
    }

    /// What it holds now.
    pub fn stats(&self) -> Stats {
        let blocks = lock(&self.blocks);
        let held_bytes: usize = blocks
            .iter()
            .map(|block| block.allocation.size_bytes())
            .sum();
        let used_bytes = blocks.iter().map(|block| block.used_bytes).sum();
        Stats {
            driver_allocations: blocks.len(),
            used_bytes,
            stranded_bytes: held_bytes - used_bytes,
        }
    }

    /// Frees every block.
    pub fn reset(&mut self) -> Result<()> {
        lock(&self.blocks)
            .drain(..)
            .try_for_each(|block| block.allocation.free())
    }
}
