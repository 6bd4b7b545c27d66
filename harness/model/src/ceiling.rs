//! How far a step that allocates until it is refused got.

use hsa_stress_scenario::keywords;
use serde::{Deserialize, Serialize};

keywords! {
    /// Who ended an `until = "refused"`.
    pub enum Refuser: "refuser" {
        Runtime = "runtime",
        /// The harness's memory budget.
        Budget = "budget",
        /// The limit on the objects of one step.
        Limit = "limit",
    }
}

/// How far an `until = "refused"` got.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    /// The step's line.
    pub line: u32,
    /// The bytes that were granted.
    pub bytes: u64,
    /// The objects that were granted.
    pub objects: u64,
    /// Who refused.
    pub refused_by: Refuser,
    /// The refusal, and which resource had run out.
    pub reason: String,
    /// What the runtime had reported as free.
    pub runtime_free_bytes: Option<u64>,
    /// What the driver had reported as free.
    pub driver_free_bytes: Option<u64>,
}
