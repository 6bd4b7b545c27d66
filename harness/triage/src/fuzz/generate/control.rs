//! Moves that hold other steps, or that act on the whole runtime.

use std::mem::take;

use hsa_stress_scenario::op::{
    Action, Alloc, Each, Nothing, Of, Parallel, Query, Random, Reinit, Repeat, Touch, Toward,
};
use hsa_stress_scenario::{
    AgentKind, Distribution, Kind, Need, Op, Part, Size, SizeRange, Sizes, Time,
};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use super::style::{MIB, PAGE};

/// Steady churn of small blocks has no reason to pause, so it gets less than the default limit.
const CHURN_LATENCY: Time = Time(std::time::Duration::from_millis(250));

impl Generator<'_> {
    /// Writes a step with a body. The body starts with no objects and gives back all that it
    /// makes, so it is valid however often and on however many threads it runs.
    fn block(&mut self, op: Op, body: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        let (threads, times) = match &op {
            Op::Parallel(keys) => (keys.threads.map(u64::from), None),
            Op::Repeat(keys) => (None, keys.times),
            _ => (None, None),
        };
        self.nest(op, |this| {
            this.runs *= threads.or(times).unwrap_or(1);
            this.room_bytes /= 2 * threads.unwrap_or(1);
            this.setting.threads |= threads.is_some();
            this.setting.looped |= threads.is_none();
            body(this);
            this.destroy_all();
        })
    }

    /// Writes a step whose body `body` writes, with no objects at first. What that changes of the
    /// setting ends with it.
    pub(super) fn nest(&mut self, op: Op, body: impl FnOnce(&mut Self)) -> Option<()> {
        self.step(op, None);
        let mut step = self.steps.pop()?;
        let steps = take(&mut self.steps);
        let objects = (take(&mut self.objects), take(&mut self.gone));
        let outer = (self.setting, self.room_bytes, self.runs, self.depth);
        body(self);
        let inner = std::mem::replace(&mut self.steps, steps);
        (self.objects, self.gone) = objects;
        (self.setting, self.room_bytes, self.runs, self.depth) = outer;
        if inner.is_empty() {
            self.situations.pop();
            return None;
        }
        *step.op.body_mut()? = inner;
        self.steps.push(step);
        Some(())
    }

    fn looping(&mut self, least: u64, most: u64) -> Op {
        Op::Repeat(Repeat {
            times: Some(Distribution::Log.draw(least, most, &mut self.rng)),
            ..Repeat::default()
        })
    }

    fn threads(&mut self) -> Option<Op> {
        let threads = self
            .any(&[2, 3, 4, 4, 8, 16])
            .filter(|_| self.setting.is_top())?;
        Some(Op::Parallel(Parallel {
            threads: Some(threads),
            ..Default::default()
        }))
    }

    /// A short cycle, many times over.
    pub(super) fn repeat(&mut self) -> Option<()> {
        let most = self.affords(8).clamp(8, 1024);
        let op = Some(self.looping(most / 4, most)).filter(|_| !self.setting.looped)?;
        self.block(op, |this| {
            let count = this.rng.random_range(1..=5);
            this.moves(count);
            Some(())
        })
    }

    /// Threads that each have objects of their own.
    pub(super) fn parallel(&mut self) -> Option<()> {
        let op = self.threads()?;
        self.block(op, Self::repeat)
    }

    /// Threads that all make the same call on the same object, and undo it.
    pub(super) fn contend(&mut self) -> Option<()> {
        let op = self.threads()?;
        let object = self.shareable(match self.style.races_for_handles {
            true => &[],
            false => &[Kind::Mapping, Kind::HandleDescriptor],
        })?;
        let rounds = self.looping(128, 1024);
        self.block(op, |this| this.block(rounds, |this| this.read(&object)))
    }

    /// One thread that makes the same call on the same object many times, and undoes it.
    pub(super) fn cycle(&mut self) -> Option<()> {
        let object = self.setting.is_top().then(|| self.shareable(&[]))??;
        let rounds = self.looping(4, self.affords(8).clamp(4, 256));
        self.block(rounds, |this| this.read(&object))
    }

    /// A small group that calls can be made on without changing it, of no kind in `barred`.
    fn shareable(&mut self, barred: &[Kind]) -> Option<Live> {
        let kind = self
            .any(&[
                Kind::Block,
                Kind::BlockDescriptor,
                Kind::Handle,
                Kind::HandleDescriptor,
                Kind::Mapping,
                Kind::IpcHandle,
            ])
            .filter(|it| !barred.contains(it))?;
        self.obtain(kind, |object| object.count <= 2)
    }

    /// Writes a step that leaves an object as it is.
    fn read(&mut self, object: &Live) -> Option<()> {
        let exportable = self.has(Need::Dmabuf).is_some() && self.is_gpu(object.place.agent);
        match object.kind {
            Kind::BlockDescriptor | Kind::HandleDescriptor => self.import_from(object),
            Kind::IpcHandle => self.attach_from(object),
            Kind::Mapping if !self.one_in(3) => self.retain_from(object),
            Kind::Handle if !self.one_in(3) => self.export_from(object),
            Kind::Block if exportable && self.one_in(3) => self.export_from(object),
            _ => {
                let name = Some(object.all());
                self.step(Op::Query(Query { name }), Some(object));
                Some(())
            }
        }
    }

    /// Threads that divide a group among them, and free what another thread allocated.
    pub(super) fn divide(&mut self) -> Option<()> {
        let op = self.threads()?;
        let blocks = self.obtain(Kind::Block, |o| o.count > 1 && !o.is(Mark::Shared))?;
        self.block(op, |this| {
            let keys = Touch {
                name: blocks.all(),
                ..Touch::default()
            };
            this.step(Op::Write(keys), Some(&blocks));
            let free = this.undoing(&blocks, Part::All);
            this.step(free, Some(&blocks));
            this.alloc()
        })?;
        self.forget(|object| object.name == blocks.name);
        Some(())
    }

    /// The same blocks from every agent, pool or region.
    pub(super) fn everywhere(&mut self) -> Option<()> {
        let may_name_all = self.machine.agents_of(AgentKind::Gpu).count() == self.gpus.len();
        let of = (self.any(Of::ALL)).filter(|_| self.setting.is_top() && may_name_all)?;
        let (place, _) = self.any(&self.style.sources)?;
        let bytes = self.bytes().min(self.room_bytes / 2);
        self.block(
            Op::Each(Each {
                of,
                ..Each::default()
            }),
            |this| {
                let block = this.describe(Kind::Block, place, bytes, 1);
                let keys = Alloc {
                    name: block.name.clone(),
                    size: bytes.into(),
                    ..Alloc::default()
                };
                this.step(Op::Alloc(keys), None);
                this.objects.push(block);
                Some(())
            },
        )
    }

    /// Churn: many calls for one step.
    pub(super) fn workload(&mut self) -> Option<()> {
        let source = self
            .any(&self.style.sources)
            .filter(|_| self.setting.is_top())?;
        let largest = self.bytes().max(PAGE).min(self.room_bytes);
        let model = self.describe(Kind::Block, source.0, largest, 1);
        let Alloc {
            agent, via, memory, ..
        } = self.keys(&model, source);
        let actions = [Action::Alloc, Action::Alloc, Action::Free, Action::Query];
        let times = Distribution::Log.draw(self.affords(4), self.affords(1), &mut self.rng);
        self.spend(times);
        let keys = Random {
            times: Some(times),
            time: None,
            size: Sizes::Range(SizeRange {
                min: Size::bytes(1),
                max: Size::bytes(largest),
                distribution: self.maybe(&[Distribution::Log]),
            }),
            agent,
            via,
            memory,
            live: Some(
                (self.room_bytes / largest).clamp(1, 1 << self.rng.random_range(2..=10)) as u32,
            ),
            mix: Some(
                actions
                    .map(|action| (action, self.rng.random_range(1..=4)))
                    .into(),
            ),
            seed: Some(self.rng.random()),
        };
        self.step(Op::Random(keys), Some(&model));
        self.steps.last_mut()?.max_latency = (largest <= 4 * MIB).then_some(CHURN_LATENCY);
        Some(())
    }

    pub(super) fn settle(&mut self) -> Option<()> {
        let top = self.setting.is_top();
        top.then(|| self.step(Op::Settle(Nothing {}), None))
    }

    /// A restart costs as much as many other moves, so a process has one at most.
    pub(super) fn restart(&mut self) -> Option<()> {
        (self.setting.is_top() && !self.setting.restarted).then(|| {
            let keeps = self.style.restarts_with_objects;
            let keys = Reinit {
                keep: keeps.then_some(true),
                unload: self.maybe(&[true]),
            };
            self.step(Op::Reinit(keys), None);
            self.forget(|object| !(keeps && object.kind.outlives_runtime()));
            for kept in &mut self.objects {
                let ended = [Mark::Locked, Mark::LockedTwice, Mark::Registered];
                kept.marks.retain(|mark| !ended.contains(mark));
                kept.marks
                    .extend(kept.kind.is_descriptor().then_some(Mark::Orphaned));
                kept.users.truncate(1);
            }
            self.spend(100);
            self.setting.restarted = true;
        })
    }

    /// Takes a reference to the runtime and drops it, which must change nothing.
    pub(super) fn reference(&mut self) -> Option<()> {
        self.step(Op::Init(Nothing {}), None);
        self.query();
        self.step(Op::ShutDown(Nothing {}), None);
        Some(())
    }

    /// Ends a case: by tidying up, by leaving that to the worker, or rarely in a GPU fault.
    pub(super) fn ending(&mut self) {
        let private = self.find(|object| {
            object.kind == Kind::Block && !object.is(Mark::OnGpu) && object.is_whole()
        });
        match private.filter(|_| self.has(Need::Disruptive).is_some() && self.one_in(16)) {
            Some(block) => {
                let (name, agent) = (block.all(), None);
                self.step(Op::Fault(Toward { name, agent }), Some(&block));
            }
            None if self.one_in(2) => self.destroy_all(),
            None => {}
        }
    }
}
