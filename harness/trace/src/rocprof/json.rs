//! Traces in JSON. The file holds all that rocprofv3 traced and can be huge, so it is streamed, and
//! only one record is in memory at a time.

use std::borrow::Cow;
use std::fmt;
use std::io::BufRead;

use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::AgentKind;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::number::integer;
use super::{Operation, RowCollector, TraceAgent, TraceRow};
use crate::{Cause, Entries};

#[derive(Deserialize)]
struct Id {
    handle: Value,
}

#[derive(Deserialize)]
struct AgentRecord {
    id: Id,
    #[serde(rename = "type")]
    kind: Value,
    #[serde(default)]
    node_id: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllocationRecord {
    operation: Value,
    thread_id: Value,
    start_timestamp: Value,
    end_timestamp: Value,
    agent_id: Option<Id>,
    #[serde(alias = "starting_address")]
    address: Value,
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

struct JsonReader<'n> {
    rows: RowCollector<'n>,
    process: u32,
    records: u32,
    found_records: bool,
}

/// Deserializes one level of the file into the reader.
struct LevelSeed<'w, 'n>(Level, &'w mut JsonReader<'n>);

pub(crate) fn read(input: impl BufRead, notes: &mut Notes) -> Result<Entries, Cause> {
    let mut reader = JsonReader {
        rows: RowCollector::new(notes),
        process: 0,
        records: 0,
        found_records: false,
    };
    let mut json = serde_json::Deserializer::from_reader(input);
    let parsed = LevelSeed(Level::File, &mut reader)
        .deserialize(&mut json)
        .and_then(|()| json.end());
    match parsed {
        Err(error) if error.is_eof() && reader.records > 0 => {
            let note = format!(
                "the file is cut short: kept its first {} records",
                reader.records
            );
            reader.rows.notes.push(note);
        }
        Err(error) => return Err(Cause::from_json(&error, 1)),
        Ok(()) if reader.found_records => {}
        Ok(()) => {
            let missing = "`rocprofiler-sdk-tool[].buffer_records.memory_allocation`";
            return Err(Cause::NotATrace(missing));
        }
    }
    reader.rows.finish()
}

/// A string or a number, as text.
fn text(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.trim().into(),
        Value::Null => "".into(),
        other => other.to_string().into(),
    }
}

fn number(what: &'static str, value: &Value) -> Result<u64, Cause> {
    value
        .as_u64()
        .map_or_else(|| integer(what, &text(value)), Ok)
}

fn number_or(default: u64, what: &'static str, value: &Value) -> Result<u64, Cause> {
    match value {
        Value::Null => Ok(default),
        _ => number(what, value),
    }
}

impl JsonReader<'_> {
    fn record(&mut self, record: &AllocationRecord) -> Result<(), Cause> {
        self.records += 1;
        let operation = Operation::read(&text(&record.operation))?;
        if operation == Operation::None {
            return self.rows.skip();
        }
        let allocation = match &record.agent_id {
            _ if !operation.allocates() => None,
            None => return Err(Cause::Missing("agent")),
            Some(id) => {
                let agent = TraceAgent::Listed(self.process, number("agent", &id.handle)?);
                Some((agent, number("size", &record.allocation_size)?))
            }
        };
        let row = TraceRow {
            process: self.process,
            thread: number_or(0, "thread", &record.thread_id)?,
            line: self.records,
            operation,
            allocation,
            address: number("address", &record.address)?,
        };
        let start = number("timestamp", &record.start_timestamp)?;
        let end = number("timestamp", &record.end_timestamp)?;
        self.rows.push(row, start, end)
    }

    fn agents(&mut self, records: &[AgentRecord]) -> Result<(), Cause> {
        let mut agents = Vec::new();
        for (record, position) in records.iter().zip(0..) {
            let kind = match &*text(&record.kind) {
                "1" => Some(AgentKind::Cpu),
                "2" => Some(AgentKind::Gpu),
                word => word.parse().ok(),
            };
            let key = number("agent", &record.id.handle)?;
            let node = number_or(position, "node", &record.node_id)?;
            agents.extend(kind.map(|kind| (key, node, kind)));
        }
        self.rows.add_agents(self.process, &agents);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for LevelSeed<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        match self.0 {
            Level::Processes | Level::Records => from.deserialize_seq(self),
            Level::File | Level::Process | Level::Buffers => from.deserialize_map(self),
        }
    }
}

impl<'de> Visitor<'de> for LevelSeed<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Level::Processes => "a list of processes",
            Level::Records => "a list of records",
            Level::File | Level::Process | Level::Buffers => "an object",
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(level, reader) = self;
        while let Some(key) = map.next_key::<String>()? {
            let inner = match (level, key.to_ascii_lowercase().as_str()) {
                (Level::File, "rocprofiler-sdk-tool") => Level::Processes,
                (Level::Process, "buffer_records") => Level::Buffers,
                (Level::Buffers, "memory_allocation") => Level::Records,
                (Level::Process, "agents") => {
                    let agents: Vec<_> = map.next_value()?;
                    reader.agents(&agents).map_err(de::Error::custom)?;
                    continue;
                }
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
            };
            map.next_value_seed(LevelSeed(inner, reader))?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Self(level, reader) = self;
        if level == Level::Processes {
            while list
                .next_element_seed(LevelSeed(Level::Process, reader))?
                .is_some()
            {
                reader.process += 1;
            }
            return Ok(());
        }
        reader.found_records = true;
        while let Some(record) = list.next_element()? {
            reader
                .record(&record)
                .map_err(|cause| de::Error::custom(cause.in_record(reader.records)))?;
        }
        Ok(())
    }
}
