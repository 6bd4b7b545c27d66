//! The allocation traces of rocprofv3, AMD's profiler.
//!
//! Its three forms hold the same rows: an allocation or a free, of a block or of a vmem handle.
//! They have no pool, flag or status, and their order is that in which buffers were flushed.

pub(super) mod csv;
mod csv_reader;
pub(super) mod json;
mod number;
pub(super) mod sqlite;
mod write;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hsa_stress_replay::entry::{Ending, Entry, PoolName, Request};
use hsa_stress_replay::notes::{Note, Notes};
use hsa_stress_scenario::{AgentKind, AgentRef, Via, keywords};
use serde::{Deserialize, Serialize};

use super::{Cause, Entries, agents};
use crate::sort::Sorter;

pub use self::write::CsvWriter;

/// The types of row that are neither an allocation nor a free.
const NOT_REPLAYED: [&str; 3] = ["REALLOC", "RECLAIM", ""];

keywords! {
    /// What a row records, in the order of rocprofv3's numbers.
    enum Operation: "operation" {
        None = "MEMORY_ALLOCATION_NONE",
        Allocate = "MEMORY_ALLOCATION_ALLOCATE",
        VmemAllocate = "MEMORY_ALLOCATION_VMEM_ALLOCATE",
        Free = "MEMORY_ALLOCATION_FREE",
        VmemFree = "MEMORY_ALLOCATION_VMEM_FREE",
    }
}

impl Operation {
    /// Reads a name, with or without its prefix, or a number. What a replay cannot do reads as no
    /// operation: scratch memory, which is the runtime's own, and rocpd's other types of row.
    fn read(text: &str) -> Result<Self, Cause> {
        let name = text.trim().to_ascii_uppercase().replace([' ', '-'], "_");
        let short = |word| str::trim_start_matches(word, "MEMORY_ALLOCATION_");
        let named = |word| short(word) == short(&name);
        let index = Self::WORDS.iter().copied().position(named);
        let index = index.or(name.parse().ok());
        match index.and_then(|index| Self::ALL.get(index)) {
            Some(&operation) => Ok(operation),
            None if name.starts_with("SCRATCH_MEMORY") => Ok(Self::None),
            None if NOT_REPLAYED.contains(&short(&name)) => Ok(Self::None),
            None => Err(Cause::unknown("operation", text, Self::WORDS)),
        }
    }

    fn allocates(self) -> bool {
        matches!(self, Self::Allocate | Self::VmemAllocate)
    }
}

/// An agent, as a row gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
enum TraceAgent {
    Named(AgentRef),
    /// A key into one of the trace's lists of agents: which list, and which key.
    Listed(u32, u64),
}

#[derive(Debug, Serialize, Deserialize)]
struct TraceRow {
    process: u32,
    thread: u64,
    line: u32,
    operation: Operation,
    /// The agent and the size; none for a free, where they mean nothing.
    allocation: Option<(TraceAgent, u64)>,
    address: u64,
}

impl TraceRow {
    fn into_entry(self, agents: &HashMap<TraceAgent, AgentRef>) -> Entry {
        let address = self.address;
        let place = |agent| PoolName {
            agent: agents[&agent],
            memory: None,
        };
        let call = match (self.operation, self.allocation) {
            (Operation::Allocate, Some((agent, size))) => Request::Alloc {
                place: place(agent),
                via: Via::Pool,
                size,
                flags: 0,
            },
            (_, Some((agent, size))) => Request::Create {
                place: place(agent),
                size,
                flags: 0,
                pinned: false,
            },
            (Operation::VmemFree, None) => Request::Release { handle: address },
            (_, None) => Request::Free { address },
        };
        let ending = match self.allocation {
            Some((_, size)) if size == 0 || address == 0 => Ending::Failed(None),
            _ => Ending::Succeeded,
        };
        Entry {
            process: self.process,
            thread: self.thread,
            line: self.line,
            call,
            ending,
            result: address,
            identity: None,
        }
    }
}

/// Gathers the rows and the agents of a trace, in any order.
struct RowCollector<'n> {
    sorter: Sorter<TraceRow>,
    /// The agents that rows name.
    used: BTreeSet<TraceAgent>,
    /// The agents that the trace lists, with their names in steps.
    known: HashMap<TraceAgent, AgentRef>,
    notes: &'n mut Notes,
}

impl<'n> RowCollector<'n> {
    fn new(notes: &'n mut Notes) -> Self {
        Self {
            sorter: Sorter::new(),
            used: BTreeSet::new(),
            known: HashMap::new(),
            notes,
        }
    }

    /// Counts a row of no operation, whose other fields may hold anything.
    fn skip(&mut self) -> Result<(), Cause> {
        self.notes.count(Note::NotAnAllocation);
        Ok(())
    }

    /// Adds a row at the moment that it took effect; see [`Request::takes_effect_on_return`].
    fn push(&mut self, row: TraceRow, start: u64, end: u64) -> Result<(), Cause> {
        self.used.extend(row.allocation.map(|(agent, _)| agent));
        let time = if row.operation.allocates() {
            end.max(start)
        } else {
            start
        };
        self.sorter.push((row.process, time), row)
    }

    /// Adds one list of agents: the key, the node and the kind of each.
    fn add_agents(&mut self, list: u32, agents: &[(u64, u64, AgentKind)]) {
        let nodes: BTreeMap<u64, AgentKind> =
            agents.iter().map(|&(_, node, kind)| (node, kind)).collect();
        let mut counts = [0_u16; AgentKind::ALL.len()];
        let name = |(node, kind): (u64, AgentKind)| {
            let index = counts[kind as usize];
            counts[kind as usize] = index.saturating_add(1);
            (node, AgentRef::Nth(kind, index))
        };
        let names: HashMap<u64, AgentRef> = nodes.into_iter().map(name).collect();
        for (key, node, _) in agents {
            let agent = TraceAgent::Listed(list, *key);
            self.known.entry(agent).or_insert(names[node]);
        }
    }

    /// Whether some row has an agent that is in no list.
    fn lacks_agents(&self) -> bool {
        let unknown =
            |agent| matches!(agent, &TraceAgent::Listed(..)) && !self.known.contains_key(agent);
        self.used.iter().any(unknown)
    }

    fn finish(mut self) -> Result<Entries, Cause> {
        self.notes.push(
            "rocprofv3 records no pool, flag or status, so each allocation goes to its agent's usual pool",
        );
        // Node 0 is always a CPU. Most others are GPUs, and are numbered as they are used.
        let mut gpus = 0_u16;
        let mut guesses = Vec::new();
        for &agent in &self.used {
            self.known.entry(agent).or_insert_with(|| match agent {
                TraceAgent::Named(name) => name,
                TraceAgent::Listed(_, key) => {
                    let mut guess = AgentRef::CPU;
                    if key != 0 {
                        guess = AgentRef::Nth(AgentKind::Gpu, gpus);
                        gpus = gpus.saturating_add(1);
                    }
                    guesses.push(format!("agent {key} is {guess}"));
                    guess
                }
            });
        }
        if !guesses.is_empty() {
            self.notes.push(format!(
                "no list of agents, such as an agent_info.csv beside the trace, says which are GPUs: \
                 guessed that {}",
                guesses.join(", ")
            ));
        }
        let used = self.used.iter().map(|agent| self.known[agent]).collect();
        let rows = self.sorter.finish()?;
        let entries = rows.map(move |row| Ok(row?.into_entry(&self.known)));
        Ok(agents::renumber(Box::new(entries), used, self.notes))
    }
}
