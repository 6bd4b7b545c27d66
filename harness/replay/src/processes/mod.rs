//! Turns the calls of several processes, which ran side by side, into `process` steps.
//!
//! Such a step runs to its end before the steps around it go on, and sees only the IPC handles and
//! descriptors that were made outside it. So who runs inside whom follows from who imports from
//! whom, and not from who started whom.

mod imports;
mod layout;

use hsa_stress_scenario::Step;
use hsa_stress_scenario::op::End;

use self::layout::Layout;
use crate::entry::{Ending, Entry};
use crate::notes::Notes;
use crate::translate::Translator;

/// A step, and the call that it came from.
#[derive(Debug, Clone)]
pub struct Call {
    pub step: Step,
    pub process: u32,
    pub thread: u64,
    pub ending: Ending,
}

impl Call {
    pub fn new(step: Step, entry: &Entry) -> Self {
        Self {
            step,
            process: entry.process,
            thread: entry.thread,
            ending: entry.ending,
        }
    }
}

/// A line among a scenario's steps.
#[derive(Debug)]
pub enum Line {
    Call(Box<Call>),
    /// Opens a `process` step.
    Open {
        process: u32,
        end: End,
        /// Whether it holds only some imports of that process, and the calls on them.
        is_part: bool,
    },
    /// Opens a `parallel` step of this many threads.
    OpenThreads(usize),
    /// Closes the innermost one.
    Close,
}

/// What is known of a process beside its steps.
#[derive(Debug, Default, Clone, Copy)]
struct Process {
    /// How many steps all processes had made before its last call.
    last_seen: usize,
    /// How many objects it never gave back.
    held: u64,
}

/// Nests the processes of `entries`, which has the calls of each in the order they took effect.
pub fn nest(entries: &[Entry], notes: Notes) -> (Vec<Line>, Notes) {
    let count = entries.iter().map(|it| it.process as usize + 1).max();
    let mut processes = vec![Process::default(); count.unwrap_or(0)];
    let (mut translator, mut calls) = (Translator::concurrent(notes), Vec::new());
    for entry in in_order_of_time(entries, processes.len()) {
        processes[entry.process as usize].last_seen = calls.len();
        calls.extend(
            translator
                .translate(entry)
                .map(|step| Call::new(step, entry)),
        );
    }
    for (process, number) in processes.iter_mut().zip(0..) {
        process.held = translator.held_by(number);
    }
    let mut notes = translator.into_notes();
    let lines = Layout::new(&calls, &processes, &mut notes).lines();
    (lines, notes)
}

/// Merges the processes' calls, and keeps the order of each. Line numbers serve as the clock.
fn in_order_of_time(entries: &[Entry], processes: usize) -> Vec<&Entry> {
    let mut clocks = vec![0; processes];
    let mut timed = Vec::from_iter(entries.iter().map(|entry| {
        let clock = &mut clocks[entry.process as usize];
        *clock = entry.line.max(*clock);
        (*clock, entry)
    }));
    timed.sort_by_key(|&(time, _)| time);
    timed.into_iter().map(|(_, entry)| entry).collect()
}
