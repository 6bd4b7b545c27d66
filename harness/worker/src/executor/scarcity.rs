//! When the runtime says "out of resources", finds out which.

use hsa_stress_model::ADDRESS_SPACE_BYTES;
use hsa_stress_model::action::{Executor, Site};
use hsa_stress_model::signature::MemoryKind;
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Call, Limit, Limits};
use rustix::process::{Resource, getrlimit};

use super::Thread;
use crate::resources::Host;

/// A call may need a few descriptors or mappings at once, so this near a limit counts as at it.
const MARGIN: u64 = 4;

/// What the runtime and the worker may need besides a request, for guard pages, alignment and heap.
const HEADROOM_BYTES: u64 = 256 << 20;

/// The limits that the worker has inherited. To meet one is no fault of the runtime's.
pub struct UserLimits {
    address_bytes: Option<u64>,
    data_bytes: Option<u64>,
    descriptors: Option<u64>,
}

impl UserLimits {
    /// A limit that a scenario sets is part of its test, and so is none of these.
    pub fn read(own: Option<&Limits>) -> Self {
        let unless_own = |limit, resource| {
            let is_own = own.is_some_and(|own| own.each().any(|(key, _)| key == limit));
            getrlimit(resource).current.filter(|_| !is_own)
        };
        Self {
            address_bytes: unless_own(Limit::AddressSpace, Resource::As),
            data_bytes: getrlimit(Resource::Data).current,
            descriptors: unless_own(Limit::Nofile, Resource::Nofile),
        }
    }

    #[inline(always)]
    pub fn limits_memory(&self) -> bool {
        self.address_bytes.is_some() || self.data_bytes.is_some()
    }

    #[cold]
    pub fn memory_shortage(&self, host: &Host, request_bytes: u64) -> Option<String> {
        let shortage = |option, limit: Option<u64>, used: fn(&Host) -> Option<u64>| {
            let (limit, used) = (limit?, used(host)?);
            (request_bytes.saturating_add(used + HEADROOM_BYTES) > limit).then(|| {
                let [asked, limit] = [request_bytes, limit].map(bytes);
                format!("{asked} more would leave too little of the {limit} that `ulimit {option}` allows")
            })
        };
        shortage("-v", self.address_bytes, Host::address_bytes)
            .or_else(|| shortage("-d", self.data_bytes, Host::data_bytes))
    }

    /// The one that may be why a call has failed.
    pub fn reached(&self, host: &Host, request_bytes: u64) -> Option<String> {
        self.memory_shortage(host, request_bytes).or_else(|| {
            let limit = self.descriptors?;
            let why = || format!("the {limit} descriptors that `ulimit -n` allows ran out");
            (host.descriptors()? + MARGIN >= limit).then(why)
        })
    }
}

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
    let most_bytes = getrlimit(Resource::As)
        .current
        .or(Some(ADDRESS_SPACE_BYTES));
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
            "cause unknown: no limit of the process is near ({asked} asked for, {left} of the budget \
             left)"
        );
    }
    let free = |&gpu| {
        let free = thread.runtime_free_bytes(gpu);
        Some((free.or_else(|| thread.driver_free_bytes(gpu))?, gpu))
    };
    let Some((free, gpu)) = world.demand.gpus.iter().filter_map(free).min() else {
        return format!(
            "cause unknown: no limit of the process is near, and nothing reports the GPU's memory ({asked} asked for)"
        );
    };
    let gpu = &world.machine.agents[gpu];
    let figures = format!("{asked} asked for, {} free on {}", bytes(free), gpu.label);
    // The driver keeps some back for page tables, which its own figure includes.
    let kept_back = (gpu.free_bytes.unwrap_or(0) / 64).max(16 << 20);
    match site.bytes.saturating_add(kept_back) > free {
        true => format!("the GPU's memory ran out, with {figures}"),
        false => format!("cause unknown: nothing that can be counted ran out ({figures})"),
    }
}
