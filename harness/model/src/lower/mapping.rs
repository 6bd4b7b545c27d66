//! `map` and `unmap`.

use std::collections::BTreeSet;
use std::sync::Arc;

use hsa_stress_scenario::op::Map;
use hsa_stress_scenario::{Call, Check, Offset, Permission};

use super::calls;
use super::sizes::bytes_of;
use crate::PAGE_BYTES;
use crate::action::Value::{Address, Bytes};
use crate::action::{Action, Executor, Site};
use crate::allowance::Cost;
use crate::checks::gone::{self, Gone};
use crate::checks::{access, content, query, results};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::object::{Extent, Mapping, Object};
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::MemoryKind::Vmem;

pub fn map(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned, keys: &Map) {
    let (context, handles) = (&step.context, Vec::from_iter(groups.live(step.operands[0])));
    let Some(memory) = handles.first().map(|first| first.memory()) else {
        return;
    };
    let partial = keys.size.map(|size| bytes_of(run, size, memory));
    let mut made = Vec::new();
    for reservation in groups.live(step.operands[1]) {
        let within = reservation.extent();
        let mut next = match keys.offset {
            None => Some(within.address),
            Some(Offset::At(by)) => Some(within.address.saturating_add(bytes_of(run, by, memory))),
            Some(Offset::Next) => None,
        };
        for handle in &handles {
            let bytes = partial.unwrap_or(handle.extent().bytes);
            made.extend(map_one(run, context, handle, within, (next, bytes)));
            next = next.map(|address| address.saturating_add(bytes));
        }
    }
    groups.extend(step, made);
}

/// Maps `bytes` of a handle at `address`, or else after the last mapping of the reservation `within`.
fn map_one(
    run: &mut Run<impl Executor>,
    context: &Context,
    handle: &Object,
    within: Extent,
    (address, bytes): (Option<u64>, u64),
) -> Option<Object> {
    let is_alone = run.is_alone();
    let mut state = run.state();
    let last = || state.mapped.overlapping(within.range());
    let address = address
        .or_else(|| Some(last()?.end))
        .unwrap_or(within.address);
    let (extent, value) = (Extent::new(address, bytes), handle.extent().address);
    // A place past the reservation could be in the next one, where the call would be right. Another
    // thread may make that at any time.
    let overruns = extent.end() > within.end();
    let elsewhere =
        bytes > 0 && address >= within.end() && (!is_alone || state.ledger.holds(address));
    // The place is claimed before the call, so that two threads never pick the same one.
    let claim = (bytes > 0 && (is_alone || !overruns)).then(|| state.mapped.insert(extent.range()));
    let is_taken = matches!(claim, Some(Err(_)));
    let blocked = is_taken && context.may_succeed() && state.call_failed;
    drop(state);
    if blocked {
        run.left_out(
            Check::Status,
            "an earlier call failed and its place is still taken",
        );
    }
    let mistakes = [
        (is_taken, "something is mapped there already"),
        (overruns, "the mapping would end past the reservation"),
        (
            bytes == 0 || (address | bytes) % PAGE_BYTES != 0,
            "a mapping must be whole pages",
        ),
    ];
    let blocked = blocked
        || mistakes
            .iter()
            .any(|&(made, why)| made && run.is_mistake(context, why));
    if elsewhere && !blocked {
        run.left_out(
            Check::Status,
            "the place past its reservation may be in another",
        );
    }
    let site = Site::on(Call::Map, Vmem, extent);
    let (_, values) = calls::map(extent, value);
    let too_long =
        (bytes > handle.extent().bytes).then_some("the mapping is longer than its handle");
    let mapped = !elsewhere && !blocked && run.attempt(&context.breaking(too_long), site, &values);
    if mapped {
        run.state().bound_page_tables();
    }
    // With no place claimed, no later step would unmap it.
    if mapped && bytes > 0 && claim.is_none() {
        let (call, values) = calls::on_range(Call::Unmap, extent, &[]);
        let _ = (run.executor).call(None, &Site::on(call, Vmem, extent), &values);
    }
    let backing = match (claim?, handle) {
        (Ok(()), Object::Handle(handle)) if mapped => Arc::clone(&handle.backing),
        (Ok(()), _) => {
            run.state().mapped.remove(address);
            return None;
        }
        (Err(other), _) => {
            mapped.then(|| results::flag_overlap(run, site, extent, other));
            return None;
        }
    };
    run.state().use_handle(value, |uses| uses.mappings += 1);
    run.charge(Cost::SPLIT);
    backing.state().aliases += 1;
    backing.state().was_mapped = true;
    // What lies past the handle's end in a longer mapping is undefined.
    backing.state().forfeit |= bytes > backing.bytes;
    let access = vec![Some(Permission::None); run.world.machine.agents.len()];
    let mut mapping = Mapping {
        extent,
        handle: value,
        backing,
        access,
        named: BTreeSet::new(),
        seen_by_cpu: false,
        maybe_seen_by_cpu: false,
    };
    access::no_hole(run, site, &mapping);
    access::permissions(run, site, &mut mapping, &[]);
    query::mapping(run, &mapping);
    Some(Object::Mapping(Box::new(mapping)))
}

/// `unmap` with a size, which may take in the mappings that follow the one at `index`.
pub fn unmap_span(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    index: usize,
    bytes: u64,
) {
    let own = step.operands[0].group;
    let Object::Mapping(first) = &groups.0[own].members[index] else {
        return;
    };
    let (span, mut places) = (first.extent.resized(bytes), vec![(own, index)]);
    for (id, group) in groups.0.iter().enumerate() {
        for (index, object) in group.members.iter().enumerate() {
            let follows =
                span.address < object.extent().address && object.extent().end() <= span.end();
            if follows && matches!(object, Object::Mapping(_)) {
                places.push((id, index));
            }
        }
    }
    let mut mappings = Vec::new();
    for &(id, index) in &places {
        let member = &mut groups.0[id].members.to_mut()[index];
        content::verify(run, member, None);
        if let Object::Mapping(mapping) = member.take() {
            mappings.push(*mapping);
        }
    }
    run.perform(Action::Flush);
    let mut kept = unmap(run, &step.context, span, mappings).into_iter();
    for (id, index) in places {
        match kept.next() {
            Some(mapping) => groups.0[id].members.to_mut()[index] = mapping,
            None => groups.0[id].live -= 1,
        }
    }
}

/// Removes the mappings that `span` covers with one call, or returns them if that fails.
pub fn unmap(
    run: &mut Run<impl Executor>,
    context: &Context,
    span: Extent,
    mappings: Vec<Mapping>,
) -> Vec<Object> {
    let site = Site::on(Call::Unmap, Vmem, span);
    let covered: u64 = mappings.iter().map(|it| it.extent.bytes).sum();
    if covered != span.bytes && run.is_mistake(context, "`size` does not cover whole mappings") {
        return Vec::from_iter(mappings.into_iter().map(|it| Object::Mapping(it.into())));
    }
    for mapping in &mappings {
        run.state()
            .use_handle(mapping.handle, |uses| uses.mappings -= 1);
    }
    let spanning = site.under(Circumstance::Span, mappings.len() > 1);
    let unmapped = run.attempt(
        context,
        spanning,
        &[Address(span.address), Bytes(span.bytes)],
    );
    let mut kept = Vec::new();
    for mut mapping in mappings {
        access::no_hole(run, site, &mapping);
        if unmapped {
            forget(run, site, mapping);
            continue;
        } else if context.may_succeed() {
            mapping.access.fill(None);
        }
        run.state()
            .use_handle(mapping.handle, |uses| uses.mappings += 1);
        kept.push(Object::Mapping(mapping.into()));
    }
    kept
}

/// Checks that a mapping is gone, and settles what it cost.
fn forget(run: &mut Run<impl Executor>, site: Site, mapping: Mapping) {
    let (extent, gpu) = (
        mapping.extent,
        run.world.machine.gpu_of(mapping.backing.memory),
    );
    access::closed(run, site, &mapping);
    run.state().mapped.remove(extent.address);
    gone::check(run, Gone::Mapping(extent, gpu));
    query::reserved(run, extent.address);
    // What replaces a CPU mapping need not merge with the rest of the reservation.
    if !(mapping.maybe_seen_by_cpu && run.state().seams.insert(extent.address)) {
        run.refund(Cost::SPLIT);
    }
    gone::check(run, Gone::Handle(mapping.handle, site));
    run.state().vmem_returned = true;
    mapping.backing.state().aliases -= 1;
    run.drop_backing(mapping.backing);
}
