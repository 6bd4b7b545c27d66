//! Reads what the recorder wrote: a header, then a line of JSON as each call begins and another
//! as it returns.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::BufRead;

use hsa_stress_replay::entry::{Ending, Entry, Request};
use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::Status;
use serde::Deserialize;

use super::lines::LineReader;
use super::{Cause, Entries, agents, ordinal};
use crate::sort::Sorter;

/// The first line of a recording, which gives the version of the format.
pub const RECORDING_HEADER: &str = "{\"hsa-stress-recording\":1}\n";

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "hsa-stress-recording")]
    version: u64,
}

/// A call's beginning, its end, or both.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    process: u32,
    thread: u64,
    call: Option<Request>,
    status: Option<Status>,
    #[serde(default)]
    result: u64,
}

/// The format's version, if these bytes start with a recording's header.
pub(super) fn version(start: &[u8]) -> Option<u64> {
    let header = Header::deserialize(&mut serde_json::Deserializer::from_slice(start));
    header.ok().map(|header| header.version)
}

pub(super) fn read(mut input: impl BufRead, notes: &mut Notes) -> Result<Entries, Cause> {
    if let Some(version @ 2..) = version(input.fill_buf()?) {
        return Err(Cause::Version(version));
    }
    let mut lines = LineReader::new(input);
    let mut sorter = Sorter::new();
    let mut processes = HashMap::new();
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
        let named = record.call.iter_mut().flat_map(Request::agents_mut);
        used.extend(named.map(|agent| *agent));
        let process = ordinal(&mut processes, record.process);
        let stack = in_flight.entry((process, record.thread)).or_default();
        stack.extend(record.call.map(|call| Entry {
            process,
            thread: record.thread,
            line: line.number,
            call,
            ending: Ending::Never,
            result: 0,
        }));
        if let Some(status) = record.status {
            let Some(mut entry) = stack.pop() else {
                return Err(Cause::StrayReturn.at(line.number, 1));
            };
            if stack.is_empty() {
                in_flight.remove(&(process, record.thread));
            }
            entry.result = record.result;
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
