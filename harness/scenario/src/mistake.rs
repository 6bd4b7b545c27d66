//! Calls with a mistake in their arguments, and the status that the headers promise for each.
//!
//! These are the documented errors that no other operation can express. The table holds each
//! call's whole argument list, which the model lowers as it does any other call.

use crate::{Call, Need, Status};

/// One argument of a mistaken call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Argument {
    /// A null pointer.
    Null,
    /// A number.
    Number(u64),
    /// Flags with a bit that no release defines.
    ReservedFlags,
    /// A pointer to scratch space for a result.
    Out,
    /// The first CPU.
    Cpu,
    /// The first GPU.
    Gpu,
    /// The agent handle 0.
    NoAgent,
    /// A pointer to a list that holds the first GPU.
    GpuList,
    /// A pointer to a list that holds the agent handle 0.
    NoAgentList,
    /// The first CPU's usual region.
    Region,
    /// The region handle 0.
    NoRegion,
    /// The first CPU's usual pool.
    HostPool,
    /// The first GPU's usual pool.
    GpuPool,
    /// The pool handle 0.
    NoPool,
    /// This many bytes into a live page from the host pool.
    Block(u64),
    /// A page of ordinary memory that the runtime has never seen.
    Foreign,
    /// A live signal.
    Signal,
    /// The signal handle 0.
    NoSignal,
    /// A vmem handle that the runtime never made.
    NoHandle,
    /// A callback that does nothing and returns success.
    Callback,
}

macro_rules! mistakes {
    ($($variant:ident = $word:literal: $call:ident($($argument:expr),*) => $($status:ident)|+,)*) => {
        keywords! {
            /// A documented mistake in a call's arguments.
            pub enum Mistake: "mistake" {
                $($variant = $word,)*
            }
        }

        impl Mistake {
            /// The call, its arguments, and the statuses that its documentation allows.
            pub fn form(self) -> (Call, &'static [Argument], &'static [Status]) {
                use Argument::*;
                match self {
                    $(Self::$variant => {
                        (Call::$call, &[$($argument),*], &[$(Status::$status),+])
                    })*
                }
            }
        }
    };
}

const ZERO: Argument = Argument::Number(0);
const ONE: Argument = Argument::Number(1);
const PAGE: Argument = Argument::Number(4096);
const NO_ATTRIBUTE: Argument = Argument::Number(0x7777);

mistakes! {
    AgentsNullCallback = "agents-null-callback": IterateAgents(Null, Null) => INVALID_ARGUMENT,
    RegionsNullCallback = "regions-null-callback": IterateRegions(Gpu, Null, Null) => INVALID_ARGUMENT,
    RegionsNullAgent = "regions-null-agent": IterateRegions(NoAgent, Callback, Null) => INVALID_AGENT,
    PoolsNullCallback = "pools-null-callback": IteratePools(Gpu, Null, Null) => INVALID_ARGUMENT,
    PoolsNullAgent = "pools-null-agent": IteratePools(NoAgent, Callback, Null) => INVALID_AGENT,
    RegionInfoNullRegion = "region-info-null-region": RegionInfo(NoRegion, ZERO, Out) => INVALID_REGION,
    RegionInfoNullOutput = "region-info-null-output": RegionInfo(Region, ZERO, Null) => INVALID_ARGUMENT,
    RegionInfoBadAttribute = "region-info-bad-attribute": RegionInfo(Region, NO_ATTRIBUTE, Out) => INVALID_ARGUMENT,
    PoolInfoNullPool = "pool-info-null-pool": PoolInfo(NoPool, ZERO, Out) => INVALID_MEMORY_POOL,
    PoolInfoNullOutput = "pool-info-null-output": PoolInfo(HostPool, ZERO, Null) => INVALID_ARGUMENT,
    PoolInfoBadAttribute = "pool-info-bad-attribute": PoolInfo(HostPool, NO_ATTRIBUTE, Out) => INVALID_ARGUMENT,
    AccessInfoNullAgent = "access-info-null-agent": AgentPoolInfo(NoAgent, HostPool, ZERO, Out) => INVALID_AGENT,
    AccessInfoNullPool = "access-info-null-pool": AgentPoolInfo(Gpu, NoPool, ZERO, Out) => INVALID_MEMORY_POOL,
    RegionAllocateNullOutput = "region-allocate-null-output": RegionAllocate(Region, PAGE, Null) => INVALID_ARGUMENT,
    RegionAllocateNullRegion = "region-allocate-null-region": RegionAllocate(NoRegion, PAGE, Out) => INVALID_REGION,
    PoolAllocateNullOutput = "pool-allocate-null-output": PoolAllocate(GpuPool, PAGE, ZERO, Null) => INVALID_ARGUMENT,
    PoolAllocateNullPool = "pool-allocate-null-pool": PoolAllocate(NoPool, PAGE, ZERO, Out) => INVALID_MEMORY_POOL,
    RegionFreeNull = "region-free-null": RegionFree(Null) => SUCCESS,
    PoolFreeNull = "pool-free-null": PoolFree(Null) => SUCCESS,
    AllowNoAgents = "allow-no-agents": AllowAccess(ZERO, GpuList, Null, Block(0)) => INVALID_ARGUMENT,
    AllowNullList = "allow-null-list": AllowAccess(ONE, Null, Null, Block(0)) => INVALID_ARGUMENT,
    AllowFlags = "allow-flags": AllowAccess(ONE, GpuList, Out, Block(0)) => INVALID_ARGUMENT,
    AllowNullPointer = "allow-null-pointer": AllowAccess(ONE, GpuList, Null, Null) => INVALID_ARGUMENT,
    LockZeroSize = "lock-zero-size": Lock(Foreign, ZERO, Null, ZERO, Out) => INVALID_ARGUMENT,
    LockNullPointer = "lock-null-pointer": Lock(Null, PAGE, Null, ZERO, Out) => INVALID_ARGUMENT,
    LockNullOutput = "lock-null-output": Lock(Foreign, PAGE, Null, ZERO, Null) => INVALID_ARGUMENT,
    LockListWithoutCount = "lock-list-without-count": Lock(Foreign, PAGE, GpuList, ZERO, Out) => INVALID_ARGUMENT,
    LockCountWithoutList = "lock-count-without-list": Lock(Foreign, PAGE, Null, ONE, Out) => INVALID_ARGUMENT,
    LockNullAgent = "lock-null-agent": Lock(Foreign, PAGE, NoAgentList, ONE, Out) => INVALID_AGENT,
    LockFlags = "lock-flags": LockToPool(Foreign, PAGE, Null, ZERO, HostPool, ReservedFlags, Out) => INVALID_ARGUMENT,
    LockNullPool = "lock-null-pool": LockToPool(Foreign, PAGE, Null, ZERO, NoPool, ZERO, Out) => INVALID_MEMORY_POOL,
    LockGpuPool = "lock-gpu-pool": LockToPool(Foreign, PAGE, Null, ZERO, GpuPool, ZERO, Out) => INVALID_MEMORY_POOL,
    RegisterZeroSize = "register-zero-size": Register(Foreign, ZERO) => INVALID_ARGUMENT,
    AssignNullPointer = "assign-null-pointer": AssignAgent(Null, Gpu, Number(3)) => INVALID_ARGUMENT,
    AssignNullAgent = "assign-null-agent": AssignAgent(Block(0), NoAgent, Number(3)) => INVALID_AGENT,
    CopyNullSource = "copy-null-source": Copy(Block(0), Null, PAGE) => INVALID_ARGUMENT,
    CopyNullDestination = "copy-null-destination": Copy(Null, Block(0), PAGE) => INVALID_ARGUMENT,
    CopyZeroSize = "copy-zero-size": Copy(Block(0), Foreign, ZERO) => SUCCESS,
    AsyncCopyNullSource = "async-copy-null-source": AsyncCopy(Block(0), Cpu, Null, Cpu, PAGE, ZERO, Null, Signal) => INVALID_ARGUMENT,
    AsyncCopyNullDestination = "async-copy-null-destination": AsyncCopy(Null, Cpu, Block(0), Cpu, PAGE, ZERO, Null, Signal) => INVALID_ARGUMENT,
    AsyncCopyNullSignal = "async-copy-null-signal": AsyncCopy(Block(0), Cpu, Block(2048), Cpu, ONE, ZERO, Null, NoSignal) => INVALID_ARGUMENT | INVALID_SIGNAL,
    AsyncCopyCountWithoutList = "async-copy-count-without-list": AsyncCopy(Block(0), Cpu, Block(2048), Cpu, ONE, ONE, Null, Signal) => INVALID_ARGUMENT,
    FillNullPointer = "fill-null-pointer": Fill(Null, ZERO, ONE) => INVALID_ARGUMENT,
    FillUnaligned = "fill-unaligned": Fill(Block(1), ZERO, ONE) => INVALID_ARGUMENT,
    FillForeign = "fill-foreign": Fill(Foreign, ZERO, ONE) => INVALID_ALLOCATION,
    FillPastEnd = "fill-past-end": Fill(Block(0), ZERO, Number(1025)) => INVALID_ALLOCATION,
    PointerInfoNullPointer = "pointer-info-null-pointer": PointerInfo(Null, Out, Null, Null, Null) => INVALID_ARGUMENT,
    PointerInfoNullOutput = "pointer-info-null-output": PointerInfo(Block(0), Null, Null, Null, Null) => INVALID_ARGUMENT,
    UserdataForeign = "userdata-foreign": SetUserData(Foreign, Out) => INVALID_ARGUMENT,
    WatchNullPointer = "watch-null-pointer": Watch(Null, Callback, Null) => INVALID_ARGUMENT,
    WatchNullCallback = "watch-null-callback": Watch(Block(0), Null, Null) => INVALID_ARGUMENT,
    WatchForeign = "watch-foreign": Watch(Foreign, Callback, Null) => INVALID_ALLOCATION,
    UnwatchUnwatched = "unwatch-unwatched": Unwatch(Block(0), Callback) => INVALID_ARGUMENT,
    UnreserveForeign = "unreserve-foreign": Unreserve(Foreign, PAGE) => INVALID_ALLOCATION,
    ReleaseUnknown = "release-unknown": Release(NoHandle) => INVALID_ALLOCATION,
    MapUnreserved = "map-unreserved": Map(Foreign, PAGE, ZERO, NoHandle, ZERO) => INVALID_ARGUMENT,
    UnmapForeign = "unmap-foreign": Unmap(Foreign, PAGE) => INVALID_ALLOCATION,
    GetAccessForeign = "get-access-foreign": GetAccess(Foreign, Out, Gpu) => INVALID_ALLOCATION,
    RetainForeign = "retain-foreign": Retain(Out, Foreign) => INVALID_ALLOCATION,
    PropertiesUnknown = "properties-unknown": HandleProperties(NoHandle, Out, Out) => INVALID_ALLOCATION,
    ExportUnknown = "export-unknown": ExportHandle(Out, NoHandle, ZERO) => INVALID_ALLOCATION,
    DmabufNullPointer = "dmabuf-null-pointer": ExportDmabuf(Null, PAGE, Out, Out) => INVALID_ARGUMENT,
    DmabufForeign = "dmabuf-foreign": ExportDmabuf(Foreign, PAGE, Out, Out) => INVALID_ALLOCATION,
    DmabufV2NullPointer = "dmabuf-v2-null-pointer": ExportDmabufV2(Null, PAGE, Out, Out, ZERO) => INVALID_ARGUMENT,
    DmabufV2NullOutput = "dmabuf-v2-null-output": ExportDmabufV2(Block(0), PAGE, Null, Out, ZERO) => INVALID_ARGUMENT,
    DmabufV2Foreign = "dmabuf-v2-foreign": ExportDmabufV2(Foreign, PAGE, Out, Out, ZERO) => INVALID_ALLOCATION,
    DmabufV2HostBlock = "dmabuf-v2-host-block": ExportDmabufV2(Block(0), PAGE, Out, Out, ZERO) => INVALID_AGENT,
}

impl Mistake {
    /// What a runtime must offer for the call to exist.
    pub fn need(self) -> Option<Need> {
        match self.form().0 {
            Call::ExportDmabuf => Some(Need::Dmabuf),
            Call::ExportDmabufV2 => Some(Need::DmabufFlags),
            call => call.word().contains("vmem").then_some(Need::Vmem),
        }
    }
}

impl Default for Mistake {
    fn default() -> Self {
        Self::ALL[0]
    }
}
