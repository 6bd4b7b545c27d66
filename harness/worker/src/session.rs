//! A worker's life: start the runtime, run the steps, judge the counters, shut down.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use hsa_stress_model::action::{Executor, Position, Site};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::machine::{AgentId, Machine};
use hsa_stress_model::plan::{Demand, Planned, Planner};
use hsa_stress_model::signature::Signature;
use hsa_stress_model::tally::Tally;
use hsa_stress_model::world::World;
use hsa_stress_model::{Flow, Stop, lock, run};
use hsa_stress_protocol::results::{Finding, StepRecord, Verdict};
use hsa_stress_protocol::{Event, Job, Measurements};
use hsa_stress_replay::OpenStream;
use hsa_stress_scenario::{Call, Check, Scenario, Step, Tuning, TuningValue, walk};

use crate::board::Board;
use crate::children;
use crate::cpu::Prober;
use crate::executor::{Thread, UserLimits};
use crate::explain::Explainer;
use crate::hooks::Hooks;
use crate::hsa::Hsa;
use crate::outbox::Outbox;
use crate::process::{self, Worker};
use crate::resources::{self, Host};
use crate::start_up::{self, Surroundings, cannot_test};

/// What all of a worker's threads share. While several run, none holds a lock across an HSA call.
pub struct Session<'s> {
    pub world: World<'s>,
    pub hsa: &'s Hsa,
    pub job: &'s Job,
    pub board: Board,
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
    /// When the trial's time is up.
    pub deadline: Instant,
    /// The lines whose processes have shown a leak. Later ones need not look again.
    pub leaking_lines: Mutex<BTreeSet<u32>>,
    /// What runs in place of the scenario's steps, if they only outline a trace.
    trace: Option<OpenStream>,
}

impl<'s> Session<'s> {
    pub fn new(
        mut world: World<'s>,
        hsa: &'s Hsa,
        job: &'s Job,
        (board, outbox): (Board, &'static Outbox),
        Surroundings {
            host,
            prober,
            hooks,
            deadline,
        }: Surroundings,
    ) -> Flow<Self> {
        world.without.clone_from(&job.without);
        let explainer = Explainer::new(job, &board, hooks.as_ref());
        if !job.explain.is_empty() && explainer.is_none() {
            world = world.without_counting();
        }
        let trace = job.stream().map(OpenStream::new).transpose();
        Ok(Self {
            host_budget: start_up::host_budget(),
            user_limits: UserLimits::read(world.scenario.limits.as_ref()),
            explainer,
            world,
            hsa,
            job,
            board,
            outbox,
            hooks,
            prober,
            host,
            tally: Mutex::default(),
            last_correlation_id: AtomicU64::default(),
            wiped_at_ns: AtomicU64::default(),
            rerun: AtomicBool::default(),
            turn: RwLock::default(),
            deadline,
            leaking_lines: Mutex::default(),
            trace: trace.map_err(cannot_test)?,
        })
    }

    /// The executor of the main thread. A trace's outline never runs, so its steps get no records.
    pub fn main_thread(&self) -> Thread<'_> {
        let recorded = walk(&self.world.scenario.steps).filter(|_| self.trace.is_none());
        Thread::new(self, None, recorded.count())
    }

    /// Runs `work` with no fault injected, if this is a control run that spares such a call.
    pub fn sparing<T>(&self, call: Call, work: impl FnOnce() -> T) -> T {
        let is_spared =
            Circumstance::of_fault_in(call).is_some_and(|it| self.world.without.contains(&it));
        let hooks = self.hooks.as_ref().filter(|_| is_spared);
        hooks.inspect(|hooks| hooks.spare(true));
        let result = work();
        hooks.inspect(|hooks| hooks.spare(false));
        result
    }

    /// Whether the calls that allocate and free are recorded. Only the worker's own are.
    #[inline]
    pub fn is_recording(&self) -> bool {
        (self.job.record_calls || self.world.scenario.expect.is_some())
            && !self.rerun.load(Relaxed)
            && self.board.process.is_none()
    }

    /// `status` also stands for steps that did not do as written, which weakens any check.
    pub fn not_checked(&self, check: Check, why: impl FnOnce() -> String) {
        if self.world.runs(check) || check == Check::Status {
            self.outbox.not_checked(check, why);
        }
    }

    /// Says that a check does not ask about `what`, since another thread could change the answer.
    pub fn leave_out(&self, check: Check, what: &'static str) {
        if self.world.runs(check) {
            self.outbox.leave_out(what);
        }
    }

    /// A GPU's place in sysfs.
    pub fn sysfs(&self, gpu: AgentId) -> Option<hsa_mem::sysfs::Gpu> {
        hsa_mem::sysfs::Gpu::find(self.hsa.pci_address(gpu).ok()?).ok()
    }
}

/// Does the job, and ends the process.
pub fn run(mut worker: Worker) -> ! {
    if let Some(assignment) = worker.assignment.take() {
        children::run_spawned(&worker, assignment);
    }
    let (done, outbox) = (work(&worker), worker.outbox);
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
    exit(&worker.board)
}

/// Exits through the runtime's exit handlers, which are under test too.
pub fn exit(board: &Board) -> ! {
    start_up::outside_steps(board, Call::Exit, || std::process::exit(0))
}

/// The job's scenario; none if it is only to describe the machine. Its `env` gains the tuning
/// variables of the user's environment, since the runtime reads those too.
pub fn scenario(job: &Job) -> Flow<Option<Scenario>> {
    let Some((source, combination)) = &job.work else {
        return Ok(None);
    };
    let mut scenario = source.scenario(*combination).map_err(cannot_test)?;
    scenario
        .env
        .extend(Tuning::ALL.iter().filter_map(|&tuning| {
            let text = std::env::var(tuning.word()).ok()?;
            // ROCr compares the text of most, so `01` is not 1.
            let value = text.parse().ok().map(TuningValue)?;
            (value.to_string() == text).then_some((tuning, value))
        }));
    Ok(Some(scenario))
}

/// A scenario's plan, and the world that it starts in.
pub fn fit<'s>(
    job: &Job,
    scenario: &'s Scenario,
    machine: &'s Machine,
) -> Flow<(Vec<Planned<'s>>, World<'s>)> {
    let plan = Planner::new(machine).plan(&scenario.steps)?;
    let demand = Demand::of(scenario, &plan, machine);
    demand.check(machine, &job.offered)?;
    let world = World::new(scenario, machine, demand, &job.offered, job.seed);
    Ok((plan, world.map_err(cannot_test)?))
}

fn work(
    Worker {
        job, board, outbox, ..
    }: &Worker,
) -> Flow {
    let scenario = scenario(job)?;
    let surroundings = Surroundings::open(job, job.time_limit)?;
    start_up::start_threads()?;
    if let Some(limits) = scenario.as_ref().and_then(|it| it.limits.as_ref()) {
        process::restrict(limits)?;
    }
    let hsa = start_up::load(job, board)?;
    let started = start_up::outside_steps(board, Call::Init, || hsa.init());
    started.map_err(|status| cannot_test(format!("hsa_init failed: {}", hsa.describe(status))))?;
    let mut survey = start_up::survey(hsa, board)?;
    start_up::measure_host(&mut survey.machine);
    survey.machine.release = job.release;
    outbox.send(&Event::Started(survey.machine.clone()));
    let scenario = &scenario.ok_or(Stop::RuntimeUnusable)?;

    let (plan, mut world) = fit(job, scenario, &survey.machine)?;
    world.next_identity = crate::stopwatch::now_ns().into();
    let session = Session::new(world, hsa, job, (board.clone(), outbox), surroundings)?;
    let thread = &mut session.main_thread();
    thread.judge_survey(&survey);
    thread.prepare()?;
    resources::start(thread);
    check(thread, |thread| pass(thread, &plan))?;
    outbox.send(&Event::Checked);
    shut_down(thread);
    Ok(())
}

/// Runs the steps by `pass`, and again for as long as a counter is in doubt.
pub fn check(thread: &mut Thread, mut pass: impl FnMut(&mut Thread) -> Flow) -> Flow {
    let session = thread.session;
    if let Some(explainer) = session.explainer.as_ref().filter(|it| it.seeks_holders()) {
        let done = explainer.find_holders(thread, pass);
        return done.map_err(cannot_test)?.and(Err(Stop::RuntimeUnusable));
    }
    let started = Instant::now();
    let done = pass(thread);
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
    resources::conclude(thread, took, session.deadline, pass)
}

/// Gives back what the checks hold, and stops the runtime.
pub fn shut_down(thread: &mut Thread) {
    let line = thread.session.board.process.map_or(0, |it| it.line);
    thread.enter(Position { line, iteration: 0 });
    if !thread
        .session
        .world
        .without
        .contains(&Circumstance::IpcServer)
    {
        thread.detach();
        let _ = thread.call(None, &Site::bare(Call::ShutDown), &[]);
    }
}

/// Runs the steps once.
fn pass(thread: &mut Thread, plan: &[Planned]) -> Flow {
    let Session {
        world,
        trace,
        board,
        ..
    } = thread.session;
    // Such a free harms only the IPC handles that exist at the time, and none outlives its pass.
    board.forget(Circumstance::AfterSharedFragment);
    let Some(trace) = trace else {
        return run::plan(world, thread, plan);
    };
    let steps = trace.steps().map_err(cannot_test)?;
    run::stream(world, thread, steps.map(|step| step.map_err(cannot_test)))
}

fn check_totals(thread: &Thread) {
    let tally = std::mem::take(&mut *lock(&thread.session.tally));
    let totals = thread.session.world.scenario.expect.iter();
    let totals = totals.filter(|_| thread.session.board.process.is_none());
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
