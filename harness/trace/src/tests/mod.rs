//! Each test writes a trace, and compares the steps that it gives with the right ones.

mod csv;
mod forms;
mod processes;
mod recording;

use std::path::Path;

use hsa_stress_scenario::{Source, Step};

use super::Trace;

/// What a trace gave.
#[derive(Debug, PartialEq)]
struct Imported {
    steps: Vec<String>,
    notes: Vec<String>,
}

impl Imported {
    /// Reads a trace, and asserts that it prints as a valid scenario.
    fn from_file(path: &Path) -> Result<Self, String> {
        let folder = format!("{}/", path.parent().unwrap().display());
        let trace = Trace::read(path).map_err(|error| error.to_string().replace(&folder, ""))?;
        let trials = Source::new("trace", trace.import().unwrap()).trials();
        let trial = trials.unwrap_or_else(|error| panic!("{error}")).remove(0);
        Ok(Self {
            steps: trial.scenario.steps.iter().map(brief).collect(),
            notes: trace.notes().to_vec(),
        })
    }

    #[track_caller]
    fn assert_note(&self, text: &str) {
        assert!(
            self.notes.iter().any(|note| note.contains(text)),
            "{text:?} in {:#?}",
            self.notes
        );
    }
}

/// A step without its punctuation: `alloc block.1 size=1 KiB agent=cpu`.
fn brief(step: &Step) -> String {
    let text = step.to_string().replace("op = ", "").replace("name = ", "");
    text.replace(" = ", "=")
        .replace(['"', ','], "")
        .trim_matches(['{', '}', ' '])
        .to_owned()
}

/// Imports the first of some files.
fn import_with(files: &[(&str, &[u8])]) -> Result<Imported, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    Imported::from_file(&folder.path().join(files[0].0))
}

fn import(text: &str) -> Result<Imported, String> {
    import_with(&[("t", text.as_bytes())])
}
