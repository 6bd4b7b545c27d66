//! Which combinations of call, state and status the fuzzer has seen.
//!
//! A case depends on its seed alone, so that the seed replays it. Coverage therefore steers by
//! choosing among seeds: of several cases, the one with the most that is rare is run.

use std::collections::{HashMap, HashSet};

use hsa_stress_model::machine::MemoryId;
use hsa_stress_protocol::results::Outcome;
use hsa_stress_scenario::op::{End, FreeVia, ImportVia, Start};
use hsa_stress_scenario::{Expect, Kind, Mistake, Op, Status, Step, Via, walk};

use super::generate::Case;

/// What surrounds a step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Setting {
    pub threads: bool,
    pub looped: bool,
    pub restarted: bool,
    pub faulty: bool,
    /// How its process began, unless that is the worker.
    pub start: Option<Start>,
    /// Whether other processes run at the same time.
    pub racing: bool,
}

impl Setting {
    /// Whether the step runs once, on the main thread of its process.
    pub fn is_top(self) -> bool {
        !self.threads && !self.looped
    }
}

/// The state of the object that a step acts on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Condition {
    pub kind: Kind,
    pub memory: MemoryId,
    pub via: Via,
    /// A coarse logarithm of its size.
    pub magnitude: u32,
    /// A bit for each thing that has been done to it.
    pub marks: u32,
}

/// The keys that make an operation take another path through the runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Variant {
    Plain,
    Mistake(Mistake),
    Free(Option<FreeVia>),
    Import(Option<ImportVia>),
    Chain,
    ListedAgents,
    Restart { keeps: bool, unloads: bool },
    AtStart,
    Processes(Start, End),
}

impl Variant {
    fn of(op: &Op) -> Self {
        match op {
            Op::Misuse(keys) => Self::Mistake(keys.case),
            Op::Free(keys) => Self::Free(keys.via),
            Op::Import(keys) => Self::Import(keys.via),
            Op::Copy(keys) if keys.chain == Some(true) => Self::Chain,
            Op::IpcAttach(keys) if keys.agents.is_some() => Self::ListedAgents,
            Op::Reinit(keys) => Self::Restart {
                keeps: keys.keep == Some(true),
                unloads: keys.unload == Some(true),
            },
            Op::Inject(keys) if keys.is_at_start() => Self::AtStart,
            _ => op
                .processes()
                .map_or(Self::Plain, |it| Self::Processes(it.start, it.end)),
        }
    }
}

/// An operation, with the state that it meets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Situation {
    op: &'static str,
    variant: Variant,
    /// Whether it passes only part of its object.
    is_partial: bool,
    state: Option<Condition>,
    setting: Setting,
}

impl Situation {
    pub fn of(op: &Op, state: Option<Condition>, setting: Setting) -> Self {
        Self {
            op: op.word(),
            variant: Variant::of(op),
            is_partial: op.row().window != Default::default(),
            state,
            setting,
        }
    }
}

/// How many cases have met each situation with each status.
#[derive(Debug, Default)]
pub struct Coverage {
    /// A status that a step allows is counted once it has been tried for, whether or not it came,
    /// so that one which never comes does not stay attractive.
    tried: HashMap<(Situation, Status), u32>,
    seen: HashSet<(Situation, Status)>,
}

/// The statuses that a step is written to get. One that allows any counts as a single attempt.
fn sought(step: &Step) -> &[Status] {
    match &step.expect {
        None => &[Status::SUCCESS],
        Some(Expect::Any) => &[Status::ERROR],
        Some(listed) => listed,
    }
}

/// Each situation of a case, with each status that its step seeks.
fn aims(case: &Case) -> HashSet<(Situation, Status)> {
    let steps = walk(&case.scenario.steps).zip(&case.situations);
    let aims = steps
        .flat_map(|(step, &situation)| sought(step).iter().map(move |&status| (situation, status)));
    aims.collect()
}

impl Coverage {
    /// How much of a case is rare. Length counts for something, but not in proportion.
    pub fn novelty(&self, case: &Case) -> u64 {
        let rarity = |aim| (1 << 20) / u64::from(1 + self.tried.get(aim).unwrap_or(&0));
        aims(case).iter().map(rarity).sum::<u64>() / (case.situations.len() as u64 + 16)
    }

    /// Counts what a case tried, and what came of it.
    pub fn record(&mut self, case: &Case, outcome: &Outcome) {
        for aim in aims(case) {
            *self.tried.entry(aim).or_default() += 1;
        }
        for step in &outcome.steps {
            if let Some(&situation) = case.situations.get(step.index as usize) {
                let statuses = step.statuses.keys();
                self.seen
                    .extend(statuses.map(|&status| (situation, status)));
            }
        }
    }

    /// How many combinations have been seen.
    pub fn seen(&self) -> usize {
        self.seen.len()
    }
}
