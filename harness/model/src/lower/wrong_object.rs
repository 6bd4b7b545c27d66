//! Calls on an object that is gone, or of a kind that the call is not meant for.
//!
//! Whatever such a call makes is given back at once. It must leave its object, and every other, as
//! it was.

use std::collections::BTreeSet;

use hsa_stress_scenario::op::{FreeVia, How, ImportVia};
use hsa_stress_scenario::{Call, Check, Kind, Offset, Op, Role};

use super::calls::{self, Request};
use super::sizes::{bytes_of, part_of};
use super::{grants, ipc, sharing, svm};
use crate::action::Value::{Address, Descriptor, Handle, Signal};
use crate::action::{Action, Executor, Probe, Site};
use crate::allowance::{Cost, VRAM_BLOCK_BYTES};
use crate::checks::content::{self, Purpose};
use crate::checks::{gone, harm};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::object::{Extent, Object};
use crate::pattern::Cover;
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::MemoryKind;
use crate::world::Uses;

/// Whether a step passes such objects. One with no `expect` passes over those that are gone.
#[inline(never)]
pub fn is_meant(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned) -> bool {
    let (op, context) = (&step.step.op, &step.context);
    let (row, allows_undefined) = (op.row(), run.world.scenario.allows_undefined());
    // A list that allows success may only be there for objects that an earlier step leaves in doubt.
    let is_deliberate = match context.expect {
        None => matches!(op, Op::Free(_)),
        Some(_) if context.expects_any || !context.may_succeed() => true,
        Some(_) => !step.has_unsure_operand && run.state().all_succeeded(),
    };
    let mut operands = row.operands.iter().flatten().zip(step.operands);
    !row.has_no_status
        && operands.any(|(operand, used)| {
            let Some(first) = groups.live_or_stale(used).next() else {
                return false;
            };
            let (kind, is_meant) = (first.kind(), operand.kinds.contains(&first.kind()));
            match op {
                Op::Fault(_) => false,
                // It takes any memory, and its result can be checked as usual.
                Op::Fill(_) if matches!(first, Object::Block(_) | Object::Mapping(_)) => false,
                _ if !is_meant => true,
                Op::Lock(_) if first.is_live() => {
                    context.expect.is_some() && first.memory_kind().is_on_gpu()
                }
                Op::Free(keys) if kind == Kind::View => match first.is_live() {
                    true => keys.via.is_some_and(|via| via != usual_free(first)),
                    false => is_deliberate && context.expect.is_some(),
                },
                Op::Free(_) if kind == Kind::Pages => false,
                _ if first.is_live()
                    || operand.role == Role::Queries
                    || kind == Kind::IpcHandle =>
                {
                    false
                }
                _ => is_deliberate && (allows_undefined || !row.trusts_operands),
            }
        })
}

fn usual_free(object: &Object) -> FreeVia {
    match object.kind() {
        Kind::View if object.is_attached() => FreeVia::Ipc,
        Kind::View => FreeVia::Interop,
        _ => FreeVia::Pool,
    }
}

/// Makes a step's call on each of its objects.
#[inline(never)]
pub fn call(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) {
    let rule = "the call is not meant for this object";
    let is_double_free =
        matches!(step.step.op, Op::Free(_)) && run.world.scenario.allows_undefined();
    if (!is_double_free && run.is_mistake(&step.context, rule))
        || !run.admits(Circumstance::WrongObject)
    {
        return;
    }
    let [used, second] = step.operands;
    let has_second = step.step.op.row().operands[1].is_some();
    let other = groups
        .live_or_stale(second)
        .next()
        .filter(|_| has_second)
        .cloned();
    let is_gone = groups.live(used).next().is_none();
    let mut granted_ends = BTreeSet::new();
    for index in used.part.indices(groups.0[used.group].members.len()) {
        let mut object = groups.0[used.group].members[index].clone();
        if object.is_live() == is_gone || (has_second && other.is_none()) {
            continue;
        } else if [&object]
            .into_iter()
            .chain(&other)
            .any(|it| may_name_another(run, step, it))
        {
            run.left_out(Check::Status, "its argument may name another, live object");
            continue;
        }
        let Some((site, has_worked)) = call_one(run, step, &object, other.as_ref()) else {
            continue;
        };
        let is_detached = has_worked && step.step.op.destroys() && site.call != Call::Release;
        if has_worked && site.call == Call::AllowAccess && object.kind() == Kind::Mapping {
            granted_ends.insert(object.extent().end());
        }
        let group = &mut groups.0[used.group];
        match &mut object {
            // The two calls that end an import are all but the same, so one may stand for the other.
            Object::Block(view) if view.kind == MemoryKind::Shared && is_detached => {
                let original = group.members.to_mut()[index].take();
                drop(original);
                group.live -= 1;
                sharing::forget_view(run, view);
                continue;
            }
            Object::Tombstone(_) => continue,
            _ if has_worked && !step.agents.is_empty() && site.call != Call::Lock => {
                grants::lose_track(run, &mut object, &step.agents)
            }
            _ => {}
        }
        harm::to_operand(run, site, &mut object);
        group.members.to_mut()[index] = object;
    }
    drop(other);
    grants::lose_track_after(run, groups, granted_ends, &step.agents);
    if let Op::Copy(_) = step.step.op {
        restamp(run, groups, step);
    }
    if let Some(site) = run.site {
        harm::to_others(run, groups, site);
    }
}

/// Gives the destinations of a copy a pattern again.
fn restamp(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) {
    for object in groups.live_mut(step.operands[1]) {
        if let Some(surface) = content::surface(run, object, None, Purpose::Write) {
            content::stamp(run, object, surface, Cover::Sampled);
        }
    }
}

/// Whether an object's value may also be that of a live one which the call is meant for.
fn may_name_another(run: &mut Run<impl Executor>, step: &Planned, object: &Object) -> bool {
    let (old, op, kind) = (object.extent(), &step.step.op, object.kind());
    let is_followed = run.is_alone() && run.world.keeps_ledger() && !run.world.is_forked;
    // A call that takes a descriptor sees only the low half of an address.
    let is_open = (kind.is_descriptor() || matches!(op, Op::Close(_) | Op::Import(_)))
        && run.executor.is_open(old.address);
    // The runtime's own buffers take freed addresses too. A fragment's cached block holds its address.
    let is_reused = match object {
        Object::Tombstone(freed) if freed.memory == MemoryKind::VramFragment => {
            gone::may_be_runtimes(run, freed)
        }
        _ => !object.is_live() && run.executor.is_held(old.address),
    };
    let is_alone = run.is_alone();
    let mut state = run.state();
    let is_mapped = state.mapped.overlapping(old.range()).is_some();
    let is_taken = state.ledger.overlapping(old.range()).is_some() || state.is_aliased(old);
    match kind {
        _ if is_open && !kind.is_descriptor() => true,
        // Some releases make it of the exporter's address.
        Kind::IpcHandle => is_taken || !is_followed,
        Kind::Reservation if object.is_live() => {
            !matches!(op, Op::Map(_)) && (is_mapped || !is_alone)
        }
        // The first mapping of a reservation has that one's address, and a grant runs on into the next.
        Kind::Mapping if object.is_live() => {
            matches!(op, Op::Map(_) | Op::AllowAccess(_)) && !is_alone
        }
        _ if object.is_live() => false,
        _ if !is_alone => true,
        Kind::HandleDescriptor | Kind::BlockDescriptor => is_open,
        Kind::Handle if matches!(op, Op::Release(_)) => {
            state.use_handle(old.address, |_| ()).references > 0
        }
        Kind::Handle => state.use_handle(old.address, |_| ()) != Uses::default(),
        Kind::Mapping => {
            let is_reserved = state.reservation_at(old.address).is_some();
            is_mapped
                || if is_reserved {
                    matches!(op, Op::Unreserve(_) | Op::Map(_))
                } else {
                    is_taken || is_reused
                }
        }
        Kind::Block | Kind::Pages | Kind::View | Kind::Reservation => {
            is_taken || is_reused || !is_followed
        }
    }
}

/// Makes the call, and undoes it. Returns it, and whether it worked.
fn call_one(
    run: &mut Run<impl Executor>,
    step: &Planned,
    object: &Object,
    other: Option<&Object>,
) -> Option<(Site, bool)> {
    let (whole, context) = (object.extent(), &step.context);
    let part = part_of(run, step.window, whole.bytes, object.memory());
    let (mut range, at) = (whole.part(&part), whole.part(&part).address);
    let gpus = Vec::from_iter(run.world.demand.gpus.first().copied());
    let (granted, attributes, handle);
    let (call, values): Request = match &step.step.op {
        Op::Free(keys) => (
            calls::free(keys.via.unwrap_or(usual_free(object))),
            vec![Address(at)],
        ),
        Op::Unlock(_) => (Call::Unlock, vec![Address(at)]),
        Op::Release(_) => (Call::Release, vec![Handle(at)]),
        Op::Close(_) => (Call::CloseDmabuf, vec![Descriptor(at)]),
        Op::Unreserve(_) => calls::on_range(Call::Unreserve, range, &[]),
        Op::Unmap(_) => calls::on_range(Call::Unmap, range, &[]),
        Op::Register(_) => calls::on_range(Call::Register, range, &[]),
        Op::Deregister(_) => calls::on_range(Call::Deregister, range, &[]),
        Op::Assign(_) => calls::assign(at, step.agents[0]),
        Op::Lock(_) => calls::lock(step, range),
        Op::AllowAccess(_) => calls::allow_access(&step.agents, at),
        Op::Query(_) => calls::pointer_info(at),
        Op::SetUserdata(_) => calls::set_userdata(at, 0),
        Op::Watch(_) => calls::watch(at, run.identity()),
        Op::Unwatch(_) => calls::unwatch(at),
        Op::Fill(keys) => calls::fill(range, keys.value),
        Op::Retain(_) => calls::retain(at),
        Op::Export(keys)
            if object.kind() == Kind::Handle && range == whole && keys.flags.is_none() =>
        {
            calls::export_handle(at)
        }
        Op::Export(keys) => calls::export_block(range, part.start, keys),
        Op::Import(keys) => match (keys.via, object.kind()) {
            (Some(ImportVia::Vmem), _) | (None, Kind::HandleDescriptor) => calls::import_handle(at),
            _ if run.omits(Circumstance::AfterImport) => return None,
            _ => calls::interop_map(at, &gpus, 0),
        },
        Op::SetAccess(keys) => {
            granted = grants::of(step, keys);
            calls::set_access(range, &granted)
        }
        Op::SvmSet(keys) => {
            attributes = svm::attributes(run.world, step, keys);
            calls::svm_set(range, &attributes)
        }
        Op::Prefetch(_) => {
            svm::charge_prefetch(run, step.agents[0], range.bytes);
            calls::prefetch(range, step.agents[0])
        }
        Op::Map(keys) => {
            let mut measure = |size| bytes_of(run, size, object.memory());
            let offset = match keys.offset {
                Some(Offset::At(offset)) => measure(offset),
                _ => 0,
            };
            let bytes = keys.size.map_or(whole.bytes, measure);
            range = other?
                .extent()
                .part(&(offset..offset.saturating_add(bytes)));
            calls::map(range, whole.address)
        }
        Op::Copy(keys) => {
            let (to, by) = (other?.extent(), *gpus.first()?);
            let bytes = range.bytes.min(to.bytes.saturating_sub(part.start));
            range = to.part(&(part.start..part.start + bytes));
            let ends = [(range.address, by), (at, by)];
            match keys.how.unwrap_or_default() {
                How::Sync => calls::sync_copy(ends, bytes),
                How::Async => calls::async_copy(ends, bytes, None, Signal),
            }
        }
        Op::IpcCreate(_) | Op::IpcAttach(_) => {
            let site = site_of(Call::IpcCreate, object, range);
            if site.under == Some(Circumstance::CachedBuffer)
                && !run.admits(Circumstance::ExportAfterFree)
            {
                return None;
            }
            let cost = Cost::buffer(gpus.first().copied(), whole.bytes);
            let made = ipc::request(run, context, site, cost);
            // A handle that was to be refused is already a finding.
            let attaches = matches!(step.step.op, Op::IpcAttach(_)) && context.may_succeed();
            handle = match made.filter(|_| attaches) {
                Some(handle) if !run.omits(Circumstance::AfterImport) => handle,
                _ => return Some((site, false)),
            };
            calls::ipc_attach(&handle, range.bytes, &gpus)
        }
        _ => return None,
    };
    if matches!(call, Call::InteropUnmap | Call::IpcDetach) && object.kind() != Kind::View {
        if !run.admits(Circumstance::WrongUnmap) {
            return None;
        }
        if matches!(object, Object::Handle(it) if it.backing.exporter.is_some()) {
            run.note(Circumstance::DetachedHandle);
        }
    }
    let site = site_of(call, object, range);
    let waits = values.contains(&Signal);
    if waits && !run.perform(Action::ResetSignal) {
        return None;
    }
    let reply = run.call(context, &site, &values);
    if let Ok([result, _]) = reply {
        if waits && range.bytes > 0 {
            run.executor.probe(site, Probe::Completion);
        }
        undo(run, site, range, result);
        run.site = Some(site);
    }
    Some((site, reply.is_ok()))
}

fn site_of(call: Call, object: &Object, range: Extent) -> Site {
    let kind = object.memory_kind();
    // An IPC handle is refused with any other length than the buffer's.
    let fits = call != Call::IpcCreate || range.bytes == VRAM_BLOCK_BYTES;
    let is_cached_buffer = !object.is_live() && kind == MemoryKind::VramFragment && fits;
    Site::on(call, kind, range)
        .under(Circumstance::WrongObject, true)
        .under(Circumstance::CachedBuffer, is_cached_buffer)
}

/// Gives back the `result` of the call at `site`, which has worked on `range`.
fn undo(run: &mut Run<impl Executor>, site: Site, range: Extent, result: u64) {
    let (call, values): Request = match site.call {
        Call::Lock | Call::LockToPool => {
            if site.memory == Some(MemoryKind::VramFragment) {
                run.note(Circumstance::LockedFragment);
            }
            (Call::Unlock, vec![Address(range.address)])
        }
        Call::Watch => calls::unwatch(range.address),
        Call::Map => calls::on_range(Call::Unmap, range, &[]),
        Call::Retain | Call::ImportHandle => (Call::Release, vec![Handle(result)]),
        Call::ExportHandle | Call::ExportDmabuf | Call::ExportDmabufV2 => {
            (Call::CloseDmabuf, vec![Descriptor(result)])
        }
        call @ (Call::InteropMap | Call::IpcAttach) => {
            run.note(Circumstance::AfterImport);
            (call.undone_by(), vec![Address(result)])
        }
        _ => return,
    };
    let first = match values[0] {
        Address(word) | Handle(word) | Descriptor(word) => word,
        _ => 0,
    };
    let undoing = Site {
        call,
        arguments: [first, range.bytes],
        ..site
    };
    let mut context = Context::teardown(run.position.line);
    context.only_after = Some(result).filter(|&result| result != 0);
    run.attempt(&context, undoing, &values);
}
