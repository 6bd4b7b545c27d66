//! Which combinations of call, state and status the fuzzer has seen.
//!
//! A case depends on its seed alone, so that the seed replays it. Coverage therefore steers by
//! choosing among seeds: of several cases, the one with the most that is rare is run.

use std::collections::{HashMap, HashSet};

use hsa_stress_model::machine::MemoryId;
use hsa_stress_protocol::results::Outcome;
use hsa_stress_scenario::{Kind, Mistake, Op, Status, Via, walk};

use super::generate::Case;

/// What surrounds a step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Setting {
    pub threads: bool,
    pub looped: bool,
    pub restarted: bool,
    pub faulty: bool,
}

impl Setting {
    /// Whether the step runs once, on the main thread.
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
    pub marks: u16,
}

/// An operation, with the state that it meets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Situation {
    op: &'static str,
    mistake: Option<Mistake>,
    state: Option<Condition>,
    setting: Setting,
}

impl Situation {
    pub fn of(op: &Op, state: Option<Condition>, setting: Setting) -> Self {
        let mistake = match op {
            Op::Misuse(keys) => Some(keys.case),
            _ => None,
        };
        Self {
            op: op.word(),
            mistake,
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

/// Each situation of a case, with each status that its step allows.
fn aims(case: &Case) -> HashSet<(Situation, Status)> {
    let steps = walk(&case.scenario.steps).zip(&case.situations);
    let aims = steps.flat_map(|(step, &situation)| {
        let allowed = step.expect.as_deref().unwrap_or(&[Status::SUCCESS]);
        allowed.iter().map(move |&status| (situation, status))
    });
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
