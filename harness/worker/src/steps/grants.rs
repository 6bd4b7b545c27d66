//! `set-access`.

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::{Extent, Object};
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::Circumstance;
use hsa_stress_model::signature::MemoryKind::Vmem;
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::SetAccess;
use hsa_stress_scenario::{Call, Check, Permission};

use super::{chosen, chosen_mut};
use crate::runner::{Runner, Site};
use crate::{Flow, lock};

type Grants = [(AgentId, Permission)];

impl Runner<'_> {
    pub(super) fn set_access(
        &mut self,
        table: &mut Table,
        step: &Planned,
        keys: &SetAccess,
    ) -> Flow {
        let context = &step.context;
        let grants: Vec<_> = step
            .agents
            .iter()
            .copied()
            .zip(keys.access.values().copied())
            .collect();
        for grave in chosen(table, step, 0)
            .into_iter()
            .filter(|object| !object.is_live())
        {
            let old = grave.extent();
            if !context.may_succeed() && self.is_stale(&step.step.op, old) {
                let _ = self.call(context, Site::on(Call::SetAccess, Vmem, old), |hsa| {
                    hsa.set_access(old, &grants)
                });
            }
        }
        let mut mappings: Vec<&mut Object> = chosen_mut(table, step).collect();
        let world = self.world;
        let side_by_side = |a: &&mut Object, b: &&mut Object| {
            let (end, next) = (a.extent().end(), b.extent().address);
            // Two reservations may touch, and one call cannot cross from one to the other.
            let same_reservation = || {
                lock(&world.state.ledger)
                    .overlapping(next..next + 1)
                    .is_none_or(|r| r.start < next)
            };
            keys.separately != Some(true) && end == next && same_reservation()
        };
        for run in mappings.chunk_by_mut(side_by_side) {
            let was_derailed = world.state.derailed.is_set();
            let granted = self.grant(context, run, &grants);
            if !granted && run.len() > 1 && context.expect.is_none() && !self.injected {
                // The finding stands. One call each lets the rest of the scenario test what it can.
                world.state.derailed.set(was_derailed);
                run.chunks_mut(1)
                    .for_each(|one| _ = self.grant(context, one, &grants));
            }
        }
        Ok(())
    }

    /// Makes one call over mappings that lie side by side. Returns whether it succeeded.
    fn grant(&mut self, context: &Context, run: &mut [&mut Object], grants: &Grants) -> bool {
        let (first, last) = (run[0].extent(), run[run.len() - 1].extent());
        let span = Extent {
            address: first.address,
            bytes: last.end() - first.address,
        };
        let site = Site::on(Call::SetAccess, Vmem, span);
        if self.world.runs(Check::Content) {
            run.iter().for_each(|object| self.verify(object, None));
            self.flush();
        }
        let owner = run[0].memory().and_then(|memory| self.world.gpu_of(memory));
        let listed: Vec<AgentId> = grants.iter().map(|grant| grant.0).collect();
        if self
            .only_gpus(&listed)
            .into_iter()
            .any(|gpu| Some(gpu) != owner)
        {
            self.world.board.record(Circumstance::PeerGrant);
        }
        let names_cpu = self.only_gpus(&listed).len() < listed.len();
        if names_cpu && run.len() > 1 {
            self.world.board.record(Circumstance::CpuSpan);
        }
        let spanning = site.under(Circumstance::Span, run.len() > 1);
        let granted = self
            .call(context, spanning, |hsa| hsa.set_access(span, grants))
            .is_ok();
        let others_lose = self.world.contract.unlisted_agents_lose_access;
        for object in run {
            let Object::Mapping(mapping) = object else {
                continue;
            };
            self.check_whole(
                site.under(Circumstance::CpuAccess, mapping.seen_by_cpu),
                mapping.extent,
            );
            mapping.seen_by_cpu |= granted && names_cpu;
            for (agent, access) in mapping.access.iter_mut().enumerate() {
                let given = grants
                    .iter()
                    .rfind(|grant| grant.0 == agent)
                    .map(|grant| grant.1);
                *access = match given {
                    Some(permission) if granted => Some(permission),
                    None if granted && others_lose => access.map(|_| Permission::None),
                    // A call that failed on the way may have changed some agents and not others.
                    _ if !granted && context.may_succeed() => None,
                    _ => *access,
                };
            }
            self.check_permissions(site, mapping, &listed);
            self.check_edges(mapping);
            if granted {
                self.refresh(object);
                self.verify_from_everywhere(object, &listed);
            }
        }
        granted
    }
}
