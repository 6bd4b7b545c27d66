//! A recording of several processes or threads. A stream cannot hold steps within a step, so it is kept
//! as text.

use hsa_stress_replay::entry::Entry;
use hsa_stress_replay::notes::Notes;
use hsa_stress_replay::processes::{self, Line};
use hsa_stress_replay::spool::Spool;
use hsa_stress_replay::threads;
use hsa_stress_scenario::limits;

use crate::print::Printer;

/// Room in a scenario file for what precedes its steps.
const HEADING_BYTES: u64 = 64 << 10;

/// The steps of a recording of several processes or threads.
#[derive(Debug)]
pub(super) struct Nested {
    pub text: String,
    pub steps: u64,
    pub processes: u64,
}

impl Nested {
    /// The most calls to try with. More would hardly fit in a scenario file.
    pub const MAX_CALLS: u64 = 500_000;

    /// Nests the processes and threads, and adds to `notes`, unless the steps would not fit in a scenario file.
    pub fn new(calls: &Spool<Entry>, notes: Notes) -> std::io::Result<Option<(Self, Notes)>> {
        let entries: Vec<Entry> = calls.read()?.collect::<Result<_, _>>()?;
        let (lines, mut notes) = processes::nest(&entries, notes);
        let lines = threads::assign(lines, &mut notes);
        let mut printer = Printer::default();
        lines.iter().for_each(|line| printer.line(line));
        let count =
            |is_meant: fn(&Line) -> bool| lines.iter().filter(|it| is_meant(it)).count() as u64;
        let nested = Self {
            text: printer.text,
            steps: count(|line| matches!(line, Line::Call(_))),
            processes: count(|line| matches!(line, Line::Open { .. })),
        };
        let fits = nested.text.len() as u64 + HEADING_BYTES <= limits::FILE_BYTES;
        Ok(fits.then_some((nested, notes)))
    }
}
