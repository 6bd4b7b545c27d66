//! Steps as C: which code writes each, and those that hold others or give objects back.

use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_scenario::op::Repeat;
use hsa_stress_scenario::{Call, Op, Order, Part, Size, Via};

use super::code::Code;
use super::objects::{Kind, Run};
use super::probes::Moment;
use super::{NoForm, Program};

impl Program<'_> {
    pub(super) fn step(&mut self, planned: &Planned) -> Result<(), NoForm> {
        let context = &planned.context;
        match &planned.step.op {
            Op::Alloc(keys) | Op::Create(keys) => self.allocate(planned, keys)?,
            Op::Free(keys) | Op::Release(keys) => self.undo(planned, keys.order, None)?,
            Op::Unreserve(keys) | Op::Unmap(keys) => self.undo(planned, keys.order, keys.size)?,
            Op::Close(_) => self.undo(planned, None, None)?,
            Op::Reserve(keys) => self.reserve(planned, keys)?,
            Op::Map(keys) => self.map(planned, keys)?,
            Op::SetAccess(keys) => self.set_access(planned, keys),
            Op::Retain(_) | Op::Export(_) | Op::Import(_) | Op::IpcAttach(_) => {
                self.derive(planned)?
            }
            Op::Copy(keys) => self.copy(planned, keys),
            Op::Query(keys) if keys.name.is_none() => {}
            Op::Write(_)
            | Op::Verify(_)
            | Op::Query(_)
            | Op::Lock(_)
            | Op::Unlock(_)
            | Op::AllowAccess(_)
            | Op::Fill(_)
            | Op::SetUserdata(_)
            | Op::Watch(_)
            | Op::Unwatch(_)
            | Op::Register(_)
            | Op::Deregister(_)
            | Op::Assign(_)
            | Op::SvmSet(_)
            | Op::Prefetch(_) => self.act(planned),
            Op::Misuse(keys) => self.misuse(keys.case, context)?,
            Op::Init(_) => self.call(Call::Init, "", Some(context)),
            Op::ShutDown(_) => self.call(Call::ShutDown, "", Some(context)),
            Op::Reinit(_) => self.restart(),
            Op::Settle(_) | Op::Recover(_) => {}
            Op::Repeat(keys) => self.repeat(planned, keys)?,
            Op::Parallel(keys) => self.parallel(planned, keys.threads)?,
            Op::Each(_) => self.steps(&planned.body)?,
            Op::Inject(_) => {
                return Err(NoForm::new("it needs the emulator to fail a driver call"));
            }
            Op::Fault(_) => return Err(NoForm::new("it makes a GPU fault")),
            Op::Random(_) => {
                return Err(NoForm::new(
                    "it has a `random` step that shrinking did not replace",
                ));
            }
        }
        Ok(())
    }

    fn steps(&mut self, steps: &[Planned]) -> Result<(), NoForm> {
        steps.iter().try_for_each(|planned| self.step(planned))
    }

    /// The objects of a step's first or second reference.
    pub(super) fn used(&self, planned: &Planned, which: usize) -> Vec<Run> {
        let op = &planned.step.op;
        let undefined = self.failure.trial.scenario.allow_undefined == Some(true) && op.destroys();
        let stale = !planned.context.may_succeed() || matches!(op, Op::Query(_)) || undefined;
        let part = op.uses()[which].map_or(Part::All, |used| used.part);
        self.runs(planned.uses[which], part, stale)
    }

    fn repeat(&mut self, planned: &Planned, keys: &Repeat) -> Result<(), NoForm> {
        let (first, round) = (self.batches.len(), self.identifiers.like("round"));
        self.loops += 1;
        let (mut body, written) = self.nested(|this| this.steps(&planned.body));
        self.loops -= 1;
        written?;
        let rounds = keys.times.unwrap_or(self.failure.finding.iteration + 1);
        self.hoist(first, &mut body, &round, rounds)?;
        self.code.block(
            &format!("for (size_t {round} = 0; {round} < {rounds}; {round}++)"),
            body,
        );
        Ok(())
    }

    fn parallel(&mut self, planned: &Planned, threads: u32) -> Result<(), NoForm> {
        let mut changed = Vec::new();
        planned.visit(&mut |inner| {
            let op = &inner.step.op;
            changed.extend(
                op.changes()
                    .map(|_| inner.uses[usize::from(matches!(op, Op::Copy(_)))]),
            );
        });
        changed.retain(|&group| !self.runs(group, Part::All, false).is_empty());
        let first = self.batches.len();
        (self.threads, self.divided) = (Some(threads), changed.into_iter().collect());
        let (mut body, written) = self.nested(|this| this.steps(&planned.body));
        self.threads = None;
        written?;
        self.hoist(first, &mut body, "thread", threads.into())?;

        let (name, mut function) = (self.identifiers.like("work"), Code::default());
        if body.mentions("thread") {
            function.line("size_t thread = (size_t)argument;");
        }
        function.append(body);
        function.line("return NULL;");
        self.globals.line("");
        self.globals
            .block(&format!("static void *{name}(void *argument)"), function);
        self.code.line(format!("run_threads({name}, {threads});"));
        Ok(())
    }

    fn restart(&mut self) {
        self.tidy_up();
        let attributes = self.remember_attributes();
        self.call(Call::ShutDown, "", None);
        self.code.line("start();");
        attributes.iter().for_each(|check| self.probe(check));
    }

    fn undo(
        &mut self,
        planned: &Planned,
        order: Option<Order>,
        size: Option<Size>,
    ) -> Result<(), NoForm> {
        let mut runs = self.used(planned, 0);
        match order.unwrap_or_default() {
            Order::Reverse => runs.reverse(),
            Order::Random if runs.iter().map(Run::len).sum::<u64>() > 1 => {
                return Err(NoForm::new("it frees in a random order"));
            }
            _ => {}
        }
        for run in runs {
            let size = size.map(|size| self.bytes(size, self.batches[run.first.batch].place));
            if let (Some(size), Some((at, first))) = (&size, &run.first.site)
                && planned.context.may_succeed()
            {
                // One call also unmaps the neighbours that its size takes in.
                let span = first.start + 1..=first.start.saturating_add(size.here);
                for slot in self.groups.values_mut().flatten() {
                    slot.state.live &= !slot.site.as_ref().is_some_and(|(other, offsets)| {
                        other == at && span.contains(&offsets.start) && span.contains(&offsets.end)
                    });
                }
            }
            let size = size.map(|size| size.c);
            self.give_back(
                run,
                order == Some(Order::Reverse),
                size,
                Some(&planned.context),
            );
        }
        Ok(())
    }

    /// Gives back whatever is live, as the worker does at the end.
    pub(super) fn tidy_up(&mut self) {
        let groups = self.groups.keys();
        let mut runs: Vec<Run> = groups
            .flat_map(|&group| self.runs(group, Part::All, false))
            .collect();
        runs.sort_by_key(|run| self.batches[run.first.batch].kind);
        for run in runs {
            self.each(&run, false, |this, member| {
                (0..member.state.locks).for_each(|_| this.call(Call::Unlock, &member.value, None));
            });
            self.give_back(run, false, None, None);
        }
    }

    fn give_back(
        &mut self,
        mut run: Run,
        backwards: bool,
        size: Option<String>,
        context: Option<&Context>,
    ) {
        let works = context.is_none_or(Context::may_succeed) && run.first.state.live;
        self.each(&run, backwards, |this, member| {
            let value = &member.value;
            let range = format!("{value}, {}", size.as_ref().unwrap_or(&member.size));
            if works {
                this.watch(Moment::Ending, member);
            }
            match member.batch.kind {
                Kind::Block if member.batch.place.via == Via::Region => {
                    this.call(Call::RegionFree, value, context)
                }
                Kind::Block => this.call(Call::PoolFree, value, context),
                Kind::Pages => this.code.line(format!("munmap({range});")),
                Kind::Imported => this.call(Call::InteropUnmap, value, context),
                Kind::Attached => this.call(Call::IpcDetach, value, context),
                Kind::Reservation => this.call(Call::Unreserve, &range, context),
                Kind::Handle => this.call(Call::Release, value, context),
                Kind::Mapping => this.call(Call::Unmap, &range, context),
                Kind::HandleDescriptor => this.code.line(format!("close({value});")),
                Kind::BlockDescriptor => this.call(Call::CloseDmabuf, value, context),
            }
            if works {
                this.watch(Moment::Ended, member);
            }
        });
        self.change(&mut run, |state| state.live &= !works);
    }
}
