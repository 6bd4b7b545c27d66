//! Shards: which trials each one gets, and the list that they were all cut from.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use hsa_stress_scenario::{Source, Trial};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::words::some_of;

/// One of the parts that `--shard` splits a run into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// Which part, from 1.
    pub index: usize,
    /// How many parts there are.
    pub count: usize,
}

impl Shard {
    /// Whether a trial belongs to this shard. Only its name decides, so no other trial can move it.
    pub fn holds(self, name: &str) -> bool {
        leading_u64(Sha256::new_with_prefix(name)) % self.count as u64 + 1 == self.index as u64
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// Every trial of a sharded run, by name, with a digest of its file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ScenarioList(BTreeMap<String, String>);

impl ScenarioList {
    /// Fails if a trace's calls cannot be read back.
    pub fn new(trials: &[Trial]) -> io::Result<Self> {
        let (mut by_file, mut list) = (HashMap::new(), BTreeMap::new());
        for Trial { name, source, .. } in trials {
            if !by_file.contains_key(&source.argument) {
                by_file.insert(&source.argument, digest(source)?);
            }
            list.insert(name.clone(), by_file[&source.argument].clone());
        }
        Ok(Self(list))
    }

    /// How `other` differs: `adds a, b; changes c`.
    pub(super) fn changes_in(&self, other: &Self) -> String {
        let (before, after) = (&self.0, &other.0);
        let added = after.keys().filter(|name| !before.contains_key(*name));
        let (kept, removed): (Vec<_>, _) =
            before.keys().partition(|name| after.contains_key(*name));
        let changed = kept
            .into_iter()
            .filter(|name| before[*name] != after[*name]);
        let changes = [
            ("adds", added.collect()),
            ("lacks", removed),
            ("changes", changed.collect()),
        ];
        let changes = changes.iter().filter(|(_, names)| !names.is_empty());
        let phrases =
            changes.map(|(verb, names)| format!("{verb} {}", some_of(names, names.len())));
        Vec::from_iter(phrases).join("; ")
    }
}

/// Covers the source's name too. That chooses the shard, even for files that share a name and are
/// therefore listed by path.
fn digest(source: &Source) -> io::Result<String> {
    let mut hash = Sha256::new_with_prefix(&source.name)
        .chain_update([0])
        .chain_update(&source.text);
    if let Some(stream) = &source.stream {
        for call in BufReader::new(File::open(&stream.path)?).lines() {
            hash.update(call?);
        }
    }
    Ok(format!("{:016x}", leading_u64(hash)))
}

fn leading_u64(hash: Sha256) -> u64 {
    let bytes = hash.finalize();
    u64::from_be_bytes(std::array::from_fn(|index| bytes[index]))
}
