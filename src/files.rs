//! The user's files: what kind each is, and which of those in a folder are scenarios.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hsa_stress_report::words::some_of;
use hsa_stress_scenario::folder::{KNOWN_FAILURES_FILE, NotAScenario, find_files, is_toml};
use hsa_stress_scenario::text::nearest;
use hsa_stress_scenario::{Source, read_table};
use hsa_stress_trace::{Trace, is_trace};
use serde::de::IgnoredAny;

use crate::note::note;
use crate::{device, suite};

/// The format of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Scenario,
    Trace,
    KnownFailures,
    Profile,
}

impl Format {
    /// Goes by a file's name, or else by its keys, even misspelt ones. In doubt it is a scenario.
    pub(crate) fn of(path: &Path) -> Self {
        const KEYS: [(Format, &[&str]); 3] = [
            (Format::Scenario, &["steps"]),
            (Format::KnownFailures, &["failure", "extends"]),
            (Format::Profile, &["driver", "host", "gpu", "untidy"]),
        ];
        if is_trace(path) {
            return Self::Trace;
        } else if path.ends_with(KNOWN_FAILURES_FILE) {
            return Self::KnownFailures;
        }
        // A pipe can be read only once.
        let source = path
            .is_file()
            .then(|| Source::read("", path).ok())
            .flatten();
        let table = source.and_then(|source| read_table(&source.text).ok());
        let table: BTreeMap<String, IgnoredAny> = table.unwrap_or_default();
        let has_one_of = |keys| table.keys().any(|key| nearest(key, keys).is_some());
        let found = KEYS.into_iter().find(|(_, keys)| has_one_of(keys));
        found.map_or(Self::Scenario, |(format, _)| format)
    }

    /// Reads a file of this format, for its mistakes.
    pub(crate) fn validate(self, path: &Path) -> Result<()> {
        match self {
            Self::Scenario => drop(Source::read(stem(path), path)?.trials()?),
            Self::Trace => drop(Trace::read(path)?),
            Self::KnownFailures => drop(suite::known_failures(Some(path))?),
            Self::Profile => drop(device::read_profile(path)?),
        }
        Ok(())
    }
}

/// A scenario file that has not been read yet.
pub(crate) struct ScenarioFile {
    pub(crate) name: String,
    path: PathBuf,
}

impl ScenarioFile {
    /// A trace is read as `import` prints it, for commands that need all its steps at once.
    pub(crate) fn read(&self) -> Result<Source> {
        if is_trace(&self.path) {
            return Ok(Source::new(&self.name, Trace::read(&self.path)?.import()?));
        }
        Ok(Source::read(&self.name, &self.path)?)
    }
}

/// The file at `path`, or the scenarios under it. A folder with none is an error.
pub(crate) fn files(path: &Path) -> Result<Vec<ScenarioFile>> {
    let found = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    if !found.is_dir() {
        let (name, path) = (stem(path), path.to_owned());
        return Ok(vec![ScenarioFile { name, path }]);
    }
    let (scenarios, _) = in_folder(path)?;
    ensure!(
        !scenarios.is_empty(),
        "there is no .toml scenario under {}",
        path.display()
    );
    Ok(scenarios)
}

/// The file at `path`; or the scenarios, lists of known failures and profiles under it.
pub(crate) fn inputs(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let (scenarios, settings) = in_folder(path)?;
    let all = Vec::from_iter(scenarios.into_iter().map(|file| file.path).chain(settings));
    ensure!(
        !all.is_empty(),
        "there is no .toml file under {}",
        path.display()
    );
    Ok(all)
}

/// A folder's scenarios, and its lists of known failures and profiles. The user is told of any
/// other file that could be run.
fn in_folder(folder: &Path) -> Result<(Vec<ScenarioFile>, Vec<PathBuf>)> {
    let found = find_files(folder)?;
    let (mut scenarios, mut settings) = (Vec::new(), Vec::new());
    for (name, path) in found.scenarios {
        match Format::of(&path) {
            // One with a mistake may be meant as a scenario, so it must not be passed over.
            format @ (Format::KnownFailures | Format::Profile)
                if format.validate(&path).is_ok() =>
            {
                settings.push(path);
            }
            _ => scenarios.push(ScenarioFile { name, path }),
        }
    }
    let mut left_out = BTreeMap::<_, Vec<_>>::new();
    for (why, path) in found.others {
        let why = match why {
            _ if !is_toml(&path) && !is_trace(&path) => continue,
            NotAScenario::KnownFailures => {
                settings.push(path);
                continue;
            }
            NotAScenario::Hidden => "hidden by a leading dot",
            NotAScenario::Results => "written by a run",
            NotAScenario::Special => "not a regular file",
            NotAScenario::NotToml => "a trace is read only if it is named",
        };
        left_out.entry(why).or_default().push(path);
    }
    for (why, paths) in left_out {
        let paths = some_of(paths.iter().map(|path| path.display()), paths.len());
        note(&format!("note: left out {paths}: {why}"));
    }
    Ok((scenarios, settings))
}

/// The name of a file's trials.
pub(crate) fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().display().to_string()
}
