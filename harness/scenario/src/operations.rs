//! The table of operations.
//!
//! A row gives an operation's name, its keys, and a [`Row`]: its operands, its result and its needs.
//! The result's [`Kind`] says how it is undone. The parser, the schema, the validator, the planner,
//! the generator and the shrinker all read this, and the model lowers each operation to calls.

use serde::{Deserialize, Serialize};

use crate::Kind::*;
use crate::Made::{Derived, New};
use crate::Role::*;
use crate::op::*;
use crate::{AgentRef, Effect, Kind, Need, OneOrMore, Placement, Ref, Role, Row, Via};

/// More threads than this disturb a machine's other users.
const POLITE_THREADS: u32 = 64;
/// A GPU runs only so many processes at a time, and has them take turns beyond that.
const POLITE_PROCESSES: u32 = 4;

const MEMORY: &[Kind] = &[Block, Pages, View, Mapping];
const QUERYABLE: &[Kind] = &[Block, Pages, View, Reservation, Handle, Mapping];

macro_rules! operations {
    ($(#[doc = $doc:literal] $variant:ident($binding:tt: $keys:ty) = $word:literal => $row:expr,)*) => {
        /// An operation with its keys.
        #[derive(Debug, Clone, Serialize)]
        #[serde(tag = "op")]
        pub enum Op {
            $(#[doc = $doc] #[serde(rename = $word)] $variant($keys),)*
        }

        impl Op {
            /// Every operation's name.
            pub const WORDS: &[&str] = &[$($word),*];

            /// The operation's name.
            pub fn word(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $word,)*
                }
            }

            /// The operation's row of the table.
            pub fn row(&self) -> Row<'_> {
                match self { $(Self::$variant($binding) => $row,)* }
            }

            /// Reads the keys of the operation `word`, if there is one.
            pub(crate) fn read<'de, D: serde::Deserializer<'de>>(
                word: &str,
                keys: D,
            ) -> Option<Result<Self, D::Error>> {
                match word {
                    $($word => Some(<$keys>::deserialize(keys).map(Self::$variant)),)*
                    _ => None,
                }
            }

            /// Each operation's name, description and the schema of its keys.
            pub(crate) fn schemas(
                generator: &mut schemars::SchemaGenerator,
            ) -> Vec<(&'static str, &'static str, schemars::Schema)> {
                vec![$(
                    ($word, $doc.trim(), <$keys as schemars::JsonSchema>::json_schema(generator))
                ),*]
            }
        }
    };
}

operations! {
    /// Allocates blocks.
    Alloc(keys: Alloc) = "alloc" =>
        allocation(keys, keys.via, if keys.via == Some(Via::System) { Pages } else { Block }),
    /// Frees blocks.
    Free(keys: Free) = "free" => match keys.via {
        None => on(Destroys, &keys.name, &[Block, Pages, View]).trusting(),
        Some(FreeVia::Pool | FreeVia::Region) => on(Destroys, &keys.name, &[Block]).trusting(),
        Some(FreeVia::Ipc | FreeVia::Interop) => on(Destroys, &keys.name, &[View]),
    },
    /// Writes a fresh pattern.
    Write(keys: Touch) = "write" => touch(Writes, keys),
    /// Checks that the last pattern is still there.
    Verify(keys: Touch) = "verify" => touch(Reads, keys),
    /// Pins host memory for GPUs.
    Lock(keys: Lock) = "lock" =>
        Row { uses_gpu: keys.agents.is_none(), ..on(Changes, &keys.name, &[Block, Pages]) }
            .names(listed(&keys.agents))
            .placed(keys.memory.map(Placement::CpuPool), None)
            .window(keys.offset, keys.size)
            .effect(Effect::Locks),
    /// Undoes the latest lock.
    Unlock(keys: On) = "unlock" =>
        Row { releases: true, ..on(Changes, &keys.name, &[Block, Pages]) }
            .trusting()
            .effect(Effect::Unlocks),
    /// Sets which agents can reach a block.
    AllowAccess(keys: AllowAccess) = "allow-access" =>
        on(Changes, &keys.name, &[Block])
            .names(keys.agents.to_vec())
            .used_by(keys.agents.to_vec())
            .effect(Effect::Grants),
    /// Fills blocks with a word, and checks the result.
    Fill(keys: Fill) = "fill" => on(Writes, &keys.name, &[Block]).window(keys.offset, keys.size),
    /// Copies between blocks or mappings, and checks the result.
    Copy(keys: CopyKeys) = "copy" =>
        dma()
            .operand(Reads, &keys.from, MEMORY)
            .operand(Writes, &keys.to, MEMORY)
            .window(keys.offset, keys.size)
            .trusting(),
    /// Asks the runtime about objects, and checks its answers.
    Query(keys: Query) = "query" =>
        keys.name.as_ref().map(|name| on(Queries, name, QUERYABLE)).unwrap_or_default(),
    /// Attaches user data to blocks, which queries must then return.
    SetUserdata(keys: On) = "set-userdata" => on(Changes, &keys.name, &[Block]),
    /// Registers a callback that must run exactly once when a block is freed.
    Watch(keys: On) = "watch" => on(Changes, &keys.name, &[Block]),
    /// Removes that callback, which must then not run.
    Unwatch(keys: On) = "unwatch" => on(Changes, &keys.name, &[Block]),
    /// Registers ordinary pages with the runtime.
    Register(keys: On) = "register" => on(Passes, &keys.name, &[Block, Pages]),
    /// Undoes `register`.
    Deregister(keys: On) = "deregister" => on(Passes, &keys.name, &[Block, Pages]).trusting(),
    /// Assigns coarse-grained blocks to an agent.
    Assign(keys: Toward) = "assign" =>
        on(Passes, &keys.name, &[Block]).names([keys.agent()]).trusting(),
    /// Reserves address ranges.
    Reserve(keys: Reserve) = "reserve" =>
        Row::default()
            .makes(&keys.name, New(Reservation, Some(keys.objects())))
            .placed(Some(Placement::GpuPool), Some(&keys.size))
            .needs(keys.align.map(|_| Need::AlignedReserve))
            .needs((!keys.is_registered()).then_some(Need::UnregisteredReserve)),
    /// Frees reservations.
    Unreserve(keys: Undo) = "unreserve" =>
        on(Destroys, &keys.name, &[Reservation]).window(None, keys.size).needs(Need::Vmem),
    /// Creates vmem handles.
    Create(keys: Alloc) = "create" => allocation(keys, Some(Via::Pool), Handle),
    /// Releases vmem handles.
    Release(keys: Free) = "release" => on(Destroys, &keys.name, &[Handle]).needs(Need::Vmem),
    /// Maps handles into a reservation.
    Map(keys: Map) = "map" =>
        on(Passes, &keys.handle, &[Handle])
            .operand(Passes, &keys.at, &[Reservation])
            .makes(&keys.name, Derived(|_| Mapping)),
    /// Removes mappings.
    Unmap(keys: Undo) = "unmap" =>
        on(Destroys, &keys.name, &[Mapping]).window(None, keys.size).needs(Need::Vmem),
    /// Sets agents' permissions on mappings.
    SetAccess(keys: SetAccess) = "set-access" =>
        on(Changes, &keys.name, &[Mapping])
            .names(keys.access.keys().copied())
            .used_by(keys.granted())
            .window(keys.offset, keys.size)
            .needs(Need::Vmem),
    /// Takes another reference to the handle behind each mapping.
    Retain(keys: Retain) = "retain" =>
        on(Passes, &keys.from, &[Mapping])
            .makes(&keys.name, Derived(|_| Handle))
            .window(keys.offset, None),
    /// Exports handles or blocks as descriptors.
    Export(keys: Export) = "export" =>
        match (&keys.flags, keys.offset, keys.size) {
            (None, None, None) => on(Changes, &keys.from, &[Block, Handle])
                .makes(&keys.name, Derived(|from| match from {
                    Handle => HandleDescriptor,
                    _ => BlockDescriptor,
                })),
            _ => on(Changes, &keys.from, &[Block]).makes(&keys.name, Derived(|_| BlockDescriptor)),
        }
            .window(keys.offset, keys.size)
            .needs(keys.flags.as_ref().map(|_| Need::DmabufFlags)),
    /// Imports descriptors: a handle's gives a handle, and a block's gives a block.
    Import(keys: Import) = "import" => match keys.via {
        None => on(Passes, &keys.from, &[HandleDescriptor, BlockDescriptor])
            .makes(&keys.name, Derived(|from| if from == HandleDescriptor { Handle } else { View })),
        Some(ImportVia::Interop) =>
            on(Passes, &keys.from, &[BlockDescriptor]).makes(&keys.name, Derived(|_| View)),
        Some(ImportVia::Vmem) =>
            on(Passes, &keys.from, &[HandleDescriptor]).makes(&keys.name, Derived(|_| Handle)),
    },
    /// Closes exported descriptors, or forgets IPC handles.
    Close(keys: On) = "close" =>
        on(Destroys, &keys.name, &[HandleDescriptor, BlockDescriptor, IpcHandle]),
    /// Makes an IPC handle for each block.
    IpcCreate(keys: IpcCreate) = "ipc-create" =>
        on(Changes, &keys.from, &[Block])
            .makes(&keys.name, Derived(|_| IpcHandle))
            .window(keys.offset, keys.size),
    /// Attaches IPC handles, each of which gives a block.
    IpcAttach(keys: IpcAttach) = "ipc-attach" =>
        on(Changes, &keys.from, &[IpcHandle, Block])
            .makes(&keys.name, Derived(|_| View))
            .names(listed(&keys.agents))
            .used_by(listed(&keys.agents))
            .window(None, keys.size)
            .needs(Need::Ipc),
    /// Sets SVM attributes of ordinary pages, and reads them back.
    SvmSet(keys: SvmSet) = "svm-set" =>
        on(Changes, &keys.name, &[Pages])
            .names(keys.accesses().map(|(agent, _)| agent).chain(keys.preferred))
            .window(keys.offset, keys.size)
            .needs(Need::Svm),
    /// Moves managed pages to an agent.
    Prefetch(keys: Prefetch) = "prefetch" =>
        dma()
            .operand(Changes, &keys.name, &[Pages])
            .names([keys.agent.unwrap_or(AgentRef::GPU)])
            .window(keys.offset, keys.size)
            .needs(Need::Svm),
    /// Has a GPU write where it has no right to, which must raise a fault. Ends the scenario.
    Fault(keys: Toward) = "fault" =>
        Row { is_global: true, ..dma() }
            .operand(Writes, &keys.name, &[Block, Mapping])
            .names([keys.agent()])
            .disruptive(Some("it makes a GPU fault".into())),
    /// Makes a call with a documented mistake in its arguments.
    Misuse(keys: Misuse) = "misuse" => dma().needs(keys.case.need()),
    /// Demands that the memory of everything freed so far has been released.
    Settle(_: Nothing) = "settle" => Row { has_no_status: true, releases: true, ..global() },
    /// Shuts the runtime down and starts it again.
    Reinit(keys: Reinit) = "reinit" =>
        Row { releases: true, ..global() }
            .effect(Effect::Restarts { keeps: keys.keep == Some(true) }),
    /// Takes another reference to the running runtime.
    Init(_: Nothing) = "init" => Row::default().effect(Effect::AddsReference),
    /// Drops a reference that `init` took.
    ShutDown(_: Nothing) = "shut-down" => Row::default().effect(Effect::DropsReference),
    /// Makes a driver call fail.
    Inject(_: Inject) = "inject" =>
        Row { has_no_status: true, ..global() }.needs(Need::FaultInjection),
    /// Ends every injected fault.
    Recover(_: Nothing) = "recover" => Row { has_no_status: true, ..global() },
    /// Runs steps many times.
    Repeat(_: Repeat) = "repeat" => Row::default(),
    /// Runs steps on many threads, or in many processes, at once.
    Parallel(keys: Parallel) = "parallel" =>
        Row { releases: true, ..global() }.disruptive(match (keys.threads, keys.processes) {
            (Some(threads), _) if threads > POLITE_THREADS => Some(format!("it runs {threads} threads")),
            (_, Some(all)) if all > POLITE_PROCESSES => Some(format!("it runs {all} processes")),
            _ => None,
        }),
    /// Runs steps in another process.
    Process(_: Process) = "process" => Row { releases: true, ..global() },
    /// Runs steps for each agent, pool or region.
    Each(_: Each) = "each" => Row::default(),
    /// Runs a seeded mix of operations, and frees what it made.
    Random(keys: Random) = "random" =>
        Row {
            uses_gpu: [Action::Vmem, Action::Lock, Action::Share].iter().any(|&a| keys.mixes(a)),
            ..Row::default()
        }
            .names(keys.agent)
            .placed(Some(Placement::Keys(keys.via, keys.memory)), None)
            .needs(keys.mixes(Action::Vmem).then_some(Need::Vmem)),
}

fn on<'k>(role: Role, objects: &'k Ref, kinds: &'static [Kind]) -> Row<'k> {
    Row::default().operand(role, objects, kinds)
}

fn dma<'k>() -> Row<'k> {
    Row {
        uses_dma: true,
        ..Row::default()
    }
}

fn global<'k>() -> Row<'k> {
    Row {
        is_global: true,
        ..Row::default()
    }
}

fn allocation(keys: &Alloc, via: Option<Via>, kind: Kind) -> Row<'_> {
    Row::default()
        .makes(&keys.name, New(kind, keys.objects()))
        .names(keys.agent)
        .placed(Some(Placement::Keys(via, keys.memory)), Some(&keys.size))
        .disruptive(keys.until.map(|_| "it allocates until refused".into()))
}

fn touch(role: Role, keys: &Touch) -> Row<'_> {
    let mut row = dma().operand(role, &keys.name, MEMORY);
    row.has_no_status = true;
    row.names(keys.by).used_by(keys.by)
}

fn listed(agents: &Option<OneOrMore<AgentRef>>) -> impl Iterator<Item = AgentRef> {
    agents.iter().flat_map(|list| list.iter().copied())
}
