//! Sends events to the supervisor at once, so that a crash loses none.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use super::lock;
use crate::protocol::Event;
use crate::results::{Check, Finding, Signature};

/// On how many lines one signature is listed. Later ones are counted with the last.
const LINES_PER_SIGNATURE: usize = 8;
/// How many different notes are sent.
const NOTES: usize = 32;

/// The pipe to the supervisor, and what has gone down it.
pub struct Outbox {
    pipe: Mutex<File>,
    /// Each signature's lines, with how often it was seen on each.
    seen: Mutex<HashMap<Signature, Vec<(u32, u64)>>>,
    noted: Mutex<HashSet<String>>,
    unchecked: Mutex<HashSet<Check>>,
}

impl Outbox {
    pub fn new(pipe: File) -> Self {
        Self {
            pipe: Mutex::new(pipe),
            seen: Mutex::default(),
            noted: Mutex::default(),
            unchecked: Mutex::default(),
        }
    }

    pub fn send(&self, event: &Event) {
        let mut line = serde_json::to_vec(event).expect("events have only string keys");
        line.push(b'\n');
        if lock(&self.pipe).write_all(&line).is_err() {
            // Nobody is listening.
            super::process::exit_at_once();
        }
    }

    /// Counts a finding, and says whether it is one to list.
    pub fn is_news(&self, signature: Signature, line: u32) -> bool {
        let mut seen = lock(&self.seen);
        let lines = seen.entry(signature).or_default();
        let full = (lines.len() == LINES_PER_SIGNATURE).then(|| lines.len() - 1);
        match lines
            .iter()
            .position(|&(listed, _)| listed == line)
            .or(full)
        {
            Some(index) => lines[index].1 += 1,
            None => {
                lines.push((line, 1));
                return true;
            }
        }
        false
    }

    pub fn occurrences(&self) -> Vec<(Signature, u32, u64)> {
        let seen = lock(&self.seen);
        let all = seen.iter().flat_map(|(&signature, lines)| {
            lines.iter().map(move |&(line, n)| (signature, line, n))
        });
        all.collect()
    }

    pub fn finding(&self, finding: Finding) {
        self.send(&Event::Finding(finding));
    }

    pub fn note(&self, note: String) {
        let mut noted = lock(&self.noted);
        if noted.len() < NOTES && noted.insert(note.clone()) {
            self.send(&Event::Note(note));
        }
    }

    pub fn not_checked(&self, check: Check, why: impl FnOnce() -> String) {
        if lock(&self.unchecked).insert(check) {
            self.send(&Event::NotChecked(check, why()));
        }
    }
}
