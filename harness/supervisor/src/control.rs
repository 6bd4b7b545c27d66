//! A control run: a trial again, without the circumstances that known failures blame.
//!
//! That a race or a restart came before a finding proves nothing. The finding must vanish without it.

use std::collections::BTreeSet;

use hsa_stress_model::signature::{Circumstance, Mismatch, Signature};
use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::Trial;

use crate::{Target, TrialOptions, run_trial};

pub struct ControlRun {
    /// What it avoided, in words.
    how: String,
    /// What it found, less the known failures that need no control.
    signatures: Vec<Signature>,
    is_complete: bool,
}

impl ControlRun {
    pub fn new(
        target: &Target,
        trial: &Trial,
        options: &TrialOptions,
        without: BTreeSet<Circumstance>,
        is_known: impl Fn(&Finding) -> bool,
    ) -> Self {
        let how = Vec::from_iter(without.iter().flat_map(|it| it.control())).join(" and ");
        let options = TrialOptions {
            without,
            ..options.clone()
        };
        let outcome = run_trial(target, trial, &options);
        let unknown = outcome.findings.iter().filter(|it| !is_known(it));
        Self {
            how,
            signatures: unknown.map(|it| it.signature).collect(),
            is_complete: outcome.is_complete,
        }
    }

    /// Whether a finding has vanished, so that the known failure `id` may excuse it. Anything that
    /// speaks against that is added to `outcome`.
    pub fn supports(&self, id: &str, found: Signature, outcome: &mut Outcome) -> bool {
        // A leak or a crash may be laid at another call here, and a leak masks a cost.
        let is_alike = |it: &&Signature| {
            it.mismatch == found.mismatch
                && (it.check == found.check || matches!(it.mismatch, Mismatch::Holds(_)))
        };
        let how = &self.how;
        if let Some(alike) = self.signatures.iter().find(is_alike) {
            let note = format!("`{id}` is no excuse, since {alike} also shows {how}");
            if !outcome.notes.contains(&note) {
                outcome.notes.push(note);
            }
            return false;
        }
        if !self.is_complete {
            let why = format!("a run {how} ended early, so `{id}` may hide another bug");
            outcome.waive(found.check, why);
        }
        true
    }
}
