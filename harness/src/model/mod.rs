//! What should be true after every step. Nothing here calls the runtime or reads the system.

#![forbid(unsafe_code)]

pub mod allowance;
pub mod attributes;
pub mod evidence;
pub mod ledger;
pub mod object;
pub mod pattern;
pub mod pointer;
pub mod table;
pub mod tally;

use crate::results::Flaw;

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
