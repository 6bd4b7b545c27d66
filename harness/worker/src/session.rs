//! A worker's life: start the runtime, run the steps, judge the counters, shut down.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use hsa_mem::budget::HostMemory;
use hsa_stress_model::action::{Executor, Position, Site};
use hsa_stress_model::machine::{AgentId, Machine};
use hsa_stress_model::plan::{Demand, Planned, Planner};
use hsa_stress_model::signature::Signature;
use hsa_stress_model::tally::Tally;
use hsa_stress_model::world::World;
use hsa_stress_model::{Flow, Stop, lock, run};
use hsa_stress_protocol::results::{Finding, StepRecord, Verdict};
use hsa_stress_protocol::{Event, Job, Measurements};
use hsa_stress_replay::OpenStream;
use hsa_stress_scenario::{Call, Check, Step, Tuning, walk};

use crate::board::Board;
use crate::cpu::Prober;
use crate::executor::{Thread, UserLimits};
use crate::explain::Explainer;
use crate::hooks::Hooks;
use crate::hsa::{Hsa, Survey};
use crate::outbox::Outbox;
use crate::resources::{self, Host};
use crate::{process, stopwatch, threads};

/// How many threads the runtime and an emulated driver start for themselves.
const RUNTIME_THREADS: u32 = 3;

/// What all of a worker's threads share. While several run, none holds a lock across an HSA call.
pub struct Session<'s> {
    pub world: World<'s>,
    pub hsa: Hsa,
    pub job: &'s Job,
    pub board: &'static Board,
    pub outbox: &'static Outbox,
    pub hooks: Option<Hooks>,
    /// There is one if this run looks for the causes of another's findings.
    pub explainer: Option<Explainer>,
    pub prober: Prober,
    pub host: Host,
    pub host_budget: hsa_mem::Budget,
    pub user_limits: UserLimits,
    pub tally: Mutex<Tally>,
    pub last_correlation_id: AtomicU64,
    /// When the driver will have wiped the VRAM that has been freed, at the latest, by
    /// [`stopwatch::awake_ns`].
    pub wiped_at_ns: AtomicU64,
    /// The steps are running again, to look at a counter.
    pub rerun: AtomicBool,
    /// Held across a call, in the control runs that keep threads from racing.
    pub turn: RwLock<()>,
    /// What runs in place of the scenario's steps, if they only outline a trace.
    trace: Option<OpenStream>,
}

impl Session<'_> {
    /// Whether the calls that allocate and free are recorded.
    #[inline]
    pub fn is_recording(&self) -> bool {
        (self.job.record_calls || self.world.scenario.expect.is_some()) && !self.rerun.load(Relaxed)
    }

    /// `status` also stands for steps that did not do as written, which weakens any check.
    pub fn not_checked(&self, check: Check, why: impl FnOnce() -> String) {
        if self.world.runs(check) || check == Check::Status {
            self.outbox.not_checked(check, why);
        }
    }

    /// A GPU's place in sysfs.
    pub fn sysfs(&self, gpu: AgentId) -> Option<hsa_mem::sysfs::Gpu> {
        hsa_mem::sysfs::Gpu::find(self.hsa.pci_address(gpu).ok()?).ok()
    }
}

fn cannot_test(why: impl std::fmt::Display) -> Stop {
    Stop::CouldNotTest(why.to_string())
}

/// An error with all its causes.
fn chain(error: &dyn std::error::Error) -> Stop {
    let causes = std::iter::successors(Some(error), |error| error.source());
    cannot_test(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
}

/// Does the job, and ends the process.
pub fn run(job: Job, board: &'static Board, outbox: &'static Outbox) -> ! {
    let done = work(&job, board, outbox);
    let stopped = |verdict, why| outbox.send(&Event::Stopped(verdict, why));
    match done.clone() {
        Ok(()) | Err(Stop::RuntimeUnusable) => {}
        Err(Stop::Faulted) => outbox.send(&Event::Checked),
        Err(Stop::Skipped(why)) => stopped(Verdict::Skipped, why),
        Err(Stop::Invalid(why)) => stopped(Verdict::Invalid, why),
        Err(Stop::CouldNotTest(why)) => stopped(Verdict::CouldNotTest, why),
    }
    outbox.send(&Event::Finished);
    if done.is_err() {
        process::exit_at_once();
    }
    // The runtime's exit handlers are under test too.
    outside_steps(board, Call::Exit, || std::process::exit(0))
}

fn outside_steps<T>(board: &Board, call: Call, action: impl FnOnce() -> T) -> T {
    let slot = board.claim(None);
    slot.during(&Site::bare(call), Position::default(), action)
}

fn start(job: &Job, board: &Board) -> Flow<(Hsa, Survey)> {
    let hsa = outside_steps(board, Call::Load, || Hsa::load(&job.library));
    let mut hsa = hsa.map_err(|error| chain(&*error))?;
    let started = outside_steps(board, Call::Init, || hsa.init());
    started.map_err(|status| cannot_test(format!("hsa_init failed: {}", hsa.describe(status))))?;
    let survey = outside_steps(board, Call::IterateAgents, || hsa.survey()).map_err(cannot_test)?;
    hsa.adopt(&survey);
    Ok((hsa, survey))
}

/// Fills in the host's figures. With none the machine's budget stays at 0, and refuses everything.
fn measure_host(machine: &mut Machine) -> hsa_mem::Budget {
    let reserve = HostMemory::read().map_or(0, |host| {
        let reserve = hsa_mem::Budget::DEFAULT_RESERVE_BYTES.min(host.usable_bytes() / 4);
        machine.ram_bytes = host.total_bytes;
        machine.host_budget_bytes = host.usable_bytes() - reserve;
        reserve
    });
    hsa_mem::Budget::with_reserve(reserve)
}

fn work(job: &Job, board: &'static Board, outbox: &'static Outbox) -> Flow {
    let deadline = Instant::now() + job.time_limit;
    let scenario = (job.work.as_ref()).map(|(source, combination)| source.scenario(*combination));
    let scenario = scenario.transpose().map_err(cannot_test)?;
    let host = Host::open().map_err(cannot_test)?;
    let prober = Prober::new().map_err(cannot_test)?;
    // ROCr aborts when it cannot start a thread.
    let threads = stopwatch::start_heartbeat().and_then(|()| threads::rehearse(RUNTIME_THREADS));
    threads.map_err(|error| {
        cannot_test(format!("cannot start a thread (see `ulimit -u`): {error}"))
    })?;
    if let Some(limits) = scenario.as_ref().and_then(|it| it.limits.as_ref()) {
        process::restrict(limits)?;
    }
    let (hsa, mut survey) = start(job, board)?;
    let host_budget = measure_host(&mut survey.machine);
    survey.machine.release = job.release;
    let machine = &survey.machine;
    outbox.send(&Event::Started(machine.clone()));
    let scenario = &scenario.ok_or(Stop::RuntimeUnusable)?;

    let plan = Planner::new(machine).plan(&scenario.steps)?;
    let demand = Demand::of(scenario, &plan, machine);
    demand.check(machine, &job.offered)?;
    let mut world =
        World::new(scenario, machine, demand, &job.offered, job.seed).map_err(cannot_test)?;
    // The user's environment can turn the fragment allocator off too, by the exact value 1.
    world.fragments = std::env::var(Tuning::DisableFragmentAllocator.word()).as_deref() != Ok("1");
    world.without.clone_from(&job.without);
    world.next_identity = stopwatch::now_ns().into();
    let hooks = job.hooks.as_ref().map(Hooks::find).transpose();
    let hooks = hooks.map_err(|error| chain(&error))?;
    let trace = job.stream().map(OpenStream::new).transpose();
    let session = Session {
        world,
        hsa,
        job,
        board,
        outbox,
        explainer: Explainer::new(job, hooks.as_ref()),
        hooks,
        prober,
        host,
        host_budget,
        user_limits: UserLimits::read(scenario.limits.as_ref()),
        tally: Mutex::default(),
        last_correlation_id: AtomicU64::default(),
        wiped_at_ns: AtomicU64::default(),
        rerun: AtomicBool::default(),
        turn: RwLock::default(),
        trace: trace.map_err(cannot_test)?,
    };
    // A trace's outline never runs, so its steps get no records.
    let recorded = walk(&scenario.steps).filter(|_| session.trace.is_none());
    let thread = &mut Thread::new(&session, None, recorded.count());
    thread.judge_survey(&survey);
    thread.prepare()?;
    resources::start(thread);
    if let Some(explainer) = session.explainer.as_ref().filter(|it| it.seeks_holders()) {
        let done = explainer.find_holders(thread, |thread| pass(thread, &plan));
        return done.map_err(cannot_test)?.and(Err(Stop::RuntimeUnusable));
    }

    let started = Instant::now();
    let done = pass(thread, &plan);
    let took = started.elapsed();
    if matches!(done, Ok(()) | Err(Stop::Faulted)) {
        check_totals(thread);
        if session
            .hooks
            .as_ref()
            .is_some_and(|hooks| hooks.unfired() > 0)
        {
            let why = || {
                "an injected fault never fired, as the runtime made too few such driver calls"
                    .into()
            };
            session.not_checked(Check::Status, why);
        }
    }
    send_measurements(thread, took);
    if done == Err(Stop::Faulted) {
        let why = || "`fault` ends a scenario before anything is given back".into();
        session.not_checked(Check::Leak, why);
        session.not_checked(Check::Cost, why);
    }
    done?;
    resources::conclude(thread, took, deadline, |thread| pass(thread, &plan))?;

    outbox.send(&Event::Checked);

    thread.enter(Position::default());
    thread.close_channel();
    let _ = thread.call(None, &Site::bare(Call::ShutDown), &[]);
    Ok(())
}

/// Runs the steps once.
fn pass(thread: &mut Thread, plan: &[Planned]) -> Flow {
    let Session { world, trace, .. } = thread.session;
    let Some(trace) = trace else {
        return run::plan(world, thread, plan);
    };
    let steps = trace.steps().map_err(cannot_test)?;
    run::stream(world, thread, steps.map(|step| step.map_err(cannot_test)))
}

fn check_totals(thread: &Thread) {
    let tally = std::mem::take(&mut *lock(&thread.session.tally));
    let totals = thread.session.world.scenario.expect.iter();
    for (line, wrong) in totals.flat_map(|totals| tally.compare(totals)) {
        let signature = Signature {
            check: Check::Expect,
            call: None,
            memory: None,
            mismatch: wrong.flaw.into(),
        };
        let finding = || Finding::new(signature, String::new(), wrong.expected, wrong.actual);
        thread.submit(signature, line, None, finding);
    }
}

/// Sends what the first pass measured, and frees it, so that it does not count as a leak.
fn send_measurements(thread: &mut Thread, took: Duration) {
    let session = thread.session;
    thread.send_records();
    let (memory, mut costs) = resources::take_measures(thread);
    let mut measures = std::mem::take(&mut thread.measures);
    let record = |(index, step): (u32, &Step)| StepRecord {
        index,
        line: step.at.line,
        op: step.op.word().to_owned(),
        statuses: measures.statuses(index),
        cost: costs.remove(&index).flatten(),
    };
    let steps = walk(&session.world.scenario.steps).take(measures.steps());
    session.outbox.send(&Event::Measured(Measurements {
        steps: (0..).zip(steps).map(record).collect(),
        latencies: measures.stopwatch.take(),
        memory,
        occurrences: session.outbox.occurrences(),
        calls: measures.calls,
        steps_us: took.as_micros() as u64,
        peak_rss_bytes: session.host.peak_rss_bytes().unwrap_or(0),
    }));
}
