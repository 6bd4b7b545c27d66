//! Traces in CSV, from every version of rocprofv3 and from rocpd's converter.

use std::collections::HashMap;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::{AgentKind, AgentRef};

use super::number::{block_address, whole};
use super::table::{Cells, Column, Table};
use super::{Agent, Operation, Row, Rows};
use crate::{Entries, Fault};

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

pub(crate) fn read(input: impl BufRead, path: &Path, notes: &mut Notes) -> Result<Entries, Fault> {
    let table = Table::open(input, OPERATION)?;
    let mut table = table.ok_or(Fault::NotATrace("header with a column `Operation`"))?;
    let columns = Columns {
        operation: table.required(OPERATION)?,
        agent: table.required(AGENT)?,
        size: table.required(SIZE)?,
        address: table.required(ADDRESS)?,
        start: table.optional(START)?,
        end: table.optional(END)?,
        thread: table.optional(THREAD)?,
        process: table.optional(PROCESS)?,
    };
    if columns.start.is_none() {
        notes
            .say("there is no column `Start_Timestamp`, so the rows are taken in the file's order");
    }
    let mut rows = Rows::new(notes);
    let mut processes = HashMap::new();
    while let Some(cells) = table.next()? {
        if cells.is_blank() || cells.is_header() {
            continue;
        }
        if cells.unended && cells.is_short() {
            rows.notes.cut_short(cells.line);
            break;
        }
        cells.check_width()?;
        let mut process = 0;
        if let Some(column) = columns.process {
            let next = processes.len() as u32;
            let guid = cells.text(column).to_owned();
            process = *processes.entry(guid).or_insert(next);
        }
        columns.add_row(&cells, process, &mut rows)?;
    }
    if rows.lacks_agents()
        && let Some(list) = find_agents(path, rows.notes)
    {
        read_agents(&list, &mut rows).map_err(|fault| Fault::Agents(fault.in_file(&list)))?;
    }
    rows.finish()
}

impl Columns {
    fn add_row(&self, cells: &Cells, process: u32, rows: &mut Rows) -> Result<(), Fault> {
        let number = |what, column| cells.read(column, |text| whole(what, text));
        let optional =
            |what, column: Option<usize>| column.map_or(Ok(0), |column| number(what, column));
        let operation = cells.read(self.operation, Operation::read)?;
        let request = if operation.allocates() {
            Some((cells.read(self.agent, agent)?, number("size", self.size)?))
        } else {
            None
        };
        let address = match operation {
            Operation::None => 0,
            Operation::VmemAllocate | Operation::VmemFree => number("handle", self.address)?,
            Operation::Allocate | Operation::Free => cells.read(self.address, block_address)?,
        };
        let row = Row {
            process,
            thread: optional("thread", self.thread)?,
            line: cells.line,
            operation,
            request,
            address,
        };
        let start = optional("timestamp", self.start)?;
        let end = optional("timestamp", self.start.and(self.end))?;
        rows.push(row, start, end)
    }
}

/// Reads `3`, `Agent 3`, `CPU 0` or `GPU 1`.
fn agent(text: &str) -> Result<Agent, Fault> {
    let (word, digits) = text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
    let word = word.trim();
    let wrong = || Fault::Agent(text.escape_debug().to_string());
    let number = whole("agent", digits).map_err(|fault| match fault {
        Fault::NotANumber { .. } => wrong(),
        other => other,
    })?;
    if word.is_empty() || word.eq_ignore_ascii_case("agent") {
        return Ok(Agent::Listed(0, number));
    }
    match (word.parse(), number.try_into()) {
        (Ok(kind), Ok(index)) => Ok(Agent::Named(AgentRef::Nth(kind, index))),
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
    notes.say(format!(
        "took the agents from {name}, the only list in the folder"
    ));
    Some(trace.with_file_name(only))
}

fn read_agents(path: &Path, rows: &mut Rows) -> Result<(), Fault> {
    let table = Table::open(crate::open(path)?, AGENT_KIND)?;
    let mut table = table.ok_or(Fault::NoColumn(AGENT_KIND[0]))?;
    let kind = table.required(AGENT_KIND)?;
    let node = table.required(NODE)?;
    let logical = table.optional(LOGICAL_NODE)?.unwrap_or(node);
    let (mut by_logical, mut by_node) = (Vec::new(), Vec::new());
    while let Some(cells) = table.next()? {
        if let Ok(kind) = cells.text(kind).parse::<AgentKind>() {
            let number = |column| cells.read(column, |text| whole("node", text));
            let node = number(node)?;
            by_logical.push((number(logical)?, node, kind));
            by_node.push((node, node, kind));
        }
    }
    // `Agent N` is a logical node unless rocprofv3 was told otherwise. The two differ only where
    // a container hides some GPUs.
    rows.learn(0, &by_logical);
    rows.learn(0, &by_node);
    Ok(())
}
