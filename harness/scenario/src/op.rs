//! The keys of each operation. Their doc comments are also the JSON Schema's descriptions.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    AgentKind, AgentRef, ExportFlag, Flag, MemoryRef, Mistake, Name, Offset, OneOrMore, Order,
    Permission, Ref, ReserveFlag, Size, Sizes, Step, Time, Via,
};

/// Declares structs of keys: kebab case, nothing unknown, and an empty default to build on.
macro_rules! keys {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "kebab-case")]
        $item
    )*};
}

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
    /// What `each` goes through.
    #[derive(Default)]
    pub enum Of: "thing to go through" {
        #[default]
        Agent = "agent",
        /// Every pool that can be allocated from.
        Pool = "pool",
        /// Every region that can be allocated from, at the agent that owns it.
        Region = "region",
    }
}

keywords! {
    /// One kind of action in a `random` workload.
    pub enum Action: "action" {
        Alloc = "alloc",
        Free = "free",
        Write = "write",
        Verify = "verify",
        Query = "query",
        /// Grants the first GPU access to a block.
        Share = "share",
        /// Locks ordinary pages, or unlocks and frees them.
        Lock = "lock",
        /// Takes a reservation one stage further through the vmem cycle.
        Vmem = "vmem",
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
        /// How much to fill, from the start. The default is all of each block.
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
        /// How much to copy, from the start. The default is all that fits.
        pub size: Option<Size>,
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
    }

    /// The keys of an operation that makes one object from another.
    pub struct Derive {
        /// The group that the new objects join.
        pub name: Name,
        /// The objects that they are made from.
        pub from: Ref,
    }

    /// The keys of `export`.
    pub struct Export {
        /// The group that the descriptors join.
        pub name: Name,
        /// The handles or blocks.
        pub from: Ref,
        /// For blocks: the flags to export with, by `hsa_amd_portable_export_dmabuf_v2`.
        pub flags: Option<OneOrMore<ExportFlag>>,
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
    }

    /// The keys of `misuse`.
    pub struct Misuse {
        /// Which wrong call to make. It must give its documented status.
        pub case: Mistake,
    }

    /// The keys of `inject`.
    pub struct Inject {
        /// The driver call to fail, such as `alloc-memory-of-gpu`.
        pub call: String,
        /// Which of the calls that later steps make, from 1. The default is 1.
        pub nth: Option<u64>,
        /// Fail every such call from then on.
        pub persistent: Option<bool>,
        /// The error, such as `ENOMEM`. The default depends on the call.
        pub errno: Option<String>,
    }

    /// The keys of an operation that has none.
    pub struct Nothing {}

    /// The keys of `repeat`.
    pub struct Repeat {
        /// How many times.
        pub times: Option<u64>,
        /// For how long. With `times` too, whichever ends first.
        #[serde(rename = "for")]
        pub time: Option<Time>,
        /// The steps to repeat.
        #[serde(skip)]
        pub steps: Vec<Step>,
    }

    /// The keys of `parallel`.
    pub struct Parallel {
        /// How many threads run the steps.
        pub threads: u32,
        /// What each thread does.
        #[serde(skip)]
        pub steps: Vec<Step>,
    }

    /// The keys of `each`.
    pub struct Each {
        /// What to go through. Steps inside allocate there unless they say otherwise.
        pub of: Of,
        /// Only on this kind of agent.
        pub on: Option<AgentKind>,
        /// The steps to run for each.
        #[serde(skip)]
        pub steps: Vec<Step>,
    }

    /// The keys of `random`.
    pub struct Random {
        /// How many actions to take.
        pub times: Option<u64>,
        /// For how long. With `times` too, whichever ends first.
        #[serde(rename = "for")]
        pub time: Option<Time>,
        /// The sizes to draw from.
        pub size: Sizes,
        /// Whose memory to take. The default is the first GPU.
        pub agent: Option<AgentRef>,
        /// The call to allocate with. The default is `pool`.
        pub via: Option<Via>,
        /// Which of the agent's memories.
        pub memory: Option<MemoryRef>,
        /// The most objects of a kind that live at once. The default is 64.
        pub live: Option<u32>,
        /// The weight of each action. The default is `{ alloc = 1, free = 1 }`.
        pub mix: Option<BTreeMap<Action, u16>>,
        /// A seed of its own, in place of the run's.
        pub seed: Option<u32>,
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

impl Random {
    /// The most objects of a kind that live at once.
    pub fn most_live(&self) -> u32 {
        self.live.unwrap_or(64)
    }

    /// Whether `mix` gives an action any weight.
    pub fn mixes(&self, action: Action) -> bool {
        self.mix.as_ref().and_then(|mix| mix.get(&action)) > Some(&0)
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

impl Inject {
    /// The fault as a device takes it: `CALL:NTH[+][:ERRNO]`.
    pub fn spec(&self) -> String {
        let onwards = if self.persistent == Some(true) {
            "+"
        } else {
            ""
        };
        let errno = self
            .errno
            .as_ref()
            .map(|errno| format!(":{errno}"))
            .unwrap_or_default();
        format!("{}:{}{onwards}{errno}", self.call, self.nth.unwrap_or(1))
    }
}
