//! The supervisor's side of the memory that it shares with a worker.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::protocol::{JOB_OFFSET, Job, SLOT_WORDS, Slot, circumstances, word};
use crate::results::Circumstance;

/// A worker's job, and the latest call of each of its threads.
pub struct Board(File);

/// The board at one moment.
#[derive(Default)]
pub struct Snapshot {
    /// The threads that have made a call. The main thread is 0.
    pub threads: Vec<(u32, Slot)>,
    pub circumstances: std::collections::BTreeSet<Circumstance>,
}

impl Board {
    pub fn new(job: &Job) -> io::Result<Self> {
        let file = File::from(memfd_create("hsa-stress-board", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&serde_json::to_vec(job)?, JOB_OFFSET as u64)?;
        Ok(Self(file))
    }

    /// The worker's standard input.
    pub fn share(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn snapshot(&self) -> io::Result<Snapshot> {
        let mut bytes = vec![0; JOB_OFFSET];
        self.0.read_exact_at(&mut bytes, 0)?;
        let words: Vec<u64> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&w| u64::from_ne_bytes(w))
            .collect();
        let slots = words.as_chunks::<SLOT_WORDS>().0.iter().map(Slot::decode);
        Ok(Snapshot {
            threads: (0..)
                .zip(slots)
                .filter_map(|(thread, slot)| Some((thread, slot?)))
                .collect(),
            circumstances: circumstances(words[word::CIRCUMSTANCES]),
        })
    }
}
