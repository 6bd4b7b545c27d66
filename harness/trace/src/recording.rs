//! Reads what the recorder wrote: a header, then a line of JSON as each call begins and another
//! as it returns.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::BufRead;

use hsa_stress_replay::entry::{Ending, Entry, Record, Request};
use hsa_stress_replay::notes::{Note, Notes};
use hsa_stress_scenario::Status;
use serde::Deserialize;

use super::lines::LineReader;
use super::{Cause, Entries, agents};
use crate::sort::Sorter;

/// The first line of a recording, which gives the version of the format.
pub const RECORDING_HEADER: &str = "{\"hsa-stress-recording\":2}\n";

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "hsa-stress-recording")]
    version: u64,
}

/// Numbers a recording's processes from 0, in order of appearance.
#[derive(Default)]
struct Processes {
    /// The number of each process ID, and whether the runtime is running there.
    known: HashMap<u32, (u32, bool)>,
    count: u32,
}

impl Processes {
    /// The number of the process that wrote `record`. It has none if it never started the runtime,
    /// and so is a fork of one that had; version 1 takes such a fork for any other process.
    fn number(&mut self, record: &Record, version: u64) -> Option<u32> {
        let starts = matches!(record.call, Some(Request::Init { .. }));
        match self.known.get_mut(&record.process) {
            // After `exec`, or when an ID is used again, it starts without having stopped.
            Some((number, is_running)) if !(starts && *is_running) => {
                *is_running =
                    starts || (*is_running && !matches!(record.call, Some(Request::ShutDown)));
                Some(*number)
            }
            _ if starts || version < 2 => {
                self.known.insert(record.process, (self.count, starts));
                self.count += 1;
                Some(self.count - 1)
            }
            _ => None,
        }
    }
}

/// The format's version, if these bytes start with a recording's header.
pub(super) fn version(start: &[u8]) -> Option<u64> {
    let header = Header::deserialize(&mut serde_json::Deserializer::from_slice(start));
    header.ok().map(|header| header.version)
}

pub(super) fn read(mut input: impl BufRead, notes: &mut Notes) -> Result<Entries, Cause> {
    let format = version(input.fill_buf()?).unwrap_or_default();
    if format > 2 {
        return Err(Cause::Version(format));
    }
    let mut lines = LineReader::new(input);
    let mut sorter = Sorter::new();
    let mut processes = Processes::default();
    let mut used = BTreeSet::new();
    // A callback can make a call within a call, so each thread has a stack of them.
    let mut in_flight = BTreeMap::<(u32, u64), Vec<Entry>>::new();
    while let Some(line) = lines.next()? {
        let mut record: Record = match serde_json::from_str(line.text) {
            Ok(record) => record,
            Err(_) if line.text.trim().is_empty() => continue,
            Err(_) if version(line.text.as_bytes()).is_some() => continue,
            Err(error) if error.is_eof() && line.unterminated => {
                notes.cut_short(line.number);
                break;
            }
            Err(error) => return Err(Cause::from_json(&error, line.number)),
        };
        let Some(process) = processes.number(&record, format) else {
            let is_call = record
                .call
                .is_some_and(|it| !matches!(it, Request::ShutDown));
            notes.add(Note::Forked, is_call.into());
            continue;
        };
        let named = record.call.iter_mut().flat_map(Request::agents_mut);
        used.extend(named.map(|agent| *agent));
        let stack = in_flight.entry((process, record.thread)).or_default();
        stack.extend(record.call.map(|call| Entry {
            process,
            thread: record.thread,
            line: line.number,
            call,
            ending: Ending::Never,
            result: 0,
            identity: None,
        }));
        if let Some(status) = record.status {
            let Some(mut entry) = stack.pop() else {
                return Err(Cause::StrayReturn.at(line.number, 1));
            };
            if stack.is_empty() {
                in_flight.remove(&(process, record.thread));
            }
            (entry.result, entry.identity) = (record.result, record.identity);
            entry.ending = match status {
                Status::SUCCESS => Ending::Succeeded,
                _ => Ending::Failed(Some(status)),
            };
            push(&mut sorter, entry, line.number)?;
        }
    }
    for entry in in_flight.into_values().flatten() {
        push(&mut sorter, entry, u32::MAX)?;
    }
    Ok(agents::renumber(Box::new(sorter.finish()?), used, notes))
}

/// Adds a call at the moment that it took effect. Line numbers serve as the clock.
fn push(sorter: &mut Sorter<Entry>, entry: Entry, last_line: u32) -> Result<(), Cause> {
    let time = if entry.call.takes_effect_on_return() {
        last_line
    } else {
        entry.line
    };
    sorter.push((entry.process, time.into()), entry)
}
