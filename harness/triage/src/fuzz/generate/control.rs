//! Moves that hold other steps, or that act on the whole runtime.

use hsa_stress_scenario::op::{
    Action, Alloc, Each, Nothing, Of, Parallel, Query, Random, Repeat, Touch, Toward,
};
use hsa_stress_scenario::{Distribution, Kind, Need, Op, Part, Size, SizeRange, Sizes, Time};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use super::style::{MIB, PAGE};
use super::vmem::{Derive, export, import, retain};
use crate::fuzz::coverage::Setting;

/// Steady churn of small blocks has no reason to pause, so it gets less than the default limit.
const CHURN_LATENCY: Time = Time(std::time::Duration::from_millis(250));

impl Generator<'_> {
    /// Writes a step with a body. The body starts with no objects and gives back all that it
    /// makes, so it is valid however often and on however many threads it runs.
    fn block(&mut self, op: Op, body: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        let (setting, room_bytes, runs) = (self.setting, self.room_bytes, self.runs);
        let threads = match &op {
            Op::Parallel(keys) => keys.threads.map(u64::from),
            _ => None,
        };
        let times = match &op {
            Op::Repeat(keys) => keys.times,
            _ => threads,
        };
        self.step(op, None);
        self.runs *= times.unwrap_or(1);
        let mut step = self.steps.pop()?;
        let steps = std::mem::take(&mut self.steps);
        let objects = std::mem::take(&mut self.objects);
        self.room_bytes /= 2 * threads.unwrap_or(1);
        self.setting = Setting {
            threads: setting.threads || threads.is_some(),
            looped: setting.looped || threads.is_none(),
            ..setting
        };
        body(self);
        self.destroy_all();
        let inner = std::mem::replace(&mut self.steps, steps);
        (self.objects, self.setting, self.room_bytes) = (objects, setting, room_bytes);
        self.runs = runs;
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
        let vmem = self.has(Need::Vmem).is_some();
        let kinds = [
            Kind::Block,
            Kind::BlockDescriptor,
            Kind::Handle,
            Kind::Mapping,
        ];
        let kind = self.any(&kinds[..if vmem { 4 } else { 2 }])?;
        let object = self.obtain(kind, |object| object.count <= 2)?;
        let rounds = self.looping(128, 1024);
        self.block(op, |this| this.block(rounds, |this| this.read(&object)))
    }

    /// Writes a step that leaves an object as it is.
    fn read(&mut self, object: &Live) -> Option<()> {
        let exportable = self.has(Need::Dmabuf).is_some() && self.is_gpu(object.place.agent);
        let op: fn(Derive) -> Op = match object.kind {
            _ if object.is_descriptor() => import,
            Kind::Mapping if !self.one_in(3) => retain,
            Kind::Handle if !self.one_in(3) => |keys| export(keys, None),
            Kind::Block if exportable && self.one_in(3) => |keys| export(keys, None),
            _ => {
                let name = Some(object.all());
                self.step(Op::Query(Query { name }), Some(object));
                return Some(());
            }
        };
        self.share(op, object).map(drop)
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
        self.objects.retain(|object| object.name != blocks.name);
        Some(())
    }

    /// The same blocks from every agent, pool or region.
    pub(super) fn everywhere(&mut self) -> Option<()> {
        let of = self.any(Of::ALL).filter(|_| self.setting.is_top())?;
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

    /// A restart costs as much as many other moves, so a case has one at most.
    pub(super) fn restart(&mut self) -> Option<()> {
        (self.setting.is_top() && !self.setting.restarted).then(|| {
            self.step(Op::Reinit(Default::default()), None);
            self.objects.clear();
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
