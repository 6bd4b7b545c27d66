//! Traces in SQLite: rocpd, which is rocprofv3's default from ROCm 7.0.
//!
//! Each process has its own set of tables, whose names end in its UUID. Only tables are read,
//! never views, so no query of the file's own is run.

use std::collections::HashMap;
use std::path::Path;

use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::AgentRef;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

use super::number::integer;
use super::{NOT_REPLAYED, Operation, RowCollector, TraceAgent, TraceRow};
use crate::{Cause, Entries, ordinal};

const ALLOCATIONS: &str = "rocpd_memory_allocate";
const AGENTS: &str = "rocpd_info_agent";
const TRACKS: &str = "rocpd_track";
const TIMESTAMPS: &str = "rocpd_timestamp";

const TYPES: &[&str] = &["ALLOC", "FREE", "REALLOC", "RECLAIM"];
const LEVELS: &[&str] = &["REAL", "VIRTUAL", "SCRATCH"];

/// The tables of one process.
struct ProcessSchema<'d> {
    database: &'d Connection,
    tables: &'d [String],
    suffix: &'d str,
    index: u32,
}

pub(crate) fn read(path: &Path, notes: &mut Notes) -> Result<Entries, Cause> {
    // An absolute path cannot be mistaken for a `file:` URI.
    let path = std::path::absolute(path)?;
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let mut names =
        database.prepare("SELECT lower(name) FROM sqlite_master WHERE type = 'table'")?;
    let tables: Vec<String> = names
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    let suffixes: Vec<&str> = tables
        .iter()
        .filter_map(|name| name.strip_prefix(ALLOCATIONS))
        .collect();
    if suffixes.is_empty() {
        return Err(Cause::NotATrace("table `rocpd_memory_allocate`"));
    }
    let mut rows = RowCollector::new(notes);
    let mut processes = HashMap::new();
    let mut records = 0;
    for (suffix, index) in suffixes.into_iter().zip(0..) {
        let schema = ProcessSchema {
            database: &database,
            tables: &tables,
            suffix,
            index,
        };
        schema.agents(&mut rows)?;
        let mut query = database.prepare(&schema.query()?)?;
        let mut found = query.query([])?;
        while let Some(record) = found.next()? {
            records += 1;
            let pid: Option<i64> = record.get("pid")?;
            let process = ordinal(&mut processes, (index, pid));
            schema
                .add_row(record, process, records, &mut rows)
                .map_err(|cause| cause.in_record(records))?;
        }
    }
    rows.finish()
}

impl ProcessSchema<'_> {
    /// A table's name, quoted for SQL.
    fn table(&self, stem: &str) -> Option<String> {
        let name = format!("{stem}{}", self.suffix);
        self.tables
            .contains(&name)
            .then(|| format!("\"{}\"", name.replace('"', "\"\"")))
    }

    /// Selects the allocations. Later schemas keep their threads and times in other tables.
    fn query(&self) -> Result<String, Cause> {
        let table = |stem| self.table(stem).ok_or(Cause::NotATrace(stem));
        let calls = table(ALLOCATIONS)?;
        let all = self.database.prepare(&format!("SELECT * FROM {calls}"))?;
        Ok(if all.column_index("track_id").is_ok() {
            let (tracks, times) = (table(TRACKS)?, table(TIMESTAMPS)?);
            format!(
                "SELECT t.pid, t.tid, t.agent_id, a.type, a.level, a.address, a.size,
                        s.value AS start, e.value AS \"end\"
                 FROM {calls} a LEFT JOIN {tracks} t ON t.id = a.track_id
                 LEFT JOIN {times} s ON s.id = a.start_id LEFT JOIN {times} e ON e.id = a.end_id"
            )
        } else {
            format!(
                "SELECT pid, tid, agent_id, type, level, address, size, start, end FROM {calls}"
            )
        })
    }

    fn agents(&self, rows: &mut RowCollector) -> Result<(), Cause> {
        let Some(table) = self.table(AGENTS) else {
            return Ok(());
        };
        let mut query = self.database.prepare(&format!("SELECT * FROM {table}"))?;
        let mut found = query.query([])?;
        let mut agents = Vec::new();
        while let Some(agent) = found.next()? {
            if let Ok(kind) = word(agent, "type")?.parse() {
                let key = number(agent, "id")?;
                if let Ok(index) = agent.get("type_index") {
                    let listed = TraceAgent::Listed(self.index, key);
                    rows.known.insert(listed, AgentRef::Nth(kind, index));
                }
                agents.push((key, key, kind));
            }
        }
        // Those that gave no index are counted in order.
        rows.add_agents(self.index, &agents);
        Ok(())
    }

    fn add_row(
        &self,
        record: &rusqlite::Row,
        process: u32,
        line: u32,
        rows: &mut RowCollector,
    ) -> Result<(), Cause> {
        let (kind, level) = (word(record, "type")?, word(record, "level")?);
        let operation = match (kind.as_str(), level.as_str()) {
            _ if level == "SCRATCH" || NOT_REPLAYED.contains(&&*kind) => return rows.skip(),
            ("ALLOC", "REAL") => Operation::Allocate,
            ("ALLOC", "VIRTUAL") => Operation::VmemAllocate,
            ("FREE", "REAL") => Operation::Free,
            ("FREE", "VIRTUAL") => Operation::VmemFree,
            ("ALLOC" | "FREE", _) => return Err(Cause::unknown("level", &level, LEVELS)),
            _ => return Err(Cause::unknown("type", &kind, TYPES)),
        };
        let allocation = if operation.allocates() {
            let agent = TraceAgent::Listed(self.index, number(record, "agent_id")?);
            Some((agent, number(record, "size")?))
        } else {
            None
        };
        let or_zero = |column| match number(record, column) {
            Err(Cause::Missing(_)) => Ok(0),
            other => other,
        };
        let row = TraceRow {
            process,
            thread: or_zero("tid")?,
            line,
            operation,
            allocation,
            address: or_zero("address")?,
        };
        rows.push(row, number(record, "start")?, number(record, "end")?)
    }
}

fn word(record: &rusqlite::Row, column: &str) -> Result<String, Cause> {
    let text: Option<String> = record.get(column)?;
    Ok(text.unwrap_or_default().trim().to_ascii_uppercase())
}

fn number(record: &rusqlite::Row, column: &'static str) -> Result<u64, Cause> {
    match record.get_ref(column)? {
        // SQLite's integers are signed, so the upper half of our range is stored below zero.
        ValueRef::Integer(number) => Ok(number.cast_unsigned()),
        ValueRef::Null => Err(Cause::Missing(column)),
        ValueRef::Real(number) => integer(column, &format!("{number:?}")),
        ValueRef::Text(text) | ValueRef::Blob(text) => {
            integer(column, String::from_utf8_lossy(text).trim())
        }
    }
}
