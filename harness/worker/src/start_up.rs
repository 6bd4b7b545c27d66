//! What a process does before its first step: it opens its counters, and loads the runtime.

use std::time::{Duration, Instant};

use hsa_mem::budget::HostMemory;
use hsa_stress_model::action::{Position, Site};
use hsa_stress_model::machine::Machine;
use hsa_stress_model::{Flow, Stop};
use hsa_stress_protocol::Job;
use hsa_stress_scenario::Call;

use crate::board::Board;
use crate::cpu::Prober;
use crate::hooks::Hooks;
use crate::hsa::{Hsa, Survey};
use crate::resources::Host;
use crate::{stopwatch, threads};

/// How many threads the runtime and an emulated driver start for themselves.
const RUNTIME_THREADS: u32 = 3;

/// What a process opens before a scenario's limits can leave it no descriptor.
pub struct Surroundings {
    pub host: Host,
    pub prober: Prober,
    pub hooks: Option<Hooks>,
    pub deadline: Instant,
}

impl Surroundings {
    pub fn open(job: &Job, time_left: Duration) -> Flow<Self> {
        let hooks = job.hooks.as_ref().map(Hooks::find).transpose();
        Ok(Self {
            host: Host::open().map_err(cannot_test)?,
            prober: Prober::new().map_err(cannot_test)?,
            hooks: hooks.map_err(|error| chain(&error))?,
            deadline: Instant::now() + time_left,
        })
    }
}

pub fn cannot_test(why: impl std::fmt::Display) -> Stop {
    Stop::CouldNotTest(why.to_string())
}

/// An error with all its causes.
fn chain(error: &dyn std::error::Error) -> Stop {
    let causes = std::iter::successors(Some(error), |error| error.source());
    cannot_test(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
}

/// Starts the worker's own thread, and makes sure of room for the runtime's: ROCr aborts without.
pub fn start_threads() -> Flow {
    let threads = stopwatch::start_heartbeat().and_then(|()| threads::rehearse(RUNTIME_THREADS));
    threads
        .map_err(|error| cannot_test(format!("cannot start a thread (see `ulimit -u`): {error}")))
}

/// Makes a call that no step asks for. In a child, it stands on the line that started that.
pub fn outside_steps<T>(board: &Board, call: impl Into<Site>, action: impl FnOnce() -> T) -> T {
    let line = board.process.map_or(0, |it| it.line);
    let at = Position { line, iteration: 0 };
    board.claim(None).during(&call.into(), at, action)
}

/// The library stays loaded until the process ends, unless a step unloads it.
pub fn load(job: &Job, board: &Board) -> Flow<&'static mut Hsa> {
    let hsa = Box::leak(Box::new(Hsa::new(&job.library)));
    outside_steps(board, Call::Load, || hsa.load()).map_err(|error| chain(&*error))?;
    Ok(hsa)
}

/// Describes the machine, and has `hsa` take on its handles.
pub fn survey(hsa: &mut Hsa, board: &Board) -> Flow<Survey> {
    let survey = outside_steps(board, Call::IterateAgents, || hsa.survey()).map_err(cannot_test)?;
    hsa.adopt(&survey);
    Ok(survey)
}

/// How much of the host's memory no scenario may take.
fn reserve_bytes(host: &HostMemory) -> u64 {
    hsa_mem::Budget::DEFAULT_RESERVE_BYTES.min(host.usable_bytes() / 4)
}

/// Fills in the host's figures. With none the machine's budget stays at 0, and refuses everything.
pub fn measure_host(machine: &mut Machine) {
    if let Ok(host) = HostMemory::read() {
        machine.ram_bytes = host.total_bytes;
        machine.host_budget_bytes = host.usable_bytes() - reserve_bytes(&host);
    }
}

/// The budget that large requests are held against, as the host's figures change.
pub fn host_budget() -> hsa_mem::Budget {
    hsa_mem::Budget::with_reserve(HostMemory::read().map_or(0, |host| reserve_bytes(&host)))
}
