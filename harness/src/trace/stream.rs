//! A trace's steps, for a worker to run as they come.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::notes::Notes;
use super::objects::Naming;
use super::spool::{self, Spool};
use super::translate::Translator;
use crate::scenario::Step;

/// The way to a trace's steps. A copy sent to a worker is good while the original lives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stream {
    path: PathBuf,
    /// Keeps the file at `path` in being.
    #[serde(skip)]
    _calls: Option<Arc<Spool<Entry>>>,
    /// What had to be guessed or left out.
    pub notes: Vec<String>,
}

impl Stream {
    pub(super) fn new(calls: Spool<Entry>, notes: Vec<String>) -> Self {
        Self {
            path: calls.path(),
            _calls: Some(Arc::new(calls)),
            notes,
        }
    }

    /// The steps from the start, each with its line in the trace. The name of a freed object is
    /// used again, so there are only as many names as objects live at once.
    pub fn steps(&self) -> io::Result<impl Iterator<Item = io::Result<Step>> + use<>> {
        let mut entries = spool::read::<Entry>(&self.path)?;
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
