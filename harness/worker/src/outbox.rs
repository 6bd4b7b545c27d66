//! Sends events to the supervisor at once, so that a crash loses none.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{Read, Write};
use std::sync::Mutex;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::lock;
use hsa_stress_model::signature::Signature;
use hsa_stress_protocol::{Event, Occurrences};
use hsa_stress_scenario::Check;

/// On how many lines one signature is listed. Later ones are counted with the last.
const LINES_PER_SIGNATURE: usize = 8;

/// What sets a finding apart. A known failure may excuse a signature only under a circumstance, so
/// the same signature without it is listed too.
type Subject = (Signature, Option<Circumstance>);
/// The lines on which something was seen, with how often on each.
type Lines = Vec<(u32, u64)>;

/// The pipe to the supervisor, and what has gone down it.
pub struct Outbox {
    pipe: Mutex<File>,
    seen: Mutex<HashMap<Subject, Lines>>,
    unchecked: Mutex<HashSet<Check>>,
    left_out: Mutex<HashSet<&'static str>>,
}

impl Outbox {
    pub fn new(pipe: File) -> Self {
        Self {
            pipe: Mutex::new(pipe),
            seen: Mutex::default(),
            unchecked: Mutex::default(),
            left_out: Mutex::default(),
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

    /// Tells the worker that started this process that it is ready, and waits for the word to begin.
    pub fn await_start(&self) {
        self.send(&Event::Ready);
        if lock(&self.pipe).read_exact(&mut [0]).is_err() {
            super::process::exit_at_once();
        }
    }

    /// Counts how often a child's finding came again there.
    pub fn add_repeats(&self, seen: &Occurrences) {
        let mut all = lock(&self.seen);
        let lines = all
            .get_mut(&(seen.signature, seen.under))
            .into_iter()
            .flatten();
        lines
            .filter(|it| it.0 == seen.line)
            .for_each(|it| it.1 += seen.count - 1);
    }

    /// Counts a finding, and says whether it is one to list.
    pub fn is_new(&self, signature: Signature, under: Option<Circumstance>, line: u32) -> bool {
        let mut seen = lock(&self.seen);
        let lines = seen.entry((signature, under)).or_default();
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

    pub fn occurrences(&self) -> Vec<Occurrences> {
        let seen = lock(&self.seen);
        let all = seen.iter().flat_map(|(&(signature, under), lines)| {
            lines.iter().map(move |&(line, count)| Occurrences {
                signature,
                under,
                line,
                count,
            })
        });
        all.collect()
    }

    pub fn not_checked(&self, check: Check, why: impl FnOnce() -> String) {
        if lock(&self.unchecked).insert(check) {
            self.send(&Event::NotChecked(check, why()));
        }
    }

    pub fn leave_out(&self, what: &'static str) {
        if lock(&self.left_out).insert(what) {
            self.send(&Event::LeftOut(what.into()));
        }
    }
}
