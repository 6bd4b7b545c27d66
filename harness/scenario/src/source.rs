//! Scenario files, and the trials that they hold.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{InputError, Problem, Scenario, limits, parse};

/// The temporary file of a trace's calls. A copy sent to a worker is good while the original lives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stream {
    /// Where any process can open it.
    pub path: PathBuf,
    /// Keeps the file at `path` in being.
    #[serde(skip)]
    pub file: Option<Arc<File>>,
    /// What had to be guessed or left out.
    pub notes: Vec<String>,
}

/// The text of a scenario file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    /// The name that its trials go by, such as `vmem/cycle`.
    pub name: String,
    /// The path that messages show.
    pub file: String,
    /// The argument of `hsa-stress run` that selects it: its path, or a built-in's name.
    pub argument: String,
    /// The TOML.
    pub text: String,
    /// For a trace, the steps to run. Those of `text` then only outline what they need.
    pub stream: Option<Stream>,
}

/// One runnable scenario: a file, or one combination of a file's `[matrix]`.
#[derive(Debug, Clone)]
pub struct Trial {
    /// The source's name, with the combination in brackets: `sizes[order=reverse]`.
    pub name: String,
    /// The file that it came from.
    pub source: Arc<Source>,
    /// Which of the file's combinations it is, from 0.
    pub combination: usize,
    /// What it does.
    pub scenario: Scenario,
}

impl Source {
    /// A source that is shown and selected by its name.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            file: format!("{name}.toml"),
            argument: name.clone(),
            name,
            text: text.into(),
            stream: None,
        }
    }

    /// Reads a file.
    pub fn read(name: impl Into<String>, path: &Path) -> Result<Self, InputError> {
        let unreadable = |cause| InputError::Unreadable {
            path: path.to_owned(),
            cause,
        };
        let mut bytes = Vec::new();
        let file = File::open(path).map_err(unreadable)?;
        file.take(limits::FILE_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(unreadable)?;
        if bytes.len() as u64 > limits::FILE_BYTES {
            return Err(InputError::TooLarge(path.to_owned()));
        }
        let text = std::io::read_to_string(bytes.as_slice()).map_err(unreadable)?;
        let file = path.display().to_string();
        Ok(Self {
            name: name.into(),
            argument: file.clone(),
            file,
            text,
            stream: None,
        })
    }

    /// Parses and validates every trial in the file.
    pub fn trials(self) -> Result<Vec<Trial>, InputError> {
        let source = Arc::new(self);
        let document = parse::Document::new(&source.text).map_err(|p| source.explain(p))?;
        (0..document.combinations())
            .map(|combination| {
                let scenario = document
                    .scenario(combination)
                    .map_err(|p| source.explain(p))?;
                super::validate::validate(&scenario).map_err(|p| source.explain(p))?;
                let name = format!("{}{}", source.name, document.label(combination));
                Ok(Trial {
                    name,
                    source: Arc::clone(&source),
                    combination,
                    scenario,
                })
            })
            .collect()
    }

    /// Parses one combination of a file that has been validated.
    pub fn scenario(&self, combination: usize) -> Result<Scenario, InputError> {
        parse::Document::new(&self.text)
            .and_then(|document| document.scenario(combination))
            .map_err(|problem| self.explain(problem))
    }

    /// The text of a line, counted from 1.
    pub fn line(&self, line: u32) -> Option<&str> {
        self.text.lines().nth(line.checked_sub(1)? as usize)
    }

    fn explain(&self, problem: Problem) -> InputError {
        problem.in_file(&self.file, &self.text)
    }
}

impl Trial {
    /// The trial for a scenario that a program built. It goes through its printed form, so that
    /// it is validated, has line numbers, and behaves exactly as the saved file will.
    pub fn generated(name: impl Into<String>, scenario: &Scenario) -> Result<Self, InputError> {
        Ok(Source::new(name, scenario.to_string())
            .trials()?
            .swap_remove(0))
    }
}
