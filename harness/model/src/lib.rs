//! What should be true after every step. Nothing here calls the runtime or reads the system.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "internal to hsa-stress")]

pub mod allowance;
pub mod attributes;
pub mod evidence;
pub mod ledger;
pub mod machine;
pub mod object;
pub mod pattern;
pub mod plan;
pub mod pointer;
pub mod release;
pub mod signature;
pub mod table;
pub mod tally;

use crate::signature::Flaw;

/// A difference between the model and what the runtime did.
#[derive(Debug, Clone, PartialEq)]
pub struct Discrepancy {
    pub flaw: Flaw,
    pub expected: String,
    pub actual: String,
}

impl Discrepancy {
    pub fn new(flaw: Flaw, expected: impl Into<String>, actual: impl Into<String>) -> Self {
        Self {
            flaw,
            expected: expected.into(),
            actual: actual.into(),
        }
    }
}

/// A quick property test that draws the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
