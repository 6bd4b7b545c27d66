//! Agents: the CPUs, GPUs and other processors that own memory and can be given access to it.

#![allow(unsafe_code, reason = "queries ROCr")]

use std::{fmt, hash, ops::BitOr};

use crate::{
    DeviceType, Error, GlobalFlags, Link, PciAddress, Pool, PoolAccess, Region, Result, Runtime,
    Segment,
    raw::{self, Api, attr},
    sysfs,
};

/// A set of GPUs, by their place among the first 128 agents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GpuSet(u128);

impl GpuSet {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self(u128::MAX);

    pub(crate) fn of<'rt>(agents: impl IntoIterator<Item = Agent<'rt>>) -> Self {
        agents
            .into_iter()
            .fold(Self::NONE, |set, agent| set | agent.as_set())
    }

    pub(crate) fn contains(self, agent: Agent<'_>) -> bool {
        self.0 & agent.as_set().0 != 0
    }
}

impl BitOr for GpuSet {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What does not change about an agent while the runtime runs.
pub(crate) struct Description {
    handle: raw::Agent,
    device_type: DeviceType,
    as_set: GpuSet,
    pools: Vec<raw::Pool>,
    regions: Vec<raw::Region>,
}

impl Description {
    /// # Safety
    /// The runtime must be running.
    pub(crate) unsafe fn list(api: &Api) -> Result<Vec<Self>> {
        // SAFETY: the runtime is running, so the agents that it lists are live.
        unsafe {
            let describe = |(index, handle)| {
                let device_type = api.agent_info(handle, attr::agent::DEVICE)?;
                let bit = u128::from(device_type == DeviceType::GPU);
                Ok(Self {
                    handle,
                    device_type,
                    as_set: GpuSet(bit.unbounded_shl(index)),
                    pools: api.pools(handle)?,
                    regions: api.regions(handle)?,
                })
            };
            (0..).zip(api.agents()?).map(describe).collect()
        }
    }
}

/// A CPU (one for each NUMA node), a GPU or another processor.
#[derive(Clone, Copy)]
pub struct Agent<'rt> {
    runtime: &'rt Runtime,
    description: &'rt Description,
}

impl<'rt> Agent<'rt> {
    pub(crate) fn new(runtime: &'rt Runtime, description: &'rt Description) -> Self {
        Self {
            runtime,
            description,
        }
    }

    /// The runtime that it belongs to.
    #[inline]
    pub fn runtime(self) -> &'rt Runtime {
        self.runtime
    }

    /// Its handle, for the [`raw`] layer.
    #[inline]
    pub fn raw(self) -> raw::Agent {
        self.description.handle
    }

    /// What kind of processor it is.
    #[inline]
    pub fn device_type(self) -> DeviceType {
        self.description.device_type
    }

    /// Whether it is a CPU.
    #[inline]
    pub fn is_cpu(self) -> bool {
        self.device_type() == DeviceType::CPU
    }

    /// Whether it is a GPU.
    #[inline]
    pub fn is_gpu(self) -> bool {
        self.device_type() == DeviceType::GPU
    }

    /// Its handle, for a call that would take any other kind of agent for a GPU.
    pub(crate) fn require_gpu(self) -> Result<raw::Agent> {
        self.is_gpu()
            .then(|| self.raw())
            .ok_or(Error::NeedsAgent(DeviceType::GPU))
    }

    #[inline]
    pub(crate) fn as_set(self) -> GpuSet {
        self.description.as_set
    }

    /// Reads one of [`attr::agent`].
    pub fn get<T>(self, attribute: attr::Attribute<raw::Agent, T>) -> Result<T> {
        // SAFETY: the borrow of the runtime keeps the agent live.
        unsafe { self.runtime.api().agent_info(self.raw(), attribute) }
    }

    /// Its name: for a GPU, its architecture, such as `gfx1030`.
    pub fn name(self) -> Result<String> {
        self.get(attr::agent::NAME)
    }

    /// Where a GPU sits on the PCI bus.
    pub fn pci_address(self) -> Result<PciAddress> {
        // SAFETY: the borrow of the runtime keeps the agent live.
        unsafe { self.runtime.api().pci_address(self.require_gpu()?) }
    }

    /// A GPU's figures in sysfs.
    pub fn sysfs(self) -> Result<sysfs::Gpu> {
        Ok(sysfs::Gpu::find(self.pci_address()?)?)
    }

    /// Whether its pools are host RAM: true of a CPU and of an APU that allocates from GTT, false
    /// of a discrete GPU and of an APU that works from a firmware carve-out.
    pub fn memory_is_host_ram(self) -> Result<bool> {
        // SAFETY: the borrow of the runtime keeps the agent live.
        unsafe { self.runtime.api().memory_is_host_ram(self.raw()) }
    }

    /// A GPU's free memory: the runtime's `MEMORY_AVAIL`, or sysfs's figure where the release or
    /// the driver lacks that. Allocating all of it may still fail.
    pub fn free_bytes(self) -> Result<u64> {
        self.require_gpu()?;
        self.get(attr::agent::MEMORY_AVAIL).or_else(|_| {
            let usage = match self.memory_is_host_ram()? {
                true => self.sysfs()?.gtt(),
                false => self.sysfs()?.vram(),
            };
            Ok(usage?.free_bytes())
        })
    }

    /// Its own pools. They are views of the same memory, so their sizes must not be added.
    pub fn pools(self) -> impl Iterator<Item = Pool<'rt>> {
        self.description
            .pools
            .iter()
            .map(move |&handle| Pool::new(self, handle))
    }

    /// The regions that it can use: its own, and the system's.
    pub fn regions(self) -> impl Iterator<Item = Region<'rt>> {
        self.description
            .regions
            .iter()
            .map(move |&handle| Region::new(self, handle))
    }

    /// Its first pool that can allocate and has all of `flags`.
    pub fn pool(self, flags: GlobalFlags) -> Result<Pool<'rt>> {
        for pool in self.pools() {
            if pool.segment()? == Segment::GLOBAL
                && pool.can_allocate()?
                && pool.flags()?.contains(flags)
            {
                return Ok(pool);
            }
        }
        Err(Error::NoPool)
    }

    /// The pool that HIP would use: fine-grained for a CPU, otherwise coarse-grained.
    pub fn default_pool(self) -> Result<Pool<'rt>> {
        self.pool(match self.is_cpu() {
            true => GlobalFlags::FINE,
            false => GlobalFlags::COARSE,
        })
    }

    /// Whether it can reach a pool's memory.
    pub fn access_to(self, pool: Pool<'_>) -> Result<PoolAccess> {
        let api = self.runtime.api();
        // SAFETY: their borrows of the runtime keep the agent and the pool live.
        unsafe { api.agent_pool_info(self.raw(), pool.raw(), attr::agent_pool::ACCESS) }
    }

    pub(crate) fn require_access_to(self, pool: Pool<'_>) -> Result<()> {
        match self.access_to(pool)? {
            PoolAccess::NEVER => Err(Error::NoAccess),
            _ => Ok(()),
        }
    }

    /// The hops on its way to a pool. There are none to its own, or to one that it cannot reach.
    pub fn links_to(self, pool: Pool<'_>) -> Result<Vec<Link>> {
        // SAFETY: their borrows of the runtime keep the agent and the pool live.
        unsafe { self.runtime.api().links(self.raw(), pool.raw()) }
    }
}

impl PartialEq for Agent<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.raw() == other.raw()
    }
}

impl Eq for Agent<'_> {}

impl hash::Hash for Agent<'_> {
    fn hash<H: hash::Hasher>(&self, state: &mut H) {
        self.raw().hash(state);
    }
}

/// Its kind and its place among the agents of that kind, such as `GPU:0`.
impl fmt::Debug for Agent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let before = self.runtime.agents().take_while(|agent| agent != self);
        let index = before
            .filter(|agent| agent.device_type() == self.device_type())
            .count();
        f.pad(&format!("{:?}:{index}", self.device_type()))
    }
}
