//! The keys of the operations that hold other steps, or act on a whole process.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AgentKind, AgentRef, MemoryRef, Sizes, Step, Time, Via};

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

keywords! {
    /// How a process begins.
    #[derive(Default)]
    pub enum Start: "way to start a process" {
        /// As a new program, which starts a runtime of its own.
        #[default]
        Spawn = "spawn",
        /// By `fork` alone, with a copy of its parent's memory.
        Fork = "fork",
    }
}

keywords! {
    /// How a process ends.
    #[derive(Default)]
    pub enum End: "way to end a process" {
        /// It gives back what it made, and exits.
        #[default]
        Exit = "exit",
        /// It dies of `SIGKILL`, holding what it made.
        Kill = "kill",
    }
}

/// The processes that a step starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Processes {
    /// How many run at once.
    pub count: u32,
    /// How each begins.
    pub start: Start,
    /// How each ends.
    pub end: End,
}

keys! {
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
        /// Fail a call while the runtime first starts and makes its queues, and none after that.
        pub at_start: Option<bool>,
    }

    /// The keys of an operation that has none.
    pub struct Nothing {}

    /// The keys of `reinit`.
    pub struct Reinit {
        /// Stop the runtime with the objects still alive.
        pub keep: Option<bool>,
        /// Unload the library, and load it again.
        pub unload: Option<bool>,
    }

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
        pub threads: Option<u32>,
        /// In place of `threads`: how many processes do.
        pub processes: Option<u32>,
        /// With `processes`: how each begins. The default is `spawn`.
        pub start: Option<Start>,
        /// With `processes`: how each ends. The default is `exit`.
        pub end: Option<End>,
        /// What each does.
        #[serde(skip)]
        pub steps: Vec<Step>,
    }

    /// The keys of `process`.
    pub struct Process {
        /// How it begins. The default is `spawn`.
        pub start: Option<Start>,
        /// How it ends. The default is `exit`.
        pub end: Option<End>,
        /// What it does.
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

impl Inject {
    /// Whether it is armed before the runtime starts.
    pub fn is_at_start(&self) -> bool {
        self.at_start == Some(true)
    }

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

impl Parallel {
    /// How many threads or processes run the steps.
    pub fn width(&self) -> u32 {
        self.threads.or(self.processes).unwrap_or(0)
    }
}
