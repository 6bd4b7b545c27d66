//! A control run: a trial again, without the circumstances that known failures blame.
//!
//! That a race or a restart came before a finding proves nothing. The finding must vanish without it.

use std::collections::BTreeSet;

use hsa_stress_model::signature::{Circumstance, Flaw, Mismatch, Signature};
use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::Trial;

use crate::known::InForce;
use crate::{Target, TrialOptions, run_trial};

pub struct ControlRun {
    without: BTreeSet<Circumstance>,
    /// Its findings lack the known failures that need no control.
    outcome: Outcome,
}

impl ControlRun {
    /// The control for a trial's findings, if any needs one.
    pub fn of(
        findings: &[Finding],
        known: &InForce,
        target: &Target,
        trial: &Trial,
        options: &TrialOptions,
    ) -> Option<Self> {
        let mut options = options.clone();
        options.without = Some(known.suspects(findings)).filter(|it| !it.is_empty())?;
        loop {
            let mut outcome = run_trial(target, trial, &options);
            // It may get further than the trial did, and meet other known failures there.
            let suspects = known.suspects(&outcome.findings);
            if suspects.is_subset(&options.without) {
                outcome.findings.retain(|it| known.plain(it).is_none());
                let without = options.without;
                return Some(Self { without, outcome });
            }
            options.without.extend(suspects);
        }
    }

    /// What it avoided, in words.
    fn how(&self) -> String {
        Vec::from_iter(self.without.iter().flat_map(|it| it.control())).join(" and ")
    }

    /// Whether a finding has vanished, so that the known failure `id` may excuse it. Anything that
    /// speaks against that is added to `outcome`.
    pub fn supports(&self, id: &str, found: Signature, outcome: &mut Outcome) -> bool {
        let is_alike = |it: &Signature| match it.mismatch {
            // A leak may be laid at another call here, and a leak masks a cost.
            Mismatch::Holds(_) => it.mismatch == found.mismatch,
            // Another crash is reported as itself.
            _ if it.check.is_fatal() => *it == found,
            _ => (it.check, it.mismatch) == (found.check, found.mismatch),
        };
        let (how, control) = (self.how(), &self.outcome);
        if let Some(alike) = control
            .findings
            .iter()
            .map(|it| it.signature)
            .find(is_alike)
        {
            let note = format!("`{id}` is no excuse, since {alike} also shows {how}");
            if !outcome.notes.contains(&note) {
                outcome.notes.push(note);
            }
            return false;
        }
        if !control.is_complete || control.not_checked.contains_key(&found.check) {
            let why =
                format!("a run {how} could not check it in full, so `{id}` may hide another bug");
            outcome.waive(found.check, why);
        }
        true
    }

    /// Adds a crash or a hang to `outcome`, if only this run met it.
    pub fn report_fatal(&self, outcome: &mut Outcome) {
        for finding in &self.outcome.findings {
            let signature = finding.signature;
            // Calls that take turns are slower, so running out of time says nothing.
            let is_fatal =
                signature.check.is_fatal() && signature.mismatch != Flaw::OutOfTime.into();
            if is_fatal && !outcome.has(signature) {
                let circumstances = &finding.circumstances - &self.without;
                outcome.findings.push(Finding {
                    circumstances,
                    ..finding.clone()
                });
                outcome
                    .notes
                    .push(format!("{signature} showed in a run {}", self.how()));
                outcome.output += &self.outcome.output;
            }
        }
    }
}
