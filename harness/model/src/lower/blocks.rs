//! Operations that change or ask about a live block: access, user data, callbacks and hints.

use hsa_stress_scenario::{Call, Op};

use super::calls;
use crate::action::Value::{Handle, Literal, Pool, Scratch};
use crate::action::{Executor, Probe, Site, Value};
use crate::checks::gone::{self, Gone};
use crate::checks::{access, content, query};
use crate::groups::Groups;
use crate::object::{Block, Object};
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};

pub fn allow_access(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let site = Site::on(Call::AllowAccess, block.kind, block.extent);
    let (agents, owner) = (&step.agents, run.world.machine.gpu_of(block.memory()));
    let mut gpus = Vec::from_iter(owner);
    let (_, values) = calls::allow_access(agents, block.extent.address);
    if run.attempt(&step.context, site, &values) {
        let named = run.world.only_gpus(agents);
        gpus.extend(named.iter().filter(|&&gpu| Some(gpu) != owner));
        // Behind a small BAR, the call may accept a CPU that can never reach the block.
        let mut cpus = agents.iter().filter(|agent| !named.contains(agent));
        if cpus.any(|&cpu| run.world.machine.can_reach(cpu, block.memory())) {
            access::cpu_reaches(run, site, block);
        }
    } else if step.context.may_succeed() {
        // It may have got part of the way.
        block.extras_mut().maybe_others = true;
    } else {
        return;
    }
    // A lock of pool memory is the same mapping, which this call has just replaced.
    for lock in &mut block.extras_mut().locks {
        lock.gpus.retain(|gpu| gpus.contains(gpu));
    }
    block.extras_mut().gpus = Some(gpus);
}

pub fn set_userdata(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let data = run.identity();
    let (call, values) = calls::set_userdata(block.extent.address, data);
    if run.attempt(
        &step.context,
        Site::on(call, block.kind, block.extent),
        &values,
    ) {
        block.extras_mut().userdata = data;
    }
}

/// `watch` and `unwatch`. A block has at most one deallocation callback.
pub fn set_callback(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let wanted = matches!(step.step.op, Op::Watch(_));
    let (token, registered) = block.extras().callback.unwrap_or((run.identity(), false));
    if registered == wanted && step.context.may_succeed() {
        return;
    }
    let (call, values) = match wanted {
        true => calls::watch(block.extent.address, token),
        false => calls::unwatch(block.extent.address),
    };
    if run.attempt(
        &step.context,
        Site::on(call, block.kind, block.extent),
        &values,
    ) {
        block.extras_mut().callback = Some((token, wanted));
    }
}

/// `register`, `deregister` and `assign`, which must leave the content alone.
pub fn hint(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned, call: Call) {
    for object in groups.live(step.operands[0]) {
        let extent = object.extent();
        let (_, values) = match step.agents[..] {
            [agent] => calls::assign(extent.address, agent),
            _ => calls::on_range(call, extent, &[]),
        };
        run.attempt(
            &step.context,
            Site::on(call, object.memory_kind(), extent),
            &values,
        );
        content::verify(run, object, None);
    }
}

/// `query` with no name. One attribute stands for all, as the call that the step is judged by.
pub fn query_machine(run: &mut Run<impl Executor>, step: &Planned) {
    const SIZE: Value = Literal("HSA_AMD_MEMORY_POOL_INFO_SIZE", 2);
    let (site, pool) = (Site::bare(Call::PoolInfo), Pool(run.world.host.memory));
    if run.attempt(&step.context, site, &[pool, SIZE, Scratch(0)]) {
        run.executor.probe(site, Probe::Attributes);
    }
}

pub fn query_objects(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned) {
    for object in groups.live_or_stale(step.operands[0]) {
        let (extent, kind) = (object.extent(), object.memory_kind());
        let site = |call| Site::on(call, kind, extent);
        match object {
            Object::Block(block) => {
                let (call, values) = calls::pointer_info(extent.address);
                run.attempt(&step.context, site(call), &values);
                query::block(run, &mut block.clone());
            }
            Object::Handle(handle) => {
                let values = [Handle(handle.value), Scratch(0), Scratch(0)];
                if run.attempt(&step.context, site(Call::HandleProperties), &values) {
                    query::handle(run, handle);
                }
            }
            Object::Mapping(mapping) => {
                access::permissions(run, site(Call::GetAccess), &mut mapping.clone(), &[]);
                access::edges(run, mapping);
                query::mapping(run, mapping);
            }
            Object::Reservation(_) => {
                access::whole(run, site(Call::Reserve), extent);
                query::reservation(run, extent);
                let gpu = run.world.demand.gpus.first().copied();
                let what = "an address that is only reserved";
                access::unmapped(run, extent.end() - 1, gpu, Flaw::StillLive, what);
            }
            Object::Tombstone(freed) if !matches!(kind, MemoryKind::Vmem | MemoryKind::Shared) => {
                gone::check(run, Gone::Block(*freed))
            }
            Object::Descriptor(_) | Object::IpcHandle(_) | Object::Tombstone(..) => {}
        }
    }
}
