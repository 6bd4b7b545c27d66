//! The arguments of a call, in the order and the number that its C declaration gives them.

use hsa_stress_scenario::Permission;
use hsa_stress_scenario::op::SvmAccess;

use crate::machine::{AgentId, MemoryId};

/// A null pointer.
pub const NULL: Value = Value::Literal("NULL", 0);

/// Where a call stores the address, the handle or the descriptor that it makes.
pub const ADDRESS_OUT: Value = Value::Result(Output::Address);
pub const HANDLE_OUT: Value = Value::Result(Output::Handle);
pub const DESCRIPTOR_OUT: Value = Value::Result(Output::Descriptor);
/// Flags, an offset or a count that is 0.
pub const ZERO: Value = Value::Number(0);

/// One argument. Each is passed as one machine word.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    /// A count, or flags.
    Number(u64),
    Bytes(u64),
    /// A constant, as C writes it and as a number.
    Literal(&'static str, u64),
    /// A number that stands in for a pointer to the caller's own data.
    Token(u64),
    /// An address in or beside something that an earlier call returned.
    Address(u64),
    /// A vmem handle that an earlier call returned.
    Handle(u64),
    /// A descriptor that an earlier call returned.
    Descriptor(u64),
    Agent(AgentId),
    Pool(MemoryId),
    Region(MemoryId),
    /// A pointer to a list of agents, which is null if the list is empty.
    Agents(&'a [AgentId]),
    /// A pointer to a list of `hsa_amd_memory_access_desc_t`.
    Grants(&'a [(AgentId, Permission)]),
    /// A pointer to a list of `hsa_amd_svm_attribute_pair_t`.
    SvmAttributes(&'a [SvmAttribute]),
    /// The thread's completion signal.
    Signal,
    /// A signal that an earlier call returned, and a pointer to a list of just that one.
    MadeSignal(u64),
    Dependency(u64),
    /// The thread's staging buffer, which every GPU of the scenario can reach.
    Staging,
    /// A pointer to an IPC handle that an earlier call made.
    IpcHandle(&'a [u64; 4]),
    /// A deallocation callback that notes each time it runs.
    FreeCallback,
    /// A callback that does nothing and returns success.
    EmptyCallback,
    /// A pointer to 16 words of scratch space: this one, and then zeroes.
    Scratch(u64),
    /// Where the call stores the object that it makes.
    Result(Output),
    /// Where it stores a size or an offset, with a value that would do if no call is made.
    Detail(u64),
}

impl Value<'_> {
    /// Room for an `hsa_amd_pointer_info_t`, whose first field is its size.
    pub const POINTER_INFO: Self = Self::Scratch(56);

    /// The length of a list.
    pub fn len_of<T>(list: &[T]) -> Self {
        Self::Number(list.len() as u64)
    }
}

/// What a call can make.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Output {
    Address,
    Handle,
    Descriptor,
    IpcHandle,
    Signal,
}

/// An attribute of managed memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SvmAttribute {
    Access(AgentId, SvmAccess),
    PreferredLocation(AgentId),
    /// It cannot be set, and is where the latest prefetch went.
    PrefetchLocation(AgentId),
    /// The same attribute, of pages that no prefetch has moved.
    NeverPrefetched,
    Granularity(u8),
    Flag(SvmFlag, bool),
}

/// An attribute that is on or off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SvmFlag {
    Coarse,
    ReadOnly,
    HiveLocal,
    ReadMostly,
    GpuExec,
}

macro_rules! svm_attribute {
    ($name:ident = $number:literal) => {
        Value::Literal(concat!("HSA_AMD_SVM_ATTRIB_", stringify!($name)), $number)
    };
}

impl SvmAttribute {
    /// The attribute's number, and its value.
    pub fn pair(self) -> [Value<'static>; 2] {
        let name = match self {
            Self::Flag(SvmFlag::Coarse, _) => svm_attribute!(GLOBAL_FLAG = 0),
            Self::Flag(SvmFlag::ReadOnly, _) => svm_attribute!(READ_ONLY = 1),
            Self::Flag(SvmFlag::HiveLocal, _) => svm_attribute!(HIVE_LOCAL = 2),
            Self::Granularity(_) => svm_attribute!(MIGRATION_GRANULARITY = 3),
            Self::PreferredLocation(_) => svm_attribute!(PREFERRED_LOCATION = 4),
            Self::PrefetchLocation(_) | Self::NeverPrefetched => {
                svm_attribute!(PREFETCH_LOCATION = 5)
            }
            Self::Flag(SvmFlag::ReadMostly, _) => svm_attribute!(READ_MOSTLY = 6),
            Self::Flag(SvmFlag::GpuExec, _) => svm_attribute!(GPU_EXEC = 7),
            Self::Access(_, SvmAccess::Accessible) => svm_attribute!(AGENT_ACCESSIBLE = 0x200),
            Self::Access(_, SvmAccess::InPlace) => {
                svm_attribute!(AGENT_ACCESSIBLE_IN_PLACE = 0x201)
            }
            Self::Access(_, SvmAccess::None) => svm_attribute!(AGENT_NO_ACCESS = 0x202),
        };
        let value = match self {
            Self::Access(agent, _)
            | Self::PreferredLocation(agent)
            | Self::PrefetchLocation(agent) => Value::Agent(agent),
            Self::NeverPrefetched => Value::Number(0),
            Self::Granularity(power) => Value::Number(power.into()),
            Self::Flag(_, is_on) => Value::Number(is_on.into()),
        };
        [name, value]
    }

    /// The pair that asks for it. The answer to a question of access takes the attribute's place.
    pub fn question(self) -> [Value<'static>; 2] {
        match (self, self.pair()) {
            (Self::Access(..), [_, gpu]) => [svm_attribute!(ACCESS_QUERY = 0x203), gpu],
            (_, [name, _]) => [name, Value::Literal("-1", u64::MAX)],
        }
    }

    /// Whether any value but 0 is true. The grain has a third, for a range that has both.
    pub fn is_boolean(self) -> bool {
        matches!(self, Self::Flag(flag, _) if flag != SvmFlag::Coarse)
    }
}
