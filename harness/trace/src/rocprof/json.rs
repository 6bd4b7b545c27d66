//! Traces in JSON. The file holds all that rocprofv3 traced and can be huge, so it is walked, and
//! only one record is in memory at a time.

use std::fmt;
use std::io::BufRead;

use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::AgentKind;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::number::whole;
use super::{Agent, Operation, Row, Rows};
use crate::{Entries, Fault};

#[derive(Deserialize)]
struct Id {
    handle: Value,
}

#[derive(Deserialize)]
struct AgentRecord {
    id: Id,
    #[serde(rename = "type")]
    kind: Value,
    node_id: Option<Value>,
}

#[derive(Deserialize)]
struct Record {
    operation: Value,
    thread_id: Option<Value>,
    start_timestamp: Value,
    end_timestamp: Value,
    agent_id: Option<Id>,
    #[serde(alias = "starting_address")]
    address: Value,
    #[serde(default)]
    allocation_size: Value,
}

/// The levels of `rocprofiler-sdk-tool[].buffer_records.memory_allocation[]`.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    File,
    Processes,
    Process,
    Buffers,
    Records,
}

struct Walk<'n> {
    rows: Rows<'n>,
    process: u32,
    records: u32,
    found_records: bool,
}

/// The walk, at one level.
struct At<'w, 'n>(Level, &'w mut Walk<'n>);

pub(crate) fn read(input: impl BufRead, notes: &mut Notes) -> Result<Entries, Fault> {
    let mut walk = Walk {
        rows: Rows::new(notes),
        process: 0,
        records: 0,
        found_records: false,
    };
    let mut json = serde_json::Deserializer::from_reader(input);
    let walked = At(Level::File, &mut walk)
        .deserialize(&mut json)
        .and_then(|()| json.end());
    match walked {
        Err(error) if error.is_eof() && walk.records > 0 => {
            let records = walk.records;
            walk.rows.notes.say(format!(
                "the file is cut short: kept its first {records} records"
            ));
        }
        Err(error) => return Err(Fault::from_json(&error, 1)),
        Ok(()) if walk.found_records => {}
        Ok(()) => {
            return Err(Fault::NotATrace(
                "`rocprofiler-sdk-tool[].buffer_records.memory_allocation`",
            ));
        }
    }
    walk.rows.finish()
}

/// Applies a reader of text to a string or a number.
fn as_text<T>(value: &Value, read: impl FnOnce(&str) -> Result<T, Fault>) -> Result<T, Fault> {
    match value {
        Value::String(text) => read(text.trim()),
        Value::Null => read(""),
        other => read(&other.to_string()),
    }
}

fn number(what: &'static str, value: &Value) -> Result<u64, Fault> {
    value
        .as_u64()
        .map_or_else(|| as_text(value, |text| whole(what, text)), Ok)
}

impl Walk<'_> {
    fn record(&mut self, record: &Record) -> Result<(), Fault> {
        self.records += 1;
        let operation = as_text(&record.operation, Operation::read)?;
        let request = match &record.agent_id {
            _ if !operation.allocates() => None,
            None => return Err(Fault::Missing("agent")),
            Some(id) => {
                let agent = Agent::Listed(self.process, number("agent", &id.handle)?);
                Some((agent, number("size", &record.allocation_size)?))
            }
        };
        let row = Row {
            process: self.process,
            thread: record
                .thread_id
                .as_ref()
                .map_or(Ok(0), |id| number("thread", id))?,
            line: self.records,
            operation,
            request,
            address: number("address", &record.address)?,
        };
        let start = number("timestamp", &record.start_timestamp)?;
        self.rows
            .push(row, start, number("timestamp", &record.end_timestamp)?)
    }

    fn agents(&mut self, records: &[AgentRecord]) -> Result<(), Fault> {
        let mut agents = Vec::new();
        for (record, position) in records.iter().zip(0..) {
            let kind = as_text(&record.kind, |text| {
                Ok(match text {
                    "1" => Some(AgentKind::Cpu),
                    "2" => Some(AgentKind::Gpu),
                    word => word.parse().ok(),
                })
            })?;
            let (key, node) = (
                number("agent", &record.id.handle)?,
                record
                    .node_id
                    .as_ref()
                    .map_or(Ok(position), |id| number("node", id))?,
            );
            agents.extend(kind.map(|kind| (key, node, kind)));
        }
        self.rows.learn(self.process, &agents);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for At<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        match self.0 {
            Level::Processes | Level::Records => from.deserialize_seq(self),
            Level::File | Level::Process | Level::Buffers => from.deserialize_map(self),
        }
    }
}

impl<'de> Visitor<'de> for At<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Level::Processes => "a list of processes",
            Level::Records => "a list of records",
            Level::File | Level::Process | Level::Buffers => "an object",
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(level, walk) = self;
        while let Some(key) = map.next_key::<String>()? {
            match (level, key.to_ascii_lowercase().as_str()) {
                (Level::File, "rocprofiler-sdk-tool") => {
                    map.next_value_seed(At(Level::Processes, walk))?
                }
                (Level::Process, "buffer_records") => {
                    map.next_value_seed(At(Level::Buffers, walk))?
                }
                (Level::Buffers, "memory_allocation") => {
                    map.next_value_seed(At(Level::Records, walk))?
                }
                (Level::Process, "agents") => {
                    walk.agents(&map.next_value::<Vec<_>>()?)
                        .map_err(de::Error::custom)?;
                }
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Self(level, walk) = self;
        if level == Level::Processes {
            while list.next_element_seed(At(Level::Process, walk))?.is_some() {
                walk.process += 1;
            }
            return Ok(());
        }
        walk.found_records = true;
        while let Some(record) = list.next_element()? {
            walk.record(&record)
                .map_err(|fault| de::Error::custom(fault.in_record(walk.records)))?;
        }
        Ok(())
    }
}
