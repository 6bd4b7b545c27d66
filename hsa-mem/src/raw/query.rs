//! Listing agents, regions and pools, and reading their attributes.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
};

use hsa_sys as sys;

use super::{
    Agent, Api, Pool, Region,
    attr::{self, Answer, Attribute, System},
};
use crate::{DeviceType, Link, LinkType, PciAddress, Result, Segment, Version, sysfs};

type Visitor<C> = Option<unsafe extern "C" fn(C, *mut c_void) -> sys::hsa_status_t>;

/// Gathers what a C iteration visits. `iterate` hands the visitor and its data to the runtime.
fn gather<C, Handle: From<C>>(
    iterate: impl FnOnce(Visitor<C>, *mut c_void) -> Result<()>,
) -> Result<Vec<Handle>> {
    unsafe extern "C" fn visit<C, Handle: From<C>>(item: C, all: *mut c_void) -> sys::hsa_status_t {
        // SAFETY: `all` is the vector below, which nothing else touches during the iteration.
        unsafe { &mut *all.cast::<Vec<Handle>>() }.push(item.into());
        sys::HSA_STATUS_SUCCESS
    }
    let mut all = Vec::new();
    iterate(Some(visit::<C, Handle>), (&raw mut all).cast())?;
    Ok(all)
}

/// Reads an attribute. `query` is given its number, and room for any attribute's value.
#[inline]
fn read<Of, T>(
    attribute: Attribute<Of, T>,
    query: impl FnOnce(u32, *mut c_void) -> Result<()>,
) -> Result<T> {
    let mut answer = Answer([0; _]);
    query(attribute.id, (&raw mut answer).cast())?;
    Ok((attribute.decode)(&answer))
}

impl Api {
    /// `hsa_iterate_agents`: CPUs, then GPUs, then any others.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    pub unsafe fn agents(&self) -> Result<Vec<Agent>> {
        // SAFETY: `gather` supplies a visitor and the data that it expects.
        gather(|visit, all| unsafe { call!(self, hsa_iterate_agents(visit, all)) })
    }

    /// `hsa_agent_iterate_regions`: the agent's own regions, and the system's.
    ///
    /// # Safety
    /// `agent` must be live.
    pub unsafe fn regions(&self, agent: Agent) -> Result<Vec<Region>> {
        // SAFETY: the agent is live, and `gather` supplies a matching visitor and data.
        gather(|visit, all| unsafe {
            call!(self, hsa_agent_iterate_regions(agent.into(), visit, all))
        })
    }

    /// `hsa_amd_agent_iterate_memory_pools`: the agent's own pools.
    ///
    /// # Safety
    /// `agent` must be live.
    pub unsafe fn pools(&self, agent: Agent) -> Result<Vec<Pool>> {
        // SAFETY: the agent is live, and `gather` supplies a matching visitor and data.
        gather(|visit, all| unsafe {
            call!(
                self,
                hsa_amd_agent_iterate_memory_pools(agent.into(), visit, all)
            )
        })
    }

    /// `hsa_system_get_info`
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn system_info<T>(&self, attribute: Attribute<System, T>) -> Result<T> {
        // SAFETY: `read` supplies room for the value.
        read(attribute, |id, value| unsafe {
            call!(self, hsa_system_get_info(sys::hsa_system_info_t(id), value))
        })
    }

    /// `hsa_agent_get_info`
    ///
    /// # Safety
    /// `agent` must be live.
    #[inline]
    pub unsafe fn agent_info<T>(&self, agent: Agent, attribute: Attribute<Agent, T>) -> Result<T> {
        // SAFETY: the agent is live, and `read` supplies room for the value.
        read(attribute, |id, value| unsafe {
            let id = sys::hsa_agent_info_t(id);
            call!(self, hsa_agent_get_info(agent.into(), id, value))
        })
    }

    /// `hsa_region_get_info`
    ///
    /// # Safety
    /// `region` must be live.
    #[inline]
    pub unsafe fn region_info<T>(
        &self,
        region: Region,
        attribute: Attribute<Region, T>,
    ) -> Result<T> {
        // SAFETY: the region is live, and `read` supplies room for the value.
        read(attribute, |id, value| unsafe {
            let id = sys::hsa_region_info_t(id);
            call!(self, hsa_region_get_info(region.into(), id, value))
        })
    }

    /// `hsa_amd_memory_pool_get_info`
    ///
    /// # Safety
    /// `pool` must be live.
    #[inline]
    pub unsafe fn pool_info<T>(&self, pool: Pool, attribute: Attribute<Pool, T>) -> Result<T> {
        // SAFETY: the pool is live, and `read` supplies room for the value.
        read(attribute, |id, value| unsafe {
            let id = sys::hsa_amd_memory_pool_info_t(id);
            call!(self, hsa_amd_memory_pool_get_info(pool.into(), id, value))
        })
    }

    /// `hsa_amd_agent_memory_pool_get_info`
    ///
    /// # Safety
    /// `agent` and `pool` must be live.
    #[inline]
    pub unsafe fn agent_pool_info<T>(
        &self,
        agent: Agent,
        pool: Pool,
        attribute: Attribute<(Agent, Pool), T>,
    ) -> Result<T> {
        let (agent, pool) = (agent.into(), pool.into());
        // SAFETY: both handles are live, and `read` supplies room for the value.
        read(attribute, |id, value| unsafe {
            let id = sys::hsa_amd_agent_memory_pool_info_t(id);
            call!(
                self,
                hsa_amd_agent_memory_pool_get_info(agent, pool, id, value)
            )
        })
    }

    /// `HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO`: the hops from an agent to a pool.
    ///
    /// # Safety
    /// `agent` and `pool` must be live.
    pub unsafe fn links(&self, agent: Agent, pool: Pool) -> Result<Vec<Link>> {
        // SAFETY: both handles are live.
        let hops = unsafe { self.agent_pool_info(agent, pool, attr::agent_pool::NUM_LINK_HOPS) }?;
        let mut links = vec![sys::hsa_amd_memory_pool_link_info_t::default(); hops.max(1) as usize];
        let (id, value) = (
            sys::HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO,
            links.as_mut_ptr().cast(),
        );
        // SAFETY: there is a record for each hop, and for the one that ROCr writes with no hops.
        unsafe {
            call!(
                self,
                hsa_amd_agent_memory_pool_get_info(agent.into(), pool.into(), id, value)
            )
        }?;
        let links = links[..hops as usize].iter().map(|link| Link {
            link_type: LinkType(link.link_type.0),
            min_latency_ns: link.min_latency,
            max_latency_ns: link.max_latency,
            min_bandwidth_mb_s: link.min_bandwidth,
            max_bandwidth_mb_s: link.max_bandwidth,
            atomics_32: link.atomic_support_32bit,
            atomics_64: link.atomic_support_64bit,
            coherent: link.coherent_support,
            numa_distance: link.numa_distance,
        });
        Ok(links.collect())
    }

    /// `hsa_amd_memory_get_preferred_copy_engine`: a mask of the SDMA engines that copy fastest
    /// between two agents, or 0 for no preference. Since ROCm 7.0.
    ///
    /// # Safety
    /// Both agents must be live.
    pub unsafe fn preferred_copy_engines(&self, to: Agent, from: Agent) -> Result<u32> {
        let mut mask = 0;
        // SAFETY: the agents are live, and the output is a local.
        unsafe {
            call!(
                self,
                hsa_amd_memory_get_preferred_copy_engine(to.into(), from.into(), &mut mask)
            )
        }?;
        Ok(mask)
    }

    /// A GPU's `DOMAIN` and `BDFID` together.
    ///
    /// # Safety
    /// `agent` must be live.
    pub unsafe fn pci_address(&self, agent: Agent) -> Result<PciAddress> {
        // SAFETY: the agent is live.
        let number = |attribute| unsafe { self.agent_info(agent, attribute) };
        Ok(PciAddress {
            domain: number(attr::agent::DOMAIN)?,
            bdf: number(attr::agent::BDFID)? as u16,
        })
    }

    /// Whether an agent's pools are host RAM: true of a CPU and of an APU that allocates from GTT,
    /// false of a discrete GPU and of an APU that works from a firmware carve-out.
    ///
    /// # Safety
    /// `agent` must be live.
    pub unsafe fn memory_is_host_ram(&self, agent: Agent) -> Result<bool> {
        // SAFETY: the agent is live, and so are the pools that it lists.
        unsafe {
            if self.agent_info(agent, attr::agent::DEVICE)? != DeviceType::GPU {
                return Ok(true);
            }
            for pool in self.pools(agent)? {
                if self.pool_info(pool, attr::pool::SEGMENT)? == Segment::GLOBAL {
                    let pool_bytes = self.pool_info(pool, attr::pool::SIZE)? as u64;
                    let gpu = sysfs::Gpu::find(self.pci_address(agent)?)?;
                    return Ok(gpu.pool_is_host_ram(pool_bytes)?);
                }
            }
        }
        Ok(true)
    }

    /// `HSA_AMD_SYSTEM_INFO_BUILD_VERSION`, without the quotes that ROCr leaves around it.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    pub unsafe fn build_version(&self) -> Result<String> {
        let mut text: *const c_char = ptr::null();
        let id = sys::HSA_AMD_SYSTEM_INFO_BUILD_VERSION;
        // SAFETY: this attribute is a pointer to a static C string.
        let text = unsafe {
            call!(self, hsa_system_get_info(id, (&raw mut text).cast()))?;
            CStr::from_ptr(text)
        };
        Ok(text.to_string_lossy().trim_matches('"').to_owned())
    }

    /// The version of AMD's extensions, as `(major, minor)`, whose history opens `hsa_ext_amd.h`.
    /// `None` before ROCm 6.1, or if the runtime is not running.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    pub unsafe fn interface_version(&self) -> Option<(u16, u16)> {
        // SAFETY: the duties are the same.
        let number = |attribute| unsafe { self.system_info(attribute) }.ok();
        number(attr::system::EXT_VERSION_MAJOR).zip(number(attr::system::EXT_VERSION_MINOR))
    }

    /// The version that [`Api::build_version`] starts with, if it starts with one.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    pub unsafe fn version(&self) -> Result<Option<Version>> {
        // SAFETY: the duties are the same.
        Ok(Version::from_build_version(&unsafe {
            self.build_version()
        }?))
    }
}
