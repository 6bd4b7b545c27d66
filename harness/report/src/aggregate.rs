//! Outcomes gathered by trial, so that a thousand repeats read as one line with a rate.

use std::collections::{BTreeMap, BTreeSet};
use std::{iter, slice};

use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_scenario::Check;

use super::words::{self, count};
use crate::stack::StackRecord;

/// The verdicts, most severe first. A trial takes the most severe that any attempt had, so one
/// that fails only sometimes has failed.
const BY_SEVERITY: [Verdict; 7] = [
    Verdict::Failed,
    Verdict::Invalid,
    Verdict::CouldNotTest,
    Verdict::KnownFailure,
    Verdict::Passed,
    Verdict::Skipped,
    Verdict::NotRun,
];

/// A verdict's place in [`BY_SEVERITY`].
pub(super) fn rank(verdict: Verdict) -> Option<usize> {
    BY_SEVERITY.iter().position(|&listed| listed == verdict)
}

/// The trials of all the groups, each with its group.
pub(super) fn all_trials(
    groups: &[StackGroup],
) -> impl Iterator<Item = (&StackGroup, &TrialResults)> {
    groups
        .iter()
        .flat_map(|group| iter::repeat(group).zip(group.trials()))
}

/// Each verdict that some trial has, most severe first, with its total in words: `2 failed`.
pub(super) fn verdict_totals(groups: &[StackGroup]) -> impl Iterator<Item = (Verdict, String)> {
    BY_SEVERITY.into_iter().filter_map(|verdict| {
        let total = match groups.iter().flat_map(|group| group.with(verdict)).count() {
            0 => return None,
            number if verdict == Verdict::KnownFailure => count(number, &words::verdict(verdict)),
            number => format!("{number} {}", words::verdict(verdict)),
        };
        Some((verdict, total))
    })
}

/// The trials that ran on one stack: a runtime and a device.
pub struct StackGroup {
    pub stack: StackRecord,
    by_name: BTreeMap<String, TrialResults>,
}

/// The names of trials, under the reason that they share.
type TrialsByReason<'a> = BTreeMap<String, BTreeSet<&'a str>>;

/// Every attempt at one trial.
pub struct TrialResults {
    /// The first attempt that had the most severe verdict.
    pub worst: Outcome,
    /// How many attempts ran.
    pub attempts: u64,
    /// How many of them failed.
    pub failures: u64,
    /// Their time together.
    pub duration_us: u64,
    /// The first finding of each signature on each line, and how many attempts had it.
    pub distinct_findings: Vec<(Finding, u64)>,
    /// The checks that any of them could not make, and why.
    pub not_checked: BTreeMap<Check, String>,
}

/// What an outcome added to what was known of its trial.
pub struct Added<'o> {
    /// Whether it gave the trial its first verdict, or a more severe one.
    pub verdict: bool,
    /// The findings that no earlier attempt had.
    pub findings: Vec<&'o Finding>,
}

impl StackGroup {
    pub fn new(stack: StackRecord) -> Self {
        let by_name = BTreeMap::new();
        Self { stack, by_name }
    }

    /// Counts an outcome.
    pub fn add<'o>(&mut self, outcome: &'o Outcome) -> Added<'o> {
        let mut added = Added {
            verdict: !self.by_name.contains_key(&outcome.name),
            findings: Vec::new(),
        };
        let entry = self.by_name.entry(outcome.name.clone());
        let trial = entry.or_insert_with(|| TrialResults {
            worst: outcome.clone(),
            attempts: 0,
            failures: 0,
            duration_us: 0,
            distinct_findings: Vec::new(),
            not_checked: BTreeMap::new(),
        });
        if rank(outcome.verdict) < rank(trial.worst.verdict) {
            trial.worst = outcome.clone();
            added.verdict = true;
        }
        let ran = !matches!(outcome.verdict, Verdict::NotRun | Verdict::Skipped);
        trial.attempts += u64::from(ran);
        trial.failures += u64::from(outcome.verdict == Verdict::Failed);
        trial.duration_us = trial.duration_us.saturating_add(outcome.duration_us);
        trial.not_checked.extend(outcome.not_checked.clone());
        let key = |f: &Finding| (f.signature, f.line, f.excuse.is_some());
        for finding in &outcome.findings {
            let mut earlier = trial.distinct_findings.iter_mut();
            match earlier
                .find(|(seen, _)| key(seen) == key(finding) && !seen.has_other_cause(finding))
            {
                // Only one attempt looks for the cause, and it is seldom the first to end.
                Some((seen, attempts)) => {
                    *attempts += 1;
                    if seen.cause.is_none() && finding.cause.is_some() {
                        seen.clone_from(finding);
                    }
                }
                None => {
                    added.findings.push(finding);
                    trial.distinct_findings.push((finding.clone(), 1));
                }
            }
        }
        added
    }

    /// The trials, by name.
    pub fn trials(&self) -> impl Iterator<Item = &TrialResults> {
        self.by_name.values()
    }

    pub fn get(&self, name: &str) -> Option<&TrialResults> {
        self.by_name.get(name)
    }

    /// The trials with a verdict.
    pub fn with(&self, verdict: Verdict) -> impl Iterator<Item = &TrialResults> {
        self.trials()
            .filter(move |trial| trial.worst.verdict == verdict)
    }

    /// The totals: `2 failed, 40 passed, 1 skipped`.
    pub fn totals(&self) -> String {
        let totals = verdict_totals(slice::from_ref(self)).map(|(_, total)| total);
        match totals.collect::<Vec<_>>() {
            totals if totals.is_empty() => count(0, "scenario"),
            totals => totals.join(", "),
        }
    }

    /// The gaps in coverage, each under its heading: what was skipped, not run or not checked,
    /// known failures that did not show, and notes.
    pub fn gaps(&self) -> Vec<(&'static str, TrialsByReason<'_>)> {
        let stopped = |verdict| {
            self.names_by(|trial| {
                let reason = trial.worst.reason.as_deref().unwrap_or("no reason given");
                Vec::from_iter((trial.worst.verdict == verdict).then(|| reason.to_owned()))
            })
        };
        let passes = self.names_by(|trial| trial.worst.unexpected_passes.clone());
        let mut gaps = vec![
            ("Invalid", stopped(Verdict::Invalid)),
            ("Could not test", stopped(Verdict::CouldNotTest)),
            ("Skipped", stopped(Verdict::Skipped)),
            ("Not run", stopped(Verdict::NotRun)),
            (
                "Not checked",
                across_lines(self.names_by(TrialResults::unchecked)),
            ),
            ("Known failures that did not show", passes),
            ("Notes", self.names_by(|trial| trial.worst.notes.clone())),
        ];
        gaps.retain(|(_, names)| !names.is_empty());
        gaps
    }

    fn names_by(&self, keys: impl Fn(&TrialResults) -> Vec<String>) -> TrialsByReason<'_> {
        let mut names = TrialsByReason::new();
        for (name, trial) in &self.by_name {
            for key in keys(trial) {
                names.entry(key).or_default().insert(name.as_str());
            }
        }
        names
    }
}

/// Joins the reasons that differ only in the line that they name. Each trial's own result keeps that.
fn across_lines(reasons: TrialsByReason<'_>) -> TrialsByReason<'_> {
    let mut alike = BTreeMap::<String, Vec<_>>::new();
    for (reason, names) in reasons {
        let general = reason.split_once("line ").map(|(before, after)| {
            let after = after.trim_start_matches(|it: char| it.is_ascii_digit());
            format!("{before}a step{after}")
        });
        let general = general.unwrap_or_else(|| reason.clone());
        alike.entry(general).or_default().push((reason, names));
    }
    let join = |(general, mut all): (String, Vec<(String, BTreeSet<_>)>)| match all.len() {
        1 => all.remove(0),
        _ => (
            general,
            all.into_iter().flat_map(|(_, names)| names).collect(),
        ),
    };
    alike.into_iter().map(join).collect()
}

impl TrialResults {
    /// `failed 3 of 20 runs (15%)`, for a trial that ran more than once and failed.
    pub fn failure_rate(&self) -> Option<String> {
        let (failures, attempts) = (self.failures, self.attempts);
        (failures > 0 && attempts > 1).then(|| {
            // Neither a rare failure nor a rare pass may be rounded away.
            let percent = match failures * 100 / attempts {
                0 => "under 1".to_owned(),
                whole => whole.to_string(),
            };
            format!("failed {failures} of {attempts} runs ({percent}%)")
        })
    }

    /// What qualifies the verdict: the failure rate, or else why the trial stopped.
    pub fn rate_or_reason(&self) -> Option<String> {
        self.failure_rate().or(self.worst.reason.clone())
    }

    /// The checks that could not be made, by reason, as `leak, cost: no counter`.
    pub fn unchecked(&self) -> Vec<String> {
        words::unchecked(&self.not_checked)
    }

    /// The distinct findings.
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.distinct_findings.iter().map(|(finding, _)| finding)
    }

    /// Those that have no excuse.
    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings().filter(|finding| finding.excuse.is_none())
    }
}
