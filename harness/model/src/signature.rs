//! What makes two findings the same symptom: a check, a call, a kind of memory and a mismatch.

use std::fmt;
use std::str::FromStr;

use hsa_stress_scenario::text::{UnknownWord, bytes};
use hsa_stress_scenario::{Call, Check, Status, keywords, text_form};

keywords! {
    /// The kind of memory that a call acted on.
    pub enum MemoryKind: "kind of memory" {
        /// From a CPU's region or pool.
        Host = "host",
        /// From a GPU's region or pool, as a buffer of its own.
        Vram = "vram",
        /// From a GPU's region or pool, small enough to share a buffer with others.
        VramFragment = "vram-fragment",
        /// Ordinary pages.
        System = "system",
        /// A reservation, handle or mapping.
        Vmem = "vmem",
        /// A descriptor, or a block imported through one or through IPC.
        Shared = "shared",
    }
}

impl MemoryKind {
    /// Whether memory of this kind is a GPU's.
    pub fn is_on_gpu(self) -> bool {
        !matches!(self, Self::Host | Self::System)
    }
}

keywords! {
    /// Something finite that the harness counts.
    pub enum Resource: "resource" {
        Vram = "vram",
        /// Host memory that the driver holds for a GPU.
        Gtt = "gtt",
        /// The C heap.
        Heap = "heap",
        AddressSpace = "address-space",
        /// Entries of the process's memory map.
        Mappings = "mappings",
        Descriptors = "descriptors",
        Threads = "threads",
    }
}

impl Resource {
    /// Whether it is memory that the driver holds for a GPU.
    pub fn is_gpu_memory(self) -> bool {
        matches!(self, Self::Vram | Self::Gtt)
    }

    /// Whether it is counted in bytes.
    pub fn is_bytes(self) -> bool {
        self.is_gpu_memory() || matches!(self, Self::Heap | Self::AddressSpace)
    }

    /// Its name in a sentence or over a chart.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vram => "VRAM",
            Self::Gtt => "GTT",
            Self::AddressSpace => "address space",
            other => other.word(),
        }
    }

    /// An amount of the resource, with its unit.
    pub fn amount(self, count: u64) -> String {
        match self {
            _ if self.is_bytes() => format!("{} of {}", bytes(count), self.name()),
            _ if count == 1 => format!("1 {}", self.word().trim_end_matches('s')),
            _ => format!("{count} {self}"),
        }
    }
}

keywords! {
    /// A mismatch that needs no further detail.
    pub enum Flaw: "mismatch" {
        /// Success, with a null pointer, a zero handle or a negative descriptor.
        NullResult = "null-result",
        /// Success, with an address that is not mapped in the process.
        UnusableResult = "unusable-result",
        /// A refusal before `at-least`.
        RefusedEarly = "refused-early",
        /// More was granted than the memory holds.
        Overcommitted = "overcommitted",
        /// An asynchronous call's signal reported failure.
        SignalFailed = "signal-failed",
        /// A copy completed before one that it depends on.
        RanEarly = "ran-early",
        Misaligned = "misaligned",
        /// The new object lies over a live one.
        Overlaps = "overlaps",
        /// The pattern that was written is no longer there.
        Corrupted = "corrupted",
        /// An IPC handle or a lock gave other memory than it was made of.
        WrongMemory = "wrong-memory",
        WrongFill = "wrong-fill",
        /// A fill repeated only the low byte of its word.
        LowByteFill = "low-byte-fill",
        WrongCopy = "wrong-copy",
        /// A fill or copy changed bytes outside its range.
        Overrun = "overrun",
        /// A live block is reported as unknown, or as another type.
        WrongType = "wrong-type",
        /// A block that was attached through IPC is reported as imported from a graphics API.
        GraphicsForIpc = "graphics-for-ipc",
        WrongBase = "wrong-base",
        /// The base is the address that was asked about, which lies further in.
        QueryAsBase = "query-as-base",
        WrongSize = "wrong-size",
        /// The size is the request's, rounded up to a granule.
        RoundedSize = "rounded-size",
        WrongOwner = "wrong-owner",
        WrongFlags = "wrong-flags",
        WrongUserdata = "wrong-userdata",
        /// Memory that the driver knows of is reported as unregistered, or the reverse.
        WrongRegistered = "wrong-registered",
        /// The list of agents that can reach a block lacks one that was given access.
        WrongAgents = "wrong-agents",
        /// That list holds an agent that was never given access, or has lost it.
        ExtraAgents = "extra-agents",
        /// The bytes between a block's size and the next granule are reported as part of it.
        SlackReported = "slack-reported",
        /// The first byte past an object is reported as part of it.
        PastEnd = "past-end",
        /// The last byte before a mapping is reported as part of it.
        BeforeStart = "before-start",
        /// An object that is gone is reported as live.
        StillLive = "still-live",
        /// A descriptor that the scenario holds has been closed.
        Closed = "closed",
        WrongPermission = "wrong-permission",
        /// A retained handle is not the one that was mapped.
        WrongHandle = "wrong-handle",
        /// A handle's pool or type, or an SVM attribute, is not what was given.
        WrongProperties = "wrong-properties",
        /// A deallocation callback ran too often, too rarely or with other arguments.
        WrongCallback = "wrong-callback",
        /// A memory's attributes contradict each other or the other view of it.
        Inconsistent = "inconsistent",
        /// A memory's largest request has changed.
        MaxSizeChanged = "max-size-changed",
        /// Another attribute, or the list of agents and memories, has changed.
        AttributeChanged = "attribute-changed",
        /// The free memory reported is not what could be allocated.
        FreeMemory = "free-memory",
        /// Access that was granted does not work.
        Denied = "denied",
        /// Access that was not granted works.
        Allowed = "allowed",
        /// Part of a reservation is no longer held, so another mapping could land in it.
        Hole = "hole",
        /// A GPU touched memory that it had been given, and faulted.
        GpuFault = "gpu-fault",
        /// A call took longer than its limit.
        Slow = "slow",
        /// A call did not return.
        Hung = "hung",
        /// The scenario ran past its `timeout`.
        OutOfTime = "out-of-time",
        /// The process exited in the middle of the scenario.
        Exited = "exited",
        Allocations = "allocations",
        Frees = "frees",
        Agents = "agents",
        /// The recorded calls have impossible times, ids or addresses.
        Records = "records",
        /// A sanitizer saw an access outside a block of the heap.
        HeapOverflow = "heap-buffer-overflow",
        /// Or outside a variable on the stack.
        StackBufferOverflow = "stack-buffer-overflow",
        /// Or outside a global variable.
        GlobalOverflow = "global-buffer-overflow",
        UseAfterFree = "use-after-free",
        /// A variable on the stack was used after its block or its function had ended.
        UseAfterScope = "use-after-scope",
        DoubleFree = "double-free",
        /// Something that is no block of the heap was freed.
        BadFree = "bad-free",
        /// A block was freed in a way, or as a type, that does not match its allocation.
        MismatchedFree = "mismatched-free",
        /// No pointer to a block of the heap was left when the process ended.
        Unreachable = "unreachable",
        DataRace = "data-race",
        /// Locks were taken in orders that could deadlock.
        LockOrder = "lock-order",
        /// A mutex was used against its rules, as by unlocking it twice.
        MutexMisuse = "mutex-misuse",
        /// Any other report of a sanitizer's.
        OtherReport = "other-report",
    }
}

/// How what happened differs from what should have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mismatch {
    /// One of the fixed kinds.
    Flaw(Flaw),
    /// The call returned this status: `returned-INVALID_ARGUMENT`.
    Returned(Status),
    /// Too much of a resource is held: `vram`, `descriptors`.
    Holds(Resource),
    /// The process died of this signal: `signal-11`.
    Signal(i32),
}

impl From<Flaw> for Mismatch {
    fn from(flaw: Flaw) -> Self {
        Self::Flaw(flaw)
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flaw(flaw) => flaw.fmt(f),
            Self::Returned(status) => write!(f, "returned-{status}"),
            Self::Holds(resource) => resource.fmt(f),
            Self::Signal(number) => write!(f, "signal-{number}"),
        }
    }
}

impl FromStr for Mismatch {
    type Err = UnknownWord;

    fn from_str(text: &str) -> Result<Self, UnknownWord> {
        match text.to_lowercase().split_once('-') {
            Some(("returned", status)) => status.parse().map(Self::Returned),
            Some(("signal", number)) if let Ok(number) = number.parse() => Ok(Self::Signal(number)),
            _ => text
                .parse()
                .map(Self::Holds)
                .or_else(|_| text.parse().map(Self::Flaw)),
        }
    }
}

/// A finding without its addresses and sizes, written `check/call/memory/mismatch`, with `-` for
/// a part that does not apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Signature {
    /// The check that fired.
    pub check: Check,
    /// The call that it fired on.
    pub call: Option<Call>,
    /// The memory that the call acted on.
    pub memory: Option<MemoryKind>,
    /// What was wrong.
    pub mismatch: Mismatch,
}

impl Signature {
    /// The resource of which too much is held, if it is a leak or a cost.
    pub fn resource(self) -> Option<Resource> {
        match self.mismatch {
            Mismatch::Holds(resource) => Some(resource),
            _ => None,
        }
    }

    /// Sorts the worst symptom first: what ends a program, then what spoils its data, then what it
    /// runs short of, with the scarcest resource first.
    pub fn severity(self) -> impl Ord {
        use Check::*;
        let checks = [
            Crash, Sanitizer, Timeout, Overlap, Content, Leak, Status, Access, Cost, Alignment,
            Query,
        ];
        let rank = checks.iter().position(|&it| it == self.check);
        (rank.unwrap_or(checks.len()), self.resource())
    }
}

/// Text that is not a signature.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SignatureError {
    /// It does not have four parts.
    #[error("`{0}` is not a signature of the form check/call/memory/mismatch")]
    Shape(String),
    /// One part is unknown.
    #[error(transparent)]
    Part(#[from] UnknownWord),
}

/// Splits a signature's text into its four parts.
pub fn parts(text: &str) -> Result<[&str; 4], SignatureError> {
    let parts: Vec<&str> = text.split('/').map(str::trim).collect();
    parts
        .try_into()
        .map_err(|_| SignatureError::Shape(text.to_owned()))
}

/// Reads a part that may be `-`.
pub fn optional<T: FromStr>(part: &str) -> Result<Option<T>, T::Err> {
    (part != "-").then(|| part.parse()).transpose()
}

impl FromStr for Signature {
    type Err = SignatureError;

    fn from_str(text: &str) -> Result<Self, SignatureError> {
        let [check, call, memory, mismatch] = parts(text)?;
        Ok(Self {
            check: check.parse()?,
            call: optional(call)?,
            memory: optional(memory)?,
            mismatch: mismatch.parse()?,
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = self.call.map_or("-", Call::word);
        let memory = self.memory.map_or("-", MemoryKind::word);
        write!(f, "{}/{call}/{memory}/{}", self.check, self.mismatch)
    }
}

text_form!(Signature, "a signature", { "type": "string" });
