//! A trace's steps, for a worker to run as they come.

use std::fs::File;
use std::io::{self, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::notes::Notes;
use super::objects::Naming;
use super::spool::{self, Spool};
use super::translate::Translator;
use crate::results::Outcome;
use crate::scenario::Step;

/// The way to a trace's steps. A copy sent to a worker is good while the original lives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stream {
    path: PathBuf,
    /// Keeps the file at `path` in being.
    #[serde(skip)]
    _calls: Option<Arc<Spool<Entry>>>,
    /// What had to be guessed or left out.
    notes: Vec<String>,
}

impl Stream {
    pub(super) fn new(calls: Spool<Entry>, notes: Vec<String>) -> Self {
        Self {
            path: calls.path(),
            _calls: Some(Arc::new(calls)),
            notes,
        }
    }

    /// Adds the notes to an outcome, and shows each finding with the step that its line became.
    pub(crate) fn annotate(&self, outcome: &mut Outcome) {
        outcome.notes.splice(..0, self.notes.iter().cloned());
        outcome
            .findings
            .iter_mut()
            .for_each(|finding| finding.source_line.clear());
        let mut unplaced: Vec<_> = outcome.findings.iter_mut().filter(|f| f.line > 0).collect();
        let open = self.open();
        let mut steps = open
            .iter()
            .flat_map(OpenStream::steps)
            .flatten()
            .map_while(Result::ok);
        while !unplaced.is_empty()
            && let Some(step) = steps.next()
        {
            for finding in unplaced.extract_if(.., |finding| finding.line == step.at.line) {
                finding.source_line = step.to_string();
            }
        }
    }

    /// Opens the stream. A worker does so before it counts its descriptors.
    pub(crate) fn open(&self) -> io::Result<OpenStream> {
        File::open(&self.path).map(OpenStream)
    }
}

/// A stream that can be gone through any number of times, one at a time.
pub(crate) struct OpenStream(File);

impl OpenStream {
    /// The steps from the start, each with its line in the trace. The name of a freed object is
    /// used again, so there are only as many names as objects live at once.
    pub fn steps(&self) -> io::Result<impl Iterator<Item = io::Result<Step>>> {
        (&self.0).rewind()?;
        let mut entries = spool::items::<Entry, _>(&self.0);
        let mut translator = Translator::new(Naming::Reused, Notes::default());
        let mut ready = std::collections::VecDeque::new();
        Ok(std::iter::from_fn(move || {
            while ready.is_empty() {
                match entries.next()? {
                    Ok(entry) => ready.extend(translator.translate(&entry)),
                    Err(error) => return Some(Err(error)),
                }
            }
            ready.pop_front().map(Ok)
        }))
    }
}
