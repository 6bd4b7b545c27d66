//! A finding: one thing that a check saw go wrong.

use std::collections::BTreeSet;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::inheritance::ProcessId;
use hsa_stress_model::signature::Signature;
use hsa_stress_scenario::Check;
use serde::{Deserialize, Serialize};

use super::{Cause, Holder};

/// One thing that went wrong. Repeats of a signature on one line are counted, not listed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// What kind of bug it is.
    pub signature: Signature,
    /// The scenario's file.
    pub file: String,
    /// The step's line, from 1; 0 while the runtime starts or stops.
    pub line: u32,
    /// That line's text.
    pub source_line: String,
    /// The round of the innermost `repeat` or `random`, from 0.
    pub iteration: u64,
    /// The thread of a `parallel`, from 0.
    pub thread: Option<u32>,
    /// The process that a step started; none for the scenario's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
    /// The call, with its arguments.
    pub call: String,
    /// What should have happened.
    pub expected: String,
    /// What did.
    pub actual: String,
    /// For a leak or a cost, how much of the resource is too much.
    #[serde(default)]
    pub amount: Option<u64>,
    /// What was seen of why, if that was looked for.
    #[serde(default)]
    pub cause: Option<Cause>,
    /// How many times it happened.
    pub occurrences: u64,
    /// What had gone before.
    pub circumstances: BTreeSet<Circumstance>,
    /// A shell command that runs the scenario again as it ran here.
    pub replay: String,
    /// Why it does not fail the run, if it does not.
    pub excuse: Option<Excuse>,
}

/// Why a finding does not fail a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Excuse {
    /// It is a known failure of this runtime.
    Known {
        /// The entry's name.
        id: String,
        /// What is wrong in the runtime.
        reason: String,
        /// The upstream report or fix.
        link: Option<String>,
    },
    /// The baseline run had it too.
    Baseline,
}

impl Finding {
    /// The largest holder of its leak, if one is known.
    pub fn holder(&self) -> Option<&Holder> {
        self.cause.as_ref()?.holder()
    }

    /// Its signature, unless its holder shows a leak to be a cost that the slack in another object's
    /// allowance had hidden. It is then that of the cost.
    pub fn signature_by_cause(&self) -> Signature {
        match self.holder().filter(|it| it.is_surplus) {
            Some(Holder { made_by, .. }) => Signature {
                check: Check::Cost,
                call: Some(made_by.call),
                memory: made_by.memory,
                ..self.signature
            },
            None => self.signature,
        }
    }

    /// Whether there is evidence that its cause is not that of `other`, which has the same symptom.
    pub fn has_other_cause(&self, other: &Self) -> bool {
        match (self.proven_cause(), other.proven_cause()) {
            (Some(own), Some(others)) => own != others,
            (Some(_), None) => other.holder().is_some(),
            (None, Some(_)) => self.holder().is_some(),
            (None, None) => self.holders_agree(other) == Some(false),
        }
    }

    /// Whether both are held by the same kind of reference from the same call, and both or neither for
    /// good; none, unless both have a holder.
    pub fn holders_agree(&self, other: &Self) -> Option<bool> {
        let kind = |it: &Holder| (it.reference, it.maker(), it.released_by.is_empty());
        Some(kind(self.holder()?) == kind(other.holder()?))
    }

    /// Whether it has the signature of `other`, and no evidence of another cause.
    pub fn resembles(&self, other: &Self) -> bool {
        self.signature == other.signature && !self.has_other_cause(other)
    }

    /// The circumstance that is known to be its cause, if one is.
    pub fn proven_cause(&self) -> Option<Circumstance> {
        let mut all = self.circumstances.iter().copied();
        all.find(|it| it.is_proven_cause())
    }

    /// A finding that is not yet placed in a scenario.
    pub fn new(signature: Signature, call: String, expected: String, actual: String) -> Self {
        Self {
            signature,
            file: String::new(),
            line: 0,
            source_line: String::new(),
            iteration: 0,
            thread: None,
            process: None,
            call,
            expected,
            actual,
            amount: None,
            cause: None,
            occurrences: 1,
            circumstances: BTreeSet::new(),
            replay: String::new(),
            excuse: None,
        }
    }
}
