//! Which files of a folder are scenarios, going by their names.

use std::path::{Path, PathBuf};

use crate::InputError;

/// The file by which a results folder is known once its run has ended.
pub const RESULTS: &str = "results.json";
/// The file by which it is known until then.
pub const JOURNAL: &str = "journal.jsonl";
/// Its folder that holds a folder for each bug.
pub const BUGS: &str = "bugs";
/// The same for each trial that failed.
pub const FAILURES: &str = "failures";
/// The copy of a scenario in one of those.
pub const SCENARIO: &str = "scenario.toml";
/// Its smallest form.
pub const SHRUNK: &str = "shrunk.toml";
/// The list of known failures in a folder of scenarios.
pub const KNOWN_FAILURES_FILE: &str = "known-failures.toml";

/// Why a file is not taken for a scenario.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NotAScenario {
    /// Its name, or that of a folder above it, starts with a dot.
    Hidden,
    /// A run wrote it: its results, or a bug report's copy of a scenario.
    Results,
    /// It is named [`KNOWN_FAILURES_FILE`].
    KnownFailures,
    /// It is a pipe, a device or a socket.
    Special,
    /// Its name does not end in `.toml`.
    NotToml,
}

/// Every file under a folder, sorted.
#[derive(Debug, Default)]
pub struct FolderFiles {
    /// The scenarios, each with its name: its path without the folder and `.toml`.
    pub scenarios: Vec<(String, PathBuf)>,
    /// The rest.
    pub others: Vec<(NotAScenario, PathBuf)>,
}

/// Whether a file's name ends in `.toml`.
pub fn is_toml(path: &Path) -> bool {
    path.extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("toml"))
}

/// Sorts the files under a folder into scenarios and others.
pub fn find_files(folder: &Path) -> Result<FolderFiles, InputError> {
    let is_hidden = |path: &Path| {
        let mut names = path.strip_prefix(folder).into_iter().flatten();
        names.any(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let walk = walkdir::WalkDir::new(folder).follow_links(true);
    let mut found = FolderFiles::default();
    for entry in walk.sort_by_file_name() {
        let entry = match entry {
            Ok(entry) if entry.file_type().is_dir() => continue,
            Ok(entry) => entry,
            Err(error) if error.path().is_some_and(is_hidden) => continue,
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                let cause = error.into();
                return Err(InputError::Unreadable { path, cause });
            }
        };
        let path = entry.path();
        let why_not = if is_hidden(path) {
            NotAScenario::Hidden
        } else if is_results(path, entry.depth()) {
            NotAScenario::Results
        } else if path.ends_with(KNOWN_FAILURES_FILE) {
            NotAScenario::KnownFailures
        } else if !entry.file_type().is_file() {
            NotAScenario::Special
        } else if !is_toml(path) {
            NotAScenario::NotToml
        } else {
            let name = path.strip_prefix(folder).unwrap_or(path).with_extension("");
            let name = name.display().to_string();
            found.scenarios.push((name, entry.into_path()));
            continue;
        };
        found.others.push((why_not, entry.into_path()));
    }
    Ok(found)
}

/// A run copies scenarios that fail to `failures/NAME/` and `bugs/NAME/`. Those count as scenarios
/// only for one who names their results folder, or a folder inside it.
fn is_results(path: &Path, depth: usize) -> bool {
    let is_failures = |folder: &Path| {
        let beside = |name| folder.with_file_name(name).exists();
        (folder.ends_with(FAILURES) || folder.ends_with(BUGS))
            && (beside(RESULTS) || beside(JOURNAL))
    };
    let is_copy = depth > 3
        && (path.ends_with(SCENARIO) || path.ends_with(SHRUNK))
        && path.ancestors().nth(2).is_some_and(is_failures);
    is_copy || path.ends_with(RESULTS) || path.ends_with(JOURNAL)
}
