//! When the runtime says "out of resources", finds out which.

use hsa_stress_model::action::{Executor, Site};
use hsa_stress_model::signature::MemoryKind;
use hsa_stress_scenario::Call;
use hsa_stress_scenario::text::bytes;
use rustix::process::{Resource, getrlimit};

use super::Thread;
use crate::resources::Host;

/// A call may need a few descriptors or mappings at once, so this near a limit counts as at it.
const MARGIN: u64 = 4;

/// The limit of this process that a request has met, if any.
pub fn process_shortage(host: &Host, request_bytes: u64) -> Option<String> {
    let at_limit = |used: Option<u64>, limit: Option<u64>, more: u64| {
        used.zip(limit)
            .filter(|&(used, limit)| used.saturating_add(more) >= limit)
    };
    let most_descriptors = getrlimit(Resource::Nofile).current;
    if let Some((used, limit)) = at_limit(host.descriptors(), most_descriptors, MARGIN) {
        return Some(format!("descriptors ran out, with {used} open of {limit}"));
    } else if let Some((used, limit)) = at_limit(host.mappings(), host.most_mappings, MARGIN) {
        return Some(format!(
            "mappings ran out, with {used} of vm.max_map_count's {limit}"
        ));
    }
    let most_bytes = getrlimit(Resource::As).current.or(Some(1 << 47));
    let (used, limit) = at_limit(host.address_bytes(), most_bytes, request_bytes)?;
    let (used, limit) = (bytes(used), bytes(limit));
    Some(format!(
        "address space ran out, with {used} used of {limit}"
    ))
}

/// What ran out for a call, or else the figures that show that nothing did.
pub fn explain(thread: &Thread, site: Site) -> String {
    let (world, asked) = (&thread.session.world, bytes(site.bytes));
    let reserves = matches!(site.call, Call::Reserve | Call::ReserveAligned);
    if let Some(shortage) = process_shortage(&thread.session.host, site.bytes) {
        return shortage;
    } else if reserves || !site.memory.is_some_and(MemoryKind::is_on_gpu) {
        let left = bytes(world.budget.host_left());
        return format!(
            "no limit of the process is near, so it is the driver's limit on host memory ({asked} \
             asked for, {left} of the budget left)"
        );
    }
    let free = |&gpu| {
        let free = thread.runtime_free_bytes(gpu);
        Some((free.or_else(|| thread.driver_free_bytes(gpu))?, gpu))
    };
    let Some((free, gpu)) = world.demand.gpus.iter().filter_map(free).min() else {
        return format!(
            "no limit of the process is near, and nothing reports the GPU's memory ({asked} asked for)"
        );
    };
    let gpu = &world.machine.agents[gpu];
    let figures = format!("{asked} asked for, {} free on {}", bytes(free), gpu.label);
    // The driver keeps some back for page tables, which its own figure includes.
    let kept_back = (gpu.free_bytes.unwrap_or(0) / 64).max(16 << 20);
    match site.bytes.saturating_add(kept_back) > free {
        true => format!("the GPU's memory ran out, with {figures}"),
        false => format!("nothing that can be counted ran out: {figures}"),
    }
}
