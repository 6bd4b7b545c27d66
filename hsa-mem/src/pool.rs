//! Pools and regions: the two ways in which the runtime offers an agent's memory.
//!
//! Regions are the HSA standard's, and pools are AMD's extension. They name the same memory, but
//! host memory from a region is mapped on every GPU, and from a pool on none.

#![allow(unsafe_code, reason = "allocates from ROCr")]

use crate::{
    Agent, AllocFlags, Allocation, GlobalFlags, Result, Segment,
    allocation::Via,
    raw::{self, attr},
};

/// Memory of one kind that belongs to one agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pool<'rt> {
    owner: Agent<'rt>,
    handle: raw::Pool,
}

/// Memory of one kind that an agent can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region<'rt> {
    /// The same memory: a region and its pool share a handle.
    pool: Pool<'rt>,
}

macro_rules! common_attributes {
    ($attributes:ident) => {
        /// Its address space.
        pub fn segment(self) -> Result<Segment> {
            self.get(attr::$attributes::SEGMENT)
        }

        /// Its coherence.
        pub fn flags(self) -> Result<GlobalFlags> {
            self.get(attr::$attributes::GLOBAL_FLAGS)
        }

        /// Its size, used or not.
        pub fn size_bytes(self) -> Result<usize> {
            self.get(attr::$attributes::SIZE)
        }

        /// Whether a program may allocate from it.
        pub fn can_allocate(self) -> Result<bool> {
            self.get(attr::$attributes::ALLOC_ALLOWED)
        }

        /// What the sizes of its allocations are rounded up to.
        pub fn granule_bytes(self) -> Result<usize> {
            self.get(attr::$attributes::ALLOC_GRANULE)
        }
    };
}

impl<'rt> Pool<'rt> {
    pub(crate) fn new(owner: Agent<'rt>, handle: raw::Pool) -> Self {
        Self { owner, handle }
    }

    /// The agent whose memory it is.
    #[inline]
    pub fn owner(self) -> Agent<'rt> {
        self.owner
    }

    /// Its handle, for the [`raw`] layer.
    #[inline]
    pub fn raw(self) -> raw::Pool {
        self.handle
    }

    /// Reads one of [`attr::pool`].
    pub fn get<T>(self, attribute: attr::Attribute<raw::Pool, T>) -> Result<T> {
        // SAFETY: the borrow of the runtime keeps the pool live.
        unsafe { self.owner.runtime().api().pool_info(self.handle, attribute) }
    }

    common_attributes!(pool);

    /// `hsa_amd_memory_pool_allocate`. The contents are arbitrary, and only the pool's owner has
    /// access until [`Allocation::allow_access`].
    #[inline]
    pub fn allocate(self, size_bytes: usize) -> Result<Allocation<'rt>> {
        self.allocate_with(size_bytes, AllocFlags::empty())
    }

    /// [`Pool::allocate`], with flags. A flag that the release predates is `INVALID_ARGUMENT`, or
    /// for `UNCACHED` [`Error::UnsupportedFlag`](crate::Error::UnsupportedFlag).
    #[inline]
    pub fn allocate_with(self, size_bytes: usize, flags: AllocFlags) -> Result<Allocation<'rt>> {
        let runtime = self.owner.runtime();
        if flags.contains(AllocFlags::UNCACHED) {
            // The flag has no interface version of its own. Sources of 1.11 lack it.
            runtime.require_flag(
                (1, 12),
                "hsa_amd_memory_pool_allocate",
                "HSA_AMD_MEMORY_POOL_UNCACHED_FLAG",
            )?;
        }
        let api = runtime.api();
        // SAFETY: the pool is live, and nothing else owns the new block.
        unsafe {
            let address = api.pool_allocate(self.handle, size_bytes, flags.bits())?;
            Ok(Allocation::new(self, Via::Pool, address, size_bytes))
        }
    }
}

impl<'rt> Region<'rt> {
    /// `user` listed the region, and owns it unless another agent has it as a pool.
    pub(crate) fn new(user: Agent<'rt>, raw::Region(handle): raw::Region) -> Self {
        let handle = raw::Pool(handle);
        let mut pools = user.runtime().agents().flat_map(Agent::pools);
        let pool = pools
            .find(|pool| pool.handle == handle)
            .unwrap_or(Pool::new(user, handle));
        Self { pool }
    }

    /// The agent whose memory it is, which need not be the one that listed it.
    pub fn owner(self) -> Agent<'rt> {
        self.pool.owner
    }

    /// Its handle, for the [`raw`] layer.
    #[inline]
    pub fn raw(self) -> raw::Region {
        raw::Region(self.pool.handle.0)
    }

    /// Reads one of [`attr::region`].
    pub fn get<T>(self, attribute: attr::Attribute<raw::Region, T>) -> Result<T> {
        // SAFETY: the borrow of the runtime keeps the region live.
        unsafe {
            self.owner()
                .runtime()
                .api()
                .region_info(self.raw(), attribute)
        }
    }

    common_attributes!(region);

    /// `hsa_memory_allocate`. The contents are arbitrary.
    #[inline]
    pub fn allocate(self, size_bytes: usize) -> Result<Allocation<'rt>> {
        let api = self.pool.owner.runtime().api();
        // SAFETY: the region is live, and nothing else owns the new block.
        unsafe {
            let address = api.memory_allocate(self.raw(), size_bytes)?;
            Ok(Allocation::new(self.pool, Via::Region, address, size_bytes))
        }
    }
}
