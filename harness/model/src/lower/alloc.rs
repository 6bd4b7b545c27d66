//! `alloc` and `create`.

use hsa_stress_scenario::op::{Alloc, HandleType};
use hsa_stress_scenario::{Call, Check, Op, Status, Via};

use super::exhaust;
use super::sizes::Measured;
use crate::action::Value::{Bytes, Literal, Number, Pool, Region};
use crate::action::{ADDRESS_OUT, Claim, Executor, HANDLE_OUT, Report, Site};
use crate::allowance::{Cost, VRAM_BLOCK_BYTES};
use crate::backing::{Backing, MemoryState, Physical};
use crate::checks::{access, content, query, results};
use crate::groups::{Group, Groups};
use crate::machine::{MemoryId, Place};
use crate::object::{Block, Extent, Handle, Object};
use crate::plan::{Context, Planned};
use crate::run::{Run, status_of};
use crate::signature::{Flaw, MemoryKind};
use crate::world::{Uses, World};
use crate::{Flow, Stop};

/// From this size, a request for host memory is also held against the host's figures as they are.
const LARGE_BYTES: u64 = 64 << 20;

#[inline(never)]
pub fn all(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &Alloc,
) -> Flow {
    let group = &mut groups.0[step.makes];
    let Some(count) = step.count else {
        exhaust::until_refused(run, group, step, keys);
        return Ok(());
    };
    let (sizes, line) = (Measured::new(run, step, &keys.size), step.context.line);
    group.reserve(count as usize);
    for index in 0..count {
        let bytes = sizes.nth(run, index);
        if let Err(figures) = admit(run, step.place().memory, bytes)
            && !is_hopeless(run.world, step, bytes)
        {
            let why = format!("needs more memory: on line {line}, {figures}");
            return Err(Stop::Skipped(why));
        }
        let _ = one(run, group, step, &step.context, keys, bytes);
    }
    Ok(())
}

/// Whether a request fits the budget, or else the figures.
#[inline(always)]
pub fn admit(run: &Run<impl Executor>, memory: MemoryId, bytes: u64) -> Result<(), String> {
    run.world.budget.admit(memory, bytes)?;
    run.executor.user_limit(bytes).map_or(Ok(()), Err)?;
    if bytes >= LARGE_BYTES && run.world.machine.vram_of(memory).is_none() {
        return run.executor.host_shortage(bytes).map_or(Ok(()), Err);
    }
    Ok(())
}

/// Whether a request is there to be refused, and is so large that it takes nothing first.
fn is_hopeless(world: &World, step: &Planned, bytes: u64) -> bool {
    let (machine, place) = (world.machine, step.place());
    let beyond_ram = bytes > machine.ram_bytes && !step.context.may_succeed();
    place.via != Via::System && (bytes > machine.memories[place.memory].max_bytes || beyond_ram)
}

/// Adds one block or handle to a group, checks it, and returns its address or value.
#[inline(always)]
pub fn one(
    run: &mut Run<impl Executor>,
    group: &mut Group,
    step: &Planned,
    context: &Context,
    keys: &Alloc,
    bytes: u64,
) -> Result<u64, Status> {
    let made = match step.step.op {
        Op::Create(_) => create(run, context, step.place(), keys, bytes).map(|handle| {
            group
                .push(Object::Handle(handle), context.line)
                .extent()
                .address
        }),
        _ => allocate(run, group, context, step, bytes),
    };
    made.inspect(|_| run.world.budget.take(step.place().memory, bytes))
}

#[inline(always)]
fn allocate(
    run: &mut Run<impl Executor>,
    group: &mut Group,
    context: &Context,
    step: &Planned,
    bytes: u64,
) -> Result<u64, Status> {
    let (world, place, flags) = (run.world, step.place(), step.flags);
    let (memory, gpu) = (place.memory, step.gpu);
    // A request with a flag gets a buffer of its own.
    let shares = world.fragments && flags & world.contract.pool_flags == 0;
    let kind = match gpu {
        _ if place.via == Via::System => MemoryKind::System,
        None => MemoryKind::Host,
        Some(_) if shares && bytes <= VRAM_BLOCK_BYTES => MemoryKind::VramFragment,
        Some(_) => MemoryKind::Vram,
    };
    let call = match place.via {
        Via::Region => Call::RegionAllocate,
        Via::Pool | Via::System => Call::PoolAllocate,
    };
    let site = Site::new(call, kind, [bytes, flags.into()], bytes);
    let reply = match place.via {
        Via::Pool => run.make(
            context,
            &site,
            &[
                Pool(memory),
                Bytes(bytes),
                Number(flags.into()),
                ADDRESS_OUT,
            ],
        ),
        Via::Region => run.make(context, &site, &[Region(memory), Bytes(bytes), ADDRESS_OUT]),
        Via::System => run
            .executor
            .map_pages(bytes)
            .ok_or(Status::OUT_OF_RESOURCES),
    };
    if place.via != Via::System {
        trace(run, &site, place, reply);
    }
    let extent = Extent::new(reply?, bytes);

    results::aligned(run, &site, extent.address, step.alignment_bytes);
    let listed = results::list(run, &site, extent);
    run.account(|allowance| match (kind, gpu) {
        (MemoryKind::VramFragment, Some(gpu)) => allowance.charge_fragment(gpu, memory, extent),
        _ => allowance.charge(Cost::buffer(gpu, bytes)),
    });
    let block = Block {
        listed,
        sound: listed && bytes > 0,
        ..Block::new(extent, memory, place.via, kind)
    };
    let object = group.push(Object::Block(block), context.line);
    if world.inspects() && !world.is_forked {
        inspect(run, site, object, flags);
    }
    Ok(extent.address)
}

#[inline(always)]
fn trace(run: &mut Run<impl Executor>, site: &Site, place: Place, reply: Result<u64, Status>) {
    let (address, status) = (reply.unwrap_or(0), status_of(&reply));
    run.executor
        .report(Report::Allocation(site, Some(place.agent), address, status));
}

#[inline(never)]
fn inspect(run: &mut Run<impl Executor>, site: Site, object: &mut Object, flags: u32) {
    if let Object::Block(block) = object {
        if flags != 0 {
            block.extras_mut().flagged = true;
        }
        access::usable(run, site, block);
        query::block(run, block);
    }
    content::refresh(run, object);
}

#[inline(never)]
fn create(
    run: &mut Run<impl Executor>,
    context: &Context,
    place: Place,
    keys: &Alloc,
    bytes: u64,
) -> Result<Handle, Status> {
    let (memory, flags) = (place.memory, keys.flag_bits().into());
    let granule = run.world.machine.memories[memory].granule_bytes.max(1);
    if (bytes == 0 || !bytes.is_multiple_of(granule))
        && run.is_mistake(context, "a handle's size must be whole granules")
    {
        return Err(Status::INVALID_ARGUMENT);
    }
    let (pinned, memory_type) = match keys.handle_type.unwrap_or_default() {
        HandleType::None => (false, Literal("MEMORY_TYPE_NONE", 0)),
        HandleType::Pinned => (true, Literal("MEMORY_TYPE_PINNED", 1)),
    };
    let site = Site::new(Call::Create, MemoryKind::Vmem, [bytes, flags], bytes);
    let values = [
        Pool(memory),
        Bytes(bytes),
        memory_type,
        Number(flags),
        HANDLE_OUT,
    ];
    let reply = run.make(context, &site, &values);
    trace(run, &site, place, reply);
    let value = reply?;
    let cost = Cost::buffer(run.world.machine.gpu_of(memory), bytes);
    run.charge(cost);
    let backing = Backing::new(Physical::new(memory, bytes, MemoryState::default()), cost);
    results::claim(run, &site, Claim::Disjoint(Extent::new(value, 1)));
    if run.state().use_handle(value, |uses| uses.references += 1) != Uses::default() {
        let actual = format!("handle {value:#x}, which is live");
        let expected = "a handle apart from every live one";
        run.flag(Check::Overlap, site, Flaw::Overlaps, expected, &actual);
        backing.state().forfeit = true;
    }
    let handle = Handle {
        value,
        backing,
        pinned: Some(pinned),
    };
    query::handle(run, &handle);
    Ok(handle)
}
