//! The arguments of a call, in the order and the number that its C declaration gives them.

use hsa_stress_scenario::Permission;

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
    /// The thread's staging buffer, which every GPU of the scenario can reach.
    Staging,
    /// A pointer to the thread's one IPC handle.
    IpcHandle,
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
}

/// An attribute of managed memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SvmAttribute {
    Accessible(AgentId),
    PreferredLocation(AgentId),
    ReadMostly(bool),
}

impl SvmAttribute {
    /// The attribute's number, and its value.
    pub fn pair(self) -> [Value<'static>; 2] {
        let (name, number, value) = match self {
            Self::Accessible(gpu) => (
                "HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE",
                0x200,
                Value::Agent(gpu),
            ),
            Self::PreferredLocation(agent) => (
                "HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION",
                4,
                Value::Agent(agent),
            ),
            Self::ReadMostly(is) => (
                "HSA_AMD_SVM_ATTRIB_READ_MOSTLY",
                6,
                Value::Number(is.into()),
            ),
        };
        [Value::Literal(name, number), value]
    }
}
