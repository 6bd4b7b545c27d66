//! What changed between two runs: in the stack, in which scenarios fail, and in behaviour that no
//! check forbids.
//!
//! Findings match by signature, unless their causes are seen to differ, and whether they are known or
//! not. Addresses, times and how often something happened are not differences.

mod html;
mod report;
#[cfg(test)]
mod tests;
mod text;
mod trial;

use std::collections::BTreeSet;
use std::iter::zip;

use hsa_stress_protocol::results::{Excuse, Finding};

pub use self::report::ComparisonReport;
use self::trial::{Change, TrialChange};
use crate::bug::{Bug, Sighting, bugs};
use crate::words::count;
use crate::{Results, StackGroup, TrialResults, Verbosity};

/// Results that cannot be one side of a comparison.
#[derive(Debug, thiserror::Error)]
#[error("{name} holds results of {stacks} stacks; compare takes one stack a side")]
pub struct NotOneStack {
    name: String,
    stacks: usize,
}

/// The results of one stack.
pub struct Side {
    name: String,
    results: Results,
    group: StackGroup,
    bugs: Vec<Bug>,
}

impl Side {
    /// `name` says where the results came from.
    pub fn new(name: String, results: Results) -> Result<Self, NotOneStack> {
        // Merging is what notices that a lone shard is not the whole run.
        let results = Results::merge([results]);
        let mut groups = results.groups();
        let stacks = groups.len();
        if stacks != 1 {
            return Err(NotOneStack { name, stacks });
        }
        Ok(Self {
            name,
            results,
            bugs: bugs(&groups),
            group: groups.remove(0),
        })
    }

    /// The text of a trial's file, as it was when it ran.
    fn source(&self, trial: &TrialResults) -> &str {
        let mut runs = self.results.runs.iter();
        runs.find_map(|run| run.sources.get(&trial.worst.file))
            .map_or("", String::as_str)
    }
}

/// A fact of the stack, with its value on each side.
struct FactChange<'a> {
    name: &'a str,
    values: [&'a str; 2],
}

/// A bug of one side that the other lacks, in all or in some of the trials that both ran.
struct BugChange<'a> {
    /// Only its sightings that the other side lacks.
    bug: Bug,
    /// The same bug on the other side.
    counterpart: Option<&'a Bug>,
    /// Whether the other side made its check in full in none of those trials, and so may have it too.
    is_unchecked: bool,
}

impl BugChange<'_> {
    /// Where it came or went.
    fn extent(&self) -> String {
        let trials = self.bug.by_trial();
        let such_as = if trials.len() > 1 { ", such as" } else { ":" };
        let extent = format!(
            "{}{such_as} {}",
            count(trials.len(), "scenario"),
            trials[0].trial
        );
        match self.counterpart {
            Some(_) => format!("both sides have it, but differ in {extent}"),
            None if self.is_unchecked => format!("in {extent}, where A did not check it in full"),
            None => format!("in {extent}"),
        }
    }
}

/// The differences from side A to side B.
pub struct Comparison<'a> {
    sides: [&'a Side; 2],
    facts: Vec<FactChange<'a>>,
    trials: Vec<TrialChange<'a>>,
    /// The bugs of A alone, and of B alone.
    bugs: [Vec<BugChange<'a>>; 2],
}

/// Whether two findings of one trial are the same. A known race has another symptom each time.
fn is_counterpart(a: &Finding, b: &Finding) -> bool {
    match (&a.excuse, &b.excuse) {
        (Some(Excuse::Known { id, .. }), Some(Excuse::Known { id: other, .. })) if id == other => {
            true
        }
        _ => a.resembles(b),
    }
}

/// The bugs of `side` with a finding that `other` lacks in a trial that it ran. If it `must_check`, it
/// must also have made that check.
fn bugs_only_in<'a>(side: &Side, other: &'a Side, must_check: bool) -> Vec<BugChange<'a>> {
    let is_unchecked = |it: &Sighting| {
        let trial = other.group.get(&it.trial);
        trial.is_some_and(|trial| trial.not_checked.contains_key(&it.finding.signature.check))
    };
    let change = |bug: &Bug| {
        let mut lacking = bug.clone();
        lacking.sightings.retain(|it| {
            let trial = other.group.get(&it.trial);
            let ran_here = side
                .group
                .get(&it.trial)
                .is_some_and(|it| it.worst.verdict.is_result());
            ran_here
                && trial.is_some_and(|trial| {
                    trial.worst.verdict.is_result()
                        && !trial
                            .findings()
                            .any(|other| is_counterpart(other, &it.finding))
                        && !(must_check && is_unchecked(it))
                })
        });
        (!lacking.sightings.is_empty()).then(|| BugChange {
            counterpart: other.bugs.iter().find(|it| it.name == bug.name),
            is_unchecked: lacking.sightings.iter().all(is_unchecked),
            bug: lacking,
        })
    };
    side.bugs.iter().filter_map(change).collect()
}

impl<'a> Comparison<'a> {
    /// Compares B with A, which is the earlier or the trusted one.
    pub fn new(a: &'a Side, b: &'a Side) -> Self {
        let sides = [a, b];
        let stacks = sides.map(|side| &side.group.stack);
        let names: BTreeSet<_> = stacks.iter().flat_map(|stack| stack.facts.keys()).collect();
        let facts = names.into_iter().map(|name| FactChange {
            name,
            values: stacks.map(|stack| stack.facts.get(name).map_or("(none)", String::as_str)),
        });
        let facts = facts.filter(|fact| fact.values[0] != fact.values[1]);
        let trials = sides.iter().flat_map(|side| side.group.trials());
        let names: BTreeSet<_> = trials.map(|trial| trial.worst.name.as_str()).collect();
        let trials = names.into_iter().map(|name| TrialChange::new(name, sides));
        Self {
            sides,
            facts: facts.collect(),
            trials: trials.collect(),
            bugs: [bugs_only_in(a, b, true), bugs_only_in(b, a, false)],
        }
    }

    /// It is incomplete if no scenario ran on both sides, or if B stopped early where A did not.
    pub fn report(&self, verbosity: Verbosity) -> ComparisonReport {
        let compared = |trial: &TrialChange| trial.change.is_comparable();
        let b_is_partial = !self.sides[1].results.summary.problems.is_empty();
        let missing = |trial: &TrialChange| trial.is_missing_from_b(b_is_partial);
        let [a, b] = self.sides.map(|side| &side.group.stack);
        ComparisonReport {
            regressions: (self.bugs[1].len(), "regression"),
            is_complete: self.trials.iter().any(compared) && !self.trials.iter().any(missing),
            totals: self.totals(),
            problems: self.problems().collect(),
            title_suffix: format!(" from {a} to {b}"),
            text: text::render(self, verbosity),
            html: html::render(self),
        }
    }

    fn with(&self, change: Change) -> impl Iterator<Item = &TrialChange<'a>> {
        self.trials
            .iter()
            .filter(move |trial| trial.change == change)
    }

    /// The bugs that came and went, under their headings, if there are any.
    fn bug_sections(&self) -> impl Iterator<Item = (Change, &'static str, &[BugChange<'a>])> {
        let [gone, new] = &self.bugs;
        let sections = [
            (Change::NewlyFailing, "New in B", &new[..]),
            (Change::Fixed, "Gone in B", &gone[..]),
        ];
        sections.into_iter().filter(|(.., bugs)| !bugs.is_empty())
    }

    /// Each kind of change that is shown in detail, with its trials.
    fn sections(&self) -> impl Iterator<Item = (Change, Vec<&TrialChange<'a>>)> {
        let kinds = Change::ALL.iter().copied();
        let kinds = kinds.filter(|change| !matches!(change, Change::Same | Change::Neither));
        let sections = kinds.map(|change| (change, Vec::from_iter(self.with(change))));
        sections.filter(|(_, trials)| !trials.is_empty())
    }

    /// `1 newly failing, 2 fixed, 40 the same`.
    fn totals(&self) -> String {
        let totals = Change::ALL.iter().filter_map(|&change| {
            let number = self.with(change).count();
            (number > 0).then(|| format!("{number} {change}"))
        });
        let unchecked = self.sides[1]
            .group
            .trials()
            .filter(|it| !it.not_checked.is_empty() || it.worst.left_out().next().is_some());
        let unchecked = Some(unchecked.count()).filter(|&number| number > 0);
        let unchecked = unchecked.map(|number| format!("; {number} not checked in full in B"));
        totals.collect::<Vec<_>>().join(", ") + &unchecked.unwrap_or_default()
    }

    /// What was wrong with either run as a whole.
    fn problems(&self) -> impl Iterator<Item = String> {
        zip(["A", "B"], self.sides).flat_map(|(letter, side)| {
            let problems = side.results.summary.problems.iter();
            problems.map(move |problem| format!("in {letter}, {problem}"))
        })
    }
}
