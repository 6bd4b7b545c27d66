//! Traces in CSV, from every version of rocprofv3 and from rocpd's converter.

use std::collections::HashMap;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::{AgentKind, AgentRef};

use super::csv_reader::{Cells, Column, CsvReader};
use super::number::{block_address, integer};
use super::{Operation, RowCollector, TraceAgent, TraceRow};
use crate::{Cause, Entries, ordinal};

const OPERATION: Column = &["Operation"];
const AGENT: Column = &["Agent_Id"];
const SIZE: Column = &["Allocation_Size"];
const ADDRESS: Column = &["Address", "Starting_Address"];
const START: Column = &["Start_Timestamp"];
const END: Column = &["End_Timestamp"];
const THREAD: Column = &["Thread_Id"];
const PROCESS: Column = &["Guid"];

const AGENT_KIND: Column = &["Agent_Type"];
const NODE: Column = &["Node_Id"];
const LOGICAL_NODE: Column = &["Logical_Node_Id"];

/// How the name of the list of agents ends.
const AGENTS_FILE: &str = "agent_info.csv";

/// Where each column is.
struct Columns {
    operation: usize,
    agent: usize,
    size: usize,
    address: usize,
    start: Option<usize>,
    end: Option<usize>,
    thread: Option<usize>,
    process: Option<usize>,
}

pub(crate) fn read(input: impl BufRead, path: &Path, notes: &mut Notes) -> Result<Entries, Cause> {
    let reader = CsvReader::open(input, OPERATION)?;
    let mut reader = reader.ok_or(Cause::NotATrace("header with a column `Operation`"))?;
    let columns = Columns {
        operation: reader.required(OPERATION)?,
        agent: reader.required(AGENT)?,
        size: reader.required(SIZE)?,
        address: reader.required(ADDRESS)?,
        start: reader.optional(START)?,
        end: reader.optional(END)?,
        thread: reader.optional(THREAD)?,
        process: reader.optional(PROCESS)?,
    };
    if columns.start.is_none() {
        notes.push(
            "there is no column `Start_Timestamp`, so the rows are taken in the file's order",
        );
    }
    let mut rows = RowCollector::new(notes);
    let mut processes = HashMap::new();
    while let Some(cells) = reader.next()? {
        if cells.is_blank() || cells.is_header() {
            continue;
        }
        if cells.unterminated && cells.is_short() {
            rows.notes.cut_short(cells.line);
            break;
        }
        cells.check_width()?;
        let guid = columns.process.map(|column| cells.text(column).to_owned());
        columns.add_row(&cells, ordinal(&mut processes, guid), &mut rows)?;
    }
    if rows.lacks_agents()
        && let Some(list) = find_agents(path, rows.notes)
    {
        read_agents(&list, &mut rows).map_err(|cause| Cause::Agents(cause.in_file(&list)))?;
    }
    rows.finish()
}

impl Columns {
    fn add_row(&self, cells: &Cells, process: u32, rows: &mut RowCollector) -> Result<(), Cause> {
        let number = |what, column| cells.read(column, |text| integer(what, text));
        let optional =
            |what, column: Option<usize>| column.map_or(Ok(0), |column| number(what, column));
        let operation = cells.read(self.operation, Operation::read)?;
        let allocation = if operation.allocates() {
            Some((cells.read(self.agent, agent)?, number("size", self.size)?))
        } else {
            None
        };
        let address = match operation {
            Operation::None => return rows.skip(),
            Operation::VmemAllocate | Operation::VmemFree => number("handle", self.address)?,
            Operation::Allocate | Operation::Free => cells.read(self.address, block_address)?,
        };
        let row = TraceRow {
            process,
            thread: optional("thread", self.thread)?,
            line: cells.line,
            operation,
            allocation,
            address,
        };
        let start = optional("timestamp", self.start)?;
        let end = optional("timestamp", self.start.and(self.end))?;
        rows.push(row, start, end)
    }
}

/// Reads `3`, `Agent 3`, `CPU 0` or `GPU 1`.
fn agent(text: &str) -> Result<TraceAgent, Cause> {
    let (word, digits) = text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
    let word = word.trim();
    let wrong = || Cause::Agent(text.escape_debug().to_string());
    let number = integer("agent", digits).map_err(|cause| match cause {
        Cause::NotANumber { .. } => wrong(),
        other => other,
    })?;
    if word.is_empty() || word.eq_ignore_ascii_case("agent") {
        return Ok(TraceAgent::Listed(0, number));
    }
    match (word.parse(), number.try_into()) {
        (Ok(kind), Ok(index)) => Ok(TraceAgent::Named(AgentRef::Nth(kind, index))),
        _ => Err(wrong()),
    }
}

/// Where the list of agents belongs: rocprofv3 writes `1234_agent_info.csv` beside
/// `1234_memory_allocation_trace.csv`.
pub(super) fn agents_path(trace: &Path) -> PathBuf {
    let stem = trace.file_stem().unwrap_or_default().to_string_lossy();
    trace.with_file_name(match stem.strip_suffix("memory_allocation_trace") {
        Some(prefix) => format!("{prefix}{AGENTS_FILE}"),
        None => format!("{stem}_{AGENTS_FILE}"),
    })
}

/// The trace's own list of agents; or, since traces get renamed, the only one in its folder.
fn find_agents(trace: &Path, notes: &mut Notes) -> Option<PathBuf> {
    let own = agents_path(trace);
    if own.is_file() {
        return Some(own);
    }
    let folder = std::path::absolute(trace).ok()?.parent()?.read_dir().ok()?;
    let names = folder.flatten().map(|entry| entry.file_name());
    let mut lists =
        names.filter(|name| name.to_string_lossy().to_lowercase().ends_with(AGENTS_FILE));
    let only = lists.next().filter(|_| lists.next().is_none())?;
    let name = only.display();
    notes.push(format!(
        "took the agents from {name}, the only list in the folder"
    ));
    Some(trace.with_file_name(only))
}

fn read_agents(path: &Path, rows: &mut RowCollector) -> Result<(), Cause> {
    let reader = CsvReader::open(crate::open(path)?, AGENT_KIND)?;
    let mut reader = reader.ok_or(Cause::NoColumn(AGENT_KIND[0]))?;
    let kind = reader.required(AGENT_KIND)?;
    let node = reader.required(NODE)?;
    let logical = reader.optional(LOGICAL_NODE)?.unwrap_or(node);
    let (mut by_logical, mut by_node) = (Vec::new(), Vec::new());
    while let Some(cells) = reader.next()? {
        if let Ok(kind) = cells.text(kind).parse::<AgentKind>() {
            let number = |column| cells.read(column, |text| integer("node", text));
            let node = number(node)?;
            by_logical.push((number(logical)?, node, kind));
            by_node.push((node, node, kind));
        }
    }
    // `Agent N` is a logical node unless rocprofv3 was told otherwise. The two differ only where
    // a container hides some GPUs.
    rows.add_agents(0, &by_logical);
    rows.add_agents(0, &by_node);
    Ok(())
}
