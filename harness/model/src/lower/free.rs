//! `free`, `release`, `unreserve`, `unmap` and `close`, and giving back what a scenario leaves.

use hsa_stress_scenario::op::{Free, FreeVia};
use hsa_stress_scenario::{Call, Check, Kind, Op, Order, Part, Size, Status, Via};
use rand::seq::SliceRandom;

use super::sizes::bytes_of;
use super::{locks, mapping, reserve, sharing};
use crate::action::Value::Address;
use crate::action::{Action, Executor, Probe, Report, Site};
use crate::allowance::Cost;
use crate::checks::gone::{self, Gone};
use crate::checks::{content, results};
use crate::circumstance::Circumstance;
use crate::groups::{Group, Groups};
use crate::object::{Block, Object, Tombstone, Vacated};
use crate::pattern::Cover;
use crate::plan::{Context, Planned};
use crate::run::{Run, status_of};
use crate::signature::MemoryKind;

/// How many objects are verified before they are given back. Few, so that damage which one free
/// does to a neighbour still shows.
const BATCH: usize = 8;

/// `free`, which may name the call.
#[inline(always)]
pub fn blocks(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned, keys: &Free) {
    if let Some(via @ (FreeVia::Pool | FreeVia::Region)) = keys.via {
        for object in groups.live_mut(step.operands[0]) {
            if let Object::Block(block) = object {
                block.via = if via == FreeVia::Pool {
                    Via::Pool
                } else {
                    Via::Region
                };
            }
        }
    }
    all(run, groups, step, keys.order, None);
}

/// Gives back a step's objects, passing `size` in place of a range's own.
#[inline(always)]
pub fn all(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    order: Option<Order>,
    size: Option<Size>,
) {
    let used = step.operands[0];
    let group = &mut groups.0[used.group];
    if used.part == Part::All && group.live > 0 && order.is_none() && size.is_none() {
        these(run, group, &step.context, 0..group.members.len(), None);
    } else {
        some(run, groups, step, order, size);
    }
}

#[inline(never)]
fn some(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    order: Option<Order>,
    size: Option<Size>,
) {
    let (used, context) = (step.operands[0], &step.context);
    let group = &mut groups.0[used.group];
    let indices = used.part.indices(group.members.len());
    let bytes = size.map(|size| bytes_of(run, size, None));
    let mut indices = Vec::from_iter(indices.map(|index| index as u32));
    match order.unwrap_or_default() {
        Order::Forward => {}
        Order::Reverse => indices.reverse(),
        Order::Random => indices.shuffle(&mut run.rng),
    }
    let indices = indices.iter().map(|&index| index as usize);
    match (&step.step.op, bytes) {
        (Op::Unmap(_), Some(bytes)) => {
            indices.for_each(|index| mapping::unmap_span(run, groups, step, index, bytes))
        }
        _ => these(run, group, context, indices, bytes),
    }
}

#[inline(never)]
fn these(
    run: &mut Run<impl Executor>,
    group: &mut Group,
    context: &Context,
    indices: impl Iterator<Item = usize> + Clone,
    bytes: Option<u64>,
) {
    let members = group.members.to_mut();
    let mut ahead = indices.clone();
    for (turn, index) in indices.enumerate() {
        if run.world.runs(Check::Content) && turn % BATCH == 0 {
            for index in ahead.by_ref().take(BATCH) {
                content::verify(run, &members[index], None);
            }
            run.perform(Action::Flush);
        }
        let member = &mut members[index];
        let tombstone = Tombstone {
            vacated: Vacated::In(run.world.epoch()),
            ..member.tombstone()
        };
        let is_gone = match member {
            Object::Tombstone(..) => continue,
            // A block is freed where it lies, since moving it costs as much as the rest of the step.
            Object::Block(block) => {
                free(run, context, block, tombstone);
                *member = Object::Tombstone(tombstone);
                true
            }
            _ => other(run, context, member, bytes),
        };
        group.live -= usize::from(is_gone);
    }
}

/// Gives back a live object that is no block. Returns whether it is gone.
#[inline(never)]
fn other(
    run: &mut Run<impl Executor>,
    context: &Context,
    member: &mut Object,
    bytes: Option<u64>,
) -> bool {
    let survivor = match member.take() {
        Object::Reservation(range) => reserve::unreserve(run, context, range, bytes),
        Object::Handle(handle) => reserve::release(run, context, handle),
        Object::Mapping(it) => mapping::unmap(run, context, it.extent, vec![*it]).pop(),
        Object::Descriptor(descriptor) => sharing::close(run, context, descriptor),
        Object::IpcHandle(_) => None,
        kept @ (Object::Block(_) | Object::Tombstone(..)) => Some(kept),
    };
    survivor.map(|object| *member = object).is_none()
}

/// Frees a block. A block whose free fails is given up, since ROCr has forgotten it by then.
#[inline(always)]
fn free(run: &mut Run<impl Executor>, context: &Context, block: &mut Block, tombstone: Tombstone) {
    let (world, extent, memory) = (run.world, block.extent, block.memory());
    if block.extras.is_some() {
        for _ in 0..block.extras().locks.len() {
            locks::unlock(run, &Context::teardown(context.line), block);
        }
        if let Some(import) = block.extras().import {
            return sharing::detach(run, context, block, import);
        }
        // Another thread may meet what the free does before it has returned.
        if block.kind == MemoryKind::VramFragment && block.extras().backing.is_some() {
            run.note(Circumstance::AfterSharedFragment);
        }
    }
    let call = match block.via {
        Via::Region => Call::RegionFree,
        Via::Pool | Via::System => Call::PoolFree,
    };
    let (site, is_fragment) = (
        Site::on(call, block.kind, extent).under(Circumstance::Forked, world.is_forked),
        block.kind == MemoryKind::VramFragment,
    );
    if block.listed {
        results::unlist(run, &site, extent.address);
    }
    if is_fragment {
        run.account(|allowance| allowance.refund_fragment(memory, extent));
    }
    let freed = if block.via == Via::System {
        run.perform(Action::UnmapPages(extent))
    } else {
        let status = status_of(&run.call(context, &site, &[Address(extent.address)]));
        run.executor
            .report(Report::Allocation(&site, None, extent.address, status));
        status == Status::SUCCESS
    };
    let cost = || Cost::buffer(world.machine.gpu_of(memory), extent.bytes);
    // A fragment has been refunded, and shared memory is when its last user goes.
    let is_refunded_elsewhere = is_fragment || block.extras().backing.is_some();
    match (freed, is_refunded_elsewhere) {
        (true, false) => run.account(|allowance| allowance.refund(cost())),
        // The runtime has said that it keeps the memory, so that is no second finding.
        (false, true) => run.charge(cost()),
        _ => {}
    }
    if freed && block.sound && block.via != Via::System {
        gone::check(run, Gone::Block(tombstone));
    }
    if block.extras.is_some() || block.cover != Cover::Nothing {
        retire(run, site, block);
    } else {
        world.budget.release(memory, extent.bytes);
    }
}

/// Settles what a freed block had besides its memory.
#[inline(never)]
fn retire(run: &mut Run<impl Executor>, site: Site, block: &mut Block) {
    let (stamp, memory) = (block.stamp(), block.memory());
    if let Some((token, registered)) = block.extras().callback {
        let address = registered.then_some(block.extent.address);
        run.executor.probe(site, Probe::Callback(token, address));
    }
    if let Some(backing) = block.extras.take().and_then(|extras| extras.backing) {
        // The rest of a fragment's buffer is still in use, so the runtime hands it out again.
        // Only the header of the IPC calls says that it must not.
        let mut state = backing.state();
        if block.kind == MemoryKind::VramFragment {
            state.forfeit |= state.exported;
            state.freed_fragment = true;
        }
        (state.aliases, state.is_freed) = (state.aliases - 1, true);
        drop(state);
        run.drop_backing(backing);
    } else {
        run.world.budget.release(memory, block.extent.bytes);
        run.world.budget.touch(memory, stamp.bytes(), 0);
    }
}

/// Gives back everything that is live, dependants first, with the usual checks.
pub fn everything(run: &mut Run<impl Executor>, groups: &mut Groups) {
    every(run, groups, |_| true);
}

/// The same for the groups that hold some objects.
pub fn every(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    is_meant: impl Fn(&Object) -> bool,
) {
    let live = groups.0.iter_mut().filter(|group| group.live > 0);
    let mut live = Vec::from_iter(live.filter(|group| group.members.iter().any(&is_meant)));
    live.sort_by_key(|group| group.kind().map(Kind::teardown_rank));
    let line = run.position.line;
    for group in live {
        let context = Context::teardown(group.line);
        run.enter(group.line);
        these(run, group, &context, 0..group.members.len(), None);
        run.checkpoint(&context, true, false);
    }
    run.enter(line);
}
