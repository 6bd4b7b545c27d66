//! What each operation does. A step passes over objects that were never made, so that one failed
//! call neither ends a scenario nor hides what comes after it.

mod alloc;
mod blocks;
mod control;
mod exhaust;
mod free;
mod grants;
mod lifecycle;
mod locks;
mod sharing;
mod transfer;
mod vmem;

use hsa_stress_model::object::{Block, Object};
use hsa_stress_model::plan::Planned;
use hsa_stress_model::table::Table;
use hsa_stress_scenario::{Op, Part};

use super::Flow;
use super::runner::Runner;

impl Runner<'_> {
    /// Runs steps in order.
    #[inline]
    pub fn run(&mut self, table: &mut Table, steps: &[Planned]) -> Flow {
        steps.iter().try_for_each(|step| self.step(table, step))
    }

    /// Runs one step with its checks.
    pub fn step(&mut self, table: &mut Table, step: &Planned) -> Flow {
        self.line = step.context.line;
        self.site = None;
        if step.indexed {
            self.check_indices(table, step)?;
        }
        let calls = self.measures.calls;
        let done = match &step.step.op {
            Op::Repeat(keys) => return self.repeat(table, step, keys),
            Op::Each(_) => return self.run(table, &step.body),
            Op::Random(keys) => return self.random(step, keys),
            Op::Parallel(keys) => self.parallel(table, step, keys.threads),
            Op::Alloc(keys) | Op::Create(keys) => self.make(table, step, keys),
            Op::Free(keys) | Op::Release(keys) => self.destroy(table, step, keys.order, None),
            Op::Unreserve(keys) | Op::Unmap(keys) => {
                self.destroy(table, step, keys.order, keys.size)
            }
            Op::Close(_) => self.destroy(table, step, None, None),
            Op::Write(keys) => self.write(table, step, keys),
            Op::Verify(keys) => self.verify_step(table, step, keys),
            Op::Fill(keys) => self.fill(table, step, keys),
            Op::Copy(keys) => self.copy(table, step, keys),
            Op::Fault(_) => self.fault(table, step),
            Op::Lock(_) => self.each_block(table, step, Self::lock),
            Op::Unlock(_) => self.each_block(table, step, |this, step, block| {
                this.unlock(&step.context, block);
                Ok(())
            }),
            Op::SvmSet(keys) => self.each_block(table, step, |this, step, block| {
                this.svm_set(step, keys, block);
                Ok(())
            }),
            Op::Prefetch(_) => self.each_block(table, step, Self::prefetch),
            Op::AllowAccess(_) => self.each_block(table, step, Self::allow_access),
            Op::SetUserdata(_) => self.each_block(table, step, Self::set_userdata),
            Op::Watch(_) | Op::Unwatch(_) => self.each_block(table, step, Self::watch),
            Op::Register(_) | Op::Deregister(_) | Op::Assign(_) => self.hint(table, step),
            Op::Query(keys) => self.query(table, step, keys),
            Op::Reserve(keys) => self.reserve(table, step, keys),
            Op::Map(keys) => self.map(table, step, keys),
            Op::SetAccess(keys) => self.set_access(table, step, keys),
            Op::Retain(_) | Op::Export(_) | Op::Import(_) | Op::IpcAttach(_) => {
                self.derive(table, step)
            }
            Op::Misuse(keys) => self.misuse(step, keys.case),
            Op::Reinit(_) => self.reinit(table, step),
            Op::Init(_) | Op::ShutDown(_) => self.count_reference(step),
            Op::Inject(keys) => self.inject(keys),
            Op::Recover(_) => {
                self.recover();
                Ok(())
            }
            Op::Settle(_) => Ok(()),
        };
        self.flush();
        done?;
        if self.watch.is_some() {
            let op = &step.step.op;
            let settles = matches!(op, Op::Settle(_));
            let returns = op.destroys()
                || matches!(
                    op,
                    Op::Settle(_) | Op::Reinit(_) | Op::Unlock(_) | Op::Parallel(_)
                );
            self.checkpoint(&step.context, self.measures.calls - calls, returns, settles);
        }
        Ok(())
    }

    /// Refuses an index past the end of a group whose size only shows now. After a failed call, or
    /// threads, a group may be short through no fault of the scenario's.
    fn check_indices(&self, table: &Table, step: &Planned) -> Flow {
        let state = &self.world.state;
        let certain =
            !state.refused.is_set() && !state.derailed.is_set() && self.world.demand.threads == 0;
        for (used, group) in step.step.op.uses().into_iter().zip(step.uses) {
            let Some(used) = used.filter(|_| certain) else {
                continue;
            };
            let len = table.groups[group].members.len();
            if len > 0 && used.part.least_len() > len as u64 {
                return Err(self.invalid(format!("`{used}` is past the end of a group of {len}")));
            }
        }
        Ok(())
    }

    /// Does something to each live block that a step changes, and checks the block afterwards.
    fn each_block(
        &mut self,
        table: &mut Table,
        step: &Planned,
        mut action: impl FnMut(&mut Self, &Planned, &mut Block) -> Flow,
    ) -> Flow {
        for object in chosen_mut(table, step) {
            if let Object::Block(block) = object {
                action(self, step, block)?;
                self.query_block(block);
                self.query_gpus(block);
                self.verify_from_everywhere(object, &step.agents);
                self.flush();
            }
        }
        Ok(())
    }
}

/// The part of its group that a step's first or second reference picks.
#[inline]
fn part(step: &Planned, which: usize) -> Part {
    step.step.op.uses()[which].map_or(Part::All, |used| used.part)
}

/// The objects that a step's first or second reference picks. Those that are gone are included
/// only if all are, for a step that tests stale arguments.
fn chosen<'t>(table: &'t Table, step: &Planned, which: usize) -> Vec<&'t Object> {
    let members = &table.groups[step.uses[which]].members;
    let picked = part(step, which)
        .indices(members.len())
        .map(|index| &members[index]);
    let any_live = picked.clone().any(Object::is_live);
    picked
        .filter(|object| object.is_live() || !any_live)
        .collect()
}

/// The live objects that a step changes.
fn chosen_mut<'t>(table: &'t mut Table, step: &Planned) -> impl Iterator<Item = &'t mut Object> {
    let members = table.groups[step.changes()].members.to_mut();
    let part = step
        .step
        .op
        .changes()
        .map_or(Part::All, |changed| changed.part);
    let (range, stride) = part.span(members.len());
    members[range]
        .iter_mut()
        .step_by(stride)
        .filter(|object| object.is_live())
}
