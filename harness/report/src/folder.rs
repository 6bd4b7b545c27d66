//! The files of a results folder.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::{fs, iter};

use hsa_stress_protocol::results::Verdict;
use hsa_stress_scenario::folder::RESULTS;
use serde::Serialize;

use super::{ReportError, Results, StackGroup, TrialResults, bug, html, junit};

pub(super) const PAGE: &str = "report.html";
pub(super) const FAILURES: &str = "failures";
const JUNIT: &str = "junit.xml";

/// The longest name of a failure's folder, before any number that tells it from another.
const NAME_CHARS: usize = 100;

impl Results {
    /// Writes `results.json` and every report to `folder`, in place of any that are there.
    pub fn write(&self, folder: &Path) -> Result<(), ReportError> {
        fs::create_dir_all(folder).map_err(ReportError::at(folder))?;
        replace_json(&folder.join(RESULTS), self)?;

        let groups = self.groups();
        let path = folder.join(JUNIT);
        let xml = junit::render(&groups, &self.summary).map_err(io::Error::other);
        replace(&path, xml.map_err(ReportError::at(&path))?)?;

        replace(&folder.join(PAGE), html::render(self, &groups))?;

        clear_failures(folder)?;
        self.write_failures(&groups, &folder.join(FAILURES))
    }

    /// Gives each trial that failed a folder, for its first attempt that did.
    fn write_failures(&self, groups: &[StackGroup], parent: &Path) -> Result<(), ReportError> {
        let mut taken = HashSet::new();
        for (group, runs) in groups.iter().zip(self.runs_by_stack()) {
            let mut written = HashSet::new();
            for (run, outcome) in runs
                .into_iter()
                .flat_map(|run| iter::repeat(run).zip(&run.outcomes))
            {
                if outcome.verdict != Verdict::Failed || !written.insert(&outcome.name) {
                    continue;
                }
                let rate = group
                    .get(&outcome.name)
                    .and_then(TrialResults::failure_rate);
                let folder = parent.join(folder_name(&outcome.name, &mut taken));
                fs::create_dir_all(&folder).map_err(ReportError::at(&folder))?;
                for (name, text) in bug::FILES.into_iter().zip(bug::render(run, outcome, rate)) {
                    replace(&folder.join(name), text)?;
                }
            }
        }
        Ok(())
    }
}

/// A name for a trial's folder that any file system and CI artifact store accepts, and that is
/// not among those `taken`.
fn folder_name(trial: &str, taken: &mut HashSet<String>) -> String {
    let words = trial.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let mut stem = words.join("-");
    stem.truncate(NAME_CHARS);
    if stem.is_empty() {
        stem.push_str("scenario");
    }
    let mut name = stem.clone();
    for number in 2.. {
        if taken.insert(name.to_lowercase()) {
            break;
        }
        name = format!("{stem}-{number}");
    }
    name
}

/// Writes a value as JSON, whole or not at all.
pub(crate) fn replace_json(path: &Path, value: &impl Serialize) -> Result<(), ReportError> {
    let json = serde_json::to_vec(value).map_err(io::Error::from);
    replace(path, json.map_err(ReportError::at(path))?)
}

/// Writes a file whole or not at all.
pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), ReportError> {
    let partial = path.with_added_extension("partial");
    let written = fs::write(&partial, contents).and_then(|()| fs::rename(&partial, path));
    if written.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_file(&partial);
    }
    written.map_err(ReportError::at(path))
}

/// Removes an earlier run's reports, so that none is taken for the next run's.
pub(super) fn clear(folder: &Path) -> Result<(), ReportError> {
    for name in [RESULTS, JUNIT, PAGE] {
        remove(&folder.join(name))?;
    }
    clear_failures(folder)
}

/// Removes the files that we put under `failures/`, and no others.
fn clear_failures(folder: &Path) -> Result<(), ReportError> {
    let parent = folder.join(FAILURES);
    for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
        let failure = entry.path();
        if bug::FILES.iter().all(|name| failure.join(name).is_file()) {
            for name in bug::FILES {
                remove(&failure.join(name))?;
            }
            // A folder that someone has added to stays.
            let _ = fs::remove_dir(failure);
        }
    }
    let _ = fs::remove_dir(parent);
    Ok(())
}

/// Removes a file, if it is there.
pub fn remove(path: &Path) -> Result<(), ReportError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(ReportError::at(path)),
    }
}
