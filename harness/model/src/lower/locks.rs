//! `lock` and `unlock`.

use std::ops::Range;

use hsa_stress_scenario::{AgentKind, Call, Check, Kind, Status};

use super::calls;
use super::sizes::{out_of_bounds, part_of};
use crate::action::Value::Address;
use crate::action::{Executor, Probe, Site};
use crate::allowance::Cost;
use crate::checks::content::{self, Purpose};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::object::{Block, Extent, Lock, Object};
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};
use crate::{Flow, PAGE_BYTES};

/// The header asks for ordinary pages. libhsakmt took a pool's block too until 6.2.4, and has
/// refused it on purpose since.
const LOCK_OF_POOL_MEMORY: &[Status] = &[Status::SUCCESS, Status::ERROR];

/// What a lock may cost: it splits the mapping, and gets an address range for the GPUs to use.
fn lock_cost(part: &Range<u64>) -> Cost {
    Cost::addresses(part.end - part.start).plus(Cost::SPLIT)
}

pub fn lock_all(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) -> Flow {
    if groups
        .live(step.operands[0])
        .any(|object| object.memory_kind().is_on_gpu())
    {
        return Err(run.invalid("only host memory can be locked"));
    }
    super::each_block(run, groups, step, lock);
    if step.window != Default::default() && run.world.runs(Check::Content) {
        groups
            .live(step.operands[0])
            .for_each(|object| verify_latest(run, object));
    }
    Ok(())
}

/// Notes a coming lock whose address is locked with another size. A control may leave that one out.
pub(super) fn admits(run: &mut Run<impl Executor>, block: &Block, part: &Range<u64>) -> bool {
    let is_other_size = |it: &Lock| it.part.start == part.start && it.part != *part;
    !block.extras().locks.iter().any(is_other_size) || run.admits(Circumstance::TwoLockSizes)
}

fn lock(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let part = part_of(run, step.window, block.extent.bytes, Some(block.memory()));
    let broken_rule = out_of_bounds(&part, block.extent.bytes);
    let context = match (block.kind, step.context.expect) {
        _ if broken_rule.is_some_and(|rule| run.is_mistake(&step.context, rule)) => return,
        (MemoryKind::Host, None) => step.context.expecting(LOCK_OF_POOL_MEMORY),
        _ => step.context,
    };
    if !admits(run, block, &part) {
        return;
    }
    let (call, values) = calls::lock(step, block.extent.part(&part));
    if let Ok(alias) = run.make(&context, &site(call, block, &part), &values) {
        let gpus = match step.agents.is_empty() {
            true => run.world.machine.agents_of(AgentKind::Gpu).collect(),
            false => run.world.only_gpus(&step.agents),
        };
        run.charge(lock_cost(&part));
        forget_gpus(block);
        let lock = Lock { part, alias, gpus };
        run.state().aliases.extend(own_pages(block, &lock));
        block.extras_mut().locks.push(lock);
        if broken_rule.is_some() {
            // It pins pages that are not the block's, and that may go at any time.
            unlock(run, &Context::teardown(context.line), block);
        }
    }
}

/// The pages at which GPUs see a lock, unless they see it at the block's own address.
fn own_pages(block: &Block, lock: &Lock) -> Option<Extent> {
    let locked = block.extent.part(&lock.part);
    let end = lock.alias.saturating_add(locked.bytes);
    (lock.alias != locked.address).then(|| Extent::from(lock.alias / PAGE_BYTES * PAGE_BYTES..end))
}

fn site(call: Call, block: &Block, part: &Range<u64>) -> Site {
    let site = Site::on(call, block.kind, block.extent.part(part));
    site.under(Circumstance::Part, *part != (0..block.extent.bytes))
}

/// Checks that a GPU finds the right bytes at the address that a block's latest lock gave.
fn verify_latest(run: &mut Run<impl Executor>, object: &Object) {
    if let Object::Block(block) = object
        && let Some(Lock { part, gpus, .. }) = block.extras().locks.last()
        && let Some(&gpu) = gpus.iter().find(|gpu| run.world.demand.gpus.contains(gpu))
        && let Some(surface) = content::surface_for(run, object, part, Some(gpu), Purpose::Read)
    {
        let (site, pattern) = (site(Call::Lock, block, part), object.stamp().pattern());
        for part in content::covered_parts(run, object, part) {
            let probe = Probe::Contents(surface, part, pattern, Flaw::WrongMemory);
            run.executor.probe(site, probe);
        }
    }
}

/// Locking and unlocking pool memory both remap it, so only the latest lock's GPUs are certain.
/// Locks of ordinary pages nest.
fn forget_gpus(block: &mut Block) {
    if block.kind == MemoryKind::Host {
        let extras = block.extras_mut();
        extras.locks.iter_mut().for_each(|lock| lock.gpus.clear());
        (extras.gpus, extras.maybe_others) = (Some(Vec::new()), true);
    }
}

pub fn unlock(run: &mut Run<impl Executor>, context: &Context, block: &mut Block) {
    let Some(lock) = block.extras_mut().locks.pop() else {
        if run.world.scenario.allows_undefined() {
            let site = Site::on(Call::Unlock, block.kind, block.extent);
            run.attempt(context, site, &[Address(block.extent.address)]);
            forget_gpus(block);
        }
        return;
    };
    let (mut context, site) = (*context, site(Call::Unlock, block, &lock.part));
    context.only_after = Some(lock.alias);
    if run.attempt(&context, site, &[Address(site.arguments[0])]) {
        run.refund(lock_cost(&lock.part));
        if let Some(pages) = own_pages(block, &lock) {
            run.state().forget_alias(pages);
        }
    }
    forget_gpus(block);
}

/// Ends each lock of ordinary pages, which outlive the runtime. Returns whether there was one.
pub fn unlock_all_pages(run: &mut Run<impl Executor>, groups: &mut Groups) -> bool {
    let mut had_locks = false;
    let of_pages = groups
        .0
        .iter_mut()
        .filter(|it| it.kind() == Some(Kind::Pages));
    for group in of_pages {
        let context = Context::teardown(group.line);
        for object in group.members.to_mut() {
            if let Object::Block(pages) = object {
                while !pages.extras().locks.is_empty() {
                    had_locks = true;
                    unlock(run, &context, pages);
                }
                // What the driver knows of them after a restart is not defined.
                (pages.extras_mut().gpus, pages.extras_mut().maybe_others) = (None, true);
            }
        }
    }
    had_locks
}
