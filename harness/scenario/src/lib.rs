//! The scenario format: its types, and reading, checking and printing it.
//!
//! A [`Source`] is a file's text. It holds one [`Trial`] for each combination of its `[matrix]`,
//! and each trial holds a [`Scenario`], which is what a worker runs.

#![forbid(unsafe_code)]

#[macro_use]
pub mod text;

mod call;
mod check;
mod error;
mod expect;
pub mod folder;
mod kind;
pub mod limits;
mod matrix;
mod mistake;
mod name;
pub mod op;
mod operations;
mod parse;
mod print;
mod random;
mod row;
mod schema;
mod scope;
mod size;
mod source;
mod status;
mod step;
#[cfg(test)]
mod tests;
mod tuning;
mod validate;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::call::Call;
pub use self::check::Check;
pub use self::error::{InputError, Problem};
pub use self::expect::Expect;
pub use self::folder::{JOURNAL, find_files};
pub use self::kind::Kind;
pub use self::mistake::{Argument, Mistake};
pub use self::name::{Name, NameError, Part, Ref};
pub use self::operations::Op;
pub use self::parse::read_table;
pub use self::random::Workload;
pub use self::row::{Effect, Made, Operand, Placement, Role, Row, Window};
pub use self::schema::schema;
pub use self::scope::Scope;
pub use self::size::{Amount, Distribution, Scale, Size, SizeError, SizeRange, Sizes, Whole};
pub use self::source::{Source, Stream, Trial};
pub use self::status::Status;
pub use self::step::{Location, Step, fault_at_start, walk};
pub use self::tuning::{Tuning, TuningValue};
pub use self::value::{
    AgentKind, AgentRef, ExportFlag, Flag, Grain, MemoryRef, Offset, OneOrMore, Order, Permission,
    ReserveFlag, Time, TimeError, Via,
};

/// The version of the scenario format that this release reads and writes.
pub const FORMAT_VERSION: u32 = 1;

/// A list of steps, and what they need.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scenario {
    /// The version of the format. The default is 1.
    pub version: Option<u32>,
    /// What the scenario is for.
    pub description: Option<String>,
    /// Words to select it by.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// How long it may take. The default is 2 minutes more than the time that its steps name.
    pub timeout: Option<Time>,
    /// What it needs, beyond what its steps show.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub requires: BTreeSet<Need>,
    /// The checks to run. The default is all. Crashes and time-outs are always findings.
    pub checks: Option<BTreeSet<Check>>,
    /// Permit calls whose behaviour is undefined, such as a double free.
    pub allow_undefined: Option<bool>,
    /// Its `expect` keys record what ROCr does, not what it promises. A finding about a
    /// status then says so.
    pub undocumented: Option<bool>,
    /// Resource limits of the worker.
    pub limits: Option<Limits>,
    /// Tuning variables of the runtime.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<Tuning, TuningValue>,
    /// What to do.
    #[serde(skip)]
    pub steps: Vec<Step>,
    /// What the calls must add up to.
    pub expect: Option<Totals>,
}

keywords! {
    /// Something that a machine may lack.
    pub enum Need: "requirement" {
        /// The virtual memory calls.
        Vmem = "vmem",
        /// Reserving addresses with an alignment.
        AlignedReserve = "aligned-reserve",
        /// Reserving addresses without registering them with the driver.
        UnregisteredReserve = "unregistered-reserve",
        /// Exporting blocks as descriptors.
        Dmabuf = "dmabuf",
        /// Doing so with flags.
        DmabufFlags = "dmabuf-flags",
        /// Managed memory.
        Svm = "svm",
        /// The CPU can reach the first GPU's memory.
        LargeBar = "large-bar",
        /// The CPU cannot.
        SmallBar = "small-bar",
        TwoGpus = "two-gpus",
        /// The second GPU can reach the first one's memory.
        PeerAccess = "peer-access",
        /// The first GPU has memory of its own, not a share of host RAM.
        DedicatedVram = "dedicated-vram",
        /// The device can run GPU kernels.
        KernelDispatch = "kernel-dispatch",
        /// The device can share memory through IPC handles.
        Ipc = "ipc",
        /// The device can make driver calls fail.
        FaultInjection = "fault-injection",
        /// Leave to disturb other users of the machine.
        Disruptive = "disruptive",
    }
}

/// Resource limits of the worker. They can only be lowered.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Limits {
    /// Open descriptors.
    pub nofile: Option<u64>,
    /// Address space.
    #[serde(alias = "as")]
    pub address_space: Option<Size>,
    /// Memory locked with `mlock`.
    pub memlock: Option<Size>,
}

keywords! {
    /// A resource limit.
    pub enum Limit: "limit" {
        Nofile = "nofile",
        AddressSpace = "address-space",
        Memlock = "memlock",
    }
}

impl Limits {
    /// The limits that are set, as counts or bytes.
    pub fn each(&self) -> impl Iterator<Item = (Limit, u64)> {
        let bytes = |size: Option<Size>| size?.plain();
        let values = [self.nofile, bytes(self.address_space), bytes(self.memlock)];
        (Limit::ALL.iter().zip(values)).filter_map(|(&limit, value)| Some((limit, value?)))
    }
}

/// The `[expect]` table: what a scenario's allocate, create, free and release calls add up to.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Totals {
    /// How many allocations there are of each size. There may be no others.
    pub allocations: Option<BTreeMap<String, u64>>,
    /// How many frees there are.
    pub frees: Option<u64>,
    /// How many agents are allocated from.
    pub agents: Option<u64>,
    /// Where the table and each of its keys stand. Sizes are keys too.
    #[serde(skip)]
    pub locations: BTreeMap<String, Location>,
}

impl Scenario {
    /// Whether `check` is to run.
    pub fn runs(&self, check: Check) -> bool {
        let always = check.is_fatal() || check == Check::Expect;
        always
            || self
                .checks
                .as_ref()
                .is_none_or(|checks| checks.contains(&check))
    }

    /// Whether its `env` sets a tuning variable to 0.
    pub fn turns_off(&self, tuning: Tuning) -> bool {
        self.env.get(&tuning) == Some(&TuningValue(0))
    }

    /// Whether it has a tag, in any letter case.
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own.eq_ignore_ascii_case(tag))
    }

    /// Whether it makes calls whose behaviour is undefined.
    pub fn allows_undefined(&self) -> bool {
        self.allow_undefined == Some(true)
    }

    /// How long it may take.
    pub fn time_limit(&self) -> Duration {
        self.timeout.map_or_else(
            || self.named_time() + Duration::from_secs(120),
            |time| time.0,
        )
    }

    /// The most time that its steps ask for with `for`.
    pub fn named_time(&self) -> Duration {
        fn named(steps: &[Step]) -> Duration {
            let of_step = |step: &Step| {
                let inner = named(step.op.body());
                match &step.op {
                    Op::Repeat(op::Repeat {
                        time: Some(time), ..
                    })
                    | Op::Random(op::Random {
                        time: Some(time), ..
                    }) => inner.saturating_add(time.0),
                    Op::Repeat(op::Repeat {
                        times: Some(times), ..
                    }) => inner.saturating_mul(u32::try_from(*times).unwrap_or(u32::MAX)),
                    Op::Each(_) => inner.saturating_mul(limits::EACH_ITEMS),
                    _ => inner,
                }
            };
            steps
                .iter()
                .map(of_step)
                .fold(Duration::ZERO, Duration::saturating_add)
        }

        named(&self.steps).min(limits::LONGEST)
    }
}
