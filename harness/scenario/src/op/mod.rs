//! The keys of each operation. Their doc comments are also the JSON Schema's descriptions.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    AgentRef, Flag, MemoryRef, Mistake, Name, Offset, OneOrMore, Order, Permission, Ref,
    ReserveFlag, Size, Sizes, Via,
};

/// Declares structs of keys: kebab case, nothing unknown, and an empty default to build on.
macro_rules! keys {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "kebab-case")]
        $item
    )*};
}

mod control;
mod sharing;

pub use self::control::*;
pub use self::sharing::*;

keywords! {
    /// When a step stops making objects.
    pub enum Until: "end" {
        /// When the runtime or the memory budget says no.
        Refused = "refused",
    }
}

keywords! {
    /// Whether a handle's memory may be moved.
    #[derive(Default)]
    pub enum HandleType: "handle type" {
        #[default]
        None = "none",
        Pinned = "pinned",
    }
}

keywords! {
    /// The call that copies.
    #[derive(Default)]
    pub enum How: "way to copy" {
        /// `hsa_amd_memory_async_copy`.
        #[default]
        Async = "async",
        /// `hsa_memory_copy`.
        Sync = "sync",
    }
}

keywords! {
    /// The call that frees a block.
    pub enum FreeVia: "way to free" {
        /// `hsa_amd_memory_pool_free`.
        Pool = "pool",
        /// `hsa_memory_free`.
        Region = "region",
        /// `hsa_amd_ipc_memory_detach`.
        Ipc = "ipc",
        /// `hsa_amd_interop_unmap_buffer`.
        Interop = "interop",
    }
}

keys! {
    /// The keys of `alloc` and `create`.
    pub struct Alloc {
        /// The group that the objects join.
        pub name: Name,
        /// Each object's size.
        pub size: Sizes,
        /// Whose memory to take. The default is the first GPU.
        pub agent: Option<AgentRef>,
        /// The call to allocate with. The default is `pool`.
        pub via: Option<Via>,
        /// Which of the agent's memories. The default is coarse on a GPU and fine on a CPU.
        pub memory: Option<MemoryRef>,
        /// How many objects to make. The default is 1.
        pub count: Option<u64>,
        /// The call's flags.
        pub flags: Option<OneOrMore<Flag>>,
        /// In place of `count`: go on until refused.
        pub until: Option<Until>,
        /// With `until`: a refusal by the runtime before this total is a finding.
        pub at_least: Option<Size>,
        /// For `create`: whether the memory is pinned. The default is `none`.
        #[serde(rename = "type")]
        pub handle_type: Option<HandleType>,
    }

    /// The keys of an operation that needs only its objects.
    pub struct On {
        /// The objects.
        pub name: Ref,
    }

    /// The keys of `free` and `release`.
    pub struct Free {
        /// The objects to give back.
        pub name: Ref,
        /// The order. The default is `forward`.
        pub order: Option<Order>,
        /// For `free`: the call. The default is the one that undoes how each block was made.
        pub via: Option<FreeVia>,
    }

    /// The keys of `unreserve` and `unmap`.
    pub struct Undo {
        /// The ranges to give back.
        pub name: Ref,
        /// The order. The default is `forward`.
        pub order: Option<Order>,
        /// The size to pass. The default is each range's own.
        pub size: Option<Size>,
    }

    /// The keys of `write` and `verify`.
    pub struct Touch {
        /// The blocks or mappings.
        pub name: Ref,
        /// Who touches the memory. The default is an agent that can reach it.
        pub by: Option<AgentRef>,
        /// Cover every byte, also of large blocks.
        pub whole: Option<bool>,
    }

    /// The keys of `lock`.
    pub struct Lock {
        /// The blocks of host memory.
        pub name: Ref,
        /// Who gets access. The default is every GPU.
        pub agents: Option<OneOrMore<AgentRef>>,
        /// Lock to this pool of the first CPU, with `hsa_amd_memory_lock_to_pool`.
        pub memory: Option<MemoryRef>,
        /// Where in each block to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `allow-access`.
    pub struct AllowAccess {
        /// The blocks.
        pub name: Ref,
        /// Who gets access, in place of earlier grants.
        pub agents: OneOrMore<AgentRef>,
    }

    /// The keys of an operation that hands memory to one agent.
    pub struct Toward {
        /// The blocks.
        pub name: Ref,
        /// The agent. The default is the first GPU.
        pub agent: Option<AgentRef>,
    }

    /// The keys of `fill`.
    pub struct Fill {
        /// The blocks.
        pub name: Ref,
        /// The 32-bit word to fill with.
        pub value: u32,
        /// Where in each block to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `copy`.
    pub struct CopyKeys {
        /// The sources. Each destination takes the next, starting over at the end.
        pub from: Ref,
        /// The destinations.
        pub to: Ref,
        /// The call. The default is `async`.
        pub how: Option<How>,
        /// Where to start at both ends. The default is 0.
        pub offset: Option<Size>,
        /// Where to start in each source, in place of `offset`.
        pub from_offset: Option<Size>,
        /// How much to copy. The default is all that fits.
        pub size: Option<Size>,
        /// Copy from the first source through each destination in turn. Each copy depends on the
        /// one before, and all are in flight before the first may begin.
        pub chain: Option<bool>,
    }

    /// The keys of `query`.
    pub struct Query {
        /// The objects to ask about. Without it: every agent, region and pool.
        pub name: Option<Ref>,
    }

    /// The keys of `reserve`.
    pub struct Reserve {
        /// The group that the reservations join.
        pub name: Name,
        /// Each reservation's size. Granules and percentages are the first GPU's.
        pub size: Sizes,
        /// How many to make. The default is 1.
        pub count: Option<u64>,
        /// The alignment to ask for, with `hsa_amd_vmem_address_reserve_align`.
        pub align: Option<Size>,
        /// The call's flags.
        pub flags: Option<OneOrMore<ReserveFlag>>,
    }

    /// The keys of `map`.
    pub struct Map {
        /// The group that the mappings join.
        pub name: Name,
        /// The handles, which are mapped end to end.
        pub handle: Ref,
        /// The reservation. Each of a group gets the same handles, as aliases.
        pub at: Ref,
        /// Where in the reservation to start, or `"next"` for the end of its last mapping.
        pub offset: Option<Offset>,
        /// How much of each handle to map. The default is all of it.
        pub size: Option<Size>,
    }

    /// The keys of `set-access`.
    pub struct SetAccess {
        /// The mappings. Those that lie side by side are covered by one call.
        pub name: Ref,
        /// Each agent's permission.
        pub access: BTreeMap<AgentRef, Permission>,
        /// Make one call for each mapping.
        pub separately: Option<bool>,
        /// Where in each run of mappings to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `svm-set`.
    pub struct SvmSet {
        /// Blocks of ordinary pages.
        pub name: Ref,
        /// The GPUs that get access.
        pub agents: Option<OneOrMore<AgentRef>>,
        /// Where the pages should live.
        pub preferred: Option<AgentRef>,
        /// Whether they are mostly read.
        pub read_mostly: Option<bool>,
        /// The GPUs that get access with no migration.
        pub in_place: Option<OneOrMore<AgentRef>>,
        /// The GPUs that lose access.
        pub no_access: Option<OneOrMore<AgentRef>>,
        /// Whether the pages are coarse-grained.
        pub coarse: Option<bool>,
        /// Whether GPUs may only read them.
        pub read_only: Option<bool>,
        /// Whether they should stay within an XGMI hive.
        pub hive_local: Option<bool>,
        /// Whether GPUs may execute them.
        pub gpu_exec: Option<bool>,
        /// How many pages migrate at once, as a power of two.
        pub granularity: Option<u8>,
        /// Where in each block to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `prefetch`.
    pub struct Prefetch {
        /// Blocks of ordinary pages.
        pub name: Ref,
        /// Where they go. The default is the first GPU.
        pub agent: Option<AgentRef>,
        /// Where in each block to start. The default is 0.
        pub offset: Option<Size>,
        /// How much to pass. The default is all that follows.
        pub size: Option<Size>,
    }

    /// The keys of `misuse`.
    pub struct Misuse {
        /// Which wrong call to make. It must give its documented status.
        pub case: Mistake,
    }

}

impl Alloc {
    /// The flags as the call takes them.
    pub fn flag_bits(&self) -> u32 {
        Flag::bits(&self.flags)
    }

    /// How many objects the step makes; `None` if it goes on until refused.
    pub fn objects(&self) -> Option<u64> {
        self.until.is_none().then(|| self.size.objects(self.count))
    }
}

impl Toward {
    /// The agent, or its default.
    pub fn agent(&self) -> AgentRef {
        self.agent.unwrap_or(AgentRef::GPU)
    }
}

impl SetAccess {
    /// The agents that get any access.
    pub fn granted(&self) -> impl Iterator<Item = AgentRef> {
        let granted = self
            .access
            .iter()
            .filter(|(_, may)| **may != Permission::None);
        granted.map(|(&agent, _)| agent)
    }
}

impl Reserve {
    /// How many reservations the step makes.
    pub fn objects(&self) -> u64 {
        self.size.objects(self.count)
    }

    /// Whether the driver is told of the reservations.
    pub fn is_registered(&self) -> bool {
        ReserveFlag::bits(&self.flags) & ReserveFlag::NO_REGISTER.0 == 0
    }
}

impl SvmSet {
    /// Each GPU that it names for access, with the access that it gets.
    pub fn accesses(&self) -> impl Iterator<Item = (AgentRef, SvmAccess)> {
        let lists = [
            (&self.agents, SvmAccess::Accessible),
            (&self.in_place, SvmAccess::InPlace),
            (&self.no_access, SvmAccess::None),
        ];
        lists.into_iter().flat_map(|(agents, access)| {
            let agents = agents.as_deref().unwrap_or_default();
            agents.iter().map(move |&agent| (agent, access))
        })
    }
}

/// What a GPU may do with managed memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SvmAccess {
    /// Use it, which may move it.
    Accessible,
    /// Use it where it lies.
    InPlace,
    /// Nothing.
    None,
}
