//! What passes between the supervisor and a worker.
//!
//! The worker's standard input is a file in memory. It starts with one [`Slot`] for each thread,
//! which the worker keeps current and which outlives it. A [`crash_record`] follows, and then the
//! [`Job`] as JSON, and last the log of a [`sanitizer`], if there is one. The worker answers with one
//! [`Event`] a line on standard output. The processes that it starts share that file, each with slots
//! of its own, and it passes their events on.
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "internal to hsa-stress")]

pub mod crash_record;
pub mod observed;
pub mod results;
pub mod sanitizer;
pub mod schedstat;

use std::collections::BTreeSet;
use std::path::PathBuf;

use hsa_stress_model::Flow;
use hsa_stress_model::action::Site;
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::inheritance::{Inheritance, ProcessId};
use hsa_stress_model::machine::Machine;
use hsa_stress_model::release::RocmVersion;
use hsa_stress_model::signature::{MemoryKind, Signature};
use hsa_stress_model::tally::CallRecord;
use hsa_stress_scenario::{Call, Check, Need, Source, Stream, limits};
use serde::{Deserialize, Serialize};

use crate::results::{Ceiling, Finding, Latency, MemorySample, StepRecord, Verdict};
use crate::sanitizer::Sanitizer;

/// The first argument of a worker process.
pub const WORKER_ARGUMENT: &str = "--hsa-stress-worker";

/// The 64-bit words of a slot. A slot fills whole cache lines, so that threads do not share one.
pub const SLOT_WORDS: usize = 16;
/// Where the crash record starts: after a slot for the main thread and for each other.
pub const CRASH_RECORD_OFFSET: usize = (limits::THREADS as usize + 1) * SLOT_WORDS * 8;
/// Where the job starts.
pub const JOB_OFFSET: usize = CRASH_RECORD_OFFSET + crash_record::BYTES;

/// C functions that a device puts into each worker, by name, and the switch for its log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DriverHooks {
    /// `int (const char *spec)`: arms a fault, or with null disarms all. Returns 0 if valid.
    pub inject: String,
    /// `void (const char *label)`: names the step that this thread is in, or with null none.
    pub scope: String,
    /// `void (bool spared)`: whether faults only count this thread's driver calls, and fail none.
    pub spare: String,
    /// `uint64_t (void)`: how many of this thread's driver calls injection has failed.
    pub injected: String,
    /// `uint64_t (void)`: how many faults, armed or disarmed, have failed no call.
    pub unfired: String,
    /// `void (bool spins)`: this thread starts or ends a call that may spin until a GPU has worked.
    pub spin: String,
    /// `void (void (*observer)(const char *line))`: has `observer` told of each driver call, and of
    /// each reference to a buffer that is taken or dropped.
    pub observe: String,
    /// The variable that names a file to log to. A step's calls are labelled `step N line L`,
    /// where N is its place in [`walk`](hsa_stress_scenario::walk) order.
    pub log_variable: String,
    /// The variable that holds the faults of the command line.
    pub faults_variable: String,
}

/// Which calls go into a trial's latencies. Every call is watched for stalls regardless.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Timing {
    /// The first few calls of each thread, and then a sample.
    #[default]
    Sampled,
    /// Every call of the steps that have a `max-latency`, and no others.
    Marked,
}

/// What a worker is to do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub supervisor_pid: u32,
    /// The worker's executable, which it starts its own processes from.
    pub program: PathBuf,
    pub library: PathBuf,
    pub release: Option<RocmVersion>,
    /// What the library was built with, and is already loaded.
    pub sanitizer: Option<Sanitizer>,
    /// The scenario and which of its combinations; none, to describe the machine only.
    pub work: Option<(Source, usize)>,
    pub seed: u64,
    /// What the device and the user offer, beside the runtime's own features.
    pub offered: BTreeSet<Need>,
    pub hooks: Option<DriverHooks>,
    pub timing: Timing,
    /// What to avoid, in a [control run](Circumstance::control).
    pub without: BTreeSet<Circumstance>,
    /// The findings of an earlier run whose causes this one is to look for.
    pub explain: BTreeSet<Signature>,
    /// The line of the step whose process had those, unless the worker itself did.
    pub explain_in: Option<u32>,
    pub record_calls: bool,
    pub time_limit: std::time::Duration,
}

impl Job {
    /// The trace to run in place of the scenario's steps, if there is one.
    pub fn stream(&self) -> Option<&Stream> {
        self.work.as_ref()?.0.stream.as_ref()
    }
}

/// What a worker reports, as it happens.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Started(Machine),
    Finding(Finding),
    NotChecked(Check, String),
    /// A question that was not asked, since another thread could change the answer.
    LeftOut(String),
    Ceiling(Ceiling),
    Calls(Vec<CallRecord>),
    /// The scenario will not reach its end, for a reason that is no finding.
    Stopped(Verdict, String),
    /// The steps have run once.
    Measured(Measurements),
    /// Every step has run, and every check has come to its end.
    Checked,
    Finished,
    /// Only to a worker from a process of its own: that has started, and waits for a byte to begin.
    Ready,
    /// Likewise: that is about to end, and this is how it leaves what it inherited.
    Returned(Flow<Inheritance>),
}

/// What a worker measured while the steps ran.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurements {
    pub steps: Vec<StepRecord>,
    pub latencies: Vec<Latency>,
    pub memory: Vec<MemorySample>,
    pub occurrences: Vec<Occurrences>,
    pub calls: u64,
    pub steps_us: u64,
    pub peak_rss_bytes: u64,
}

/// How often a signature was seen on a line, under a circumstance of its own or none.
#[derive(Debug, Serialize, Deserialize)]
pub struct Occurrences {
    pub signature: Signature,
    pub under: Option<Circumstance>,
    pub line: u32,
    pub count: u64,
}

/// A thread's latest call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Slot {
    pub call: Call,
    pub memory: Option<MemoryKind>,
    /// A circumstance of this call alone.
    pub under: Option<Circumstance>,
    pub line: u32,
    pub arguments: [u64; 2],
    pub iteration: u64,
    /// Goes up when a call starts and when it returns, so it is odd while one is in flight.
    pub sequence: u64,
    /// Whether this thread received the fatal signal.
    pub crashed: bool,
    /// Whether injection had failed one of its driver calls by then.
    pub crashed_after_injection: bool,
    /// The kernel's ids of the thread and of its process.
    pub thread_id: u32,
    pub process_id: u32,
    /// Its number in a `parallel`, and its process unless that is the worker.
    pub thread: Option<u32>,
    pub process: Option<ProcessId>,
    /// The memory and the arguments of the last copy that its checks have started and not waited for.
    unawaited: Option<(Option<MemoryKind>, [u64; 2])>,
}

/// Which word of a slot holds what.
pub mod word {
    pub const HEAD: usize = 0;
    pub const FIRST_ARGUMENT: usize = 1;
    pub const SECOND_ARGUMENT: usize = 2;
    pub const ITERATION: usize = 3;
    pub const SEQUENCE: usize = 4;
    /// [`Slot::owner`](super::Slot::owner), and in its low byte whether the thread has crashed.
    pub const OWNER: usize = 5;
    /// In the main thread's slot only: a bit for each circumstance.
    pub const CIRCUMSTANCES: usize = 6;
    /// The kernel's id of the thread, and above it that of its process.
    pub const IDS: usize = 7;
    /// The head of a copy that has not been waited for, or 0. Its two arguments follow.
    pub const UNAWAITED: usize = 8;
}

/// The bits of [`word::OWNER`] that a thread sets when it crashes.
pub mod crash_bit {
    pub const CRASHED: u64 = 1;
    pub const AFTER_INJECTION: u64 = 2;
}

impl Slot {
    /// Packs the call, the kind of memory, its circumstance and the line into one word.
    #[inline]
    pub fn head(site: &Site, line: u32) -> u64 {
        let memory = site.memory.map_or(0, |kind| kind as u64 + 1);
        let under = site.under.map_or(0, |it| it as u64 + 1);
        u64::from(line) << 32 | under << 24 | memory << 16 | (site.call as u64 + 1)
    }

    /// Packs a thread's place in the scenario into one word.
    pub fn owner(process: Option<ProcessId>, thread: Option<u32>) -> u64 {
        let field = |number: Option<u32>| number.map_or(0, |number| u64::from(number) + 1);
        let (line, number) = process.map_or((None, None), |it| (Some(it.line), it.number));
        field(line) << 32 | field(thread) << 16 | field(number) << 8
    }

    /// Reads a slot; none if its thread has made no call.
    pub fn decode(words: &[u64; SLOT_WORDS]) -> Option<Self> {
        let field = |head: u64, shift: u32| usize::from((head >> shift) as u8).checked_sub(1);
        let memory = |head| MemoryKind::ALL.get(field(head, 16)?).copied();
        let (head, owner) = (words[word::HEAD], words[word::OWNER]);
        let [copy, first, second] = std::array::from_fn(|index| words[word::UNAWAITED + index]);
        Some(Self {
            call: *Call::ALL.get(field(head, 0)?)?,
            memory: memory(head),
            under: field(head, 24)
                .and_then(|it| Circumstance::ALL.get(it))
                .copied(),
            line: (head >> 32) as u32,
            unawaited: (copy != 0).then(|| (memory(copy), [first, second])),
            arguments: [words[word::FIRST_ARGUMENT], words[word::SECOND_ARGUMENT]],
            iteration: words[word::ITERATION],
            sequence: words[word::SEQUENCE],
            crashed: owner & crash_bit::CRASHED != 0,
            crashed_after_injection: owner & crash_bit::AFTER_INJECTION != 0,
            thread_id: words[word::IDS] as u32,
            process_id: (words[word::IDS] >> 32) as u32,
            thread: u32::from((owner >> 16) as u16).checked_sub(1),
            process: ((owner >> 32) as u32).checked_sub(1).map(|line| ProcessId {
                line,
                number: u32::from((owner >> 8) as u8).checked_sub(1),
            }),
        })
    }

    pub fn in_flight(&self) -> bool {
        self.sequence % 2 == 1
    }

    /// The slot as if the thread were waiting for its checks' copy, where it has gone on past one.
    pub fn at_transfer(self) -> Self {
        match self.unawaited {
            Some((memory, arguments)) if !(self.in_flight() && self.call.transfers()) => Self {
                call: Call::AsyncCopy,
                memory,
                under: None,
                arguments,
                sequence: self.sequence | 1,
                ..self
            },
            _ => self,
        }
    }
}

/// The circumstances whose bits are set.
pub fn circumstances(bits: u64) -> BTreeSet<Circumstance> {
    const { assert!(Circumstance::ALL.len() <= u64::BITS as usize) };
    Circumstance::ALL
        .iter()
        .copied()
        .filter(|&c| bits >> c as u32 & 1 == 1)
        .collect()
}
