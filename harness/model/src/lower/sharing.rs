//! Objects made from others: `retain`, `export`, `import` and `ipc-attach`, and their ends.

use std::sync::Arc;

use hsa_stress_scenario::op::Export;
use hsa_stress_scenario::{Call, Check, ExportFlag, Via};

use super::free::is_stale;
use crate::action::Value::{Address, Agents, Bytes, Detail, IpcHandle, Number};
use crate::action::{
    ADDRESS_OUT, Claim, DESCRIPTOR_OUT, Executor, HANDLE_OUT, NULL, Site, Value, ZERO,
};
use crate::allowance::Cost;
use crate::checks::{content, query, results};
use crate::groups::Groups;
use crate::object::{Backing, Block, Descriptor, Extent, Handle, Import, Object};
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::MemoryKind::{Shared, Vmem};
use crate::signature::{Circumstance, Flaw};

/// Makes an object from each of a step's, which it leaves as they are.
pub fn derive<'r, E: Executor>(
    run: &mut Run<'r, E>,
    groups: &mut Groups,
    step: &Planned,
    make: impl Fn(&mut Run<'r, E>, &Context, &Object) -> Option<Object>,
) {
    let mut made = Vec::new();
    for object in groups.live_or_stale(step.operands[0]) {
        made.extend(make(run, &step.context, object));
    }
    groups.extend(step, made);
}

/// Makes an object from each of a step's blocks, whose memory is shared from then on.
fn derive_from_blocks(
    groups: &mut Groups,
    step: &Planned,
    mut make: impl FnMut(&mut Block) -> Option<Object>,
) {
    let made = groups
        .live_mut(step.operands[0])
        .filter_map(|object| match object {
            Object::Block(block) => make(block),
            _ => None,
        });
    let made = made.collect();
    groups.extend(step, made);
}

/// Makes a call on a vmem object that is gone, where the step means to.
fn call_stale(
    run: &mut Run<impl Executor>,
    context: &Context,
    site: Site,
    object: &Object,
    values: &[Value],
) -> Option<Object> {
    let meant = matches!(object, Object::Tombstone(_, Vmem)) && !context.may_succeed();
    if meant && is_stale(run, site.call, object.extent()) {
        run.attempt(context, site, values);
    }
    None
}

pub fn retain(run: &mut Run<impl Executor>, context: &Context, object: &Object) -> Option<Object> {
    let site = Site::on(Call::Retain, Vmem, object.extent());
    let values = [HANDLE_OUT, Address(object.extent().address)];
    let Object::Mapping(mapping) = object else {
        return call_stale(run, context, site, object, &values);
    };
    let value = run.make(context, &site, &values).ok()?;
    results::claim(run, &site, Claim::SameHandle(value, mapping.handle));
    if value != mapping.handle {
        let [expected, actual] = [mapping.handle, value].map(|it| format!("handle {it:#x}"));
        run.flag(Check::Query, site, Flaw::WrongHandle, &expected, &actual);
        return None;
    }
    Some(another_reference(run, value, &mapping.backing))
}

fn another_reference(run: &mut Run<impl Executor>, value: u64, backing: &Arc<Backing>) -> Object {
    run.state().use_handle(value, |uses| uses.references += 1);
    let handle = Handle {
        value,
        backing: Arc::clone(backing),
        pinned: None,
    };
    query::handle(run, &handle);
    Object::Handle(handle)
}

pub fn export(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned, keys: &Export) {
    derive(run, groups, step, |run, context, object| {
        let site = Site::on(Call::ExportHandle, Vmem, object.extent());
        let values = [DESCRIPTOR_OUT, Value::Handle(object.extent().address), ZERO];
        let Object::Handle(handle) = object else {
            return call_stale(run, context, site, object, &values);
        };
        let [fd, _] = run.call(context, &site, &values).ok()?;
        descriptor(run, site, fd, Arc::clone(&handle.backing), None)
    });
    derive_from_blocks(groups, step, |block| {
        let Extent { address, bytes } = block.extent;
        let flags = Number(ExportFlag::bits(&keys.flags).into());
        let values = [
            Address(address),
            Bytes(bytes),
            DESCRIPTOR_OUT,
            Detail(0),
            flags,
        ];
        let (call, values) = match keys.flags {
            Some(_) => (Call::ExportDmabufV2, &values[..]),
            None => (Call::ExportDmabuf, &values[..4]),
        };
        let site = Site::on(call, block.kind, block.extent);
        let of_host = (!block.kind.is_on_gpu()).then_some("only a GPU's memory can be exported");
        let [fd, offset] = run
            .call(&step.context.breaking(of_host), &site, values)
            .ok()?;
        let backing = share(run, block);
        descriptor(run, site, fd, backing, Some(offset))
    });
}

fn descriptor(
    run: &mut Run<impl Executor>,
    site: Site,
    fd: u64,
    backing: Arc<Backing>,
    offset: Option<u64>,
) -> Option<Object> {
    // 0 is the process's own standard input, so it is no answer either.
    if fd as i32 <= 0 {
        let actual = format!("SUCCESS, and descriptor {}", fd as i32);
        let expected = "an error, or a new descriptor";
        run.flag(Check::Status, site, Flaw::NullResult, expected, &actual);
        return None;
    }
    run.charge(Cost::DESCRIPTOR);
    Some(Object::Descriptor(Descriptor {
        fd,
        backing,
        offset,
    }))
}

/// A block's memory, which from now on may outlive the block.
fn share(run: &mut Run<impl Executor>, block: &mut Block) -> Arc<Backing> {
    let (memory, bytes, stamp) = (block.memory(), block.extent.bytes, block.stamp());
    let backing = block.extras_mut().backing.get_or_insert_with(|| {
        let cost = Cost::buffer(run.world.machine.gpu_of(memory), bytes);
        run.charge(cost);
        let backing = Backing::new(memory, bytes, stamp, cost);
        backing.state().aliases = 1;
        backing
    });
    Arc::clone(backing)
}

/// Charges for an import for as long as its memory lives. The driver counts it against the process
/// as if it were a buffer of its own.
fn charge_import(run: &mut Run<impl Executor>, backing: &Backing, more: Cost) {
    let cost = Cost::buffer(run.world.machine.gpu_of(backing.memory), backing.bytes).plus(more);
    run.charge(cost);
    let mut state = backing.state();
    state.cost = state.cost.plus(cost);
}

pub fn import(run: &mut Run<impl Executor>, context: &Context, object: &Object) -> Option<Object> {
    let Object::Descriptor(Descriptor {
        fd,
        backing,
        offset,
    }) = object
    else {
        return None;
    };
    let (gpus, bytes) = ([run.world.machine.gpu_of(backing.memory)?], backing.bytes);
    let (site, fd) = (
        |call| Site::on(call, Shared, object.extent()),
        Value::Descriptor(*fd),
    );
    let Some(offset) = *offset else {
        let value = run
            .make(context, &site(Call::ImportHandle), &[fd, HANDLE_OUT])
            .ok()?;
        charge_import(run, backing, Cost::default());
        backing.state().imported = true;
        return Some(another_reference(run, value, backing));
    };
    if run.omits(Circumstance::AfterImport) {
        return None;
    }
    let site = site(Call::InteropMap);
    let values = [
        Number(1),
        Agents(&gpus),
        fd,
        ZERO,
        Detail(offset.saturating_add(bytes)),
        ADDRESS_OUT,
        NULL,
        NULL,
    ];
    let [start, length] = run.call(context, &site, &values).ok()?;
    charge_import(run, backing, Cost::default());
    let sound = start != 0 && offset.saturating_add(bytes) <= length;
    if !sound {
        let expected = format!("a buffer that holds {bytes} bytes at offset {offset}");
        let actual = format!("{length} bytes at {start:#x}");
        run.flag(
            Check::Status,
            site,
            Flaw::UnusableResult,
            &expected,
            &actual,
        );
    }
    let address = start.saturating_add(offset);
    Some(view(run, address, backing, Import::Interop(start), sound))
}

pub fn ipc_attach(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) {
    if run.omits(Circumstance::AfterImport) {
        return;
    }
    derive_from_blocks(groups, step, |block| {
        let (context, Extent { address, bytes }) = (&step.context, block.extent);
        let site = |call| Site::on(call, block.kind, block.extent);

        let values = [Address(address), Bytes(bytes), IpcHandle];
        run.call(context, &site(Call::IpcCreate), &values).ok()?;
        let gpus = [run.world.machine.gpu_of(block.memory())?];
        let values = [
            IpcHandle,
            Bytes(bytes),
            Number(1),
            Agents(&gpus),
            ADDRESS_OUT,
        ];
        let address = run.make(context, &site(Call::IpcAttach), &values).ok()?;
        let backing = share(run, block);
        charge_import(run, &backing, Cost::DESCRIPTOR);
        Some(view(run, address, &backing, Import::Ipc(address), true))
    });
}

/// An imported block, which must show what the exported one holds.
fn view(
    run: &mut Run<impl Executor>,
    address: u64,
    backing: &Arc<Backing>,
    import: Import,
    sound: bool,
) -> Object {
    backing.state().aliases += 1;
    let extent = Extent::new(address, backing.bytes);
    let mut block = Block::new(extent, backing.memory, Via::Pool, Shared);
    block.sound = sound;
    block.extras_mut().backing = Some(Arc::clone(backing));
    block.extras_mut().import = Some(import);
    let mut view = Object::Block(block);
    content::refresh(run, &mut view);
    view
}

/// Gives an imported block back.
pub fn detach(run: &mut Run<impl Executor>, context: &Context, block: &mut Block, import: Import) {
    let (call, address) = match import {
        Import::Interop(address) => (Call::InteropUnmap, address),
        Import::Ipc(address) => (Call::IpcDetach, address),
    };
    run.note(Circumstance::AfterImport);
    let site = Site::new(call, Shared, [address, 0], block.extent.bytes);
    run.attempt(context, site, &[Address(address)]);
    if let Some(backing) = block.extras.take().and_then(|extras| extras.backing) {
        backing.state().aliases -= 1;
        run.drop_backing(backing);
    }
}

/// Closes a descriptor. It is gone whatever the call says, as after `close`.
pub fn close(
    run: &mut Run<impl Executor>,
    context: &Context,
    descriptor: Descriptor,
) -> Option<Object> {
    let Descriptor { fd, backing, .. } = descriptor;
    let site = Site::new(Call::CloseDmabuf, Shared, [fd, 0], backing.bytes);
    run.attempt(context, site, &[Value::Descriptor(fd)]);
    run.refund(Cost::DESCRIPTOR);
    run.drop_backing(backing);
    None
}
