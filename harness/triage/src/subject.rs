//! The subject of a scenario: the finding that it was shrunk to show.
//!
//! A small scenario still meets other defects, and in other releases other ones. So its description
//! names its finding, and `shrink`, `repro` and `bisect` keep to that.

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Resource, Signature};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::{Check, Scenario};

/// The one cause that a trial proves by itself. It has the signature of other leaks of a GPU's memory.
const CAUSE: Circumstance = Circumstance::StaleMapping;

/// Written `Shows SIGNATURE`, and for such a leak `with stale-mapping` or `without stale-mapping`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    /// The finding's.
    pub signature: Signature,
    has_cause: Option<bool>,
}

impl Subject {
    /// A scenario's subject, if it has one.
    pub fn of(scenario: &Scenario) -> Option<Self> {
        let words = Vec::from_iter(scenario.description.as_ref()?.split_whitespace());
        let ["Shows", signature, ref rest @ ..] = words[..] else {
            return None;
        };
        let has_cause = match rest {
            [word @ ("with" | "without"), cause] if *cause == CAUSE.word() => Some(*word == "with"),
            _ => None,
        };
        let signature = signature.parse().ok()?;
        Some(Self {
            signature,
            has_cause,
        })
    }

    /// Whether this is the finding that was meant.
    pub fn matches(self, finding: &Finding) -> bool {
        let has_cause = finding.circumstances.contains(&CAUSE);
        finding.signature == self.signature && self.has_cause.is_none_or(|it| it == has_cause)
    }

    /// Whether it could be there unseen beside `other`. A counter shows one leak of its resource, but
    /// stale mappings are found and removed by a test of their own.
    pub fn may_hide_in(self, other: &Finding) -> bool {
        self.signature.resource().is_some()
            && (other.signature.check, other.signature.mismatch)
                == (Check::Leak, self.signature.mismatch)
            && self.has_cause != Some(true)
            && !other.circumstances.contains(&CAUSE)
    }
}

impl From<&Finding> for Subject {
    fn from(finding: &Finding) -> Self {
        let signature = finding.signature;
        let could_have_cause = signature.resource().is_some_and(Resource::is_gpu_memory);
        Self {
            signature,
            has_cause: could_have_cause.then(|| finding.circumstances.contains(&CAUSE)),
        }
    }
}

/// The scenario with a finding as its subject, in place of its description.
pub fn with_subject(scenario: &Scenario, finding: &Finding) -> Scenario {
    let cause = match Subject::from(finding).has_cause {
        Some(true) => format!(" with {CAUSE}"),
        Some(false) => format!(" without {CAUSE}"),
        None => String::new(),
    };
    Scenario {
        description: Some(format!("Shows {}{cause}", finding.signature)),
        ..scenario.clone()
    }
}
