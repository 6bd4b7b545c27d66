//! How one trial differs between two runs.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_protocol::results::{Ceiling, Finding, Outcome, Refuser, StepRecord, Verdict};
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Check, keywords};

use super::{Side, is_counterpart};
use crate::TrialResults;
use crate::words::{self, amount};

/// A ceiling follows free memory, so it has changed only if it moves by more than one part in this.
const CEILING_TOLERANCE: u64 = 10;

keywords! {
    /// What became of a trial.
    pub(super) enum Change: "change" {
        /// B has a signature that A lacks.
        NewlyFailing = "newly failing",
        /// A had findings, and B made the same checks and has none.
        Fixed = "fixed",
        /// Something else differs.
        Changed = "changed",
        Same = "the same",
        /// Only one side ran it to a result.
        OneSided = "run on one side only",
        Neither = "run on neither side",
    }
}

impl Change {
    pub fn heading(self) -> String {
        let (first, rest) = self.word().split_at(1);
        first.to_uppercase() + rest
    }

    pub fn is_comparable(self) -> bool {
        !matches!(self, Self::OneSided | Self::Neither)
    }
}

/// One thing that went differently.
pub(super) struct Difference {
    /// The step's line and its text; none for the trial as a whole.
    pub step: Option<(u32, String)>,
    /// What happened on each side.
    pub what: [String; 2],
}

/// Splits differences into those of each step.
pub(super) fn by_step(differences: &[Difference]) -> impl Iterator<Item = &[Difference]> {
    differences.chunk_by(|a, b| a.step == b.step)
}

/// A trial on both sides.
pub(super) struct TrialChange<'a> {
    pub name: &'a str,
    pub change: Change,
    pub sides: [Option<&'a TrialResults>; 2],
    /// In the order of the file, so that the first is where the runs diverge.
    pub differences: Vec<Difference>,
    /// Why the comparison is less than complete.
    pub caveat: Option<&'static str>,
}

impl<'a> TrialChange<'a> {
    pub fn new(name: &'a str, sides: [&'a Side; 2]) -> Self {
        let mut this = Self {
            name,
            change: Change::OneSided,
            sides: sides.map(|side| side.group.get(name)),
            differences: Vec::new(),
            caveat: None,
        };
        match this
            .sides
            .map(|trial| trial.filter(|it| it.worst.verdict.is_result()))
        {
            [Some(a), Some(b)] => {
                let texts = [sides[0].source(a), sides[1].source(b)];
                this.compare([a, b], texts);
            }
            [None, None] => this.change = Change::Neither,
            _ => {}
        }
        this
    }

    /// Whether A ran it, and B meant to and could not. If B is only part of a run, that goes for
    /// whatever it lacks.
    pub fn is_missing_from_b(&self, b_is_partial: bool) -> bool {
        let stopped_early =
            |b: &TrialResults| !b.worst.verdict.is_result() && b.worst.verdict != Verdict::Skipped;
        self.change == Change::OneSided && self.sides[1].map_or(b_is_partial, stopped_early)
    }

    /// Each side's verdict, with its failure rate or the reason that it did not run.
    pub fn verdicts(&self) -> [(Option<Verdict>, Option<String>); 2] {
        self.sides.map(|trial| {
            let detail = trial.and_then(TrialResults::rate_or_reason);
            (trial.map(|trial| trial.worst.verdict), detail)
        })
    }

    fn compare(&mut self, [a, b]: [&TrialResults; 2], texts: [&str; 2]) {
        let (new, gone) = (only_in(b, a), only_in(a, b));
        for (side, findings, other) in [(1, &new, a), (0, &gone, b)] {
            for finding in findings {
                let mut what = [0, 1].map(|_| absence(finding.signature.check, other));
                what[side] = describe(finding);
                let step = (finding.line > 0).then(|| (finding.line, finding.source_line.clone()));
                self.differences.push(Difference { step, what });
            }
        }

        let lines = texts.map(|text| Vec::from_iter(text.trim_start_matches('\u{feff}').lines()));
        if lines[0] == lines[1] {
            self.compare_steps([&a.worst, &b.worst], &lines[1]);
        } else {
            self.caveat =
                Some("the file was edited between the runs, so only findings are compared");
        }
        self.compare_coverage([a, b]);
        self.differences
            .sort_by_key(|difference| difference.step.as_ref().map_or(u32::MAX, |step| step.0));

        let unchecked = |finding: &&Finding| b.not_checked.contains_key(&finding.signature.check);
        let b_is_clean = b.distinct_findings.is_empty() && !gone.iter().any(unchecked);
        self.change = if !new.is_empty() {
            Change::NewlyFailing
        } else if !gone.is_empty() && b_is_clean {
            Change::Fixed
        } else if self.differences.is_empty() {
            Change::Same
        } else {
            Change::Changed
        };
    }

    fn compare_steps(&mut self, [a, b]: [&Outcome; 2], lines: &[&str]) {
        let same_seed = a.seed == b.seed;
        if !same_seed {
            self.caveat = Some("the seeds differ, so costs and random steps are not compared");
        }
        let mut changes = Vec::new();
        let steps_of_b = BTreeMap::from_iter(b.steps.iter().map(|step| (step.index, step)));
        for before in &a.steps {
            let Some(&after) = steps_of_b.get(&before.index) else {
                continue;
            };
            if same_seed || before.op != "random" {
                changes.extend(status_change([before, after]).map(|what| (after.line, what)));
            }
            if same_seed {
                changes.extend(cost_changes([before, after]).map(|what| (after.line, what)));
            }
        }
        for (before, after) in a.ceilings.iter().zip(&b.ceilings) {
            changes.extend(ceiling_change([before, after]).map(|what| (after.line, what)));
        }
        for (line, what) in changes {
            let text = line.checked_sub(1).and_then(|i| lines.get(i as usize));
            let step = Some((line, text.copied().unwrap_or_default().to_owned()));
            self.differences.push(Difference { step, what });
        }
    }

    /// Notes each check that only one side could make.
    fn compare_coverage(&mut self, trials: [&TrialResults; 2]) {
        for &check in Check::ALL {
            let reasons = trials.map(|trial| trial.not_checked.get(&check));
            if reasons[0].is_some() != reasons[1].is_some() {
                let what = reasons.map(|reason| match reason {
                    Some(why) => format!("{check} was not checked: {why}"),
                    None => format!("{check} was checked"),
                });
                self.differences.push(Difference { step: None, what });
            }
        }
    }
}

/// The first finding of each signature that `trial` has and `other` lacks.
fn only_in<'t>(trial: &'t TrialResults, other: &TrialResults) -> Vec<&'t Finding> {
    let mut seen = BTreeSet::new();
    let is_lacking = |it: &&Finding| !other.findings().any(|other| is_counterpart(other, it));
    let lacking = trial.findings().filter(is_lacking);
    lacking.filter(|it| seen.insert(it.signature)).collect()
}

fn describe(finding: &Finding) -> String {
    let mut text = finding.signature.to_string();
    if let Some(excuse) = &finding.excuse {
        text += &format!(" (known: {})", words::excuse_name(excuse));
    }
    format!("{text}: {}", words::mismatch(finding))
}

/// What to say of the side that lacks a finding.
fn absence(check: Check, trial: &TrialResults) -> String {
    if trial.not_checked.contains_key(&check) {
        format!("{check} was not checked")
    } else {
        "no such finding".to_owned()
    }
}

/// Which statuses came back, but not how often: that varies with threads and time limits.
fn status_change(steps: [&StepRecord; 2]) -> Option<[String; 2]> {
    let statuses = steps.map(|step| Vec::from_iter(step.statuses.keys().map(ToString::to_string)));
    let both_called = statuses.iter().all(|statuses| !statuses.is_empty());
    (both_called && statuses[0] != statuses[1])
        .then(|| statuses.map(|all| format!("returned {}", all.join(", "))))
}

fn cost_changes([a, b]: [&StepRecord; 2]) -> impl Iterator<Item = [String; 2]> {
    a.cost.iter().flatten().filter_map(|(&resource, &before)| {
        let after = *b.cost.as_ref()?.get(&resource)?;
        let name = resource.name();
        let describe = |cost| format!("{name} moved by {}", amount(resource, cost));
        (before != after).then(|| [before, after].map(describe))
    })
}

fn ceiling_change([a, b]: [&Ceiling; 2]) -> Option<[String; 2]> {
    // The budget follows the host's free memory, which says nothing of the stack.
    let by_runtime = a.refused_by == Refuser::Runtime && b.refused_by == Refuser::Runtime;
    let moved = a.bytes.abs_diff(b.bytes) > a.bytes.max(b.bytes) / CEILING_TOLERANCE;
    (a.line == b.line && by_runtime && moved)
        .then(|| [a, b].map(|side| format!("refused after {}", bytes(side.bytes))))
}
