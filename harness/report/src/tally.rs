//! Outcomes gathered by trial, so that a thousand repeats read as one line with a rate.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_scenario::Check;

use super::words::count;
use crate::stack::StackRecord;

/// The verdicts, from the one that most needs a reader's attention. A trial takes the first that
/// any attempt had, so one that fails only sometimes has failed.
pub(super) const BY_WEIGHT: [Verdict; 7] = [
    Verdict::Failed,
    Verdict::Invalid,
    Verdict::CouldNotTest,
    Verdict::KnownFailure,
    Verdict::Passed,
    Verdict::Skipped,
    Verdict::NotRun,
];

/// A verdict's place in [`BY_WEIGHT`].
pub(super) fn rank(verdict: Verdict) -> Option<usize> {
    BY_WEIGHT.iter().position(|&listed| listed == verdict)
}

/// All that ran on one runtime and device.
#[derive(Debug, Clone)]
pub struct Group {
    /// The stack, as the first of its runs recorded it.
    pub stack: StackRecord,
    /// Its trials.
    pub tally: Tally,
}

impl Group {
    pub(super) fn new(stack: StackRecord) -> Self {
        let tally = Tally::default();
        Self { stack, tally }
    }
}

/// Trials by name.
#[derive(Debug, Clone, Default)]
pub struct Tally(BTreeMap<String, TrialTally>);

/// Every attempt at one trial.
#[derive(Debug, Clone)]
pub struct TrialTally {
    /// The first attempt that had the weightiest verdict.
    pub shown: Outcome,
    /// How many attempts ran.
    pub attempts: u64,
    /// How many of them failed.
    pub failures: u64,
    /// Their time together.
    pub duration_us: u64,
    /// Their distinct findings.
    pub sightings: Vec<Sighting>,
    /// The checks that any of them could not make, and why.
    pub not_checked: BTreeMap<Check, String>,
}

/// One signature on one line, over all of a trial's attempts.
#[derive(Debug, Clone)]
pub struct Sighting {
    /// As it was first seen.
    pub finding: Finding,
    /// How many attempts had it.
    pub attempts: u64,
}

/// What an outcome added to what was known of its trial.
pub struct News<'o> {
    /// Whether it gave the trial its first verdict, or a weightier one.
    pub verdict: bool,
    /// The findings that no earlier attempt had.
    pub findings: Vec<&'o Finding>,
}

impl Tally {
    /// Counts an outcome.
    pub fn add<'o>(&mut self, outcome: &'o Outcome) -> News<'o> {
        let mut news = News {
            verdict: !self.0.contains_key(&outcome.name),
            findings: Vec::new(),
        };
        let trial = self
            .0
            .entry(outcome.name.clone())
            .or_insert_with(|| TrialTally {
                shown: outcome.clone(),
                attempts: 0,
                failures: 0,
                duration_us: 0,
                sightings: Vec::new(),
                not_checked: BTreeMap::new(),
            });
        if rank(outcome.verdict) < rank(trial.shown.verdict) {
            trial.shown = outcome.clone();
            news.verdict = true;
        }
        trial.attempts += u64::from(!matches!(
            outcome.verdict,
            Verdict::NotRun | Verdict::Skipped
        ));
        trial.failures += u64::from(outcome.verdict == Verdict::Failed);
        trial.duration_us = trial.duration_us.saturating_add(outcome.duration_us);
        trial.not_checked.extend(outcome.not_checked.clone());
        for finding in &outcome.findings {
            let key = |f: &Finding| (f.signature, f.line, f.excuse.is_some());
            match trial
                .sightings
                .iter_mut()
                .find(|seen| key(&seen.finding) == key(finding))
            {
                Some(seen) => seen.attempts += 1,
                None => {
                    news.findings.push(finding);
                    let finding = finding.clone();
                    trial.sightings.push(Sighting {
                        finding,
                        attempts: 1,
                    });
                }
            }
        }
        news
    }

    /// The trials, by name.
    pub fn trials(&self) -> impl Iterator<Item = &TrialTally> {
        self.0.values()
    }

    /// One trial.
    pub fn get(&self, name: &str) -> Option<&TrialTally> {
        self.0.get(name)
    }

    /// The trials with a verdict.
    pub fn with(&self, verdict: Verdict) -> impl Iterator<Item = &TrialTally> {
        self.trials()
            .filter(move |trial| trial.shown.verdict == verdict)
    }

    /// The totals: `2 failed, 40 passed, 1 skipped`.
    pub fn totals(&self) -> String {
        let totals = BY_WEIGHT.into_iter().filter_map(|verdict| {
            let number = self.with(verdict).count();
            (number > 0).then(|| super::words::verdicts(number, verdict))
        });
        match totals.collect::<Vec<_>>() {
            totals if totals.is_empty() => count(0, "scenario"),
            totals => totals.join(", "),
        }
    }

    /// What the run leaves open: under each heading, each reason with its trials' names. These
    /// are what was skipped, not run or not checked, and known failures that did not show.
    pub fn gaps(&self) -> Vec<(&'static str, BTreeMap<String, BTreeSet<&str>>)> {
        let reasons = |verdict| {
            move |trial: &TrialTally| {
                let reason = trial.shown.reason.as_deref().unwrap_or("no reason given");
                Vec::from_iter((trial.shown.verdict == verdict).then(|| reason.to_owned()))
            }
        };
        let unchecked = |trial: &TrialTally| {
            let checks = trial.not_checked.iter();
            checks
                .map(|(check, why)| format!("{check}: {why}"))
                .collect()
        };
        let gaps = [
            ("Invalid", self.names_by(reasons(Verdict::Invalid))),
            (
                "Could not test",
                self.names_by(reasons(Verdict::CouldNotTest)),
            ),
            ("Skipped", self.names_by(reasons(Verdict::Skipped))),
            ("Not run", self.names_by(reasons(Verdict::NotRun))),
            ("Not checked", self.names_by(unchecked)),
            (
                "Known failures that did not show",
                self.names_by(|trial| trial.shown.unexpected_passes.clone()),
            ),
        ];
        gaps.into_iter()
            .filter(|(_, names)| !names.is_empty())
            .collect()
    }

    fn names_by(
        &self,
        keys: impl Fn(&TrialTally) -> Vec<String>,
    ) -> BTreeMap<String, BTreeSet<&str>> {
        let mut names: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (name, trial) in &self.0 {
            for key in keys(trial) {
                names.entry(key).or_default().insert(name.as_str());
            }
        }
        names
    }
}

impl TrialTally {
    /// `failed 3 of 20 runs (15%)`, for a trial that ran more than once and failed.
    pub fn failure_rate(&self) -> Option<String> {
        let Self {
            failures, attempts, ..
        } = *self;
        (failures > 0 && attempts > 1).then(|| {
            // Neither a rare failure nor a rare pass may be rounded away.
            let percent = match failures * 100 / attempts {
                0 => "under 1".to_owned(),
                whole => whole.to_string(),
            };
            format!("failed {failures} of {attempts} runs ({percent}%)")
        })
    }

    /// The distinct findings.
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.sightings.iter().map(|seen| &seen.finding)
    }

    /// Those that have no excuse.
    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings().filter(|finding| finding.excuse.is_none())
    }
}
