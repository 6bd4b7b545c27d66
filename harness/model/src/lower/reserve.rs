//! `reserve`, and the end of a reservation or a handle.

use std::sync::RwLockReadGuard;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_scenario::op::Reserve;
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Call, Check, ReserveFlag};

use super::sizes::{Measured, bytes_of};
use crate::action::Value::{Address, Bytes, Number};
use crate::action::{ADDRESS_OUT, Claim, Executor, Probe, Report, Site, Value, ZERO};
use crate::allowance::Cost;
use crate::checks::gone::{self, Gone};
use crate::checks::{access, query, results};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::object::{Extent, Handle, Object, Reservation};
use crate::plan::{Context, Planned};
use crate::run::{Run, status_of};
use crate::signature::MemoryKind::Vmem;
use crate::{ADDRESS_SPACE_BYTES, Flow, PAGE_BYTES, Stop};

pub fn reserve(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &Reserve,
) -> Flow {
    let (context, sizes) = (&step.context, Measured::new(run, step, &keys.size));
    let align = keys
        .align
        .map(|to| bytes_of(run, to, Some(step.place().memory)));
    let (flags, registered) = (ReserveFlag::bits(&keys.flags).into(), keys.is_registered());
    let is_control = (run.world.without).contains(&Circumstance::AlignedUnregistered);
    let align = align.filter(|_| registered || !is_control);
    for index in 0..keys.objects() {
        let bytes = sizes.nth(run, index);
        let total = run.state().reserved_bytes.saturating_add(bytes);
        if let Some(why) = run
            .executor
            .user_limit(bytes.saturating_add(align.unwrap_or(0)))
            && context.may_succeed()
        {
            return Err(Stop::Skipped(format!(
                "needs more address space: on line {}, {why}",
                context.line
            )));
        }
        if registered {
            admit(run, context, total)?;
        } else if let Some(align) = align.filter(|&to| to > PAGE_BYTES) {
            let padding = Cost {
                address_bytes: align,
                mappings: 2,
                ..Cost::default()
            };
            run.state()
                .bound(Circumstance::AlignedUnregistered, padding);
        }
        let (call, rest): (_, &[Value]) = match align {
            Some(align) => (Call::ReserveAligned, &[Bytes(align), Number(flags)]),
            None => (Call::Reserve, &[Number(flags)]),
        };
        let site = Site::new(call, Vmem, [bytes, align.unwrap_or(flags)], bytes);
        let site = site.under(
            Circumstance::BeyondRam,
            total > run.world.budget.host_left(),
        );
        let values = [&[ADDRESS_OUT, Bytes(bytes), ZERO], rest].concat();
        let broken_rule = if bytes == 0 || bytes % PAGE_BYTES != 0 {
            Some("a reservation must be whole pages")
        } else if total > ADDRESS_SPACE_BYTES / 2 {
            // The program itself lies in the middle of its address space.
            Some("the reservations would take most of a process's address space")
        } else {
            align
                .filter(|to| !to.is_power_of_two() || *to < PAGE_BYTES)
                .map(|_| "`align` must be a power of two, and a page or more")
        };
        let reserving = begin_change(run, registered);
        let Ok(address) = run.make(&context.breaking(broken_rule), &site, &values) else {
            continue;
        };
        let extent = Extent::new(address, bytes);
        let alignment = align.filter(|to| to.is_power_of_two()).unwrap_or(0);
        results::aligned(run, &site, address, alignment.max(PAGE_BYTES));
        run.charge(Cost::addresses(bytes));
        // One that overlaps is left alone, since freeing it would take the other with it.
        if results::list(run, &site, extent) {
            run.executor.probe(site, Probe::Reserved(extent));
            if registered {
                access::only_addresses(run, site, extent);
            }
            let reservation = Reservation { extent, registered };
            run.state().reservations.insert(address, reservation);
            drop(reserving);
            run.state().reserved_bytes += bytes;
            query::reservation(run, extent);
            groups.0[step.makes].push(Object::Reservation(extent), context.line);
        }
    }
    Ok(())
}

/// Keeps other threads from judging a wrong status while the runtime and the state may differ over a
/// reservation. That matters only if it has no guard page, so that a block can start at its end.
fn begin_change<'r>(
    run: &Run<'r, impl Executor>,
    registered: bool,
) -> Option<RwLockReadGuard<'r, ()>> {
    let is_guarded = registered && run.world.has_guard_pages();
    (!is_guarded && !run.is_alone()).then(|| run.world.reserving.read().ok())?
}

/// Reservations are exempt from the budget, as they should take nothing. Some releases back
/// them with pinned host memory, though, so a run that must not disturb the machine tries a
/// small one before it makes large ones.
fn admit(run: &mut Run<impl Executor>, context: &Context, total_bytes: u64) -> Flow {
    let world = run.world;
    let hopeless = !context.may_succeed() && total_bytes > world.machine.ram_bytes;
    if total_bytes <= world.budget.host_left() || world.disruptive || hopeless {
        return Ok(());
    }
    let (site, page) = (
        Site::new(Call::Reserve, Vmem, [PAGE_BYTES, 0], PAGE_BYTES),
        Bytes(PAGE_BYTES),
    );
    if let Ok([address, _]) = run
        .executor
        .call(None, &site, &[ADDRESS_OUT, page, ZERO, ZERO])
    {
        let trial = Extent::new(address, PAGE_BYTES);
        access::only_addresses(run, site, trial);
        let site = Site::on(Call::Unreserve, Vmem, trial);
        let _ = run.executor.call(None, &site, &[Address(address), page]);
    }
    if run.state().backed_reservations {
        let total = bytes(total_bytes);
        return Err(Stop::Skipped(format!(
            "needs --disruptive: it reserves {total}, which this runtime backs with host memory"
        )));
    }
    Ok(())
}

/// Whether an object is still there after a call that failed to give it back. One that the runtime
/// wrongly refused is given up.
fn survives(run: &Run<impl Executor>, context: &Context) -> bool {
    run.executor.was_injected() || context.expect.is_some()
}

/// Frees a reservation, or returns it if it is still there.
pub fn unreserve(
    run: &mut Run<impl Executor>,
    context: &Context,
    range: Extent,
    bytes: Option<u64>,
) -> Option<Object> {
    let is_mapped = run.state().mapped.overlapping(range.range()).is_some();
    let is_resized = bytes.is_some_and(|bytes| bytes != range.bytes);
    if is_mapped && run.state().call_failed {
        if context.is_written() {
            run.left_out(
                Check::Status,
                "an earlier call failed and the range is still mapped",
            );
        }
        return Some(Object::Reservation(range));
    } else if (is_mapped && run.is_mistake(context, "the range is still mapped"))
        || (is_resized && run.is_mistake(context, "`size` is not the reservation's"))
    {
        return Some(Object::Reservation(range));
    }
    let reservation = run.state().reservations.get(&range.address).copied();
    let unreserving = reservation.and_then(|it| begin_change(run, it.registered));
    let mut state = run.state();
    state.reservations.remove(&range.address);
    let seams = Vec::from_iter(state.seams.extract_if(range.range(), |_| true));
    drop(state);
    let given = range.resized(bytes.unwrap_or(range.bytes));
    let site = Site::on(Call::Unreserve, Vmem, given);
    results::unlist(run, &site, range.address);
    if run.attempt(context, site, &[Address(given.address), Bytes(given.bytes)]) {
        if let Some(_until_noted) = unreserving {
            let frees_before = run.world.unguarded_frees.fetch_add(1, Relaxed);
            let mut state = run.state();
            let latest = state.freed_ends.entry(range.end()).or_default();
            *latest = frees_before.max(*latest);
        }
        run.state().reserved_bytes -= range.bytes;
        run.refund(Cost::addresses(range.bytes));
        seams.iter().for_each(|_| run.refund(Cost::SPLIT));
        gone::check(run, Gone::Reservation(range));
        return None;
    }
    run.state().seams.extend(seams);
    survives(run, context).then(|| {
        run.state()
            .reservations
            .extend(reservation.map(|kept| (range.address, kept)));
        results::list(run, &site, range);
        Object::Reservation(range)
    })
}

/// Releases a handle, or returns it if it is still there.
pub fn release(run: &mut Run<impl Executor>, context: &Context, handle: Handle) -> Option<Object> {
    let value = handle.value;
    let site = Site::new(Call::Release, Vmem, [value, 0], handle.backing.bytes);
    run.state().use_handle(value, |uses| uses.references -= 1);
    results::claim(run, &site, Claim::Vacated(value));
    let reply = run.call(context, &site, &[Value::Handle(value)]);
    run.executor
        .report(Report::Allocation(&site, None, value, status_of(&reply)));
    if reply.is_err() && survives(run, context) {
        run.state().use_handle(value, |uses| uses.references += 1);
        return Some(Object::Handle(handle));
    }
    if reply.is_ok() {
        gone::check(run, Gone::Handle(value, site));
    }
    run.drop_backing(handle.backing);
    None
}
