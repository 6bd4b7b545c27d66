//! When the runtime says "out of resources", finds out which.

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::signature::MemoryKind;
use hsa_stress_scenario::Call;
use hsa_stress_scenario::text::bytes;
use rustix::process::{Resource, getrlimit};

use crate::runner::{Runner, Site};

/// A call may need a few descriptors or mappings at once, so this near a limit counts as at it.
const MARGIN: u64 = 4;

impl Runner<'_> {
    /// A GPU's free memory, as the runtime reports it.
    pub fn runtime_free_bytes(&self, gpu: AgentId) -> Option<u64> {
        self.showing(Site::bare(Call::AgentInfo), |hsa| hsa.free_bytes(gpu))
            .ok()
    }

    /// A GPU's place in sysfs.
    pub fn sysfs(&self, gpu: AgentId) -> Option<hsa_mem::sysfs::Gpu> {
        hsa_mem::sysfs::Gpu::find(self.world.hsa.pci_address(gpu).ok()?).ok()
    }

    /// A GPU's free memory, as the driver reports it.
    pub fn driver_free_bytes(&self, gpu: AgentId) -> Option<u64> {
        let sysfs = self.sysfs(gpu)?;
        let usage = if self.world.machine.agents[gpu].uses_host_ram {
            sysfs.gtt()
        } else {
            sysfs.vram()
        };
        Some(usage.ok()?.free_bytes())
    }

    /// The limit of this process that a request has met, if any.
    pub fn process_shortage(&self, request_bytes: u64) -> Option<String> {
        let host = &self.world.host;
        let at_limit = |used: Option<u64>, limit: Option<u64>, more: u64| {
            used.zip(limit)
                .filter(|&(used, limit)| used.saturating_add(more) >= limit)
        };
        if let Some((used, limit)) = at_limit(
            host.descriptors(),
            getrlimit(Resource::Nofile).current,
            MARGIN,
        ) {
            Some(format!("descriptors ran out, with {used} open of {limit}"))
        } else if let Some((used, limit)) = at_limit(host.mappings(), host.most_mappings, MARGIN) {
            Some(format!(
                "mappings ran out, with {used} of vm.max_map_count's {limit}"
            ))
        } else {
            let limit = getrlimit(Resource::As).current.or(Some(1 << 47));
            let (used, limit) = at_limit(host.address_bytes(), limit, request_bytes)?;
            Some(format!(
                "address space ran out, with {} used of {}",
                bytes(used),
                bytes(limit)
            ))
        }
    }

    /// What ran out for the latest call, or else the figures that show nothing did.
    pub fn scarcity(&self, request_bytes: u64) -> String {
        if let Some(shortage) = self.process_shortage(request_bytes) {
            return shortage;
        }
        let (world, asked) = (self.world, bytes(request_bytes));
        let on_host = |site: Site| {
            matches!(site.call, Call::Reserve | Call::ReserveAligned)
                || !site.memory.is_some_and(MemoryKind::is_on_gpu)
        };
        if self.site.is_some_and(on_host) {
            let left = bytes(world.budget.host_left());
            return format!(
                "no limit of the process is near, so it is the driver's limit on host memory ({asked} asked for, {left} of the budget left)"
            );
        }
        let free = |&gpu: &AgentId| {
            Some((
                self.runtime_free_bytes(gpu)
                    .or_else(|| self.driver_free_bytes(gpu))?,
                gpu,
            ))
        };
        match world.demand.gpus.iter().filter_map(free).min() {
            Some((free, gpu)) => {
                let figures = format!(
                    "{asked} asked for, {} free on {}",
                    bytes(free),
                    world.machine.agents[gpu].label
                );
                // The driver keeps some back for page tables, which its own figure includes.
                let kept_back =
                    (world.machine.agents[gpu].free_bytes.unwrap_or(0) / 64).max(16 << 20);
                match request_bytes.saturating_add(kept_back) > free {
                    true => format!("the GPU's memory ran out, with {figures}"),
                    false => format!("nothing that can be counted ran out: {figures}"),
                }
            }
            None => format!(
                "no limit of the process is near, and nothing reports the GPU's memory ({asked} asked for)"
            ),
        }
    }
}
