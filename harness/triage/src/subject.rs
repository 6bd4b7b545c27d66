//! The subject of a scenario: the finding that it was shrunk to show.
//!
//! A small scenario still meets other defects, and in other releases other ones. So its description
//! names its finding, and `shrink`, `repro` and `bisect` keep to that.

use hsa_stress_model::signature::{Circumstance, Resource, Signature};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::Scenario;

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
}

/// The scenario with a finding as its subject, in place of its description.
pub fn with_subject(scenario: &Scenario, finding: &Finding) -> Scenario {
    let cause = match finding.signature.resource() {
        _ if finding.circumstances.contains(&CAUSE) => format!(" with {CAUSE}"),
        Some(Resource::Vram | Resource::Gtt) => format!(" without {CAUSE}"),
        _ => String::new(),
    };
    Scenario {
        description: Some(format!("Shows {}{cause}", finding.signature)),
        ..scenario.clone()
    }
}
