//! `bench.json`: its types, and writing and reading it. `docs/performance.md` describes the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hsa_stress_protocol::results::Latency;
use hsa_stress_scenario::Call;
use serde::{Deserialize, Serialize};

use super::median;
use crate::stack::StackRecord;
use crate::stored::{parse_versioned, read_json};
use crate::{LoadError, ReportError, folder};

const FILE: &str = "bench.json";

/// All that one `hsa-stress bench` measured.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Timings {
    /// The version of the format, which is that of results folders.
    pub version: u32,
    /// The release of hsa-stress.
    pub tool_version: String,
    /// What it ran on.
    pub stack: StackRecord,
    /// How long the CPU took over some fixed work, before and after.
    #[serde(rename = "pace_ns")]
    pub calibration_ns: u64,
    /// What was timed.
    pub rows: Vec<TimingRow>,
    /// The combinations that lack some or all of their rounds, and why.
    pub unmeasured: BTreeMap<String, String>,
}

/// A call, and the conditions that it was timed under.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Benchmark {
    /// The call.
    pub call: Call,
    /// Its memory, such as `gpu coarse`.
    pub pool: String,
    /// The size of its object.
    pub size_bytes: u64,
    /// How many other objects were live.
    pub live: u32,
    /// How many threads made it at once.
    pub threads: u32,
}

/// The times of one benchmark.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TimingRow {
    /// What was timed.
    #[serde(flatten)]
    pub benchmark: Benchmark,
    /// What each worker process saw.
    pub rounds: Vec<Round>,
}

/// A benchmark's times in one worker process.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// How many calls were timed.
    pub samples: u64,
    /// The median.
    pub median_ns: u64,
    /// The 99th percentile.
    pub p99_ns: u64,
    /// The slowest.
    pub worst_ns: u64,
}

impl From<&Latency> for Round {
    fn from(latency: &Latency) -> Self {
        Self {
            samples: latency.samples,
            median_ns: latency.median_ns,
            p99_ns: latency.p99_ns,
            worst_ns: latency.worst_ns,
        }
    }
}

impl TimingRow {
    /// The rounds as one: every sample, the typical round's percentiles, and the worst of all.
    pub fn overall(&self) -> Round {
        let each = |figure: fn(&Round) -> u64| self.rounds.iter().map(figure);
        Round {
            samples: each(|round| round.samples).fold(0, u64::saturating_add),
            median_ns: median(each(|round| round.median_ns)),
            p99_ns: median(each(|round| round.p99_ns)),
            worst_ns: each(|round| round.worst_ns).max().unwrap_or(0),
        }
    }

    /// The lowest and the highest of the rounds' medians.
    pub(super) fn spread_ns(&self) -> [u64; 2] {
        let medians = || self.rounds.iter().map(|round| round.median_ns);
        [medians().min(), medians().max()].map(Option::unwrap_or_default)
    }
}

impl Timings {
    /// The file of timings that `path` is or holds.
    pub fn find(path: &Path) -> Option<PathBuf> {
        let candidates = [path.join(FILE), path.to_owned()];
        (candidates.into_iter()).find(|file| file.ends_with(FILE) && file.is_file())
    }

    /// Reads a file of timings.
    pub fn load(file: &Path) -> Result<Self, LoadError> {
        parse_versioned(file, &read_json(file)?)
    }

    /// Writes them to a folder, in place of any that are there.
    pub fn write(&self, folder: &Path) -> Result<(), ReportError> {
        folder::replace_json(&folder.join(FILE), self)
    }
}
