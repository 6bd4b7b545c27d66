//! `set-access`.

use hsa_stress_scenario::op::SetAccess;
use hsa_stress_scenario::{Call, Check, Permission};

use super::free::is_stale;
use crate::action::Value::{Address, Bytes, Grants};
use crate::action::{Action, Executor, Site, Value};
use crate::checks::{access, content};
use crate::groups::Groups;
use crate::machine::AgentId;
use crate::object::{Extent, Object};
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::Circumstance;
use crate::signature::MemoryKind::Vmem;

type Grant = (AgentId, Permission);

fn values(span: Extent, grants: &[Grant]) -> [Value<'_>; 4] {
    [
        Address(span.address),
        Bytes(span.bytes),
        Grants(grants),
        Value::len_of(grants),
    ]
}

pub fn set_access(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &SetAccess,
) {
    let (context, permissions) = (&step.context, keys.access.values().copied());
    let grants = Vec::from_iter(step.agents.iter().copied().zip(permissions));
    for object in groups.live_or_stale(step.operands[0]) {
        let (old, call) = (object.extent(), Call::SetAccess);
        if !object.is_live() && !context.may_succeed() && is_stale(run, call, old) {
            run.attempt(context, Site::on(call, Vmem, old), &values(old, &grants));
        }
    }
    let mut mappings = Vec::from_iter(groups.live_mut(step.operands[0]));
    let side_by_side = |a: &&mut Object, b: &&mut Object| {
        let next = b.extent().address;
        // Two reservations may touch, and one call cannot cross from one to the other.
        keys.separately != Some(true)
            && a.extent().end() == next
            && !run.state().reservations.contains_key(&next)
    };
    for span in Vec::from_iter(mappings.chunk_by_mut(side_by_side)) {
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

/// Makes one call over mappings that lie side by side. Returns whether it succeeded.
fn grant(
    run: &mut Run<impl Executor>,
    step: &Planned,
    mappings: &mut [&mut Object],
    grants: &[Grant],
) -> bool {
    let (world, listed, spans) = (run.world, &step.agents, mappings.len() > 1);
    let span =
        Extent::from(mappings[0].extent().address..mappings[mappings.len() - 1].extent().end());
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
    for (circumstance, holds) in [
        (Circumstance::PeerGrant, names_peer),
        (Circumstance::CpuSpan, names_cpu && spans),
    ] {
        if holds && run.omits(circumstance) {
            return true;
        } else if holds {
            run.note(circumstance);
        }
    }
    let spanning = site.under(Circumstance::Span, spans);
    let granted = run.attempt(&step.context, spanning, &values(span, grants));
    for object in mappings {
        let Object::Mapping(mapping) = object else {
            continue;
        };
        access::no_hole(run, site, mapping);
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
