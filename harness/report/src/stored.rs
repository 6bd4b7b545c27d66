//! `results.json`: its types, and reading it back. `docs/results.md` describes the format.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use hsa_stress_model::machine::Machine;
use hsa_stress_model::signature::Signature;
use hsa_stress_protocol::results::Outcome;
use hsa_stress_scenario::folder::{JOURNAL, RESULTS};
use hsa_stress_supervisor::Summary;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bug::{self, Bug, Sighting};
use super::{ScenarioList, Shard, StackGroup, journal};
use crate::stack::StackRecord;

/// The version of the results format that this release writes. It reads every earlier one.
pub const FORMAT_VERSION: u32 = 1;

/// All that a results folder holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// The version of the format.
    pub version: u32,
    /// What the runs add up to.
    pub summary: Summary,
    /// One run, or several that were merged.
    pub runs: Vec<Run>,
}

/// One invocation of `hsa-stress run`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The release of hsa-stress.
    pub tool_version: String,
    /// When it began, in RFC 3339.
    pub started: String,
    /// How long it took; if it was interrupted, until it last wrote.
    pub duration_us: u64,
    /// The seed of each trial's first attempt.
    pub seed: u64,
    /// How many times each trial was to run.
    pub repeat: u32,
    /// Which part of a larger run it is.
    pub shard: Option<Shard>,
    /// For a shard, the trials of the whole run. The earliest results lack it.
    pub scenario_list: Option<ScenarioList>,
    /// Whether it was stopped from outside.
    pub interrupted: bool,
    /// What it adds up to.
    pub summary: Summary,
    /// What it ran on.
    pub stack: StackRecord,
    /// What the runtime said of the machine, if it ever started.
    pub machine: Option<Machine>,
    /// The driver's lines in the kernel's log; none if emulated or unreadable.
    pub kernel_log: Option<Vec<String>>,
    /// The text of each scenario file.
    pub sources: BTreeMap<String, String>,
    /// Each attempt, in the order that they ended. Repeats that never ran are only counted, in
    /// `summary`.
    pub outcomes: Vec<Outcome>,
}

/// Why stored results cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum LoadError {
    #[error("{} holds no results; `hsa-stress run --out DIR` writes them", .0.display())]
    Absent(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} is damaged, or is not hsa-stress results: {cause}", path.display())]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error(
        "{} is in format version {version}, and this hsa-stress reads up to {FORMAT_VERSION}; \
         upgrade it", path.display()
    )]
    Newer { path: PathBuf, version: u32 },
}

impl Results {
    /// Whether `path` is a folder that [`load`](Self::load) would find results in.
    pub fn is_folder(path: &Path) -> bool {
        path.join(RESULTS).is_file() || path.join(JOURNAL).is_file()
    }

    /// Reads a results folder, or its `results.json`. Of a run that was killed, or is still
    /// going, it reads what had finished.
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        let candidates = [path.join(JOURNAL), path.join(RESULTS), path.to_owned()];
        let file = candidates.into_iter().find(|file| file.is_file());
        let file = file.ok_or_else(|| LoadError::Absent(path.to_owned()))?;
        let json = read_json(&file)?;
        if file.ends_with(JOURNAL) {
            journal::read(&file, &json).map(Self::from)
        } else {
            parse_versioned(&file, &json)
        }
    }

    /// Every outcome of every run.
    pub fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.runs.iter().flat_map(|run| &run.outcomes)
    }

    /// The findings, as [`RunOptions::baseline`](hsa_stress_supervisor::RunOptions) takes them.
    pub fn baseline(&self) -> HashSet<(String, Signature)> {
        let findings = self.outcomes().flat_map(|outcome| {
            let findings = outcome.findings.iter();
            findings.map(|finding| (outcome.name.clone(), finding.signature))
        });
        findings.collect()
    }

    /// The findings, gathered by their cause.
    pub fn bugs(&self) -> Vec<Bug> {
        bug::bugs(&self.groups())
    }

    /// An attempt in which a bug showed so, and its run.
    pub fn outcome_of(&self, bug: &Bug, sighting: &Sighting) -> Option<(&Run, &Outcome)> {
        let mut all = self.outcomes_on(&bug.stack);
        all.find(|(_, it)| it.name == sighting.trial && it.findings.contains(&sighting.finding))
    }

    /// The outcomes of one runtime and device, each with its run.
    pub(crate) fn outcomes_on(
        &self,
        stack: &StackRecord,
    ) -> impl Iterator<Item = (&Run, &Outcome)> + use<'_> {
        let name = stack.to_string();
        let runs = self
            .runs
            .iter()
            .filter(move |run| run.stack.to_string() == name);
        runs.flat_map(|run| std::iter::repeat(run).zip(&run.outcomes))
    }

    /// The outcomes by runtime and device, and then by trial. The shards of a run make one group.
    pub(crate) fn groups(&self) -> Vec<StackGroup> {
        let mut groups = Vec::new();
        for runs in self.runs_by_stack() {
            // A shard that had no trial never started the runtime, so its record lacks the agents.
            let started = runs.iter().find(|run| run.machine.is_some());
            let mut group = StackGroup::new(started.unwrap_or(&runs[0]).stack.clone());
            for outcome in runs.iter().flat_map(|run| &run.outcomes) {
                group.add(outcome);
            }
            groups.push(group);
        }
        groups
    }

    /// The runs that share a runtime and a device, in order of appearance. No list is empty.
    pub(super) fn runs_by_stack(&self) -> Vec<Vec<&Run>> {
        let names = |run: &Run| run.stack.to_string();
        let mut lists: Vec<Vec<&Run>> = Vec::new();
        for run in &self.runs {
            match lists.iter_mut().find(|list| names(list[0]) == names(run)) {
                Some(list) => list.push(run),
                None => lists.push(vec![run]),
            }
        }
        lists
    }

    /// The time of all the runs together.
    pub(crate) fn duration(&self) -> Duration {
        let micros = self.runs.iter().map(|run| run.duration_us);
        Duration::from_micros(micros.fold(0, u64::saturating_add))
    }
}

impl From<Run> for Results {
    fn from(run: Run) -> Self {
        Self {
            version: FORMAT_VERSION,
            summary: run.summary.clone(),
            runs: vec![run],
        }
    }
}

/// Reads a file, without any byte order mark.
pub(crate) fn read_json(path: &Path) -> Result<Vec<u8>, LoadError> {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    let mut bytes = fs::read(path).map_err(|cause| LoadError::Unreadable {
        path: path.to_owned(),
        cause,
    })?;
    if bytes.starts_with(MARK) {
        bytes.drain(..MARK.len());
    }
    Ok(bytes)
}

/// Reads a JSON object that has a `version`, which is checked before anything else.
pub(crate) fn parse_versioned<T: DeserializeOwned>(
    path: &Path,
    json: &[u8],
) -> Result<T, LoadError> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a `version`")]
    struct Head {
        version: u32,
    }

    let path = path.to_owned();
    let parsed = match serde_json::from_slice(json) {
        Ok(Head { version }) if version > FORMAT_VERSION => {
            return Err(LoadError::Newer { path, version });
        }
        head => head.and_then(|_| serde_json::from_slice(json)),
    };
    parsed.map_err(|cause| LoadError::Damaged { path, cause })
}
