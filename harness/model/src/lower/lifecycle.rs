//! Steps that act on the runtime as a whole: restarts, references and injected faults.

use hsa_stress_scenario::op::{Inject, Reinit};
use hsa_stress_scenario::{Call, Need, Status};

use super::{abandon, free, locks};
use crate::action::{Action, Executor, Site};
use crate::allowance::{Cost, IPC_TRIAL_BYTES};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::object::Object;
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::{Flow, Stop};

/// Gives back every object, and the references that `init` steps have left.
pub fn tear_down(run: &mut Run<impl Executor>, groups: &mut Groups) {
    free::everything(run, groups);
    drop_references(run);
}

fn drop_references(run: &mut Run<impl Executor>) {
    let references = std::mem::take(&mut run.state().extra_references);
    for _ in 0..references {
        let _ = run.executor.call(None, &Site::bare(Call::ShutDown), &[]);
    }
}

pub fn reinit(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &Reinit,
) -> Flow {
    let (context, shut_down) = (&step.context, Site::bare(Call::ShutDown));
    let avoids = |it| run.world.without.contains(&it);
    let is_left_out = [Circumstance::Reinit, Circumstance::IpcServer].map(avoids) != [false; 2];
    let abandons = keys.keep == Some(true) && !avoids(Circumstance::KeptObjects) && !is_left_out;
    let unloads = keys.unload == Some(true) && !avoids(Circumstance::Unload);
    if abandons {
        run.note(Circumstance::KeptObjects);
        abandon::everything(run, groups);
    } else if keys.keep == Some(true) {
        free::every(run, groups, Object::ends_with_runtime);
        locks::unlock_all_pages(run, groups);
    } else {
        free::every(run, groups, |it| it.is_live() && !it.is_inherited_handle());
    }
    drop_references(run);
    if is_left_out {
        run.state().call_failed = true;
        return Ok(());
    }
    run.perform(Action::Detach);
    run.note(Circumstance::Reinit);
    run.world.end_epoch();

    if !run.attempt(context, shut_down, &[]) {
        return Err(Stop::RuntimeUnusable);
    }
    abandon::find_released(run, groups);
    let surplus = Context::teardown(context.line).expecting(&[Status::NOT_INITIALIZED]);
    run.attempt(&surplus, shut_down, &[]);
    if unloads {
        run.note(Circumstance::Unload);
        if !run.perform(Action::Reload) {
            return Err(Stop::CouldNotTest(
                "the runtime's library did not load again".into(),
            ));
        }
    }
    if !(start(run, context) && run.perform(Action::Attach)) {
        return Err(Stop::RuntimeUnusable);
    }
    if run.world.demand.has(Need::Ipc) {
        let trial = Cost::buffer(run.world.demand.gpus.first().copied(), IPC_TRIAL_BYTES);
        run.state().bound(Circumstance::IpcExport, trial);
    }
    if abandons {
        // What they still hold was that call's to release.
        run.site = Some(shut_down);
    }
    Ok(())
}

/// Starts the runtime. A start that was allowed to fail is tried again, with no fault, and must work.
fn start(run: &mut Run<impl Executor>, context: &Context) -> bool {
    let lacks_firmware = run.executor.lacks_debug_firmware();
    let init = Site::bare(Call::Init).under(Circumstance::NoDebugFirmware, lacks_firmware);
    if run.attempt(context, init, &[]) {
        return true;
    }
    let may_fail = run.executor.was_injected() || !context.must_succeed();
    may_fail
        && run.perform(Action::Recover)
        && run.attempt(&Context::teardown(context.line), init, &[])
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
    // The executor has armed and ended a fault at the start, before any step.
    if run.omits(Circumstance::InjectedFault)
        || keys.is_at_start()
        || run.perform(Action::Inject(keys))
    {
        return Ok(());
    }
    Err(run.invalid(format!("the device knows no fault `{}`", keys.spec())))
}
