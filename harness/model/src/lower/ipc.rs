//! Sharing by IPC handle: `ipc-create` and `ipc-attach`.

use std::sync::Arc;

use hsa_stress_scenario::op::IpcAttach;
use hsa_stress_scenario::{AgentKind, Call, Check, Kind, Status, Via, Window};

use super::calls;
use super::sharing::{self, derive, derive_from_blocks};
use super::sizes::{bytes_of, part_of};
use crate::action::Value::Address;
use crate::action::{Action, Executor, Probe, Site, Surface};
use crate::allowance::Cost;
use crate::checks::content::{self, Purpose};
use crate::checks::{query, results};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::machine::AgentId;
use crate::object::{Block, Extent, Import, IpcHandle, Object};
use crate::pattern::Stamp;
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};

pub fn create(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) {
    // No call ends a handle, so those of a loop's earlier round go when the next is made.
    let group = &mut groups.0[step.makes];
    if !group.members.iter().any(is_valid_handle) {
        group.live = 0;
    }
    derive_from_blocks(groups, step, |block| {
        let handle = create_one(run, &step.context, step.window, block)?;
        Some(Object::IpcHandle(Box::new(handle)))
    });
}

fn is_valid_handle(object: &Object) -> bool {
    matches!(object, Object::IpcHandle(handle) if handle.is_valid())
}

/// Makes an IPC handle of any range, and returns it.
pub fn request(
    run: &mut Run<impl Executor>,
    context: &Context,
    site: Site,
    cost: Cost,
) -> Option<[u64; 4]> {
    let is_fragment = site.memory == Some(MemoryKind::VramFragment);
    if run.world.avoids_ipc() || (is_fragment && run.omits(Circumstance::IpcFragment)) {
        run.state().call_failed = true;
        return None;
    }
    let (_, values) = calls::ipc_create(Extent::new(site.arguments[0], site.bytes));
    let reply = match is_fragment {
        true => as_fragment_exporter(run, |run| run.call(context, &site, &values)),
        false => run.call(context, &site, &values),
    };
    let [first, _] = reply.ok()?;
    run.state().bound(Circumstance::IpcExport, cost);
    if is_fragment {
        run.state().bound(Circumstance::IpcFragment, cost);
        let address = site.arguments[0];
        if *run.state().first_exported_fragment.get_or_insert(address) != address {
            run.note(Circumstance::ExportedNeighbour);
        }
    }
    Some(run.executor.ipc_handle(first))
}

/// Makes the call that exports a fragment, and notes whether another thread is in such a call.
fn as_fragment_exporter<E: Executor, T>(
    run: &mut Run<E>,
    call: impl FnOnce(&mut Run<E>) -> T,
) -> T {
    let mut state = run.state();
    state.fragment_exporters += 1;
    let has_company = state.fragment_exporters > 1;
    drop(state);
    // Another thread may meet what the call does before it has returned.
    if has_company {
        run.note(Circumstance::RacingExports);
    }
    let reply = call(run);
    run.state().fragment_exporters -= 1;
    reply
}

fn create_one(
    run: &mut Run<impl Executor>,
    context: &Context,
    window: Window,
    block: &mut Block,
) -> Option<IpcHandle> {
    let part = part_of(run, window, block.extent.bytes, Some(block.memory()));
    let range = block.extent.part(&part);
    let is_part = range != block.extent;
    if is_part && run.is_mistake(context, "an IPC handle must be of a whole block") {
        return None;
    }
    let site = Site::on(Call::IpcCreate, block.kind, range);
    let site = match is_part {
        true => site.under(Circumstance::Part, true),
        false => site.under(
            Circumstance::OddSize,
            block.kind != MemoryKind::VramFragment
                && !range.bytes.is_multiple_of(crate::PAGE_BYTES),
        ),
    };
    let of_host = (!block.kind.is_on_gpu()).then_some("only a GPU's memory can have an IPC handle");
    if of_host.is_some() && !run.admits(Circumstance::WrongObject) {
        return None;
    }
    let cost = Cost::buffer(run.world.machine.gpu_of(block.memory()), block.extent.bytes);
    let words = request(run, &context.breaking(of_host), site, cost).filter(|_| !is_part)?;
    let backing = sharing::share(run, block);
    Some(IpcHandle {
        words,
        kind: block.kind,
        physical: Arc::clone(&backing.physical),
        exporter: Arc::downgrade(&backing),
        is_inherited: false,
    })
}

pub fn attach(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned, keys: &IpcAttach) {
    let used = step.operands[0];
    if run.omits(Circumstance::AfterImport) {
    } else if groups.0[used.group].kind() != Some(Kind::IpcHandle) {
        // A GPU's block is due a handle, so the error that its step expects may be the attach's.
        let or_success = [step.context.expect.unwrap_or_default(), &[Status::SUCCESS]].concat();
        derive_from_blocks(groups, step, |block| {
            let context = match block.kind.is_on_gpu() && !step.context.may_succeed() {
                true => step.context.expecting(&or_success),
                false => step.context,
            };
            let handle = create_one(run, &context, Window::default(), block);
            attach_one(run, step, keys, &handle.filter(|_| context.may_succeed())?)
        });
    } else {
        // As with any object, one that is gone is passed only if no other is picked.
        let is_stale = !groups.live(used).any(is_valid_handle);
        derive(run, groups, step, |run, step, object| match object {
            Object::IpcHandle(handle) if is_stale || handle.is_valid() => {
                attach_one(run, step, keys, handle)
            }
            _ => None,
        });
    }
}

/// The agents that the call is given, and the GPUs that can then reach the memory.
fn agents(
    run: &Run<impl Executor>,
    step: &Planned,
    keys: &IpcAttach,
    handle: &IpcHandle,
) -> [Vec<AgentId>; 2] {
    let (machine, memory) = (run.world.machine, handle.physical.memory);
    let listed = match keys.agents {
        Some(_) => step.agents.clone(),
        None => Vec::from_iter(machine.gpu_of(memory)),
    };
    let mut gpus = run.world.only_gpus(&listed);
    if listed.is_empty() {
        let used = machine
            .agents_of(AgentKind::Gpu)
            .filter(|gpu| run.world.demand.gpus.contains(gpu));
        gpus.extend(used.filter(|&gpu| machine.can_reach(gpu, memory)));
    }
    [listed, gpus]
}

fn attach_one(
    run: &mut Run<impl Executor>,
    step: &Planned,
    keys: &IpcAttach,
    handle: &IpcHandle,
) -> Option<Object> {
    let (context, physical, buffer) = (&step.context, &handle.physical, handle.buffer());
    let bytes = keys.size.map_or(physical.bytes, |size| {
        bytes_of(run, size, Some(physical.memory))
    });
    let broken_rule = match buffer {
        None => Some("the memory of this IPC handle has been freed"),
        _ => (bytes != physical.bytes).then_some("`size` must be the whole block's"),
    };
    if broken_rule
        .is_some_and(|rule| run.is_mistake(context, rule) || !run.admits(Circumstance::WrongObject))
    {
        buffer.into_iter().for_each(|it| run.drop_backing(it));
        return None;
    }
    let [listed, gpus] = agents(run, step, keys, handle);
    let (call, values) = calls::ipc_attach(&handle.words, bytes, &listed);
    let site = Site::new(call, handle.kind, [0, bytes], bytes);
    let site = if physical.state().is_freed {
        site.under(Circumstance::FreedExport, true)
    } else if bytes != physical.bytes {
        site.under(Circumstance::WrongLength, true)
    } else {
        site.under(Circumstance::TwoGib, i32::try_from(bytes).is_err())
    };
    let (address, buffer) = match (run.make(context, &site, &values), buffer) {
        (Ok(address), Some(buffer)) if broken_rule.is_none() => (address, buffer),
        (reply, buffer) => {
            if let Ok(address) = reply {
                give_back_at_once(run, site, handle, address, gpus);
            } else {
                let cost = Cost::buffer(run.world.machine.gpu_of(physical.memory), physical.bytes);
                run.state().bound(Circumstance::RefusedAttach, cost);
            }
            buffer.into_iter().for_each(|it| run.drop_backing(it));
            return None;
        }
    };
    let backing = sharing::charge_import(run, buffer);
    let mut block = sharing::view(run, address, backing, Import::Ipc(address));
    let extras = block.extras_mut();
    (extras.gpus, extras.maybe_others) = (Some(gpus), listed.is_empty());
    results::aligned(run, &site, address, crate::PAGE_BYTES);
    query::block(run, &mut block);
    let mut view = Object::Block(block);
    if let Some(surface) = content::surface(run, &view, None, Purpose::Read) {
        let is_reusable = physical.state().freed_fragment;
        let site = site.under(Circumstance::FreedFragment, is_reusable);
        // Other memory would spoil every later check, and a write to it would harm its owner.
        if !shows(run, site, surface, view.stamp())
            && let Object::Block(block) = &mut view
        {
            sharing::forget_view(run, block);
            detach_at_once(run, address);
            run.state().call_failed = true;
            return None;
        }
    }
    if view.stamp().bytes() == 0 {
        content::refresh(run, &mut view);
    }
    Some(view)
}

/// Checks that what the call at `site` attached holds what was last written to the exported block.
fn shows(run: &mut Run<impl Executor>, site: Site, surface: Surface, stamp: Stamp) -> bool {
    // An earlier check's result must not be taken for this one's.
    run.perform(Action::Flush);
    let mut agrees = true;
    for part in stamp.windows(surface.extent.bytes) {
        let probe = Probe::Contents(surface, part, stamp.pattern(), Flaw::WrongMemory);
        agrees &= run.executor.probe(site, probe);
    }
    run.perform(Action::Flush) && agrees
}

/// Detaches what a stale handle or a wrong length has attached. A handle names one object, so that
/// must be the memory which it was made of, and not whatever has taken its place.
fn give_back_at_once(
    run: &mut Run<impl Executor>,
    site: Site,
    handle: &IpcHandle,
    address: u64,
    gpus: Vec<AgentId>,
) {
    // Only its first page is sure to be there.
    let extent = Extent::new(address, handle.physical.bytes.min(crate::PAGE_BYTES));
    let mut block = Block::new(
        extent,
        handle.physical.memory,
        Via::Pool,
        MemoryKind::Shared,
    );
    block.extras_mut().gpus = Some(gpus);
    let surface = content::surface(run, &Object::Block(block), None, Purpose::Read);
    if let Some(surface) = surface.filter(|_| run.world.runs(Check::Content)) {
        let stamp = handle.physical.state().stamp;
        shows(run, site, surface, stamp);
    }
    detach_at_once(run, address);
}

/// Ends an attachment that no later step is to use.
fn detach_at_once(run: &mut Run<impl Executor>, address: u64) {
    run.note(Circumstance::AfterImport);
    let site = Site::at(Call::IpcDetach, MemoryKind::Shared, address);
    let _ = run.executor.call(None, &site, &[Address(address)]);
}
