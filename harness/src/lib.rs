//! The scenario engine inside hsa-stress. It is no stable interface; the command is.
//!
//! ```text
//! file -> scenario -> supervisor -> worker process: plan -> HSA call -> model, checks
//!                         ^              |
//!          results <- verdict <--- typed events, and the call in flight
//! ```

pub mod bench;
mod call;
pub mod compare;
pub mod known;
pub mod machine;
mod model;
pub mod plan;
mod protocol;
pub mod release;
pub mod report;
pub mod results;
pub mod scenario;
pub mod stack;
mod status;
pub mod supervisor;
pub mod text;
pub mod trace;
pub mod triage;
pub mod worker;

pub use call::Call;
pub use status::Status;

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
