//! Sharing by descriptor: `retain`, `export` and `import`, and the ends of what they make.

use std::sync::Arc;

use hsa_stress_scenario::op::Export;
use hsa_stress_scenario::{Call, Check, Via};

use super::calls;
use super::sizes::{out_of_bounds, part_of};
use crate::action::Value::Address;
use crate::action::{Claim, Executor, Probe, Site, Value};
use crate::allowance::Cost;
use crate::backing::{Backing, MemoryState, Physical};
use crate::checks::gone::{self, Gone};
use crate::checks::{content, query, results};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::object::{Block, Descriptor, Extent, Handle, Import, Object};
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::Flaw;
use crate::signature::MemoryKind::{Shared, Vmem, VramFragment};

/// Makes an object from each of a step's, which it leaves as they are.
pub fn derive<'r, E: Executor>(
    run: &mut Run<'r, E>,
    groups: &mut Groups,
    step: &Planned,
    make: impl Fn(&mut Run<'r, E>, &Planned, &Object) -> Option<Object>,
) {
    let live = groups.live(step.operands[0]);
    let made = live.filter_map(|object| make(run, step, object)).collect();
    groups.extend(step, made);
}

/// Makes an object from each of a step's blocks, whose memory is shared from then on.
pub fn derive_from_blocks(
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

pub fn retain(run: &mut Run<impl Executor>, step: &Planned, object: &Object) -> Option<Object> {
    let Object::Mapping(mapping) = object else {
        return None;
    };
    let part = part_of(run, step.window, mapping.extent.bytes, object.memory());
    if let Some(rule) = out_of_bounds(&part, mapping.extent.bytes) {
        // Another mapping may lie there.
        run.mistake = Some(run.invalid(rule));
        return None;
    }
    let range = mapping.extent.part(&part);
    let (call, values) = calls::retain(range.address);
    let site = Site::on(call, Vmem, range).under(Circumstance::Part, part.start > 0);
    let value = run.make(&step.context, &site, &values).ok()?;
    results::claim(run, &site, Claim::SameHandle(value, mapping.handle));
    if value != mapping.handle {
        let [expected, actual] = [mapping.handle, value].map(|it| format!("handle {it:#x}"));
        run.flag(Check::Query, site, Flaw::WrongHandle, &expected, &actual);
        return None;
    }
    Some(another_reference(run, value, Arc::clone(&mapping.backing)))
}

fn another_reference(run: &mut Run<impl Executor>, value: u64, backing: Arc<Backing>) -> Object {
    run.state().use_handle(value, |uses| uses.references += 1);
    let handle = Handle {
        value,
        backing,
        pinned: None,
    };
    query::handle(run, &handle);
    Object::Handle(handle)
}

pub fn export(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned, keys: &Export) {
    derive(run, groups, step, |run, step, object| {
        let Object::Handle(handle) = object else {
            return None;
        };
        let (call, values) = calls::export_handle(handle.value);
        let site = Site::on(call, Vmem, object.extent());
        let [fd, _] = run.call(&step.context, &site, &values).ok()?;
        descriptor(run, site, fd, Arc::clone(&handle.backing), None)
    });
    derive_from_blocks(groups, step, |block| export_block(run, step, keys, block));
}

/// A descriptor is of the whole buffer, so an import shows all of the block, whichever part of it was
/// exported. It shows the right bytes only if the offset that came with the descriptor is right.
fn export_block(
    run: &mut Run<impl Executor>,
    step: &Planned,
    keys: &Export,
    block: &mut Block,
) -> Option<Object> {
    let part = part_of(run, step.window, block.extent.bytes, Some(block.memory()));
    let (range, overrun) = (
        block.extent.part(&part),
        out_of_bounds(&part, block.extent.bytes),
    );
    if overrun.is_some_and(|rule| run.is_mistake(&step.context, rule)) {
        return None;
    } else if part.start >= block.extent.bytes && run.state().ledger.holds(range.address) {
        run.left_out(Check::Status, "its range lies in another block");
        return None;
    }
    let (call, values) = calls::export_block(range, part.start, keys);
    let site = Site::on(call, block.kind, range).under(Circumstance::Part, range != block.extent);
    let of_host = (!block.kind.is_on_gpu()).then_some("only a GPU's memory can be exported");
    let [fd, offset] = run
        .call(&step.context.breaking(of_host), &site, &values)
        .ok()?;
    let backing = share(run, block);
    backing.state().exported = true;
    if offset < part.start && overrun.is_none() {
        let (expected, actual) = (
            format!("an offset of {} or more", part.start),
            offset.to_string(),
        );
        run.flag(
            Check::Status,
            site,
            Flaw::UnusableResult,
            &expected,
            &actual,
        );
    }
    backing.state().forfeit |= offset < part.start;
    descriptor(
        run,
        site,
        fd,
        backing,
        Some(offset.saturating_sub(part.start)),
    )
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

/// A block's memory, which from now on may outlive the block, and so takes over its cost.
pub fn share(run: &mut Run<impl Executor>, block: &mut Block) -> Arc<Backing> {
    let (memory, bytes, stamp) = (block.memory(), block.extent.bytes, block.stamp());
    let is_fragment = block.kind == VramFragment;
    let backing = block.extras_mut().backing.get_or_insert_with(|| {
        let cost = Cost::buffer(run.world.machine.gpu_of(memory), bytes);
        // A fragment is charged to its pool, which may put no more into a buffer that is shared.
        if is_fragment {
            run.charge(cost);
        }
        let state = MemoryState {
            stamp,
            aliases: 1,
            ..MemoryState::default()
        };
        Backing::new(Physical::new(memory, bytes, state), cost)
    });
    Arc::clone(backing)
}

/// Charges for an import, which the driver counts against the process as a buffer of its own.
pub fn charge_import(run: &mut Run<impl Executor>, exporter: Arc<Backing>) -> Arc<Backing> {
    let cost = Cost::buffer(run.world.machine.gpu_of(exporter.memory), exporter.bytes);
    run.charge(cost);
    exporter.import(cost)
}

pub fn import(run: &mut Run<impl Executor>, step: &Planned, object: &Object) -> Option<Object> {
    let Object::Descriptor(Descriptor {
        fd,
        backing,
        offset,
    }) = object
    else {
        return None;
    };
    let (gpus, bytes) = ([run.world.machine.gpu_of(backing.memory)?], backing.bytes);
    let site = |call| Site::on(call, Shared, object.extent());
    let Some(offset) = *offset else {
        let (call, values) = calls::import_handle(*fd);
        let value = run.make(&step.context, &site(call), &values).ok()?;
        backing.state().imported = true;
        let backing = charge_import(run, Arc::clone(backing));
        return Some(another_reference(run, value, backing));
    };
    if run.omits(Circumstance::AfterImport) {
        return None;
    }
    let (call, values) = calls::interop_map(*fd, &gpus, offset.saturating_add(bytes));
    let [start, length] = run.call(&step.context, &site(call), &values).ok()?;
    let backing = charge_import(run, Arc::clone(backing));
    let mut block = view(
        run,
        start.saturating_add(offset),
        backing,
        Import::Interop(start),
    );
    block.sound = start != 0 && offset.saturating_add(bytes) <= length;
    if !block.sound {
        let expected = format!("a buffer that holds {bytes} bytes at offset {offset}");
        let actual = format!("{length} bytes at {start:#x}");
        run.flag(
            Check::Status,
            site(call),
            Flaw::UnusableResult,
            &expected,
            &actual,
        );
    }
    query::block(run, &mut block);
    let mut view = Object::Block(block);
    content::refresh(run, &mut view);
    Some(view)
}

/// The part of an import's buffer that the model knows of: from its start to the block's end.
fn buffer_of(block: &Block, import: Import) -> Extent {
    let (Import::Interop(start) | Import::Ipc(start)) = import;
    Extent::from(start..block.extent.end())
}

/// An imported block.
pub fn view(
    run: &mut Run<impl Executor>,
    address: u64,
    backing: Arc<Backing>,
    import: Import,
) -> Block {
    backing.state().aliases += 1;
    let extent = Extent::new(address, backing.bytes);
    let mut block = Block::new(extent, backing.memory, Via::Pool, Shared);
    run.state().aliases.push(buffer_of(&block, import));
    block.extras_mut().backing = Some(backing);
    block.extras_mut().import = Some(import);
    block
}

/// Gives an imported block back.
pub fn detach(run: &mut Run<impl Executor>, context: &Context, block: &mut Block, import: Import) {
    let buffer = buffer_of(block, import);
    let call = match import {
        Import::Interop(_) => Call::InteropUnmap,
        Import::Ipc(_) => Call::IpcDetach,
    };
    let site = Site::new(call, Shared, [buffer.address, 0], block.extent.bytes);
    forget_view(run, block);
    if run.attempt(context, site, &[Address(buffer.address)]) {
        gone::check(run, Gone::Import(buffer, site));
    }
}

/// Settles what an imported block cost.
pub fn forget_view(run: &mut Run<impl Executor>, block: &mut Block) {
    run.note(Circumstance::AfterImport);
    if let Some(import) = block.extras().import {
        run.state().forget_alias(buffer_of(block, import));
    }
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
    if run.attempt(context, site, &[Value::Descriptor(fd)])
        && run.may_check(Check::Query, "a closed descriptor")
    {
        run.executor.probe(site, Probe::Descriptor(fd, false));
    }
    run.refund(Cost::DESCRIPTOR);
    run.drop_backing(backing);
    None
}
