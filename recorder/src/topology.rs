//! Names for agents and pools that mean the same on another machine: those of a scenario.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::transmute;

use hsa_sys::*;

use crate::arguments::list;
use crate::table::{Position, Tables};

// Agents and pools are both a 64-bit handle, so one type serves for the calls on either.
type Visit = unsafe extern "C" fn(u64, *mut c_void) -> hsa_status_t;
type IterateAgents = unsafe extern "C" fn(Visit, *mut c_void) -> hsa_status_t;
type IteratePools = unsafe extern "C" fn(u64, Visit, *mut c_void) -> hsa_status_t;
type GetInfo = unsafe extern "C" fn(u64, u32, *mut u32) -> hsa_status_t;

const ITERATE_AGENTS: Position = Position::Core(5);
const AGENT_INFO: Position = Position::Core(6);
const POOL_INFO: Position = Position::Amd(11);
const ITERATE_POOLS: Position = Position::Amd(12);

/// A kernarg pool is fine-grained too, so the first flag that matches names a pool.
const GRAINS: [(hsa_amd_memory_pool_global_flag_s, &str); 4] = [
    (HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT, "kernarg"),
    (
        HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_EXTENDED_SCOPE_FINE_GRAINED,
        "extended-fine",
    ),
    (HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED, "fine"),
    (HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED, "coarse"),
];

/// The JSON for each handle. A region has the same handle as its pool.
#[derive(Default)]
pub(crate) struct Topology {
    agents: HashMap<u64, String>,
    pools: HashMap<u64, String>,
}

impl Topology {
    /// Asks the runtime for its CPUs, its GPUs and their pools.
    pub(crate) fn read(tables: &Tables) -> Self {
        let mut topology = Self::default();
        let (mut cpus, mut gpus) = (0, 0);
        for agent in agents(tables) {
            let device = info(tables, AGENT_INFO, agent, HSA_AGENT_INFO_DEVICE.0);
            let (kind, count) = match device.map(hsa_device_type_t) {
                Some(HSA_DEVICE_TYPE_CPU) => ("cpu", &mut cpus),
                Some(HSA_DEVICE_TYPE_GPU) => ("gpu", &mut gpus),
                _ => continue,
            };
            let name = format!(r#""{kind}:{count}""#);
            *count += 1;
            for pool in pools(tables, agent) {
                if let Some(grain) = grain(tables, pool) {
                    let place = format!(r#"{{"agent":{name},"memory":"{grain}"}}"#);
                    topology.pools.entry(pool).or_insert(place);
                }
            }
            topology.agents.insert(agent, name);
        }
        topology
    }

    pub(crate) fn agent(&self, agent: hsa_agent_t) -> Option<&str> {
        self.agents.get(&agent.handle).map(String::as_str)
    }

    pub(crate) fn agents(&self, agents: &[hsa_agent_t]) -> Option<String> {
        list(agents, |&agent| Some(self.agent(agent)?.to_owned()))
    }

    pub(crate) fn pool(&self, handle: u64) -> Option<&str> {
        self.pools.get(&handle).map(String::as_str)
    }
}

/// # Safety
/// `list` must point to a `Vec<u64>` that nothing else is using.
unsafe extern "C" fn push(handle: u64, list: *mut c_void) -> hsa_status_t {
    // SAFETY: the caller vouches for the list.
    unsafe { (*list.cast::<Vec<u64>>()).push(handle) };
    HSA_STATUS_SUCCESS
}

fn agents(tables: &Tables) -> Vec<u64> {
    let mut found = Vec::<u64>::new();
    if let Some(iterate) = tables.get(ITERATE_AGENTS) {
        // SAFETY: this is `hsa_iterate_agents`, which passes `found` on to `push`.
        unsafe { transmute::<*mut c_void, IterateAgents>(iterate)(push, (&raw mut found).cast()) };
    }
    found
}

fn pools(tables: &Tables, agent: u64) -> Vec<u64> {
    let mut found = Vec::<u64>::new();
    if let Some(iterate) = tables.get(ITERATE_POOLS) {
        let list = (&raw mut found).cast();
        // SAFETY: this is `hsa_amd_agent_iterate_memory_pools`, which passes `list` on to `push`.
        unsafe { transmute::<*mut c_void, IteratePools>(iterate)(agent, push, list) };
    }
    found
}

fn info(tables: &Tables, function: Position, handle: u64, attribute: u32) -> Option<u32> {
    let (function, mut value) = (tables.get(function)?, 0);
    // SAFETY: this module passes only the two `get_info` calls, with handles that the runtime
    // listed and attributes of 32 bits.
    let status =
        unsafe { transmute::<*mut c_void, GetInfo>(function)(handle, attribute, &raw mut value) };
    (status == HSA_STATUS_SUCCESS).then_some(value)
}

fn grain(tables: &Tables, pool: u64) -> Option<&'static str> {
    let ask = |attribute: hsa_amd_memory_pool_info_t| info(tables, POOL_INFO, pool, attribute.0);
    if ask(HSA_AMD_MEMORY_POOL_INFO_SEGMENT)? == HSA_AMD_SEGMENT_GROUP.0 {
        return Some("group");
    }
    let flags = ask(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)?;
    let (_, name) = GRAINS.iter().find(|(flag, _)| flags & flag.0 != 0)?;
    Some(name)
}
