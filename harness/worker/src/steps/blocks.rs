//! Operations that change or ask about a live block: access, user data, callbacks and hints.

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::{Block, Object};
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::Query;
use hsa_stress_scenario::{AgentKind, Call, Check, Op};

use super::chosen;
use crate::Flow;
use crate::runner::{Runner, Site};

impl Runner<'_> {
    /// The GPUs among `agents`.
    pub(super) fn only_gpus(&self, agents: &[AgentId]) -> Vec<AgentId> {
        agents
            .iter()
            .copied()
            .filter(|&agent| self.world.machine.agents[agent].is_gpu())
            .collect()
    }

    /// The agent that a step names, or else the first GPU.
    pub(super) fn named_agent(&self, step: &Planned) -> Flow<AgentId> {
        Ok(step
            .agents
            .first()
            .copied()
            .map_or_else(|| self.world.machine.agent(AgentKind::Gpu, 0), Ok)?)
    }

    /// Checks an object's content as its usual agent and each of `agents` sees it.
    pub(super) fn verify_from_everywhere(&mut self, object: &Object, agents: &[AgentId]) {
        if self.world.runs(Check::Content) {
            let default = self.world.demand.gpus.first().filter(|_| agents.is_empty());
            self.verify(object, None);
            agents
                .iter()
                .chain(default)
                .for_each(|&agent| self.verify(object, Some(agent)));
        }
    }

    pub(super) fn allow_access(&mut self, step: &Planned, block: &mut Block) -> Flow {
        let (site, address) = (
            Site::on(Call::AllowAccess, block.kind, block.extent),
            block.extent.address,
        );
        let owner = self.world.gpu_of(block.memory());
        let mut gpus: Vec<AgentId> = owner.into_iter().collect();
        match self.call(&step.context, site, |hsa| {
            hsa.allow_access(&step.agents, address)
        }) {
            Ok(()) => {
                gpus.extend(
                    self.only_gpus(&step.agents)
                        .into_iter()
                        .filter(|&gpu| Some(gpu) != owner),
                );
                if self.only_gpus(&step.agents).len() < step.agents.len() {
                    self.check_cpu_reaches(site, block);
                }
            }
            Err(_) if !step.context.may_succeed() => return Ok(()),
            // It may have got part of the way.
            Err(_) => block.extras_mut().maybe_others = true,
        }
        let extras = block.extras_mut();
        // A lock of pool memory is the same mapping, which this call has just replaced.
        extras
            .locks
            .iter_mut()
            .for_each(|(_, reached)| reached.retain(|gpu| gpus.contains(gpu)));
        extras.gpus = Some(gpus);
        Ok(())
    }

    pub(super) fn set_userdata(&mut self, step: &Planned, block: &mut Block) -> Flow {
        let (site, data) = (
            Site::on(Call::SetUserData, block.kind, block.extent),
            self.identity(),
        );
        if self
            .call(&step.context, site, |hsa| {
                hsa.set_userdata(block.extent.address, data)
            })
            .is_ok()
        {
            block.extras_mut().userdata = data;
        }
        Ok(())
    }

    /// `watch` and `unwatch`. A block has at most one callback.
    pub(super) fn watch(&mut self, step: &Planned, block: &mut Block) -> Flow {
        let (address, wanted) = (block.extent.address, matches!(step.step.op, Op::Watch(_)));
        let (token, registered) = block.extras_mut().watch.unwrap_or((self.identity(), false));
        if registered == wanted && step.context.may_succeed() {
            return Ok(());
        }
        let site = Site::on(
            if wanted { Call::Watch } else { Call::Unwatch },
            block.kind,
            block.extent,
        );
        let change = |hsa: &crate::hsa::Hsa| {
            if wanted {
                hsa.watch(address, token)
            } else {
                hsa.unwatch(address)
            }
        };
        if self.call(&step.context, site, change).is_ok() {
            block.extras_mut().watch = Some((token, wanted));
        }
        Ok(())
    }

    /// `register`, `deregister` and `assign`, which must leave the content alone.
    pub(super) fn hint(&mut self, table: &Table, step: &Planned) -> Flow {
        for object in chosen(table, step, 0)
            .into_iter()
            .filter(|object| object.is_live())
        {
            let (context, extent) = (&step.context, object.extent());
            let site = |call| Site::on(call, object.kind(), extent);
            let _ = match step.step.op {
                Op::Register(_) => {
                    self.call(context, site(Call::Register), |hsa| hsa.register(extent))
                }
                Op::Deregister(_) => self.call(context, site(Call::Deregister), |hsa| {
                    hsa.deregister(extent)
                }),
                _ => {
                    let agent = self.named_agent(step)?;
                    self.call(context, site(Call::AssignAgent), |hsa| {
                        hsa.assign(extent.address, agent)
                    })
                }
            };
            self.verify(object, None);
        }
        Ok(())
    }

    pub(super) fn query(&mut self, table: &Table, step: &Planned, keys: &Query) -> Flow {
        let context = &step.context;
        if keys.name.is_none() {
            if let Ok(survey) = self.call(context, Site::bare(Call::PoolInfo), |hsa| {
                hsa.survey_again()
            }) {
                self.query_attributes(&survey);
            }
            return Ok(());
        }
        for object in chosen(table, step, 0) {
            let (extent, kind) = (object.extent(), object.kind());
            match object {
                Object::Block(block) => {
                    let site = Site::on(Call::PointerInfo, kind, extent);
                    let _ = self.call(context, site, |hsa| hsa.pointer_info(extent.address));
                    self.query_block(block);
                    self.query_gpus(&mut block.clone());
                }
                Object::Handle(handle) => {
                    self.note_race(object);
                    let site = Site::on(Call::HandleProperties, kind, extent);
                    if self
                        .call(context, site, |hsa| hsa.handle_properties(handle.value))
                        .is_ok()
                    {
                        self.query_handle(handle);
                    }
                }
                Object::Mapping(mapping) => {
                    self.check_permissions(
                        Site::on(Call::GetAccess, kind, extent),
                        &mut mapping.clone(),
                        &[],
                    );
                    self.check_edges(mapping);
                    self.query_mapping(mapping);
                }
                Object::Reservation(range) if self.is_alone() => {
                    self.check_whole(Site::on(Call::Reserve, kind, *range), *range);
                    self.query_reservation(*range);
                    if let Some(&gpu) = self.world.demand.gpus.first() {
                        self.check_unmapped(
                            range.end() - 1,
                            gpu,
                            Flaw::StillLive,
                            "an address that is only reserved",
                        );
                    }
                }
                Object::Gone(..) if kind != MemoryKind::Vmem && kind != MemoryKind::Shared => {
                    self.query_vacated(extent.address, kind);
                }
                Object::Reservation(_) | Object::Descriptor(_) | Object::Gone(..) => {}
            }
        }
        Ok(())
    }
}
