//! The subject of a scenario: the finding that it was shrunk to show.
//!
//! A small scenario still meets other defects, and in other releases other ones. So its description
//! names its signature, and `shrink`, `repro` and `bisect` keep to that.

use hsa_stress_model::signature::Signature;
use hsa_stress_scenario::Scenario;

const PREFIX: &str = "Shows ";

/// A scenario's subject, if it has one.
pub fn subject(scenario: &Scenario) -> Option<Signature> {
    let rest = scenario.description.as_ref()?.strip_prefix(PREFIX)?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The scenario with this subject in place of its description.
pub fn with_subject(scenario: &Scenario, signature: Signature) -> Scenario {
    Scenario {
        description: Some(format!("{PREFIX}{signature}")),
        ..scenario.clone()
    }
}
