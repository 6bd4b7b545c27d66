//! A step: one operation, with what it must return and how long it may take.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::op::*;
use super::{AgentRef, Name, OneOrMore, Ref, Time};
use crate::Status;

/// One line of a scenario.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Step {
    /// What to do.
    #[serde(flatten)]
    pub op: Op,
    /// The statuses that each of its calls may return. Steps inside it inherit them.
    pub expect: Option<OneOrMore<Status>>,
    /// How long each of its calls may take. Steps inside it inherit this.
    pub max_latency: Option<Time>,
    /// Where it stands in its file.
    #[serde(skip)]
    pub at: Location,
}

/// A place in a scenario's file. Generated steps have the default, line 0.
#[derive(Debug, Clone, Default)]
pub struct Location {
    /// The line, from 1.
    pub line: u32,
    /// The bytes.
    pub span: Range<usize>,
}

impl From<Op> for Step {
    fn from(op: Op) -> Self {
        Self {
            op,
            expect: None,
            max_latency: None,
            at: Location::default(),
        }
    }
}

macro_rules! operations {
    ($(#[doc = $doc:literal] $variant:ident($keys:ty) = $word:literal,)*) => {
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

            /// Reads the keys of the operation `word`, if there is one.
            pub(super) fn read<'de, D: serde::Deserializer<'de>>(
                word: &str,
                keys: D,
            ) -> Option<Result<Self, D::Error>> {
                match word {
                    $($word => Some(<$keys>::deserialize(keys).map(Self::$variant)),)*
                    _ => None,
                }
            }

            /// Each operation's name, description and the schema of its keys.
            pub(super) fn schemas(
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
    Alloc(Alloc) = "alloc",
    /// Frees blocks.
    Free(Free) = "free",
    /// Writes a fresh pattern.
    Write(Touch) = "write",
    /// Checks that the last pattern is still there.
    Verify(Touch) = "verify",
    /// Pins host memory for GPUs.
    Lock(Lock) = "lock",
    /// Undoes the latest lock.
    Unlock(On) = "unlock",
    /// Sets which agents can reach a block.
    AllowAccess(AllowAccess) = "allow-access",
    /// Fills blocks with a word, and checks the result.
    Fill(Fill) = "fill",
    /// Copies between blocks or mappings, and checks the result.
    Copy(CopyKeys) = "copy",
    /// Asks the runtime about objects, and checks its answers.
    Query(Query) = "query",
    /// Attaches user data to blocks, which queries must then return.
    SetUserdata(On) = "set-userdata",
    /// Registers a callback that must run exactly once when a block is freed.
    Watch(On) = "watch",
    /// Removes that callback, which must then not run.
    Unwatch(On) = "unwatch",
    /// Registers ordinary pages with the runtime.
    Register(On) = "register",
    /// Undoes `register`.
    Deregister(On) = "deregister",
    /// Assigns coarse-grained blocks to an agent.
    Assign(Toward) = "assign",
    /// Reserves address ranges.
    Reserve(Reserve) = "reserve",
    /// Frees reservations.
    Unreserve(Undo) = "unreserve",
    /// Creates vmem handles.
    Create(Alloc) = "create",
    /// Releases vmem handles.
    Release(Free) = "release",
    /// Maps handles into a reservation.
    Map(Map) = "map",
    /// Removes mappings.
    Unmap(Undo) = "unmap",
    /// Sets agents' permissions on mappings.
    SetAccess(SetAccess) = "set-access",
    /// Takes another reference to the handle behind each mapping.
    Retain(Derive) = "retain",
    /// Exports handles or blocks as descriptors.
    Export(Export) = "export",
    /// Imports descriptors: a handle's gives a handle, and a block's gives a block.
    Import(Derive) = "import",
    /// Closes exported descriptors.
    Close(On) = "close",
    /// Makes an IPC handle for each block and attaches it, which gives another block.
    IpcAttach(Derive) = "ipc-attach",
    /// Sets SVM attributes of ordinary pages, and reads them back.
    SvmSet(SvmSet) = "svm-set",
    /// Moves managed pages to an agent.
    Prefetch(Toward) = "prefetch",
    /// Has a GPU write where it has no right to, which must raise a fault. Ends the scenario.
    Fault(Toward) = "fault",
    /// Makes a call with a documented mistake in its arguments.
    Misuse(Misuse) = "misuse",
    /// Demands that everything freed so far has come back.
    Settle(Nothing) = "settle",
    /// Frees what is live, shuts the runtime down and starts it again.
    Reinit(Nothing) = "reinit",
    /// Takes another reference to the running runtime.
    Init(Nothing) = "init",
    /// Drops a reference that `init` took.
    ShutDown(Nothing) = "shut-down",
    /// Makes a driver call fail.
    Inject(Inject) = "inject",
    /// Ends every injected fault.
    Recover(Nothing) = "recover",
    /// Runs steps many times.
    Repeat(Repeat) = "repeat",
    /// Runs steps on many threads at once.
    Parallel(Parallel) = "parallel",
    /// Runs steps for each agent, pool or region.
    Each(Each) = "each",
    /// Runs a seeded mix of operations, and frees what it made.
    Random(Random) = "random",
}

impl Op {
    /// The operations that hold other steps.
    pub(super) const WITH_BODY: &[&str] = &["repeat", "parallel", "each"];

    /// The steps inside this one; none for most operations.
    pub fn body(&self) -> &[Step] {
        match self {
            Self::Repeat(Repeat { steps, .. })
            | Self::Parallel(Parallel { steps, .. })
            | Self::Each(Each { steps, .. }) => steps,
            _ => &[],
        }
    }

    /// The steps inside this one, if it is of a kind that has any.
    pub fn body_mut(&mut self) -> Option<&mut Vec<Step>> {
        match self {
            Self::Repeat(Repeat { steps, .. })
            | Self::Parallel(Parallel { steps, .. })
            | Self::Each(Each { steps, .. }) => Some(steps),
            _ => None,
        }
    }

    /// The group that the operation adds objects to.
    pub fn makes(&self) -> Option<&Name> {
        match self {
            Self::Alloc(keys) | Self::Create(keys) => Some(&keys.name),
            Self::Reserve(keys) => Some(&keys.name),
            Self::Map(keys) => Some(&keys.name),
            Self::Retain(keys) | Self::Import(keys) | Self::IpcAttach(keys) => Some(&keys.name),
            Self::Export(keys) => Some(&keys.name),
            _ => None,
        }
    }

    /// The objects that the operation acts on: none, one reference or two.
    pub fn uses(&self) -> [Option<&Ref>; 2] {
        let first = match self {
            Self::Map(keys) => return [Some(&keys.handle), Some(&keys.at)],
            Self::Copy(keys) => return [Some(&keys.from), Some(&keys.to)],
            Self::Query(keys) => return [keys.name.as_ref(), None],
            Self::Free(keys) | Self::Release(keys) => &keys.name,
            Self::Write(keys) | Self::Verify(keys) => &keys.name,
            Self::Unreserve(keys) | Self::Unmap(keys) => &keys.name,
            Self::Assign(keys) | Self::Prefetch(keys) | Self::Fault(keys) => &keys.name,
            Self::Retain(keys) | Self::Import(keys) | Self::IpcAttach(keys) => &keys.from,
            Self::Export(keys) => &keys.from,
            Self::Unlock(keys)
            | Self::SetUserdata(keys)
            | Self::Watch(keys)
            | Self::Unwatch(keys)
            | Self::Register(keys)
            | Self::Deregister(keys)
            | Self::Close(keys) => &keys.name,
            Self::Lock(keys) => &keys.name,
            Self::AllowAccess(keys) => &keys.name,
            Self::Fill(keys) => &keys.name,
            Self::SetAccess(keys) => &keys.name,
            Self::SvmSet(keys) => &keys.name,
            _ => return [None, None],
        };
        [Some(first), None]
    }

    /// The agents that the operation names.
    pub fn agents(&self) -> Vec<AgentRef> {
        let listed = |list: &Option<OneOrMore<AgentRef>>| list.clone().unwrap_or_default().0;
        match self {
            Self::Alloc(Alloc { agent, .. })
            | Self::Create(Alloc { agent, .. })
            | Self::Random(Random { agent, .. })
            | Self::Write(Touch { by: agent, .. })
            | Self::Verify(Touch { by: agent, .. })
            | Self::Assign(Toward { agent, .. })
            | Self::Prefetch(Toward { agent, .. })
            | Self::Fault(Toward { agent, .. }) => agent.iter().copied().collect(),
            Self::Lock(keys) => listed(&keys.agents),
            Self::AllowAccess(keys) => keys.agents.to_vec(),
            Self::SetAccess(keys) => keys.access.keys().copied().collect(),
            Self::SvmSet(keys) => listed(&keys.agents)
                .into_iter()
                .chain(keys.preferred)
                .collect(),
            _ => Vec::new(),
        }
    }

    /// Whether the operation ends the life of the objects that it uses.
    pub fn destroys(&self) -> bool {
        matches!(
            self,
            Self::Free(_) | Self::Release(_) | Self::Unreserve(_) | Self::Unmap(_) | Self::Close(_)
        )
    }

    /// The objects that the operation changes. Threads divide such a group among themselves,
    /// and all see the whole of one that they only read.
    pub fn changes(&self) -> Option<&Ref> {
        match self {
            Self::Copy(keys) => Some(&keys.to),
            Self::Verify(_)
            | Self::Query(_)
            | Self::Map(_)
            | Self::Retain(_)
            | Self::Import(_)
            | Self::Register(_)
            | Self::Deregister(_)
            | Self::Assign(_) => None,
            _ => self.uses()[0],
        }
    }
}

/// Every step of `steps`, each followed by those inside it.
pub fn walk(steps: &[Step]) -> impl Iterator<Item = &Step> {
    let mut stack = vec![steps.iter()];
    std::iter::from_fn(move || {
        loop {
            match stack.last_mut()?.next() {
                Some(step) => {
                    stack.push(step.op.body().iter());
                    return Some(step);
                }
                None => drop(stack.pop()),
            }
        }
    })
}
