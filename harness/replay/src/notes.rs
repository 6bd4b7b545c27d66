//! What had to be guessed or left out, for the user to read.

use std::collections::BTreeMap;

/// Something that can happen any number of times in a trace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Note {
    NotAnAllocation,
    NullFree,
    UnknownObject,
    UnsupportedArguments,
    WrongKind,
    Undefined,
    UnknownExport,
    UnknownDescriptor,
    Forked,
    ReusedAddress,
    ReusedDescriptor,
    UnlockOrder,
    ManagedPages,
    ImportAgents,
    RefusedImport,
    FailedWithoutStatus,
    OutOfMemory,
    NeverReturned,
    NextProcess,
    OtherProcess,
    Reordered,
    Divided,
    LostInDivision,
    Threads,
    MovedToMainThread,
    StillLive,
}

impl Note {
    /// What is counted, in the singular and the plural, and what was done about it.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::NotAnAllocation => [
                "row",
                "rows",
                "of scratch memory, of RECLAIM or REALLOC, or of no operation: left out",
            ],
            Self::NullFree => ["free", "frees", "of null: left out"],
            Self::UnknownObject => [
                "call",
                "calls",
                "on memory that was not live, as when a trace starts midway: left out",
            ],
            Self::UnsupportedArguments => [
                "call",
                "calls",
                "with arguments that no step can pass: left out",
            ],
            Self::WrongKind => [
                "call",
                "calls",
                "that succeeded on a kind of object that its step does not take: left out",
            ],
            Self::Undefined => [
                "call",
                "calls",
                "on a freed object or the wrong kind, which the header leaves undefined: left out",
            ],
            Self::UnknownExport => [
                "attach or import",
                "attaches or imports",
                "of memory whose export is not in the replay: left out",
            ],
            Self::UnknownDescriptor => [
                "close",
                "closes",
                "of a descriptor that the process did not export: left out",
            ],
            Self::Forked => [
                "call",
                "calls",
                "in a forked copy of a running runtime: left out",
            ],
            Self::ReusedDescriptor => [
                "descriptor",
                "descriptors",
                "closed without the runtime: closed when its number was used again",
            ],
            Self::UnlockOrder => [
                "unlock",
                "unlocks",
                "of an earlier lock on a block: undoes that block's latest",
            ],
            Self::ManagedPages => [
                "range",
                "ranges",
                "of managed memory, whose unmapping is not recorded: kept until its addresses are used again",
            ],
            Self::ImportAgents => [
                "import",
                "imports",
                "for several agents: made for the memory's own GPU",
            ],
            Self::RefusedImport => [
                "attach or import",
                "attaches or imports",
                "refused between processes: may succeed, since the order differs",
            ],
            Self::OtherProcess => [
                "process",
                "processes",
                "replayed as a `process` step: each runs to its end before the steps around it go on",
            ],
            Self::Reordered => [
                "process",
                "processes",
                "placed among its exporter's steps, where what it imports is alive: it lets go before the exporter does",
            ],
            Self::Divided => [
                "set of imports",
                "sets of imports",
                "moved to an extra process among the exporter's steps, since no one place suits the whole importer",
            ],
            Self::LostInDivision => [
                "call",
                "calls",
                "whose objects ended up in different processes: left out",
            ],
            Self::Threads => [
                "run of calls",
                "runs of calls",
                "on other threads: replayed as `parallel`, with leaks looked for only between such steps",
            ],
            Self::MovedToMainThread => [
                "call",
                "calls",
                "of another thread that failed or restarted the runtime: made by the main thread",
            ],
            Self::ReusedAddress => [
                "address",
                "addresses",
                "given out again with no free between: the free was added",
            ],
            Self::FailedWithoutStatus => [
                "allocation",
                "allocations",
                "that failed, with no status: may fail or succeed in a replay",
            ],
            Self::OutOfMemory => [
                "request",
                "requests",
                "refused for want of memory: may succeed on another machine",
            ],
            Self::NeverReturned => ["call", "calls", "that never returned: expected to succeed"],
            Self::NextProcess => [
                "further process",
                "further processes",
                "in the trace: replayed in turn, in the same worker",
            ],
            Self::StillLive => [
                "object",
                "objects",
                "still live where the trace stops: freed at the end",
            ],
        }
    }
}

/// The notes on one trace.
#[derive(Debug, Default, Clone)]
pub struct Notes {
    sentences: Vec<String>,
    counted: BTreeMap<Note, u64>,
    /// The calls of each function that a replay never makes.
    unsupported: BTreeMap<String, usize>,
}

impl Notes {
    pub fn push(&mut self, sentence: impl Into<String>) {
        self.sentences.push(sentence.into());
    }

    pub fn count(&mut self, note: Note) {
        self.add(note, 1);
    }

    pub fn add(&mut self, note: Note, times: u64) {
        if times > 0 {
            *self.counted.entry(note).or_default() += times;
        }
    }

    /// Counts a call of a function that a replay never makes.
    pub fn unsupported(&mut self, function: &str, purpose: &str) {
        let what = format!("{function}, for {purpose}");
        *self.unsupported.entry(what).or_default() += 1;
    }

    /// Says that the file stops in the middle of a line.
    pub fn cut_short(&mut self, line: u32) {
        self.push(format!("line {line}, the last, is cut short: left out"));
    }

    pub fn into_sentences(self) -> Vec<String> {
        let counted = self.counted.into_iter().map(|(note, count)| {
            let [one, many, rest] = note.words();
            format!("{count} {} {rest}", if count == 1 { one } else { many })
        });
        let unsupported = self.unsupported.into_iter().map(|(what, count)| {
            let calls = if count == 1 { "call" } else { "calls" };
            format!("{count} {calls} of {what}: left out")
        });
        let sentences = self.sentences.into_iter();
        sentences.chain(unsupported).chain(counted).collect()
    }
}
