//! Outcomes gathered by trial, so that a thousand repeats read as one line with a rate.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_scenario::Check;

use super::words::{self, count};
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
pub struct Group {
    pub stack: StackRecord,
    by_name: BTreeMap<String, TrialTally>,
}

/// The names of trials, under the reason that they share.
type TrialsByReason<'a> = BTreeMap<String, BTreeSet<&'a str>>;

/// Every attempt at one trial.
pub struct TrialTally {
    /// The first attempt that had the weightiest verdict.
    pub shown: Outcome,
    /// How many attempts ran.
    pub attempts: u64,
    /// How many of them failed.
    pub failures: u64,
    /// Their time together.
    pub duration_us: u64,
    /// The first finding of each signature on each line, and how many attempts had it.
    pub sightings: Vec<(Finding, u64)>,
    /// The checks that any of them could not make, and why.
    pub not_checked: BTreeMap<Check, String>,
}

/// What an outcome added to what was known of its trial.
pub struct News<'o> {
    /// Whether it gave the trial its first verdict, or a weightier one.
    pub verdict: bool,
    /// The findings that no earlier attempt had.
    pub findings: Vec<&'o Finding>,
}

impl Group {
    pub fn new(stack: StackRecord) -> Self {
        let by_name = BTreeMap::new();
        Self { stack, by_name }
    }

    /// Counts an outcome.
    pub fn add<'o>(&mut self, outcome: &'o Outcome) -> News<'o> {
        let mut news = News {
            verdict: !self.by_name.contains_key(&outcome.name),
            findings: Vec::new(),
        };
        let entry = self.by_name.entry(outcome.name.clone());
        let trial = entry.or_insert_with(|| TrialTally {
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
        let ran = !matches!(outcome.verdict, Verdict::NotRun | Verdict::Skipped);
        trial.attempts += u64::from(ran);
        trial.failures += u64::from(outcome.verdict == Verdict::Failed);
        trial.duration_us = trial.duration_us.saturating_add(outcome.duration_us);
        trial.not_checked.extend(outcome.not_checked.clone());
        let key = |f: &Finding| (f.signature, f.line, f.excuse.is_some());
        for finding in &outcome.findings {
            let mut earlier = trial.sightings.iter_mut();
            match earlier.find(|(seen, _)| key(seen) == key(finding)) {
                Some((_, attempts)) => *attempts += 1,
                None => {
                    news.findings.push(finding);
                    trial.sightings.push((finding.clone(), 1));
                }
            }
        }
        news
    }

    /// The trials, by name.
    pub fn trials(&self) -> impl Iterator<Item = &TrialTally> {
        self.by_name.values()
    }

    /// One trial.
    pub fn get(&self, name: &str) -> Option<&TrialTally> {
        self.by_name.get(name)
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
            (number > 0).then(|| words::verdicts(number, verdict))
        });
        match totals.collect::<Vec<_>>() {
            totals if totals.is_empty() => count(0, "scenario"),
            totals => totals.join(", "),
        }
    }

    /// What the run leaves open: under each heading, each reason with its trials' names. These
    /// are what was skipped, not run or not checked, and known failures that did not show.
    pub fn gaps(&self) -> Vec<(&'static str, TrialsByReason<'_>)> {
        let stopped = |verdict| {
            self.names_by(|trial| {
                let reason = trial.shown.reason.as_deref().unwrap_or("no reason given");
                Vec::from_iter((trial.shown.verdict == verdict).then(|| reason.to_owned()))
            })
        };
        let passes = self.names_by(|trial| trial.shown.unexpected_passes.clone());
        let mut gaps = vec![
            ("Invalid", stopped(Verdict::Invalid)),
            ("Could not test", stopped(Verdict::CouldNotTest)),
            ("Skipped", stopped(Verdict::Skipped)),
            ("Not run", stopped(Verdict::NotRun)),
            ("Not checked", self.names_by(TrialTally::unchecked)),
            ("Known failures that did not show", passes),
        ];
        gaps.retain(|(_, names)| !names.is_empty());
        gaps
    }

    fn names_by(&self, keys: impl Fn(&TrialTally) -> Vec<String>) -> TrialsByReason<'_> {
        let mut names = TrialsByReason::new();
        for (name, trial) in &self.by_name {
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

    /// Each check that could not be made, as `leak: no counter`.
    pub fn unchecked(&self) -> Vec<String> {
        let describe = |(check, why)| format!("{check}: {why}");
        self.not_checked.iter().map(describe).collect()
    }

    /// Why the first excused finding does not fail the run.
    pub fn excuse(&self) -> Option<String> {
        let excuse = self.findings().find_map(|finding| finding.excuse.as_ref());
        excuse.map(words::excuse)
    }

    /// The distinct findings.
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.sightings.iter().map(|(finding, _)| finding)
    }

    /// Those that have no excuse.
    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings().filter(|finding| finding.excuse.is_none())
    }
}
