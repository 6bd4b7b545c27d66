//! `set-access`.

use std::collections::BTreeSet;

use hsa_stress_scenario::op::SetAccess;
use hsa_stress_scenario::{Call, Check, Permission};

use super::calls;
use super::sizes::part_of;
use crate::action::{Action, Executor, Site};
use crate::checks::{access, content};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::machine::AgentId;
use crate::object::{Extent, Mapping, Object};
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::MemoryKind::Vmem;

type Grant = (AgentId, Permission);

/// What a step grants.
pub fn of(step: &Planned, keys: &SetAccess) -> Vec<Grant> {
    let permissions = keys.access.values().copied();
    step.agents.iter().copied().zip(permissions).collect()
}

pub fn set_access(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &SetAccess,
) {
    let (context, grants) = (&step.context, of(step, keys));
    let mut mappings = Vec::from_iter(groups.live_mut(step.operands[0]));
    let side_by_side = |a: &&mut Object, b: &&mut Object| {
        let next = b.extent().address;
        // Two reservations may touch, and one call cannot cross from one to the other.
        keys.separately != Some(true)
            && a.extent().end() == next
            && !run.state().reservations.contains_key(&next)
    };
    for span in Vec::from_iter(mappings.chunk_by_mut(side_by_side)) {
        let Some(span) = pick(run, step, span, &grants) else {
            continue;
        };
        let had_failed = run.state().call_failed;
        let refused = !grant(run, step, span, &grants) && !run.executor.was_injected();
        if refused && span.len() > 1 && context.expect.is_none() {
            // The finding stands. One call each lets the rest of the scenario test what it can.
            run.state().call_failed = had_failed;
            for one in span.chunks_mut(1) {
                grant(run, step, one, &grants);
            }
        }
    }
}

fn span_of(mappings: &[&mut Object]) -> Extent {
    Extent::from(mappings[0].extent().address..mappings[mappings.len() - 1].extent().end())
}

/// The mappings of a run that a step's `offset` and `size` cover exactly. If they cut through one,
/// the call is made here, and the model loses track of what it may have changed.
fn pick<'m, 'o>(
    run: &mut Run<impl Executor>,
    step: &Planned,
    mappings: &'m mut [&'o mut Object],
    grants: &[Grant],
) -> Option<&'m mut [&'o mut Object]> {
    let whole = span_of(mappings);
    let part = part_of(run, step.window, whole.bytes, mappings[0].memory());
    let span = whole.part(&part);
    let first = mappings
        .iter()
        .position(|it| it.extent().address == span.address);
    let last = mappings
        .iter()
        .position(|it| it.extent().end() == span.end());
    if let Some((first, last)) = first.zip(last).filter(|(first, last)| first <= last) {
        return Some(&mut mappings[first..=last]);
    } else if run.is_mistake(
        &step.context,
        "`offset` and `size` must cover whole mappings",
    ) {
        return None;
    } else if part.end > whole.bytes
        && run
            .state()
            .mapped
            .overlapping(whole.end()..span.end())
            .is_some()
    {
        run.left_out(Check::Status, "its range runs into another mapping");
        return None;
    }
    let (call, values) = calls::set_access(span, grants);
    let site = Site::on(call, Vmem, span).under(Circumstance::Part, true);
    if run.attempt(&step.context, site, &values) {
        mappings
            .iter_mut()
            .for_each(|it| lose_track(run, it, &step.agents));
    }
    None
}

/// Forgets who can reach an object, after a call that named `agents` and whose effect is not defined.
pub fn lose_track(run: &mut Run<impl Executor>, object: &mut Object, agents: &[AgentId]) {
    match object {
        Object::Mapping(mapping) => {
            mapping.access.fill(None);
            mapping.maybe_seen_by_cpu |= run.world.only_gpus(agents).len() < agents.len();
        }
        Object::Block(block) if block.extras().import.is_none() => {
            let owner = run.world.machine.gpu_of(block.memory());
            let extras = block.extras_mut();
            extras.locks.iter_mut().for_each(|lock| lock.gpus.clear());
            (extras.gpus, extras.maybe_others) = (Some(Vec::from_iter(owner)), true);
        }
        _ => return,
    }
    let line = run.position.line;
    for check in [Check::Query, Check::Access] {
        run.not_checked(check, || {
            format!("after line {line}, it is not defined who may reach some memory")
        });
    }
}

/// The same for every mapping that follows one of `ends` without a gap. `hsa_amd_agents_allow_access`
/// takes no size, and `Runtime::VMemoryMapAllowAccess` takes all of these for one buffer.
pub fn lose_track_after(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    mut ends: BTreeSet<u64>,
    agents: &[AgentId],
) {
    if ends.is_empty() {
        return;
    }
    let mut mappings = Vec::new();
    for (group, it) in groups.0.iter().enumerate() {
        for (member, object) in it.members.iter().enumerate() {
            if let Object::Mapping(mapping) = object {
                mappings.push((mapping.extent, group, member));
            }
        }
    }
    mappings.sort_by_key(|(extent, ..)| extent.address);
    for (extent, group, member) in mappings {
        if ends.contains(&extent.address) {
            lose_track(run, &mut groups.0[group].members.to_mut()[member], agents);
            ends.insert(extent.end());
        }
    }
}

/// Whether `grants` may change one agent that was named on a mapping before, and leave out another.
fn removes_agent(object: &Object, grants: &[Grant]) -> bool {
    let Object::Mapping(mapping) = object else {
        return false;
    };
    let Mapping { named, access, .. } = &**mapping;
    let changes = |&(agent, to): &Grant| named.contains(&agent) && access[agent] != Some(to);
    let is_left_out = |&agent: &AgentId| grants.iter().all(|grant| grant.0 != agent);
    grants.iter().any(changes) && named.iter().any(is_left_out)
}

/// Makes one call over mappings that lie side by side. Returns whether it succeeded.
fn grant(
    run: &mut Run<impl Executor>,
    step: &Planned,
    mappings: &mut [&mut Object],
    grants: &[Grant],
) -> bool {
    let (world, listed, spans) = (run.world, &step.agents, mappings.len() > 1);
    let span = span_of(mappings);
    let site = Site::on(Call::SetAccess, Vmem, span);
    if world.runs(Check::Content) {
        mappings
            .iter()
            .for_each(|object| content::verify(run, object, None));
        run.perform(Action::Flush);
    }
    let owner = mappings[0]
        .memory()
        .and_then(|memory| world.machine.gpu_of(memory));
    let gpus = world.only_gpus(listed);
    let names_peer = gpus.iter().any(|&gpu| Some(gpu) != owner);
    let names_cpu = gpus.len() < listed.len();
    let removes_later = world.contract.unlisted_agents_lose_access
        && mappings[1..].iter().any(|it| removes_agent(it, grants));
    for (circumstance, holds) in [
        (Circumstance::PeerGrant, names_peer),
        (Circumstance::CpuSpan, names_cpu && spans),
        (Circumstance::UnlistedSpan, removes_later),
    ] {
        if holds && !run.admits(circumstance) {
            return true;
        }
    }
    let spanning = site.under(Circumstance::Span, spans);
    let granted = run.attempt(&step.context, spanning, &calls::set_access(span, grants).1);
    for object in mappings {
        let Object::Mapping(mapping) = object else {
            continue;
        };
        access::no_hole(run, site, mapping);
        mapping.named.extend(listed.iter().filter(|_| granted));
        mapping.seen_by_cpu |= granted && names_cpu;
        mapping.maybe_seen_by_cpu |= (granted || step.context.may_succeed()) && names_cpu;
        for (agent, access) in mapping.access.iter_mut().enumerate() {
            *access = match grants.iter().rfind(|grant| grant.0 == agent) {
                Some(&(_, permission)) if granted => Some(permission),
                None if granted && world.contract.unlisted_agents_lose_access => {
                    access.and(Some(Permission::None))
                }
                // A call that failed on the way may have changed some agents and not others.
                _ if !granted && step.context.may_succeed() => None,
                _ => *access,
            };
        }
        access::permissions(run, site, mapping, listed);
        access::edges(run, mapping);
        if granted {
            content::refresh(run, object);
            content::verify_from_everywhere(run, object, listed);
        }
    }
    granted
}
