//! Steps that act on the runtime as a whole: restarts, references and injected faults.

use hsa_stress_scenario::op::Inject;
use hsa_stress_scenario::{Call, Status};

use super::free;
use crate::action::{Action, Executor, Site};
use crate::groups::Groups;
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::Circumstance;
use crate::{Flow, Stop};

/// Gives back every object, and the references that `init` steps have left.
pub fn tear_down(run: &mut Run<impl Executor>, groups: &mut Groups) {
    free::everything(run, groups);
    let references = std::mem::take(&mut run.state().extra_references);
    for _ in 0..references {
        let _ = run.executor.call(None, &Site::bare(Call::ShutDown), &[]);
    }
}

pub fn reinit(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) -> Flow {
    let (context, shut_down) = (&step.context, Site::bare(Call::ShutDown));
    tear_down(run, groups);
    if run.omits(Circumstance::Reinit) {
        return Ok(());
    }
    run.perform(Action::Detach);
    run.note(Circumstance::Reinit);

    if !run.attempt(context, shut_down, &[]) {
        return Err(Stop::RuntimeUnusable);
    }
    let surplus = Context::teardown(context.line).expecting(&[Status::NOT_INITIALIZED]);
    run.attempt(&surplus, shut_down, &[]);
    let lacks_firmware = run.executor.lacks_debug_firmware();
    let init = Site::bare(Call::Init).under(Circumstance::NoDebugFirmware, lacks_firmware);
    let started = run.attempt(context, init, &[]) && run.perform(Action::Attach);
    started.then_some(()).ok_or(Stop::RuntimeUnusable)
}

pub fn init(run: &mut Run<impl Executor>, step: &Planned) {
    if run.attempt(&step.context, Site::bare(Call::Init), &[]) {
        run.state().extra_references += 1;
    }
}

/// The executor's own reference is never dropped here.
pub fn shut_down(run: &mut Run<impl Executor>, step: &Planned) {
    let mut state = run.state();
    if let Some(left) = state.extra_references.checked_sub(1) {
        state.extra_references = left;
        drop(state);
        run.attempt(&step.context, Site::bare(Call::ShutDown), &[]);
    }
}

pub fn inject(run: &mut Run<impl Executor>, keys: &Inject) -> Flow {
    // A control run may spare some calls, which then miss the error that their steps expect.
    run.state().call_failed |= run.world.without.iter().any(|it| it.is_injected());
    if run.omits(Circumstance::InjectedFault) || run.perform(Action::Inject(keys)) {
        return Ok(());
    }
    Err(run.invalid(format!("the device knows no fault `{}`", keys.spec())))
}
