//! The evidence for why a finding happened.

use hsa_stress_model::signature::MemoryKind;
use hsa_stress_scenario::{Call, keywords};
use serde::{Deserialize, Serialize};

/// What was seen of a finding's cause.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "evidence", rename_all = "kebab-case")]
pub enum Cause {
    /// What holds a resource that should be free, with the largest first.
    Holders(Vec<Holder>),
    /// The driver calls that the failing HSA call made, in order. There may be none.
    DriverCalls(Vec<DriverCall>),
    /// The thread that crashed or hung, from its innermost frame.
    Backtrace(Vec<Frame>),
    /// A sanitizer's report as it printed it, and the stack of the access that it is about.
    Sanitizer { report: String, frames: Vec<Frame> },
    /// There is no evidence, for this reason.
    Unknown(String),
}

impl Cause {
    /// The largest holder, if this is a leak's cause.
    pub fn holder(&self) -> Option<&Holder> {
        match self {
            Self::Holders(holders) => holders.first(),
            _ => None,
        }
    }
}

keywords! {
    /// Something that keeps a resource in use.
    pub enum Reference: "kind of reference" {
        /// What `AMDKFD_IOC_ALLOC_MEMORY_OF_GPU` or an import gave.
        KfdHandle = "kfd-handle",
        /// A render node's handle of a buffer.
        GemHandle = "gem-handle",
        Dmabuf = "dmabuf",
        /// Any other descriptor.
        Descriptor = "descriptor",
        /// The CPU's mapping of a GPU's buffer, or of any other file.
        CpuMapping = "cpu-mapping",
        AnonymousMapping = "anonymous-mapping",
        SharedAnonymousMapping = "shared-anonymous-mapping",
        Thread = "thread",
        HeapBlock = "heap-block",
    }
}

impl Reference {
    /// Its name in a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            Self::KfdHandle => "KFD handle",
            Self::GemHandle => "GEM handle",
            Self::Dmabuf => "dmabuf descriptor",
            Self::Descriptor => "descriptor",
            Self::CpuMapping => "CPU mapping",
            Self::AnonymousMapping => "private anonymous mapping",
            Self::SharedAnonymousMapping => "shared anonymous mapping",
            Self::Thread => "thread",
            Self::HeapBlock => "heap block",
        }
    }

    /// The call that stands for `call`, and for all others whose references of this kind are released
    /// by the same code.
    pub fn maker(self, call: Call) -> Call {
        match (self, call) {
            (Self::KfdHandle, Call::ImportHandle) => Call::Create,
            (Self::KfdHandle, Call::RegionAllocate) => Call::PoolAllocate,
            (_, Call::ReserveAligned) => Call::Reserve,
            (_, Call::LockToPool) => Call::Lock,
            _ => call,
        }
    }
}

/// An HSA call on a line of a scenario.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub line: u32,
    pub call: Call,
    pub memory: Option<MemoryKind>,
    /// Whether it is no step's own call, but checks or cleans up what that line made.
    pub is_implicit: bool,
}

/// References of one kind, made by one call of a scenario, that outlive what they were made for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub reference: Reference,
    pub made_by: Origin,
    /// How many times that call made such references.
    pub calls: u64,
    /// The bytes that they hold, or for a leak of descriptors or threads their number.
    pub amount: u64,
    /// The later calls that let them go; none, if they stay for good.
    pub released_by: Vec<Origin>,
    /// Whether they are more than their call should have taken, and go when its object does.
    #[serde(default)]
    pub is_surplus: bool,
}

impl Holder {
    /// See [`Reference::maker`].
    pub fn maker(&self) -> Call {
        self.reference.maker(self.made_by.call)
    }
}

/// One call to the driver.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DriverCall {
    pub name: String,
    pub arguments: String,
    /// The error's name, if it failed.
    pub error: Option<String>,
}

/// One frame of a native stack.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// The file name of the library or program.
    pub library: String,
    pub build_id: Option<String>,
    /// The address within that file, as `addr2line` takes it.
    pub offset: u64,
    /// The function, where the file has a symbol for it.
    pub function: Option<String>,
}
