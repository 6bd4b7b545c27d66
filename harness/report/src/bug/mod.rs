//! Bugs: findings gathered by their cause, so that one defect is one report however often it shows.

pub mod cause;
mod link;
pub(crate) mod report;
#[cfg(test)]
mod tests;
mod title;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

use hsa_stress_model::signature::Signature;
use hsa_stress_protocol::results::{Excuse, Finding};

pub(crate) use self::link::{Link, links};
pub use self::report::{Program, Triage};
pub use self::title::title;
use crate::folder::folder_name;
use crate::stack::StackRecord;
use crate::words::{self, count, some_of};
use crate::{StackGroup, TrialResults};

/// A finding, and the trial that had it.
#[derive(Debug, Clone)]
pub struct Sighting {
    /// The trial's name.
    pub trial: String,
    /// The finding.
    pub finding: Finding,
    /// How long a run of the trial took.
    pub duration_us: u64,
    /// How often the trial failed, if it ran more than once.
    pub(crate) rate: Option<String>,
}

/// The findings of one stack that have one cause.
#[derive(Debug, Clone)]
pub struct Bug {
    /// Its folder in `bugs/`, or for a known failure its id.
    pub name: String,
    /// Where it was seen.
    pub stack: StackRecord,
    /// There is at least one, and the worst is first.
    pub sightings: Vec<Sighting>,
}

impl Bug {
    /// Its worst finding.
    pub fn lead(&self) -> &Finding {
        &self.sightings[0].finding
    }

    /// Whether it fails a run.
    pub fn is_new(&self) -> bool {
        self.lead().excuse.is_none()
    }

    /// What is wrong, in a sentence.
    pub fn title(&self) -> String {
        match &self.lead().excuse {
            Some(Excuse::Known { reason, .. }) => words::one_line(reason),
            _ => title(self.lead()),
        }
    }

    /// Its signatures, with the worst first.
    pub fn signatures(&self) -> Vec<Signature> {
        let mut seen = BTreeSet::new();
        let all = self.sightings.iter().map(|it| it.finding.signature);
        all.filter(|&it| seen.insert(it)).collect()
    }

    /// The worst sighting in each trial that shows it.
    pub fn by_trial(&self) -> Vec<&Sighting> {
        let mut seen = HashSet::new();
        let all = self.sightings.iter();
        all.filter(|it| seen.insert(&it.trial)).collect()
    }

    /// `28 scenarios: a, b, c, d and 24 more`, with the rate of any that ran more than once.
    pub(crate) fn extent(&self) -> String {
        let trials = self.by_trial();
        let names = trials.iter().map(|it| match &it.rate {
            Some(rate) => format!("{}: {rate}", it.trial),
            None => it.trial.clone(),
        });
        let names = some_of(names, trials.len());
        format!("{}: {names}", count(trials.len(), "scenario"))
    }

    /// Its signatures but the worst, if there are any.
    pub(crate) fn other_symptoms(&self) -> Option<String> {
        let others = Vec::from_iter(self.signatures()[1..].iter().map(Signature::to_string));
        (!others.is_empty()).then(|| others.join(", "))
    }
}

/// Worst first. Of equal symptoms, one with evidence and with little else going on says the most.
fn order(sighting: &Sighting) -> impl Ord + use<> {
    let finding = &sighting.finding;
    (
        finding.signature_by_cause().severity(),
        finding.signature_by_cause() != finding.signature,
        !cause::has_evidence(finding),
        finding.circumstances.len(),
        Reverse(finding.amount),
        (sighting.trial.clone(), finding.line, finding.signature),
    )
}

fn sightings(trial: &TrialResults) -> impl Iterator<Item = Sighting> {
    trial.findings().map(|finding| Sighting {
        trial: trial.worst.name.clone(),
        finding: finding.clone(),
        duration_us: trial.worst.duration_us,
        rate: trial.failure_rate(),
    })
}

/// The bugs of each stack in turn: the new ones first, and the worst of those first.
pub(crate) fn bugs(groups: &[StackGroup]) -> Vec<Bug> {
    let (mut all, mut taken) = (Vec::new(), HashSet::new());
    for group in groups {
        let mut sightings = Vec::from_iter(group.trials().flat_map(sightings));
        sightings.sort_by_cached_key(|it| (it.finding.excuse.is_some(), order(it)));
        for sightings in link::partition(sightings) {
            let name = match &sightings[0].finding {
                Finding {
                    excuse: Some(Excuse::Known { id, .. }),
                    ..
                } => id.clone(),
                lead => folder_name(&title::name(lead), &mut taken),
            };
            let stack = group.stack.clone();
            all.push(Bug {
                name,
                stack,
                sightings,
            });
        }
    }
    all
}
