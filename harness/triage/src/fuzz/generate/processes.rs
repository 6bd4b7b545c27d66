//! Moves that start other processes.

use hsa_stress_scenario::op::{End, Inject, Parallel, Process, Start};
use hsa_stress_scenario::{Kind, Need, Op};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use crate::fuzz::coverage::Setting;

/// Starting a runtime takes about as long as this many calls.
const START_CALLS: u64 = 150;
/// How deep processes nest.
const MOST_DEPTH: u32 = 2;

/// The driver calls that the runtime makes as it starts.
const CALLS_AT_START: [&str; 8] = [
    "get-version",
    "get-process-apertures-new",
    "acquire-vm",
    "set-memory-policy",
    "alloc-memory-of-gpu",
    "map-memory-to-gpu",
    "create-event",
    "create-queue",
];

impl Generator<'_> {
    /// A process with a runtime of its own.
    pub(super) fn spawn(&mut self) -> Option<()> {
        let end = self.maybe(&[End::Kill]);
        let keys = Process {
            end,
            ..Process::default()
        };
        self.spawned(Op::Process(keys))
    }

    /// Several such processes at once.
    pub(super) fn race(&mut self) -> Option<()> {
        let keys = Parallel {
            processes: Some(self.any(&[2, 2, 3, 4]).filter(|_| !self.setting.racing)?),
            end: self.maybe(&[End::Kill]),
            ..Parallel::default()
        };
        self.spawned(Op::Parallel(keys))
    }

    fn spawned(&mut self, op: Op) -> Option<()> {
        let may_start = self.setting.is_top() && self.depth < MOST_DEPTH;
        let processes = op.processes().filter(|_| may_start)?;
        let count = u64::from(processes.count);
        let kinds = [
            Kind::IpcHandle,
            Kind::IpcHandle,
            Kind::BlockDescriptor,
            Kind::HandleDescriptor,
        ];
        let kind = self.any(&kinds)?;
        self.obtain(kind, |_| true);
        let inherited = self.inheritance(Start::Spawn);
        self.nest(op, |this| {
            this.enter(Start::Spawn, inherited);
            this.setting.racing |= count > 1;
            this.runs *= count;
            this.room_bytes /= 2 * count;
            if count == 1 && this.one_in(6) {
                this.fail_start();
            }
            if let Some(object) = this.find(|_| true) {
                match object.kind {
                    Kind::IpcHandle => this.attach_from(&object),
                    _ => this.import_from(&object),
                };
                this.touch();
            }
            let moves = this.rng.random_range(1..=24);
            this.moves(moves);
            if processes.end == End::Exit && this.one_in(2) {
                this.destroy_all();
            }
        })?;
        self.spend(START_CALLS * count);
        Some(())
    }

    /// Has the driver fail a call while the runtime first starts.
    fn fail_start(&mut self) -> Option<()> {
        self.has(Need::FaultInjection)?;
        let fault = Inject {
            call: self.any(&CALLS_AT_START)?.to_owned(),
            nth: self.maybe(&[2, 3, 5]),
            persistent: self.maybe(&[true]),
            errno: None,
            at_start: Some(true),
        };
        self.step(Op::Inject(fault), None);
        Some(())
    }

    /// A copy of the process, which reads and writes its copy of the host's memory. The driver
    /// does not serve it, so it makes no calls.
    pub(super) fn fork(&mut self) -> Option<()> {
        self.setting
            .is_top()
            .then(|| self.obtain(Kind::Pages, |_| true))?;
        let (start, end) = (Some(Start::Fork), self.maybe(&[End::Kill]));
        let op = match self.maybe(&[2, 3]) {
            None => Op::Process(Process {
                start,
                end,
                ..Process::default()
            }),
            processes => Op::Parallel(Parallel {
                processes,
                start,
                end,
                ..Parallel::default()
            }),
        };
        let inherited = self.inheritance(Start::Fork);
        self.nest(op, |this| {
            this.enter(Start::Fork, inherited);
            for _ in 0..this.rng.random_range(1..=4) {
                this.touch();
            }
        })?;
        self.spend(START_CALLS / 4);
        Some(())
    }

    /// The objects that a process sees if it starts here.
    fn inheritance(&self, start: Start) -> Vec<Live> {
        let is_seen = |it: &&Live| {
            let is_vram = it.kind == Kind::Block && self.is_gpu(it.place.agent);
            it.kind.is_inherited(start) && !is_vram
        };
        let mut seen = Vec::from_iter(self.objects.iter().filter(is_seen).cloned());
        for object in &mut seen {
            object.users.retain(|&agent| !self.is_gpu(agent));
            object.marks.insert(Mark::Inherited);
        }
        seen
    }

    fn enter(&mut self, start: Start, inherited: Vec<Live>) {
        self.setting = Setting {
            start: Some(start),
            racing: self.setting.racing,
            ..Setting::default()
        };
        self.depth += 1;
        self.objects = inherited;
    }
}
