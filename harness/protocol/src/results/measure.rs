//! What a worker measures besides findings.

use std::collections::BTreeMap;

use hsa_stress_model::signature::{MemoryKind, Resource};
use hsa_stress_scenario::{Call, Status};
use serde::{Deserialize, Serialize};

/// What one step of the file did, over all the times that it ran. It holds no address and no
/// time, so that two runs can be compared.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    /// The step's place in [`walk`](hsa_stress_scenario::walk) order, from 0.
    pub index: u32,
    /// Its line.
    pub line: u32,
    /// Its operation.
    pub op: String,
    /// How often each status came back.
    pub statuses: BTreeMap<Status, u64>,
    /// How the process's own counters moved the first time it ran, where they were read on both
    /// sides of it. Only VRAM and descriptors are steady enough to be here.
    pub cost: Option<BTreeMap<Resource, i64>>,
}

/// How long one kind of call took.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// The call.
    pub call: Call,
    /// The memory that it acted on.
    pub memory: Option<MemoryKind>,
    /// The objects' size, rounded up to a power of two.
    pub size_bytes: u64,
    /// How many calls were timed.
    pub samples: u64,
    /// The median.
    pub median_ns: u64,
    /// The 99th percentile.
    pub p99_ns: u64,
    /// The slowest of those timed.
    pub worst_ns: u64,
}

/// A resource's use at one moment, above what it was when the steps began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MemorySample {
    /// Time since the steps began.
    pub at_us: u64,
    /// The step that had just run.
    pub line: u32,
    /// What was counted. VRAM is summed over the GPUs.
    pub resource: Resource,
    /// What the counter showed.
    pub observed: i64,
    /// The most that the model allowed.
    pub allowed: i64,
}
