//! Checks that what was granted works and what was not is refused.

use hsa_stress_scenario::{AgentKind, Call, Check, Permission, Tuning};

use crate::PAGE_BYTES;
use crate::action::{Executor, Probe, Site};
use crate::circumstance::Circumstance;
use crate::machine::AgentId;
use crate::object::{Block, Extent, Mapping};
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};

/// Probes both ends of a range. Returns whether the CPU has exactly `permission` there.
fn cpu_has(
    run: &mut Run<impl Executor>,
    site: Site,
    range: Extent,
    permission: Permission,
) -> bool {
    let last = (range.bytes > PAGE_BYTES).then(|| range.end() - 1);
    let mut ends = [range.address].into_iter().chain(last);
    ends.all(|address| {
        run.executor
            .probe(site, Probe::CpuAccess(address, permission))
    })
}

/// Checks that a new block is there at all, and if not, marks it as not to be touched.
pub fn usable(run: &mut Run<impl Executor>, site: Site, block: &mut Block) {
    if run.world.runs(Check::Access) && block.sound {
        block.sound = run.executor.probe(site, Probe::Usable(block.extent));
        if block.sound && block.kind == MemoryKind::Host {
            cpu_reaches(run, site, block);
        }
    }
}

/// Checks that a forked process has a block of its parent's. Without it, the block is never touched.
pub fn inherited(run: &mut Run<impl Executor>, site: Site, block: &mut Block) {
    if block.kind == MemoryKind::Host && run.world.scenario.turns_off(Tuning::UserptrForPagedMem) {
        let why = "HSA_USERPTR_FOR_PAGED_MEM=0 makes a pool's block a buffer of the driver's, \
            which no fork copies";
        run.not_checked(Check::Access, || why.into());
        block.sound = false;
        return;
    }
    block.sound = cpu_has(run, site, block.extent, Permission::ReadWrite);
}

/// Checks a block that the CPU has been given.
pub fn cpu_reaches(run: &mut Run<impl Executor>, site: Site, block: &mut Block) {
    if run.world.runs(Check::Access) {
        block.sound &= cpu_has(run, site, block.extent, Permission::ReadWrite);
    }
}

/// Checks that a call on a mapping has left no hole in its reservation.
pub fn no_hole(run: &mut Run<impl Executor>, site: Site, mapping: &Mapping) {
    let site = site.under(Circumstance::CpuAccess, mapping.maybe_seen_by_cpu);
    run.executor.probe(site, Probe::Reserved(mapping.extent));
}

/// Checks that the CPU has no access to a new reservation. If it has, that is one finding, and
/// not one more for each mapping that is later made there.
pub fn only_addresses(run: &mut Run<impl Executor>, site: Site, range: Extent) {
    if !run.state().backed_reservations && !cpu_has(run, site, range, Permission::None) {
        run.state().backed_reservations = true;
    }
}

/// Whether a mapping lies in a registered reservation. Any other is ordinary memory to the CPU.
fn is_registered(run: &mut Run<impl Executor>, mapping: &Mapping) -> bool {
    let within = run.state().reservation_at(mapping.extent.address);
    within.is_none_or(|within| within.registered)
}

/// Whether what the CPU can do at a mapping is down to the mapping, and not its reservation.
fn shows_to_cpu(run: &mut Run<impl Executor>, mapping: &Mapping) -> bool {
    mapping.seen_by_cpu || (is_registered(run, mapping) && !run.state().backed_reservations)
}

/// Checks that the CPU has no access to a mapping that is gone.
pub fn closed(run: &mut Run<impl Executor>, site: Site, mapping: &Mapping) {
    if run.world.runs(Check::Access) && is_registered(run, mapping) && shows_to_cpu(run, mapping) {
        cpu_has(run, site, mapping.extent, Permission::None);
    }
}

/// Checks every agent's permission on a mapping after the call at `site`, which named `listed`.
/// The model loses track of an agent for which the runtime differs, and never uses it again.
pub fn permissions(
    run: &mut Run<impl Executor>,
    site: Site,
    mapping: &mut Mapping,
    listed: &[AgentId],
) {
    let (world, extent) = (run.world, mapping.extent);
    if !world.inspects() {
        return;
    }
    let unlisted = |agent| site.call == Call::SetAccess && !listed.contains(&agent);
    for &gpu in &world.demand.gpus {
        let mut agrees = |address, permission| {
            let site = Site::at(Call::GetAccess, MemoryKind::Vmem, address);
            let site = site.under(Circumstance::Unlisted, unlisted(gpu));
            run.executor
                .probe(site, Probe::GpuAccess(address, gpu, permission))
        };
        mapping.access[gpu]
            .take_if(|&mut may| !(agrees(extent.address, may) && agrees(extent.end() - 1, may)));
    }
    if !shows_to_cpu(run, mapping) {
        return;
    }
    // All CPUs share the process's one mapping, so their permissions must agree to be known.
    let (access, cpus) = (&mut mapping.access, || {
        world.machine.agents_of(AgentKind::Cpu)
    });
    let mut given =
        cpus().filter(|cpu| access[*cpu] != Some(Permission::None) || listed.contains(cpu));
    let first = given.next().unwrap_or(world.host.agent);
    let agreed = access[first].filter(|_| given.all(|cpu| access[cpu] == access[first]));
    let site = site.under(Circumstance::Unlisted, unlisted(first));
    if !agreed.is_some_and(|permission| cpu_has(run, site, extent, permission)) {
        cpus().for_each(|cpu| access[cpu] = None);
    }
}

/// Checks that `get_access` knows nothing of the bytes on either side of a mapping.
pub fn edges(run: &mut Run<impl Executor>, mapping: &Mapping) {
    let gpu = run.world.machine.gpu_of(mapping.backing.memory);
    let (before, past) = (mapping.extent.address - 1, mapping.extent.end());
    unmapped(
        run,
        past,
        gpu,
        Flaw::PastEnd,
        "the first byte past a mapping",
    );
    unmapped(
        run,
        before,
        gpu,
        Flaw::BeforeStart,
        "the last byte before a mapping",
    );
}

/// Checks that a reservation has no hole. Another thread's `unmap` may make one, and answers for it.
pub fn whole(run: &mut Run<impl Executor>, site: Site, range: Extent) {
    if run.may_check(Check::Access, "holes in a reservation") {
        run.executor.probe(site, Probe::Reserved(range));
    }
}

/// Checks that `get_access` refuses an address, unless another mapping lies there.
pub fn unmapped(
    run: &mut Run<impl Executor>,
    address: u64,
    gpu: Option<AgentId>,
    flaw: Flaw,
    what: &'static str,
) {
    if let Some(gpu) = gpu
        && run.world.runs(Check::Query)
        && run.may_check(Check::Query, what)
        && !run.state().mapped.holds(address)
    {
        let site = Site::at(Call::GetAccess, MemoryKind::Vmem, address);
        run.executor
            .probe(site, Probe::Unmapped(address, gpu, flaw, what));
    }
}
