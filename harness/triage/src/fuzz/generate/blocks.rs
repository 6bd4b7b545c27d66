//! Moves on blocks, and on any memory.

use hsa_stress_model::machine::{AgentId, Reach};
use hsa_stress_scenario::op::{Alloc, AllowAccess, CopyKeys, Fill, How, Query, Touch, Toward};
use hsa_stress_scenario::{
    AgentRef, Flag, Grain, Kind, Op, Size, Status as S, Via, Window, limits,
};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use super::style::{MIB, NamedPlace, agents};

/// The largest objects whose every byte is touched.
const WHOLE_BYTES: u64 = 4 * MIB;

fn is_queryable(kind: Kind) -> bool {
    !kind.is_descriptor() && kind != Kind::IpcHandle
}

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
        let object = self.find(|object| !everything && is_queryable(object.kind));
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
        let able: Vec<AgentId> = agents(self.machine, self.gpus)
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
        let block = self.obtain(Kind::Block, |block| {
            let small = block.bytes * block.count <= WHOLE_BYTES;
            block.bytes >= 4 && small
        })?;
        let Window { offset, size } = self.window(block.bytes, 4);
        let keys = Fill {
            name: block.all(),
            value: self
                .maybe(&[0, u32::MAX])
                .unwrap_or_else(|| self.rng.random()),
            size,
            offset,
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
        let to = self.find(|to| usable(to) && to.count <= limits::CHAIN as u64)?;
        let from = self.find(|from| {
            usable(from) && from.origin != to.origin && serves(from, &to) && serves(&to, from)
        })?;
        let is_chain = to.count > 1 && self.one_in(2);
        let plain = ![&from, &to].iter().any(|object| object.is(Mark::Vmem));
        let shorter = from.bytes.min(to.bytes);
        let offset = self.one_in(3).then(|| self.offset(shorter, 1));
        let from_offset = (!is_chain && self.one_in(4)).then(|| self.offset(from.bytes, 1));
        let fits =
            (to.bytes - offset.unwrap_or(0)).min(from.bytes - from_offset.or(offset).unwrap_or(0));
        let most = fits.min(WHOLE_BYTES);
        let some = self.offset(most, 1) + 1;
        let bytes = self.maybe(&[some]).unwrap_or(most);
        let keys = CopyKeys {
            from: from.all(),
            to: to.all(),
            how: self.maybe(&[How::Sync]).filter(|_| plain && !is_chain),
            offset: offset.map(Size::bytes),
            from_offset: from_offset.map(Size::bytes),
            size: (bytes != shorter).then_some(Size::bytes(bytes)),
            chain: is_chain.then_some(true),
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
    pub(super) fn toggle(&mut self, object: &Live, mark: Mark, [set, clear]: [Op; 2]) {
        self.step(if object.is(mark) { clear } else { set }, Some(object));
        self.mark(object, mark, !object.is(mark));
    }

    pub(super) fn watch(&mut self) -> Option<()> {
        let block = self.obtain(Kind::Block, |_| true)?;
        let ops = [Op::Watch(block.on()), Op::Unwatch(block.on())];
        self.toggle(&block, Mark::Watched, ops);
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
}
