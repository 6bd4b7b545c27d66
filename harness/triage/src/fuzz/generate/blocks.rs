//! Moves on blocks and on ordinary pages.

use hsa_stress_model::machine::{AgentId, Reach};
use hsa_stress_model::plan::{KERNEL_COPY_BYTES, copy_kernel};
use hsa_stress_scenario::op::{
    Alloc, AllowAccess, CopyKeys, Fill, How, Lock, Prefetch, Query, SvmSet, Touch, Toward,
};
use hsa_stress_scenario::{
    AgentKind, AgentRef, Flag, Grain, Kind, Need, Op, Size, Status as S, Via,
};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use super::style::{MIB, NamedPlace, sources};

/// The largest objects whose every byte is touched.
const WHOLE_BYTES: u64 = 4 * MIB;

impl Generator<'_> {
    /// The keys that make an object, with defaults left out.
    pub(super) fn keys(&self, object: &Live, (place, memory): NamedPlace) -> Alloc {
        let agent = Some(self.label(place.agent));
        Alloc {
            name: object.name.clone(),
            size: object.bytes.into(),
            agent: agent.filter(|&agent| agent != AgentRef::GPU && place.via != Via::System),
            via: Some(place.via).filter(|&via| via != Via::Pool),
            memory,
            count: Some(object.count).filter(|&count| count != 1),
            ..Alloc::default()
        }
    }

    pub(super) fn is_gpu(&self, agent: AgentId) -> bool {
        self.machine.agents[agent].is_gpu()
    }

    pub(super) fn alloc(&mut self) -> Option<()> {
        let source @ (place, _) = self.any(&self.style.sources)?;
        let bytes = self.bytes();
        let count = self.make_room(bytes)?;
        let mut block = self.describe(Kind::Block, place, bytes, count);
        block.users.push(place.agent);
        if self.is_gpu(place.agent) || place.via == Via::Region {
            block.marks.insert(Mark::OnGpu);
        }
        let mut keys = self.keys(&block, source);
        let mut statuses: &[S] = &[];
        if place.via == Via::Pool && self.one_in(12) {
            // Which flags there are depends on the release and on the driver.
            keys.flags = Some(Flag(1 << self.rng.random_range(0..4)).into());
            statuses = &[S::SUCCESS, S::INVALID_ARGUMENT, S::OUT_OF_RESOURCES];
            block.marks.insert(Mark::Doubtful);
        }
        self.expecting(Op::Alloc(keys), Some(&block), statuses);
        self.objects.push(block);
        Some(())
    }

    pub(super) fn alloc_pages(&mut self) -> Option<()> {
        let cpu = self.machine.agent(AgentKind::Cpu, 0).ok()?;
        let place = self.machine.place(cpu, Via::System, None).ok()?;
        let bytes = self.bytes();
        let count = self.make_room(bytes)?;
        let mut pages = self.describe(Kind::Pages, place, bytes, count);
        pages.users.push(cpu);
        self.step(Op::Alloc(self.keys(&pages, (place, None))), Some(&pages));
        self.objects.push(pages);
        Some(())
    }

    /// Writes or verifies, by an agent that has access.
    pub(super) fn touch(&mut self) -> Option<()> {
        let object = self.find(Live::is_memory)?;
        let part = self.part(&object);
        let keys = Touch {
            name: object.name.part(self.maybe(&[part]).unwrap_or_default()),
            by: self.maybe(&object.users).map(|agent| self.label(agent)),
            whole: self
                .maybe(&[true])
                .filter(|_| object.bytes * object.count <= WHOLE_BYTES),
        };
        let op = if self.one_in(2) {
            Op::Write
        } else {
            Op::Verify
        };
        self.step(op(keys), Some(&object));
        Some(())
    }

    pub(super) fn query(&mut self) -> Option<()> {
        let everything = !self.setting.looped && self.one_in(16);
        let object = self.find(|object| !object.is_descriptor() && !everything);
        // Other threads change the table of handles, which the runtime reads without a lock.
        let unsafe_now = |object: &Live| self.setting.threads && object.kind == Kind::Handle;
        if object.as_ref().map_or(!everything, unsafe_now) {
            return None;
        }
        let name = object.as_ref().map(Live::all);
        self.step(Op::Query(Query { name }), object.as_ref());
        Some(())
    }

    pub(super) fn allow_access(&mut self) -> Option<()> {
        let block = self.obtain(Kind::Block, |_| true)?;
        let reach = &self.machine.memories[block.place.memory].reach;
        let able: Vec<AgentId> = (0..reach.len())
            .filter(|&a| reach[a] != Reach::Never)
            .collect();
        let granted = self.some_of(&able);
        let (name, agents) = (block.all(), self.labels(&granted));
        self.step(Op::AllowAccess(AllowAccess { name, agents }), Some(&block));
        self.update(&block, |block| {
            block.users = [&[block.place.agent], &granted[..]].concat()
        });
        self.mark(&block, Mark::OnGpu, true);
        Some(())
    }

    pub(super) fn fill(&mut self) -> Option<()> {
        let kernels = self.has(Need::KernelDispatch).is_some();
        let block = self.obtain(Kind::Block, |block| {
            let small = block.bytes * block.count <= WHOLE_BYTES;
            block.bytes >= 4 && small && (kernels || !block.is(Mark::OnGpu))
        })?;
        let words = self.rng.random_range(1..=block.bytes / 4);
        let keys = Fill {
            name: block.all(),
            value: self
                .maybe(&[0, u32::MAX])
                .unwrap_or_else(|| self.rng.random()),
            size: self.maybe(&[Size::bytes(4 * words)]),
            offset: None,
        };
        self.step(Op::Fill(keys), Some(&block));
        Some(())
    }

    pub(super) fn copy(&mut self) -> Option<()> {
        let machine = self.machine;
        // The agent that has to reach both sides of a copy.
        let engine =
            |object: &Live| Some(object.place.agent).filter(|&a| machine.agents[a].is_gpu());
        let serves = |one: &Live, other: &Live| {
            let cpu_reaches = || other.users.contains(&one.place.agent) || engine(other).is_some();
            engine(one).map_or_else(cpu_reaches, |gpu| {
                one.users.contains(&gpu) && other.users.contains(&gpu)
            })
        };
        let usable = |object: &Live| object.is_memory() && !object.is(Mark::Doubtful);
        let to = self.find(|to| usable(to) && to.count <= 16)?;
        let from = self.find(|from| {
            usable(from) && from.origin != to.origin && serves(from, &to) && serves(&to, from)
        })?;
        let kernels = self.has(Need::KernelDispatch).is_some();
        let gpus = [engine(&from), engine(&to)];
        let can = |how, bytes| kernels || copy_kernel(how, gpus, bytes).is_none();
        let plain = ![&from, &to].iter().any(|object| object.is(Mark::Vmem));
        let fits = from.bytes.min(to.bytes);
        let most = fits.min(if can(How::Async, WHOLE_BYTES) {
            WHOLE_BYTES
        } else {
            KERNEL_COPY_BYTES - 1
        });
        let some = self.rng.random_range(1..=most);
        let bytes = self.maybe(&[some]).unwrap_or(most);
        let keys = CopyKeys {
            from: from.all(),
            to: to.all(),
            how: self
                .maybe(&[How::Sync])
                .filter(|&how| plain && can(how, bytes)),
            size: (bytes != fits).then_some(Size::bytes(bytes)),
            ..Default::default()
        };
        self.step(Op::Copy(keys), Some(&to));
        Some(())
    }

    pub(super) fn tag(&mut self) -> Option<()> {
        let block = self.obtain(Kind::Block, |_| true)?;
        self.step(Op::SetUserdata(block.on()), Some(&block));
        self.mark(&block, Mark::Tagged, true);
        Some(())
    }

    /// Does something to an object, or undoes it if it has been done.
    fn toggle(&mut self, object: &Live, mark: Mark, [set, clear]: [Op; 2]) {
        self.step(if object.is(mark) { clear } else { set }, Some(object));
        self.mark(object, mark, !object.is(mark));
    }

    pub(super) fn watch(&mut self) -> Option<()> {
        let block = self.obtain(Kind::Block, |_| true)?;
        let ops = [Op::Watch(block.on()), Op::Unwatch(block.on())];
        self.toggle(&block, Mark::Watched, ops);
        Some(())
    }

    pub(super) fn register(&mut self) -> Option<()> {
        let pages = self.obtain(Kind::Pages, |_| true)?;
        let ops = [Op::Register(pages.on()), Op::Deregister(pages.on())];
        self.toggle(&pages, Mark::Registered, ops);
        Some(())
    }

    pub(super) fn assign(&mut self) -> Option<()> {
        let memories = &self.machine.memories;
        let coarse = |block: &Live| memories[block.place.memory].grain == Some(Grain::Coarse);
        let block = self.obtain(Kind::Block, coarse)?;
        let agent = self.any(&block.users).map(|agent| self.label(agent));
        let name = block.all();
        self.step(Op::Assign(Toward { name, agent }), Some(&block));
        Some(())
    }

    pub(super) fn lock(&mut self) -> Option<()> {
        let free = |pages: &Live| !pages.is(Mark::LockedTwice) && !pages.is(Mark::Managed);
        let pages = self.obtain(Kind::Pages, free)?;
        let again = pages.is(Mark::Locked);
        let gpus = self.gpus();
        let listed = self.one_in(2).then(|| self.some_of(&gpus));
        let pools = sources(self.machine).into_iter();
        let own =
            pools.filter(|(place, _)| place.agent == pages.place.agent && place.via == Via::Pool);
        let keys = Lock {
            name: pages.all(),
            agents: listed.as_ref().map(|listed| self.labels(listed)),
            memory: self.maybe(&own.filter_map(|(_, key)| key).collect::<Vec<_>>()),
            ..Default::default()
        };
        self.step(Op::Lock(keys), Some(&pages));
        let lock = if again {
            Mark::LockedTwice
        } else {
            Mark::Locked
        };
        self.mark(&pages, lock, true);
        self.update(&pages, |pages| {
            pages.users.truncate(1);
            pages.users.extend(listed.unwrap_or(gpus));
        });
        Some(())
    }

    pub(super) fn unlock(&mut self) -> Option<()> {
        let pages = self.find(|pages| pages.is(Mark::Locked))?;
        self.step(Op::Unlock(pages.on()), Some(&pages));
        let held = [Mark::LockedTwice, Mark::Locked]
            .into_iter()
            .find(|&lock| pages.is(lock))?;
        self.mark(&pages, held, false);
        self.update(&pages, |pages| pages.users.truncate(1));
        Some(())
    }

    /// Sets SVM attributes of ordinary pages, or moves pages that have them.
    pub(super) fn manage(&mut self) -> Option<()> {
        self.has(Need::Svm)?;
        let pages = self.obtain(Kind::Pages, |pages| !pages.is(Mark::Locked))?;
        let gpu = self.any(&self.gpus()).map(|gpu| self.label(gpu))?;
        let (name, agent) = (pages.all(), self.any(&[AgentRef::CPU, gpu]));
        let op = if pages.is(Mark::Managed) && self.one_in(2) {
            Op::Prefetch(Prefetch {
                name,
                agent,
                ..Default::default()
            })
        } else {
            Op::SvmSet(SvmSet {
                name,
                agents: Some(self.labels(&self.gpus())),
                preferred: agent.filter(|_| self.one_in(2)),
                read_mostly: self.maybe(&[true, false]),
                ..Default::default()
            })
        };
        self.step(op, Some(&pages));
        self.mark(&pages, Mark::Managed, true);
        Some(())
    }
}
