//! What each step means, and what should be true after it.
//!
//! [`plan`] fits a scenario to a machine. [`run`] lowers the plan's steps to [actions](action),
//! hands them to an executor, and applies their results to the objects that it keeps. Nothing here
//! calls the runtime, reads the system or looks at a clock.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "internal to hsa-stress")]

pub mod action;
pub mod allowance;
pub mod attributes;
pub mod backing;
pub mod budget;
pub mod ceiling;
mod checks;
pub mod circumstance;
mod groups;
pub mod inheritance;
pub mod ledger;
mod lower;
pub mod machine;
pub mod object;
pub mod pattern;
pub mod plan;
pub mod pointer;
pub mod release;
pub mod run;
pub mod signature;
pub mod tally;
#[cfg(test)]
mod tests;
pub mod world;

use crate::machine::Unmet;
use crate::signature::Flaw;

/// The size of the CPU's pages, which is also the least that ROCr rounds a size up to.
pub const PAGE_BYTES: u64 = 4096;

/// The addresses that Linux hands out to a process on x86-64.
pub const ADDRESS_SPACE_BYTES: u64 = 1 << 47;

/// Why the steps end early.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Stop {
    /// The machine lacks something that they need.
    Skipped(String),
    /// They ask for something impossible.
    Invalid(String),
    /// The executor cannot do its work.
    CouldNotTest(String),
    /// The runtime can take no more calls, and cannot be shut down. Any finding has been reported.
    RuntimeUnusable,
    /// A GPU has faulted as it was meant to, and so the driver has stopped all of the process's queues.
    Faulted,
}

/// How a step ends.
pub type Flow<T = ()> = Result<T, Stop>;

impl From<Unmet> for Stop {
    fn from(unmet: Unmet) -> Self {
        Self::Skipped(unmet.to_string())
    }
}

/// Takes a lock. A panic ends the whole process, so nobody is left to see a poisoned one.
#[inline]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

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
