//! Asks the runtime about every agent, region and pool.

use std::collections::BTreeSet;

use hsa_mem::raw::{self, attr};
use hsa_mem::{DeviceType, GlobalFlags, PoolAccess, Result, Segment};
use hsa_stress_model::machine::{Agent, AgentId, Machine, Memory, MemoryId, Reach};
use hsa_stress_scenario::{AgentKind, AgentRef, Call, Grain, Need};

use super::Hsa;

/// A description of the machine, with the handles behind its indices.
pub struct Survey {
    pub machine: Machine,
    /// Pools that are regions too, as the region calls describe them.
    pub as_regions: Vec<(MemoryId, Memory)>,
    pub(super) agents: Vec<raw::Agent>,
    pub(super) memories: Vec<u64>,
}

fn grain(segment: Segment, flags: GlobalFlags) -> Option<Grain> {
    let by_flag = [
        (GlobalFlags::KERNARG, Grain::Kernarg),
        (GlobalFlags::EXTENDED_FINE, Grain::ExtendedFine),
        (GlobalFlags::FINE, Grain::Fine),
        (GlobalFlags::COARSE, Grain::Coarse),
    ];
    match segment {
        Segment::GLOBAL => by_flag
            .iter()
            .find(|(flag, _)| flags.contains(*flag))
            .map(|pair| pair.1),
        Segment::GROUP => Some(Grain::Group),
        _ => None,
    }
}

/// Reads a memory through `$info` with the attributes of `attr::$view`.
macro_rules! read_memory {
    ($api:expr, $info:ident, $view:ident, $handle:expr, $owner:expr, $reach:expr) => {{
        let size = |attribute| {
            $api.$info($handle, attribute)
                .map(|bytes: usize| bytes as u64)
        };
        let segment = $api.$info($handle, attr::$view::SEGMENT)?;
        Memory {
            owner: $owner,
            grain: grain(segment, $api.$info($handle, attr::$view::GLOBAL_FLAGS)?),
            size_bytes: size(attr::$view::SIZE)?,
            allocatable: $api.$info($handle, attr::$view::ALLOC_ALLOWED)?,
            max_bytes: size(attr::$view::ALLOC_MAX_SIZE)?,
            granule_bytes: size(attr::$view::ALLOC_GRANULE)?,
            alignment_bytes: size(attr::$view::ALLOC_ALIGNMENT)?,
            reach: $reach,
        }
    }};
}

impl Hsa {
    /// Describes the machine. The release and the host's figures, which the runtime does not
    /// know, are left empty.
    pub fn survey(&self) -> Result<Survey> {
        // SAFETY: the runtime is started, and each handle is used straight after it was listed.
        unsafe {
            let version = self
                .api()
                .version()?
                .map_or([0; 3], |v| [v.major, v.minor, v.patch])
                .map(u64::from);
            let machine = Machine {
                version: semver::Version::new(version[0], version[1], version[2]),
                release: None,
                interface: self.api().interface_version(),
                features: BTreeSet::new(),
                ram_bytes: 0,
                host_budget_bytes: 0,
                agents: Vec::new(),
                memories: Vec::new(),
            };
            let mut survey = Survey {
                machine,
                as_regions: Vec::new(),
                agents: Vec::new(),
                memories: Vec::new(),
            };
            for handle in self.api().agents()? {
                self.add_agent(&mut survey, handle)?;
            }
            (0..survey.agents.len()).try_for_each(|id| self.add_pools(&mut survey, id))?;
            (0..survey.agents.len()).try_for_each(|id| self.add_regions(&mut survey, id))?;
            survey.machine.features = self.features(&survey.machine);
            Ok(survey)
        }
    }

    /// # Safety
    /// `handle` must be live.
    unsafe fn add_agent(&self, survey: &mut Survey, handle: raw::Agent) -> Result<()> {
        let api = &self.api();
        // SAFETY: the caller has just listed the agent.
        unsafe {
            let kind = match api.agent_info(handle, attr::agent::DEVICE)? {
                DeviceType::CPU => AgentKind::Cpu,
                DeviceType::GPU => AgentKind::Gpu,
                _ => return Ok(()),
            };
            let from_driver = || {
                let gpu = hsa_mem::sysfs::Gpu::find(api.pci_address(handle).ok()?).ok()?;
                Some(gpu.vram().ok()?.free_bytes())
            };
            // Where sysfs cannot tell, the budget errs on the side of the host.
            let uses_host_ram = api.memory_is_host_ram(handle).unwrap_or(true);
            let from_runtime = api.agent_info(handle, attr::agent::MEMORY_AVAIL).ok();
            let free_bytes = from_runtime.or_else(|| (!uses_host_ram).then(from_driver)?);
            let agent = Agent {
                label: AgentRef::Nth(kind, survey.machine.agents_of(kind).count() as u16),
                name: api.agent_info(handle, attr::agent::NAME)?,
                product: api.agent_info(handle, attr::agent::PRODUCT_NAME)?,
                node: api.agent_info(handle, attr::agent::DRIVER_NODE_ID)?,
                uses_host_ram,
                free_bytes,
                free_is_drivers: from_runtime.is_none() && free_bytes.is_some(),
                pools: Vec::new(),
                regions: Vec::new(),
            };
            survey.machine.agents.push(agent);
        }
        survey.agents.push(handle);
        Ok(())
    }

    /// # Safety
    /// The survey's agents must be live.
    unsafe fn add_pools(&self, survey: &mut Survey, owner: AgentId) -> Result<()> {
        let api = &self.api();
        // SAFETY: the agents are live, and so are the pools that one lists.
        unsafe {
            for pool in self.api().pools(survey.agents[owner])? {
                let reach = survey.agents.iter().map(|&agent| {
                    let access = api.agent_pool_info(agent, pool, attr::agent_pool::ACCESS);
                    access.map(|access| match access {
                        PoolAccess::BY_DEFAULT => Reach::ByDefault,
                        PoolAccess::ON_REQUEST => Reach::OnRequest,
                        _ => Reach::Never,
                    })
                });
                let reach = reach.collect::<Result<_>>()?;
                let memory = read_memory!(api, pool_info, pool, pool, owner, reach);
                survey.machine.agents[owner]
                    .pools
                    .push(survey.memories.len());
                survey.machine.memories.push(memory);
                survey.memories.push(pool.0);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The survey's agents must be live.
    unsafe fn add_regions(&self, survey: &mut Survey, lister: AgentId) -> Result<()> {
        let machine = &mut survey.machine;
        // SAFETY: the agent is live, and so are the regions that it lists.
        unsafe {
            for region in self.api().regions(survey.agents[lister])? {
                let known = survey
                    .memories
                    .iter()
                    .position(|&handle| handle == region.0);
                let only_lister = (0..survey.agents.len()).map(|id| {
                    if id == lister {
                        Reach::ByDefault
                    } else {
                        Reach::Never
                    }
                });
                let (owner, reach) = match known {
                    Some(id) => (
                        machine.memories[id].owner,
                        machine.memories[id].reach.clone(),
                    ),
                    None => (lister, only_lister.collect()),
                };
                let memory = read_memory!(self.api(), region_info, region, region, owner, reach);
                machine.agents[lister]
                    .regions
                    .push(known.unwrap_or(survey.memories.len()));
                match known {
                    Some(id) if owner == lister => survey.as_regions.push((id, memory)),
                    Some(_) => {}
                    None => {
                        machine.memories.push(memory);
                        survey.memories.push(region.0);
                    }
                }
            }
        }
        Ok(())
    }

    fn features(&self, machine: &Machine) -> BTreeSet<Need> {
        // SAFETY: the caller has the runtime started. A release without an attribute refuses it.
        let says = |attribute| unsafe { self.api().system_info(attribute) }.unwrap_or(false);
        let agent = |kind, index| machine.agent(kind, index).ok();
        let vram = machine.usual_pool(AgentKind::Gpu).ok();
        let reaches = |agent: Option<AgentId>| Some(machine.can_reach(agent?, vram?.memory));
        let vmem = says(attr::system::VMEM_SUPPORTED);
        let dmabuf = says(attr::system::DMABUF_SUPPORTED);
        let has = |call: Call| self.api().has(call.word());
        let by_cpu = reaches(agent(AgentKind::Cpu, 0));
        let second_gpu = agent(AgentKind::Gpu, 1);
        let unregistered = machine.contract().reserves_unregistered;
        let dedicated = vram.and_then(|vram| machine.vram_of(vram.memory));
        let all = [
            (Need::Vmem, vmem),
            (Need::AlignedReserve, vmem && has(Call::ReserveAligned)),
            (Need::UnregisteredReserve, vmem && unregistered),
            (Need::Dmabuf, dmabuf),
            (Need::DmabufFlags, dmabuf && has(Call::ExportDmabufV2)),
            (Need::Svm, says(attr::system::SVM_SUPPORTED)),
            (Need::LargeBar, by_cpu == Some(true)),
            (Need::SmallBar, by_cpu == Some(false)),
            (Need::TwoGpus, second_gpu.is_some()),
            (Need::PeerAccess, reaches(second_gpu) == Some(true)),
            (Need::DedicatedVram, dedicated.is_some()),
        ];
        all.iter().filter(|row| row.1).map(|row| row.0).collect()
    }
}
