//! A trace's steps, for a worker to run as they come.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek};

use hsa_stress_scenario::{Step, Stream};

use crate::entry::Entry;
use crate::notes::Notes;
use crate::objects::Naming;
use crate::spool;
use crate::translate::Translator;

/// A stream that can be read any number of times, by one reader at a time.
pub struct OpenStream(File);

impl OpenStream {
    /// Opens a stream. A worker does so before it counts its descriptors.
    pub fn new(stream: &Stream) -> io::Result<Self> {
        File::open(&stream.path).map(Self)
    }

    /// The steps from the start, each with its line in the trace. The name of a freed object is
    /// used again, so there are only as many names as objects live at once.
    pub fn steps(&self) -> io::Result<impl Iterator<Item = io::Result<Step>>> {
        (&self.0).rewind()?;
        let mut entries = spool::items::<Entry, _>(&self.0);
        let mut translator = Translator::new(Naming::Reused, Notes::default());
        let mut ready = VecDeque::new();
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
