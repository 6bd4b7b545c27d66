//! Makes a scenario from a seed.
//!
//! A case is a series of moves. A move writes a step or a few, and first makes whatever they need,
//! so every case is valid and has no undefined behaviour. Each case draws its own [`Style`], which
//! leaves most moves out: a few moves made often go deeper than all of them made rarely.

mod blocks;
mod control;
mod object;
mod refusals;
mod style;
mod vmem;

use std::collections::BTreeSet;

use hsa_stress_model::machine::{AgentId, Machine};
use hsa_stress_scenario::{
    AgentKind, AgentRef, Kind, Need, OneOrMore, Op, Scenario, Status, Step, Time,
};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::object::Live;
use self::style::Style;
use super::coverage::{Setting, Situation};

/// A case takes a fraction of a second, so one that takes this long is stuck.
const TIMEOUT: Time = Time(std::time::Duration::from_secs(20));

/// A generated scenario.
#[derive(Debug)]
pub struct Case {
    /// The seed that gives it on this kind of machine.
    pub seed: u64,
    /// What it does.
    pub scenario: Scenario,
    /// The situation of each step, in [`walk`](hsa_stress_scenario::walk) order.
    pub(super) situations: Vec<Situation>,
}

/// The case of a seed, for a machine whose device offers `offered`. It does not depend on how
/// much memory is free.
pub fn generate(seed: u64, machine: &Machine, offered: &BTreeSet<Need>) -> Case {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let available: BTreeSet<Need> = offered.union(&machine.features).copied().collect();
    let style = Style::draw(&mut rng, machine, &available);
    let mut generator = Generator {
        rng,
        machine,
        available: &available,
        style: &style,
        setting: Setting::default(),
        room_bytes: style.room_bytes,
        objects: Vec::new(),
        names: 0,
        effort: style.effort,
        runs: 1,
        steps: Vec::new(),
        situations: Vec::new(),
    };
    generator.moves(style.length);
    generator.ending();
    let scenario = Scenario {
        description: Some(format!("Fuzz case {seed}")),
        timeout: Some(TIMEOUT),
        env: style.env.clone(),
        steps: generator.steps,
        ..Scenario::default()
    };
    Case {
        seed,
        scenario,
        situations: generator.situations,
    }
}

/// A move. It gives up, with `None`, where the machine or the moment does not suit it.
type Move = fn(&mut Generator) -> Option<()>;

/// A case being written.
struct Generator<'c> {
    rng: ChaCha8Rng,
    machine: &'c Machine,
    available: &'c BTreeSet<Need>,
    style: &'c Style,
    setting: Setting,
    /// The most memory that [`Self::objects`] may hold.
    room_bytes: u64,
    /// What is live. Inside a loop or a thread, only what that has made.
    objects: Vec<Live>,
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
        for _ in 0..count {
            let chosen = self.style.moves.choose_weighted(&mut self.rng, |m| m.1);
            if let Ok(&(chosen, _)) = chosen {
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
        self.spend(on.map_or(1, |object| object.count));
        let state = on.map(Live::state);
        self.situations
            .push(Situation::of(&op, state, self.setting));
        self.steps.push(Step {
            expect: (!statuses.is_empty()).then(|| statuses.to_vec().into()),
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

    fn gpus(&self) -> Vec<AgentId> {
        self.machine.agents_of(AgentKind::Gpu).collect()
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

    /// An object of a kind that suits. If none is live, one is made. Any descriptor stands for both
    /// kinds of them.
    fn obtain(&mut self, kind: Kind, suits: impl Fn(&Live) -> bool) -> Option<Live> {
        let either = kind == Kind::BlockDescriptor;
        let wanted = |it: &Live| (it.kind == kind || (either && it.is_descriptor())) && suits(it);
        self.find(wanted).or_else(|| {
            match kind {
                Kind::Block => self.alloc(),
                Kind::Pages => self.alloc_pages(),
                Kind::Reservation => self.reserve(),
                Kind::Handle => self.create(),
                Kind::Mapping => self.map(),
                Kind::HandleDescriptor | Kind::BlockDescriptor => self.export(),
                Kind::View => self.import(),
                Kind::IpcHandle => None,
            }?;
            self.find(wanted)
        })
    }
}
