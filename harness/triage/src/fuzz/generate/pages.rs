//! Moves on ordinary pages: locks and managed memory.

use hsa_stress_scenario::op::{Lock, Prefetch, SvmAccess, SvmSet};
use hsa_stress_scenario::{AgentKind, AgentRef, Kind, Need, Op, Via, Window};

use super::Generator;
use super::object::{Live, Mark};
use super::style::sources;

impl Generator<'_> {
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

    pub(super) fn register(&mut self) -> Option<()> {
        let kind = self.any(&[Kind::Pages, Kind::Pages, Kind::Block])?;
        let object = self.obtain(kind, |_| true)?;
        let ops = [Op::Register(object.on()), Op::Deregister(object.on())];
        self.toggle(&object, Mark::Registered, ops);
        Some(())
    }

    pub(super) fn lock(&mut self) -> Option<()> {
        let free = |pages: &Live| !pages.is(Mark::LockedTwice) && !pages.is(Mark::Managed);
        let pages = self.obtain(Kind::Pages, free)?;
        let again = pages.is(Mark::Locked);
        let gpus = self.gpus.to_vec();
        let listed = self.one_in(2).then(|| self.some_of(&gpus));
        let pools = sources(self.machine, self.gpus).into_iter();
        let own =
            pools.filter(|(place, _)| place.agent == pages.place.agent && place.via == Via::Pool);
        let window @ Window { offset, size } = self.window(pages.bytes, 1);
        let keys = Lock {
            name: pages.all(),
            agents: listed.as_ref().map(|listed| self.labels(listed)),
            memory: self.maybe(&own.filter_map(|(_, key)| key).collect::<Vec<_>>()),
            offset,
            size,
        };
        self.step(Op::Lock(keys), Some(&pages));
        let lock = if again {
            Mark::LockedTwice
        } else {
            Mark::Locked
        };
        self.mark(&pages, lock, true);
        self.mark(&pages, Mark::OnGpu, true);
        self.update(&pages, |pages| {
            pages.users.truncate(1);
            if window == Window::default() {
                pages.users.extend(listed.unwrap_or(gpus));
            }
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
        let gpu = self.any(self.gpus).map(|gpu| self.label(gpu))?;
        let agent = self.any(&[AgentRef::CPU, gpu]);
        let window @ Window { offset, size } = self.window(pages.bytes, 1);
        if pages.is(Mark::Managed) && self.one_in(2) {
            let name = pages.all();
            self.step(
                Op::Prefetch(Prefetch {
                    name,
                    agent,
                    offset,
                    size,
                }),
                Some(&pages),
            );
        } else {
            self.set_attributes(&pages, agent, window);
        }
        Some(())
    }

    fn set_attributes(&mut self, pages: &Live, preferred: Option<AgentRef>, window: Window) {
        let gpus = self.gpus.to_vec();
        let access = self.maybe(&[SvmAccess::InPlace, SvmAccess::None]);
        let access = access.unwrap_or(SvmAccess::Accessible);
        let [agents, in_place, no_access] =
            [SvmAccess::Accessible, SvmAccess::InPlace, SvmAccess::None]
                .map(|it| (it == access).then(|| self.labels(&gpus)));
        let [read_mostly, coarse, read_only, hive_local, gpu_exec] =
            [(); 5].map(|()| self.maybe(&[true, false]));
        let keys = SvmSet {
            name: pages.all(),
            agents,
            in_place,
            no_access,
            preferred: preferred.filter(|_| self.one_in(2)),
            read_mostly,
            coarse,
            read_only,
            hive_local,
            gpu_exec,
            granularity: self.maybe(&[0, 4, 9, 18]),
            offset: window.offset,
            size: window.size,
        };
        self.step(Op::SvmSet(keys), Some(pages));
        self.update(pages, |pages| {
            pages.marks.insert(Mark::Managed);
            pages
                .marks
                .extend((read_only == Some(true)).then_some(Mark::ReadOnly));
            pages.users.truncate(1);
            // The model trusts only what it has read back, and ROCr cannot be asked for `gpu-exec`.
            let is_certain = window == Window::default() && gpu_exec.is_none();
            if is_certain && access != SvmAccess::None && !pages.is(Mark::ReadOnly) {
                pages.users.extend(gpus);
            }
        });
    }
}
