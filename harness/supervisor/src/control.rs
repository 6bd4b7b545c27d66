//! A control run: a trial again, without the circumstance that a known failure blames.
//!
//! That a race or a restart came before a finding proves nothing. The finding must vanish without it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, Mismatch, Signature};
use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::Trial;

use crate::known::{InForce, KnownFailure};
use crate::{Target, TrialOptions, run_trial};

/// A trial, and what it takes to run it again.
pub struct Rerun<'a> {
    known: &'a InForce<'a>,
    target: &'a Target,
    trial: &'a Trial,
    options: &'a TrialOptions,
    /// The runs so far, by what they left out. The controls of several findings often share one.
    outcomes: RefCell<BTreeMap<BTreeSet<Circumstance>, Outcome>>,
}

impl<'a> Rerun<'a> {
    pub fn new(
        known: &'a InForce<'a>,
        target: &'a Target,
        trial: &'a Trial,
        options: &'a TrialOptions,
    ) -> Self {
        Self {
            known,
            target,
            trial,
            options,
            outcomes: RefCell::default(),
        }
    }

    fn without(&self, circumstances: &BTreeSet<Circumstance>) -> Outcome {
        let run = || {
            let mut options = self.options.clone();
            options.without.clone_from(circumstances);
            run_trial(self.target, self.trial, &options)
        };
        let mut outcomes = self.outcomes.borrow_mut();
        outcomes
            .entry(circumstances.clone())
            .or_insert_with(run)
            .clone()
    }
}

/// The control runs of one trial.
pub struct Controls<'a> {
    rerun: Rerun<'a>,
    runs: Vec<ControlRun>,
}

impl<'a> Controls<'a> {
    /// Runs those of each finding's entries in turn, up to one that the finding does not outlast.
    pub fn run(findings: &[Finding], rerun: Rerun<'a>) -> Self {
        let runs = Vec::new();
        let mut controls = Self { rerun, runs };
        loop {
            let before = controls.runs.len();
            for finding in findings {
                let entry = controls.first_not_outlasted(finding);
                for suspect in entry.iter().flat_map(|it| it.suspects()) {
                    if controls.of(suspect, finding.signature).is_none() {
                        let run = ControlRun::of(suspect, finding.signature, &controls.rerun);
                        controls.runs.push(run);
                    }
                }
            }
            if controls.runs.len() == before {
                return controls;
            }
        }
    }

    /// The entry whose controls are to decide whether a finding is excused. If the finding does not
    /// outlast that one's circumstances, it loses those that it does outlast.
    pub fn choose_entry(&mut self, finding: &mut Finding) -> Option<&'a KnownFailure> {
        let (found, known) = (finding.signature, self.rerun.known);
        if let Some(entry) = self.first_not_outlasted(finding) {
            finding
                .circumstances
                .retain(|&it| !self.outlasts(found, it));
            return Some(entry);
        }
        let mut entries = known.fitting(finding).into_iter();
        (entries.find(|it| self.is_sufficient(it, finding))).or_else(|| known.best(finding))
    }

    fn outlasts(&self, found: Signature, suspect: Circumstance) -> bool {
        self.of(suspect, found)
            .is_some_and(|it| it.shows_again(found))
    }

    fn first_not_outlasted(&self, finding: &Finding) -> Option<&'a KnownFailure> {
        let outlasts = |it| self.outlasts(finding.signature, it);
        let mut entries = self.rerun.known.fitting(finding).into_iter();
        entries.find(|it| !it.suspects().any(outlasts))
    }

    /// A finding with two causes outlasts each, as it does a bystander. But only a cause brings it
    /// about with the other known failures left out.
    fn is_sufficient(&mut self, entry: &KnownFailure, finding: &Finding) -> bool {
        let (found, own) = (finding.signature, BTreeSet::from_iter(entry.suspects()));
        let others = &self.rerun.known.suspects([finding].into_iter()) - &own;
        if others.is_empty() || own.iter().any(|&it| self.of(it, found).is_none()) {
            return false;
        }
        let run = ControlRun::new(others, &own, found, &self.rerun);
        // The run's own outcome lacks the known crashes, and `found` may be one.
        let findings = self.rerun.without(&run.without).findings;
        let is_found =
            |it: &Finding| is_alike(found, it.signature) && self.rerun.known.plain(it).is_none();
        let shows = findings.iter().any(is_found);
        self.runs.push(run);
        shows
    }

    fn of(&self, suspect: Circumstance, found: Signature) -> Option<&ControlRun> {
        let mut runs = self.runs.iter();
        runs.find(|run| run.suspect == Some(suspect) && run.blamed == found)
    }

    /// Whether a finding has vanished without `suspect`, so that the known failure `id` may excuse
    /// it. Anything that speaks against that is added to `outcome`.
    pub fn supports(
        &self,
        suspect: Circumstance,
        id: &str,
        found: Signature,
        outcome: &mut Outcome,
    ) -> bool {
        (self.of(suspect, found)).is_some_and(|run| run.supports(id, outcome))
    }

    /// Adds each crash or hang to `outcome` that only a control met.
    pub fn report_fatal(&self, outcome: &mut Outcome) {
        self.runs.iter().for_each(|run| run.report_fatal(outcome));
    }
}

struct ControlRun {
    /// The circumstance that it is the control of, if any.
    suspect: Option<Circumstance>,
    blamed: Signature,
    without: BTreeSet<Circumstance>,
    /// What showed before it was widened, but for the known failures that need no control.
    persistent: Vec<Signature>,
    /// The first look-alike that no other known failure accounted for, and what its run had avoided.
    /// It stands even if a wider run lacks it.
    recurrence: Option<(Signature, String)>,
    /// Its findings lack the known failures that need no control, and the known crashes and hangs.
    outcome: Outcome,
}

/// Whether `other`, in a control, may be the finding `found` again.
fn is_alike(found: Signature, other: Signature) -> bool {
    match other.mismatch {
        // A leak may be laid at another call here, and a leak masks a cost.
        Mismatch::Holds(_) => other.mismatch == found.mismatch,
        // Another crash is reported as itself.
        _ if other.check.is_fatal() => other == found,
        _ => (other.check, other.mismatch) == (found.check, found.mismatch),
    }
}

/// Whether a control's finding is a crash or a stuck call. Running out of time is neither, since calls
/// that take turns are slower.
fn is_crash_or_hang(signature: Signature) -> bool {
    signature.check.is_fatal() && signature.mismatch != Flaw::OutOfTime.into()
}

/// What a run avoids, in words.
fn how(without: &BTreeSet<Circumstance>) -> String {
    Vec::from_iter(without.iter().flat_map(|it| it.control())).join(" and ")
}

/// Whether a control has made the check of `found` in full.
fn checks(control: &Outcome, found: Signature) -> bool {
    control.is_complete && !control.not_checked.contains_key(&found.check)
}

/// Whether a control's finding is a known crash or hang. One that depends on timing may show only
/// there, so it gets controls of its own. For some entry that fits, each must run to a clean end.
fn is_known_fatal(finding: &Finding, without: &BTreeSet<Circumstance>, rerun: &Rerun) -> bool {
    let is_fatal = |it: &Finding| it.signature.check.is_fatal();
    let vanishes_without = |suspect| {
        let mut without = without.clone();
        without.insert(suspect) && {
            let control = rerun.without(&without);
            control.is_complete && !control.findings.iter().any(is_fatal)
        }
    };
    let mut entries = rerun.known.fitting(finding).into_iter();
    is_fatal(finding) && entries.any(|it| it.suspects().all(vanishes_without))
}

impl ControlRun {
    /// The control for a finding that is blamed on `suspect`. Each finding has its own: another could
    /// vanish with what is left out for this one's sake.
    fn of(suspect: Circumstance, blamed: Signature, rerun: &Rerun) -> Self {
        Self {
            suspect: Some(suspect),
            ..Self::new([suspect].into(), &BTreeSet::new(), blamed, rerun)
        }
    }

    /// A run `without` some circumstances, and never without those that are `spared`. It leaves out no
    /// more than it must, since a finding would also vanish with any other circumstance that it needs.
    fn new(
        mut without: BTreeSet<Circumstance>,
        spared: &BTreeSet<Circumstance>,
        blamed: Signature,
        rerun: &Rerun,
    ) -> Self {
        let known = rerun.known;
        let first = rerun.without(&without).findings;
        let unexplained = first.iter().filter(|it| known.plain(it).is_none());
        let persistent = unexplained.map(|it| it.signature).collect();
        let mut recurrence = None;
        loop {
            let mut outcome = rerun.without(&without);
            let found = outcome.findings.iter();
            // A wider run could lose these, and no known failure is left to account for them.
            let is_new = |it: &&Finding| {
                known.plain(it).is_none() && known.suspects([*it].into_iter()).is_subset(&without)
            };
            let mut new = found.clone().filter(is_new).map(|it| it.signature);
            let alike = new.clone().find(|&it| is_alike(blamed, it));
            recurrence = recurrence.or(alike.map(|it| (it, how(&without))));

            // One kind of known failure goes at a time: one that looks like the finding, a crash or hang that
            // cut the check short, or any other that may have.
            let is_cut_short = !checks(&outcome, blamed);
            let obstacles: [&dyn Fn(&&Finding) -> bool; 3] = [
                &|it| is_alike(blamed, it.signature),
                &|it| is_cut_short && it.signature.check.is_fatal(),
                &|_| is_cut_short,
            ];
            let mut suspects =
                (obstacles.iter()).map(|it| &known.suspects(found.clone().filter(it)) - spared);
            let further = suspects.find(|it| !it.is_subset(&without));
            let Some(further) = further.filter(|_| !new.any(is_crash_or_hang)) else {
                outcome
                    .findings
                    .retain(|it| known.plain(it).is_none() && !is_known_fatal(it, &without, rerun));
                return Self {
                    suspect: None,
                    blamed,
                    without,
                    persistent,
                    recurrence,
                    outcome,
                };
            };
            without.extend(further);
        }
    }

    /// Whether the like of a finding showed without the suspect, so that it has another cause too.
    fn shows_again(&self, found: Signature) -> bool {
        self.persistent.iter().any(|&it| is_alike(found, it))
    }

    fn supports(&self, id: &str, outcome: &mut Outcome) -> bool {
        if let Some((alike, how)) = &self.recurrence {
            outcome.note(format!(
                "`{id}` is no excuse, since {alike} also shows {how}"
            ));
            return false;
        }
        let (found, how, control) = (self.blamed, how(&self.without), &self.outcome);
        if !checks(control, found) {
            let mut why =
                format!("a run {how} could not check it in full, so `{id}` may hide another bug");
            if let Some(cause) = control.not_checked.get(&found.check) {
                why = format!("{why} ({cause})");
            }
            outcome.waive(found.check, why);
        }
        true
    }

    fn report_fatal(&self, outcome: &mut Outcome) {
        for finding in &self.outcome.findings {
            let signature = finding.signature;
            if is_crash_or_hang(signature) && !outcome.has(signature) {
                let circumstances = &finding.circumstances - &self.without;
                outcome.findings.push(Finding {
                    circumstances,
                    ..finding.clone()
                });
                outcome.notes.push(format!(
                    "{signature} showed in a run {}",
                    how(&self.without)
                ));
                outcome.output += &self.outcome.output;
            }
        }
    }
}
