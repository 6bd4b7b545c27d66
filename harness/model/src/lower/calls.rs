//! The arguments of the calls on objects, as their headers declare them. A call takes the same list
//! whether its object is the right one or not.

use hsa_stress_scenario::op::{Export, FreeVia};
use hsa_stress_scenario::{Call, ExportFlag, Permission};

use crate::action::Value::{
    Address, Agent, Agents, Bytes, Descriptor, Detail, FreeCallback, Grants, Handle, IpcHandle,
    Literal, Number, Pool, Signal, SvmAttributes, Token,
};
use crate::action::{
    ADDRESS_OUT, DESCRIPTOR_OUT, HANDLE_OUT, NULL, Output, SvmAttribute, Value, ZERO,
};
use crate::machine::AgentId;
use crate::object::Extent;
use crate::plan::Planned;

/// A call with its arguments.
pub type Request<'a> = (Call, Vec<Value<'a>>);

/// A call whose arguments are a range, and then `rest`.
pub fn on_range<'a>(call: Call, range: Extent, rest: &[Value<'a>]) -> Request<'a> {
    (
        call,
        [&[Address(range.address), Bytes(range.bytes)], rest].concat(),
    )
}

pub fn free(via: FreeVia) -> Call {
    match via {
        FreeVia::Pool => Call::PoolFree,
        FreeVia::Region => Call::RegionFree,
        FreeVia::Ipc => Call::IpcDetach,
        FreeVia::Interop => Call::InteropUnmap,
    }
}

pub fn allow_access(agents: &[AgentId], address: u64) -> Request<'_> {
    let values = vec![
        Value::len_of(agents),
        Agents(agents),
        NULL,
        Address(address),
    ];
    (Call::AllowAccess, values)
}

pub fn pointer_info(address: u64) -> Request<'static> {
    let values = vec![Address(address), Value::POINTER_INFO, NULL, NULL, NULL];
    (Call::PointerInfo, values)
}

pub fn set_userdata(address: u64, data: u64) -> Request<'static> {
    (Call::SetUserData, vec![Address(address), Token(data)])
}

pub fn watch(address: u64, token: u64) -> Request<'static> {
    (
        Call::Watch,
        vec![Address(address), FreeCallback, Token(token)],
    )
}

pub fn unwatch(address: u64) -> Request<'static> {
    (Call::Unwatch, vec![Address(address), FreeCallback])
}

pub fn assign(address: u64, agent: AgentId) -> Request<'static> {
    let read_write = Literal("HSA_ACCESS_PERMISSION_RW", 3);
    (
        Call::AssignAgent,
        vec![Address(address), Agent(agent), read_write],
    )
}

pub fn lock<'a>(step: &'a Planned, range: Extent) -> Request<'a> {
    let (agents, count) = (Agents(&step.agents), Value::len_of(&step.agents));
    match step.place {
        None => on_range(Call::Lock, range, &[agents, count, ADDRESS_OUT]),
        Some(pool) => {
            let rest = [agents, count, Pool(pool.memory), ZERO, ADDRESS_OUT];
            on_range(Call::LockToPool, range, &rest)
        }
    }
}

pub fn svm_set(range: Extent, attributes: &[SvmAttribute]) -> Request<'_> {
    on_range(
        Call::SvmSet,
        range,
        &[SvmAttributes(attributes), Value::len_of(attributes)],
    )
}

pub fn prefetch(range: Extent, agent: AgentId) -> Request<'static> {
    on_range(
        Call::SvmPrefetch,
        range,
        &[Agent(agent), ZERO, NULL, Signal],
    )
}

pub fn fill(range: Extent, word: u32) -> Request<'static> {
    let values = vec![
        Address(range.address),
        Number(word.into()),
        Number(range.bytes / 4),
    ];
    (Call::Fill, values)
}

/// The address and the agent of a copy's destination, and of its source.
pub type Ends = [(u64, AgentId); 2];

pub fn sync_copy([(to, _), (from, _)]: Ends, bytes: u64) -> Request<'static> {
    (Call::Copy, vec![Address(to), Address(from), Bytes(bytes)])
}

/// A copy that waits for the signal `after`, if any, and then lowers `done`.
pub fn async_copy(ends: Ends, bytes: u64, after: Option<u64>, done: Value) -> Request {
    let mut values = Vec::from_iter(
        ends.into_iter()
            .flat_map(|(at, by)| [Address(at), Agent(by)]),
    );
    let count = Value::len_of(after.as_slice());
    values.extend([
        Bytes(bytes),
        count,
        after.map_or(NULL, Value::Dependency),
        done,
    ]);
    (Call::AsyncCopy, values)
}

pub fn map(range: Extent, handle: u64) -> Request<'static> {
    on_range(Call::Map, range, &[ZERO, Handle(handle), ZERO])
}

pub fn set_access(span: Extent, grants: &[(AgentId, Permission)]) -> Request<'_> {
    on_range(
        Call::SetAccess,
        span,
        &[Grants(grants), Value::len_of(grants)],
    )
}

pub fn retain(address: u64) -> Request<'static> {
    (Call::Retain, vec![HANDLE_OUT, Address(address)])
}

pub fn export_handle(handle: u64) -> Request<'static> {
    (
        Call::ExportHandle,
        vec![DESCRIPTOR_OUT, Handle(handle), ZERO],
    )
}

/// `offset` is where `range` starts in its block.
pub fn export_block(range: Extent, offset: u64, keys: &Export) -> Request<'static> {
    let flags = Number(ExportFlag::bits(&keys.flags).into());
    let rest = [DESCRIPTOR_OUT, Detail(offset), flags];
    match keys.flags {
        Some(_) => on_range(Call::ExportDmabufV2, range, &rest),
        None => on_range(Call::ExportDmabuf, range, &rest[..2]),
    }
}

pub fn import_handle(fd: u64) -> Request<'static> {
    (Call::ImportHandle, vec![Descriptor(fd), HANDLE_OUT])
}

/// The buffer must hold `least_bytes`.
pub fn interop_map(fd: u64, gpus: &[AgentId], least_bytes: u64) -> Request<'_> {
    let mut values = vec![Value::len_of(gpus), Agents(gpus), Descriptor(fd), ZERO];
    values.extend([Detail(least_bytes), ADDRESS_OUT, NULL, NULL]);
    (Call::InteropMap, values)
}

pub fn ipc_create(range: Extent) -> Request<'static> {
    on_range(Call::IpcCreate, range, &[Value::Result(Output::IpcHandle)])
}

pub fn ipc_attach<'a>(handle: &'a [u64; 4], bytes: u64, agents: &'a [AgentId]) -> Request<'a> {
    let values = vec![
        IpcHandle(handle),
        Bytes(bytes),
        Value::len_of(agents),
        Agents(agents),
        ADDRESS_OUT,
    ];
    (Call::IpcAttach, values)
}
