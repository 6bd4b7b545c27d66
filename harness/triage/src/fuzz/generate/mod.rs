//! Makes a scenario from a seed.
//!
//! A case is a series of moves. A move writes a step or a few, and first makes whatever they need,
//! so every case is valid and has no undefined behaviour. Each case draws its own [`Style`], which
//! leaves most moves out: a few moves made often go deeper than all of them made rarely.

mod blocks;
mod control;
mod moves;
mod object;
mod pages;
mod processes;
mod refusals;
mod sharing;
mod style;
mod theme;
mod vmem;
mod wrong_object;

use std::collections::BTreeSet;

use hsa_stress_model::machine::{AgentId, Machine};
use hsa_stress_scenario::{
    AgentRef, Expect, Kind, Need, OneOrMore, Op, Scenario, Size, Status, Step, Time, Tuning,
    TuningValue, Window, walk,
};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::object::Live;
use self::style::{PAGE, Style};
pub(super) use self::theme::Theme;
use super::coverage::{Setting, Situation};

/// A case takes a fraction of a second, so one that takes this long is stuck.
const TIMEOUT: Time = Time(std::time::Duration::from_secs(20));

/// About how many calls the moves of one style make, and the loops after them in a long case.
const STYLE_CALLS: u64 = 400;
const LOOP_CALLS: u64 = 6000;
/// How many styles a long case has, and how many loops each may try to write.
const LONG_STYLES: usize = 3;
const MOST_LOOPS: u32 = 16;

/// A generated scenario.
#[derive(Debug)]
pub struct Case {
    /// The seed that gives it on this kind of machine.
    pub seed: u64,
    /// What it does.
    pub scenario: Scenario,
    /// The situation of each step, in [`walk`](hsa_stress_scenario::walk) order.
    pub(super) situations: Vec<Situation>,
    /// Whether it shares memory by the IPC calls that a mainline kernel lacks.
    pub(super) uses_legacy_ipc: bool,
}

/// The case of a seed, for a machine whose device offers `offered`. It does not depend on how
/// much memory is free.
pub fn generate(seed: u64, machine: &Machine, offered: &BTreeSet<Need>) -> Case {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut available: BTreeSet<Need> = offered.union(&machine.features).copied().collect();
    let theme = Theme::of(seed);
    let count = if theme == Theme::Long { LONG_STYLES } else { 1 };
    let gpus = &style::draw_gpus(&mut rng, machine);
    let styles =
        Vec::from_iter((0..count).map(|_| Style::draw(&mut rng, theme, machine, gpus, &available)));
    let style = &styles[0];
    if style.env.contains_key(&Tuning::UseSvm) {
        available.remove(&Need::Svm);
    }
    let mut generator = Generator {
        rng,
        machine,
        gpus,
        available: &available,
        style,
        setting: Setting::default(),
        room_bytes: style.room_bytes,
        objects: Vec::new(),
        gone: Vec::new(),
        depth: 0,
        names: 0,
        effort: 0,
        runs: 1,
        steps: Vec::new(),
        situations: Vec::new(),
    };
    for style in &styles {
        (generator.style, generator.effort) = (style, STYLE_CALLS);
        generator.moves(style.length);
        if theme == Theme::Long {
            generator.loops();
        }
    }
    generator.ending();
    let uses_ipc = walk(&generator.steps).any(|step| step.op.is_ipc());
    let mode = (
        Tuning::EnableIpcModeLegacy,
        TuningValue(style.legacy_ipc.into()),
    );
    let mut env = style.env.clone();
    env.extend(uses_ipc.then_some(mode));
    let scenario = Scenario {
        description: Some(format!("Fuzz case {seed}")),
        timeout: Some(TIMEOUT),
        env,
        steps: generator.steps,
        ..Scenario::default()
    };
    Case {
        seed,
        scenario,
        situations: generator.situations,
        uses_legacy_ipc: uses_ipc && (style.legacy_ipc || !machine.contract().has_dmabuf_ipc),
    }
}

/// A move. It gives up, with `None`, where the machine or the moment does not suit it.
type Move = fn(&mut Generator) -> Option<()>;

/// A case being written.
struct Generator<'c> {
    rng: ChaCha8Rng,
    machine: &'c Machine,
    /// The GPUs that it may name.
    gpus: &'c [AgentId],
    available: &'c BTreeSet<Need>,
    style: &'c Style,
    setting: Setting,
    /// The most memory that [`Self::objects`] may hold.
    room_bytes: u64,
    /// What is live. Inside a loop or a thread, only what that has made.
    objects: Vec<Live>,
    /// What that has given back.
    gone: Vec<Live>,
    /// How many processes lie between the worker and the step.
    depth: u32,
    names: u32,
    /// About how many more calls the case may make.
    effort: u64,
    /// How often a step that is written now will run.
    runs: u64,
    steps: Vec<Step>,
    situations: Vec<Situation>,
}

impl Generator<'_> {
    fn moves(&mut self, count: u32) {
        self.moves_of(&self.style.moves, count);
    }

    fn loops(&mut self) {
        self.effort = LOOP_CALLS;
        self.moves_of(moves::LOOPS, MOST_LOOPS);
    }

    fn moves_of(&mut self, moves: &[(Move, u32)], count: u32) {
        for _ in 0..count {
            if let Ok(&(chosen, _)) = moves.choose_weighted(&mut self.rng, |m| m.1) {
                chosen(self);
            }
            if self.effort == 0 {
                return;
            }
        }
    }

    /// Writes a step that must succeed.
    fn step(&mut self, op: Op, on: Option<&Live>) {
        self.expecting(op, on, &[]);
    }

    /// Writes a step that may return any of `statuses`.
    fn expecting(&mut self, op: Op, on: Option<&Live>, statuses: &[Status]) {
        let expect = (!statuses.is_empty()).then(|| statuses.to_vec().into());
        self.write(op, on, expect);
    }

    /// Writes a step that may succeed or be refused.
    fn attempt(&mut self, op: Op, on: Option<&Live>) {
        self.write(op, on, Some(Expect::Any));
    }

    fn write(&mut self, op: Op, on: Option<&Live>, expect: Option<Expect>) {
        self.spend(on.map_or(1, |object| object.count));
        let state = on.map(Live::state);
        self.situations
            .push(Situation::of(&op, state, self.setting));
        self.steps.push(Step {
            expect,
            ..op.into()
        });
    }

    fn spend(&mut self, calls: u64) {
        self.effort = self.effort.saturating_sub(calls * self.runs);
    }

    /// How many times the case can afford something that makes about `calls` calls.
    fn affords(&self, calls: u64) -> u64 {
        (self.effort / self.runs / calls).max(2)
    }

    fn has(&self, need: Need) -> Option<()> {
        self.available.contains(&need).then_some(())
    }

    fn one_in(&mut self, times: u32) -> bool {
        self.rng.random_ratio(1, times)
    }

    fn any<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        choices.choose(&mut self.rng).copied()
    }

    /// One of `choices` now and then, and otherwise nothing, which leaves a key at its default.
    fn maybe<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        self.any(choices).filter(|_| self.one_in(3))
    }

    /// An offset below `bytes`, as a multiple of `unit`. Those at and beside the edges of pages and of
    /// the object are the likeliest.
    fn offset(&mut self, bytes: u64, unit: u64) -> u64 {
        let any = self.rng.random_range(0..bytes);
        let page = any / PAGE * PAGE;
        let choices = [
            any,
            any,
            page,
            page,
            page.saturating_sub(1),
            page + 1,
            0,
            bytes - 1,
        ];
        self.any(&choices).unwrap_or(any).min(bytes - 1) / unit * unit
    }

    /// Now and then part of an object of `bytes`, in multiples of `unit`; otherwise all of it.
    fn window(&mut self, bytes: u64, unit: u64) -> Window {
        let usable = bytes / unit * unit;
        if usable == 0 || !self.one_in(3) {
            return Window::default();
        }
        let start = self.offset(usable, unit);
        let length = self.offset(usable - start, unit) + unit;
        Window {
            offset: (start != 0).then_some(Size::bytes(start)),
            size: (start + length != bytes).then_some(Size::bytes(length)),
        }
    }

    /// One to three of `agents`, in order.
    fn some_of(&mut self, agents: &[AgentId]) -> Vec<AgentId> {
        let count = self.rng.random_range(1..=3);
        let chosen: BTreeSet<_> = (0..count).filter_map(|_| self.any(agents)).collect();
        chosen.into_iter().collect()
    }

    fn label(&self, agent: AgentId) -> AgentRef {
        self.machine.agents[agent].label
    }

    fn labels(&self, agents: &[AgentId]) -> OneOrMore<AgentRef> {
        OneOrMore(agents.iter().map(|&agent| self.label(agent)).collect())
    }

    /// A live object that suits, with a bias to the latest, so that moves build on each other.
    fn find(&mut self, suits: impl Fn(&Live) -> bool) -> Option<Live> {
        let all: Vec<&Live> = self.objects.iter().filter(|o| suits(o)).collect();
        let latest = all.last().filter(|_| self.rng.random());
        latest.or(all.choose(&mut self.rng)).copied().cloned()
    }

    /// An object of a kind that suits. If none is live, one is made.
    fn obtain(&mut self, kind: Kind, suits: impl Fn(&Live) -> bool) -> Option<Live> {
        let wanted = |it: &Live| it.kind == kind && suits(it);
        self.find(wanted).or_else(|| {
            match kind {
                Kind::Block => self.alloc(),
                Kind::Pages => self.alloc_pages(),
                Kind::Reservation => self.reserve(),
                Kind::Handle => self.create(),
                Kind::Mapping => self.map(),
                Kind::HandleDescriptor => self.export_handles(),
                Kind::BlockDescriptor => self.export_blocks(),
                Kind::View => self.view(),
                Kind::IpcHandle => self.ipc_create(),
            }?;
            self.find(wanted)
        })
    }
}
