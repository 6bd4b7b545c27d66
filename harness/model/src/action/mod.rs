//! What the model lowers steps to: calls with their arguments, and probes with what they must find.
//!
//! An [`Executor`] takes these. A worker performs them on a runtime, and `repro` prints them as C.

mod probe;
mod site;
mod value;

use std::ops::Range;
use std::time::Duration;

use hsa_stress_scenario::op::Inject;
use hsa_stress_scenario::{Call, Check, Size, Status};
use serde::{Deserialize, Serialize};

pub use self::probe::{Claim, Probe, Surface};
pub use self::site::Site;
pub use self::value::{
    ADDRESS_OUT, DESCRIPTOR_OUT, HANDLE_OUT, NULL, Output, SvmAttribute, SvmFlag, Value, ZERO,
};
use crate::ceiling::Ceiling;
use crate::circumstance::Circumstance;
use crate::inheritance::Inheritance;
use crate::machine::{AgentId, MemoryId};
use crate::object::Extent;
use crate::pattern::Pattern;
use crate::plan::{Context, Planned};
use crate::world::State;
use crate::{Discrepancy, Flow};

/// What a call stored at its [`Value::Result`] and its [`Value::Detail`], or how it failed.
pub type Reply = Result<[u64; 2], Status>;

/// Where in a scenario a thread is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub line: u32,
    /// The round of the innermost `repeat` or `random`.
    pub iteration: u64,
}

/// Something to do that is no HSA call of a step's.
#[derive(Debug)]
pub enum Action<'a> {
    /// Writes part of a pattern. By DMA that is done only after [`Action::Flush`].
    Write(Surface, Range<u64>, Pattern),
    /// Waits for every write, and for every [`Probe::Contents`]. Fails if one of those does.
    Flush,
    /// Readies [`Value::Signal`] for one asynchronous call.
    ResetSignal,
    /// Stores 0 in one of [`Executor::take_signals`], so that what depends on it may begin.
    Signal(u64),
    /// Gives back what [`Executor::map_pages`] took.
    UnmapPages(Extent),
    /// Has the driver fail a call.
    Inject(&'a Inject),
    /// Ends every injected fault.
    Recover,
    /// Has a GPU's page fault be recorded, where it would abort the process.
    CatchFaults,
    Pause(Duration),
    /// The runtime is about to shut down, so the executor gives back what it holds of it.
    Detach,
    /// The runtime has shut down, and its library is to be unloaded and loaded again.
    Reload,
    /// The runtime has started again, so the executor finds its agents and pools anew.
    Attach,
    /// A step has ended, so the process's resources can be held against the model's state.
    Checkpoint(Checkpoint<'a>, &'a mut State),
}

/// The end of a step, on the main thread.
#[derive(Debug, Clone, Copy)]
pub struct Checkpoint<'a> {
    pub context: &'a Context<'a>,
    /// The step's last call.
    pub site: Option<Site>,
    /// Whether memory is due back after the step.
    pub releases: bool,
    /// Whether the step demands a reading, however long that takes.
    pub settles: bool,
}

/// What the model has worked out, for the executor to pass on.
pub enum Report<'a> {
    Finding(Check, Site, Discrepancy),
    /// A call returned this status, and not one of these.
    WrongStatus(Site, Status, &'a [Status]),
    NotChecked(Check, &'a dyn Fn() -> String),
    /// A check does not ask about this, as in every run of these steps.
    LeftOut(Check, &'static str),
    Circumstance(Circumstance),
    Ceiling(Ceiling),
    /// The latest call allocated this address or handle on an agent, or with none freed it.
    Allocation(&'a Site, Option<AgentId>, u64, Status),
    /// The model is about to check a call's result by itself.
    Claim(&'a Site, Claim),
    /// A size, measured in a memory, comes to this many bytes.
    Size(Size, MemoryId, u64),
}

/// Carries out the actions of one thread.
///
/// The questions have defaults, which are the answers of an idle machine on which nothing goes wrong.
pub trait Executor: Sized {
    /// Says where the actions that follow come from.
    fn enter(&mut self, position: Position);

    /// Makes a call. With no context it is no call of the step's, and a failure is a finding.
    fn call(&mut self, context: Option<&Context>, site: &Site, values: &[Value]) -> Reply;

    /// Returns whether the action could be performed.
    fn perform(&mut self, action: Action) -> bool;

    /// Returns whether the probe found what it must. Anything else is a finding at `site`.
    fn probe(&mut self, site: Site, probe: Probe) -> bool;

    fn report(&mut self, report: Report);

    /// Takes ordinary pages from the system.
    fn map_pages(&mut self, bytes: u64) -> Option<u64>;

    /// Runs each job on a thread of its own, all at once.
    fn parallel<T: Send>(&mut self, jobs: Vec<impl FnOnce(&mut Self) -> T + Send>) -> Flow<Vec<T>>;

    /// Has [`run::child`](crate::run::child) run a step's body with each inheritance, each in a
    /// process of its own and all at once. Returns them as those processes left them.
    fn processes(&mut self, step: &Planned, children: Vec<Inheritance>) -> Flow<Vec<Inheritance>>;

    /// A second descriptor for one that the process has inherited.
    fn duplicate(&mut self, fd: u64) -> Option<u64>;

    /// So many signals at 1, for copies that are in flight at once; fewer if there are no more.
    fn take_signals(&mut self, count: usize) -> Vec<u64> {
        let values = [Value::Number(1), ZERO, NULL, Value::Result(Output::Signal)];
        let create = |_| {
            Some(
                self.call(None, &Site::bare(Call::SignalCreate), &values)
                    .ok()?[0],
            )
        };
        (0..count).map_while(create).collect()
    }

    /// Gives those back, once their copies have ended.
    fn return_signals(&mut self, signals: Vec<u64>) {
        for signal in signals {
            let _ = self.call(
                None,
                &Site::bare(Call::SignalDestroy),
                &[Value::MadeSignal(signal)],
            );
        }
    }

    /// Starts a timer, and returns it for [`Self::has_expired`].
    fn start_timer(&self, time: Duration) -> u64;

    /// Whether a step that runs for a time, and has done `rounds` rounds, is to end.
    fn has_expired(&self, timer: u64, rounds: u64) -> bool;

    /// Whether injection failed a driver call within the latest call.
    fn was_injected(&self) -> bool {
        false
    }

    /// All of the IPC handle that the latest call made, given its first word.
    fn ipc_handle(&self, first: u64) -> [u64; 4] {
        [first, 0, 0, 0]
    }

    /// Whether the process has the descriptor that a call would take this value for.
    fn is_open(&self, _fd: u64) -> bool {
        false
    }

    /// Whether the process has anything mapped at an address.
    fn is_held(&self, _address: u64) -> bool {
        false
    }

    /// Whether the CPU can read an address in a GPU's memory, which it may be given access to.
    fn cpu_can_read(&self, _address: u64) -> bool {
        true
    }

    /// The GPUs that the runtime lists as having an address mapped.
    fn mapped_gpus(&mut self, _site: Site, _address: u64) -> Vec<AgentId> {
        Vec::new()
    }

    /// Whether XNACK gives a GPU any page that it touches.
    fn gpus_reach_any_page(&self) -> bool {
        false
    }

    /// Whether there is a GPU whose firmware cannot serve a debugger.
    fn lacks_debug_firmware(&self) -> bool {
        false
    }

    /// A GPU's free memory, as the runtime reports it.
    fn runtime_free_bytes(&self, _gpu: AgentId) -> Option<u64> {
        None
    }

    /// The same, as the driver reports it.
    fn driver_free_bytes(&self, _gpu: AgentId) -> Option<u64> {
        None
    }

    /// Why the host has no room for a large request now, if it has none.
    fn host_shortage(&self, _bytes: u64) -> Option<String> {
        None
    }

    /// The limit that the user has set on the process, if a request would come too close to it.
    fn user_limit(&self, _bytes: u64) -> Option<String> {
        None
    }

    /// The limit of the process that a request has met, if any.
    fn process_shortage(&self, _bytes: u64) -> Option<String> {
        None
    }

    /// What ran out for a call, or else the figures that show that nothing did.
    fn scarcity(&self, _site: Site) -> String {
        String::new()
    }
}
