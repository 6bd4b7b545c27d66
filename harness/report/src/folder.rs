//! The files of a results folder.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use hsa_stress_protocol::results::Verdict;
use hsa_stress_scenario::folder::{BUGS, FAILURES, RESULTS, SHRUNK};
use serde::Serialize;

use super::bug::report::{self, FILES, PROGRAM, REPORT, Topic};
use super::bug::{Bug, Triage};
use super::{ReportError, Results, StackGroup, html, junit};

pub(super) const PAGE: &str = "report.html";
const JUNIT: &str = "junit.xml";

/// The longest name of the folder of a bug or a failure, before any number that tells it from another.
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

        let bugs = super::bug::bugs(&groups);
        replace(&folder.join(PAGE), html::render(self, &groups, &bugs))?;

        clear_reports(&folder.join(FAILURES), |_| false)?;
        self.write_failures(&groups, &bugs, &folder.join(FAILURES))?;
        // What `triage` has added to a report is not in the results, so it could not be written again.
        let new = Vec::from_iter(bugs.iter().filter(|bug| bug.is_new()));
        let is_triaged = |path: &Path| {
            path.join(SHRUNK).is_file() && new.iter().any(|bug| path.ends_with(&bug.name))
        };
        clear_reports(&folder.join(BUGS), is_triaged)?;
        let mut pending = new.iter().filter(|bug| !is_triaged(&bug.folder(folder)));
        pending.try_for_each(|bug| self.write_bug(folder, bug, None).map(drop))
    }

    /// Gives each trial that failed a folder, for its first attempt that did.
    fn write_failures(
        &self,
        groups: &[StackGroup],
        bugs: &[Bug],
        parent: &Path,
    ) -> Result<(), ReportError> {
        let mut taken = HashSet::new();
        for group in groups {
            let mut written = HashSet::new();
            for (run, outcome) in self.outcomes_on(&group.stack) {
                if outcome.verdict != Verdict::Failed || !written.insert(&outcome.name) {
                    continue;
                }
                let rate = group.get(&outcome.name).and_then(|it| it.failure_rate());
                let shows = |bug: &&Bug| {
                    bug.is_new()
                        && bug.stack == group.stack
                        && bug.sightings.iter().any(|it| it.trial == outcome.name)
                };
                let names = bugs.iter().filter(shows).map(|bug| bug.name.as_str());
                let texts = report::render(run, outcome, &Topic::Trial(rate, names.collect()));
                write_files(&parent.join(folder_name(&outcome.name, &mut taken)), texts)?;
            }
        }
        Ok(())
    }

    /// Writes a bug's folder within the results `folder`, and returns the path of its report.
    pub fn write_bug(
        &self,
        folder: &Path,
        bug: &Bug,
        triage: Option<&Triage>,
    ) -> Result<PathBuf, ReportError> {
        let folder = bug.folder(folder);
        if let Some((run, outcome)) = self.outcome_of(bug, &bug.sightings[0]) {
            write_files(
                &folder,
                report::render(run, outcome, &Topic::Bug(bug, triage)),
            )?;
        }
        if let Some(triage) = triage {
            match &triage.program {
                Ok(program) => replace(&folder.join(PROGRAM), &program.source)?,
                Err(_) => remove(&folder.join(PROGRAM))?,
            }
            replace(&folder.join(SHRUNK), &triage.scenario)?;
        }
        Ok(folder.join(REPORT))
    }
}

impl Bug {
    fn folder(&self, results: &Path) -> PathBuf {
        results.join(BUGS).join(&self.name)
    }
}

fn write_files(folder: &Path, texts: [String; 3]) -> Result<(), ReportError> {
    fs::create_dir_all(folder).map_err(ReportError::at(folder))?;
    let mut files = FILES.into_iter().zip(texts);
    files.try_for_each(|(name, text)| replace(&folder.join(name), text))
}

/// A name for a folder that any file system and CI artifact store accepts, and that is not among
/// those `taken`.
pub(crate) fn folder_name(trial: &str, taken: &mut HashSet<String>) -> String {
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
    [FAILURES, BUGS]
        .into_iter()
        .try_for_each(|name| clear_reports(&folder.join(name), |_| false))
}

/// Removes the files that we put in the folders under `parent`, and no others, unless a folder `stays`.
fn clear_reports(parent: &Path, stays: impl Fn(&Path) -> bool) -> Result<(), ReportError> {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let folder = entry.path();
        if FILES.iter().all(|name| folder.join(name).is_file()) && !stays(&folder) {
            let triaged = [SHRUNK, PROGRAM]
                .into_iter()
                .filter(|_| parent.ends_with(BUGS));
            for name in FILES.into_iter().chain(triaged) {
                remove(&folder.join(name))?;
            }
            // A folder that someone has added to stays.
            let _ = fs::remove_dir(folder);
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
