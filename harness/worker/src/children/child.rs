//! The life of a process that a step has started.

use std::convert::Infallible;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_model::action::{Executor, Site};
use hsa_stress_model::attributes::same_shape;
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::Mismatch;
use hsa_stress_model::world::World;
use hsa_stress_model::{Flow, Stop, run};
use hsa_stress_protocol::results::{Cause, Finding};
use hsa_stress_protocol::{Event, Job};
use hsa_stress_scenario::op::{End, Processes};
use hsa_stress_scenario::text::fold;
use hsa_stress_scenario::{Call, Check, Scenario, Status, fault_at_start};
use rustix::process::{Signal, getpid, kill_process};

use super::Assignment;
use crate::board::Board;
use crate::executor::Thread;
use crate::explain::Explainer;
use crate::hooks::Hooks;
use crate::hsa::{Hsa, Survey};
use crate::outbox::Outbox;
use crate::process::{self, Worker};
use crate::session::{self, Session};
use crate::start_up::{self, Surroundings, cannot_test};
use crate::{fatal_signal, resources};

/// Starts a runtime of its own, runs the steps, and ends the process.
pub fn run_spawned(worker: &Worker, assignment: Assignment) -> ! {
    let Worker {
        job, board, outbox, ..
    } = worker;
    let done = (|| {
        let scenario = session::scenario(job)?.ok_or(Stop::RuntimeUnusable)?;
        let (plan, world) = fit(job, &scenario, &assignment)?;
        let (step, how) = own_step(&plan, &assignment)?;
        let surroundings = Surroundings::open(job, assignment.time_left)?;
        start_up::start_threads()?;
        let hsa = start_up::load(job, board)?;
        let hooks = surroundings.hooks.as_ref();
        let fault = Fault::arm(worker, step, hooks)?;
        let explainer = Explainer::new(job, board, hooks);
        let started = start(worker, step, hsa, fault.as_ref(), explainer);
        let survey = started.then(|| survey(worker, step, hsa)).flatten();
        let was_injected = fault.as_ref().is_some_and(|it| it.hooks.injected() > 0);
        let fault_line = fault.map(|it| it.line);

        let session = Session::new(world, hsa, job, (board.clone(), outbox), surroundings)?;
        let thread = &mut session.main_thread();
        thread.enter(assignment.inheritance.position);
        // A start during which a driver call failed may rightly have lost a GPU.
        survey
            .iter()
            .filter(|_| !was_injected)
            .for_each(|it| _ = thread.judge_survey(it));
        if !survey.is_some_and(|it| same_shape(&assignment.machine, &it.machine)) {
            let why = || {
                format!(
                    "{} did not get its GPUs, and ran no step",
                    assignment.inheritance.id
                )
            };
            session.not_checked(Check::Status, why);
            outbox.send(&Event::Returned(Ok(assignment.inheritance.clone())));
            die_if(how.end);
            process::exit_at_once();
        }
        prepare(thread, step, fault_line)?;
        resources::start(thread);
        take_part(thread, step, &assignment)?;
        die_if(how.end);
        session::shut_down(thread);
        session::exit(board)
    })();
    give_up(outbox, done)
}

/// Runs the steps on the copy of the runtime that a fork has left, and ends the process.
pub fn run_forked(parent: &Session, board: Board, socket: File, assignment: Assignment) -> ! {
    if process::tie_to_parent(assignment.parent_pid).is_err() {
        process::exit_at_once();
    }
    fatal_signal::record_this_process();
    let (job, outbox) = (parent.job, &*Box::leak(Box::new(Outbox::new(socket))));
    let done = (|| {
        let (plan, world) = fit(job, parent.world.scenario, &assignment)?;
        let (step, how) = own_step(&plan, &assignment)?;
        let surroundings = Surroundings::open(job, assignment.time_left)?;
        let session = Session::new(world, parent.hsa, job, (board, outbox), surroundings)?;
        take_part(&mut session.main_thread(), step, &assignment)?;
        die_if(how.end);
        // The exit handlers are its parent's, and would wait for threads that it does not have.
        process::exit_at_once()
    })();
    give_up(outbox, done)
}

fn fit<'s>(
    job: &Job,
    scenario: &'s Scenario,
    assignment: &'s Assignment,
) -> Flow<(Vec<Planned<'s>>, World<'s>)> {
    let (plan, world) = session::fit(job, scenario, &assignment.machine)?;
    let world = world.for_child(own_step(&plan, assignment)?.1, &assignment.inheritance);
    Ok((
        plan,
        if assignment.counts {
            world
        } else {
            world.without_counting()
        },
    ))
}

fn own_step<'p, 's>(
    plan: &'p [Planned<'s>],
    assignment: &Assignment,
) -> Flow<(&'p Planned<'s>, Processes)> {
    let mut own = None;
    for step in plan {
        step.visit(&mut |it| own = own.or((it.ordinal == assignment.step).then_some(it)));
    }
    let own = own.and_then(|step| Some((step, step.step.op.processes()?)));
    own.ok_or_else(|| cannot_test("a bug in hsa-stress: a process cannot find its step"))
}

/// A fault that is armed while the runtime starts.
struct Fault<'h> {
    hooks: &'h Hooks,
    line: u32,
}

impl<'h> Fault<'h> {
    fn arm(worker: &Worker, step: &Planned, hooks: Option<&'h Hooks>) -> Flow<Option<Self>> {
        let is_avoided = [Circumstance::InjectedFault, Circumstance::FailedStart]
            .iter()
            .any(|it| worker.job.without.contains(it));
        let fault = fault_at_start(step.step.op.body()).filter(|_| !is_avoided);
        let Some(((keys, line), hooks)) = fault.zip(hooks) else {
            return Ok(None);
        };
        match &*fold(&keys.call) {
            "create-event" => {
                worker.board.record(Circumstance::RefusedEvent);
                if keys.nth.unwrap_or(1) == 1 {
                    worker.board.record(Circumstance::RefusedFirstEvent);
                }
            }
            "alloc-memory-of-gpu" | "map-memory-to-gpu" => {
                worker.board.record(Circumstance::RefusedMemory)
            }
            _ => {}
        }
        match hooks.inject(&keys.spec()) {
            true => Ok(Some(Self { hooks, line })),
            false => Err(Stop::Invalid(format!(
                "line {line}: the device knows no fault `{}`",
                keys.spec()
            ))),
        }
    }
}

/// Starts the runtime, and returns whether it has. A start that a fault has failed is tried again.
fn start(
    worker: &Worker,
    step: &Planned,
    hsa: &Hsa,
    fault: Option<&Fault>,
    explainer: Option<Explainer>,
) -> bool {
    let (board, context) = (&worker.board, &step.context);
    // A thread of the runtime's own may die of the fault before the call returns.
    let site = Site::bare(Call::Init).under(Circumstance::FailedStart, fault.is_some());
    let call = || start_up::outside_steps(board, site, || hsa.init());
    let init = || match explainer.as_ref().filter(|it| !it.seeks_holders()) {
        Some(explainer) => {
            let (started, cause) = explainer.beneath(site, context.line, call);
            (started, Some(cause))
        }
        None => (call(), None),
    };
    let (mut started, mut cause) =
        fault.map_or_else(init, |it| it.hooks.within(context.index + 1, it.line, init));
    if let Some(Fault { hooks, .. }) = fault.filter(|it| it.hooks.injected() > 0) {
        board.record(Circumstance::InjectedFault);
        board.record(Circumstance::FailedStart);
        if started.is_err() {
            hooks.disarm();
            if resources::lacks_debug_firmware() {
                board.record(Circumstance::NoDebugFirmware);
            }
            (started, cause) = init();
        }
    }
    match started {
        Ok(()) => true,
        Err(status) if context.expect.is_some_and(|it| it.contains(&status)) => false,
        Err(status) => {
            report(worker, step, Call::Init, status, cause);
            false
        }
    }
}

/// Describes the machine. The worker has done so already, so a failure here is a finding.
fn survey(worker: &Worker, step: &Planned, hsa: &mut Hsa) -> Option<Survey> {
    let site = Site::bare(Call::IterateAgents);
    let survey = start_up::outside_steps(&worker.board, site, || hsa.survey_again());
    let survey = survey
        .map_err(|status| report(worker, step, Call::PoolInfo, status, None))
        .ok()?;
    hsa.adopt(&survey);
    Some(survey)
}

/// Sends the finding that a call failed before there was a session.
fn report(worker: &Worker, step: &Planned, call: Call, status: Status, cause: Option<Cause>) {
    let signature = Site::bare(call).signature(Check::Status, Mismatch::Returned(status));
    let [expected, actual] = [Status::SUCCESS, status].map(|it| it.to_string());
    worker.outbox.send(&Event::Finding(Finding {
        line: step.context.line,
        process: worker.board.process,
        cause,
        circumstances: worker.board.circumstances(),
        ..Finding::new(signature, call.with_arguments([0; 2]), expected, actual)
    }));
}

/// Makes what the checks need. A fault at the start counts the driver calls for that too, so that it
/// can fail the making of a queue.
fn prepare(thread: &mut Thread, step: &Planned, fault_line: Option<u32>) -> Flow {
    if let Some((hooks, line)) = thread.session.hooks.as_ref().zip(fault_line) {
        // Whatever stops this shows again below.
        let _ = hooks.within(step.context.index + 1, line, || thread.prepare());
        hooks.disarm();
        thread.close_channel();
    }
    thread.prepare()
}

/// Waits for the other processes, runs the steps, and tells the parent how that leaves things.
fn take_part(thread: &mut Thread, step: &Planned, assignment: &Assignment) -> Flow {
    let Session {
        world,
        outbox,
        rerun,
        ..
    } = thread.session;
    rerun.store(assignment.is_rerun, Relaxed);
    outbox.await_start();
    let mut inheritance = assignment.inheritance.clone();
    let done = session::check(thread, |thread| {
        run::child(world, thread, step, &mut inheritance)
    });
    if done == Err(Stop::Faulted) {
        // Only this process has lost its queues.
        outbox.send(&Event::Returned(Ok(inheritance)));
        die_if(step.step.op.processes().map_or(End::Exit, |it| it.end));
        process::exit_at_once();
    }
    done.map(|()| outbox.send(&Event::Returned(Ok(inheritance))))
}

/// Ends the process here, if it is one that is to be killed.
fn die_if(end: End) {
    if end == End::Kill {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}

fn give_up(outbox: &Outbox, done: Flow<Infallible>) -> ! {
    let Err(stop) = done;
    outbox.send(&Event::Returned(Err(stop)));
    process::exit_at_once()
}
