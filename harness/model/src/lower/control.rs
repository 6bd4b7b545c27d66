//! Steps that hold other steps: `repeat`, `parallel` and `random`.

use std::collections::BTreeMap;
use std::slice;

use hsa_stress_scenario::op::{Random, Repeat};
use hsa_stress_scenario::{Kind, Role, Step, Workload};

use super::free;
use crate::action::Executor;
use crate::allowance::Allowance;
use crate::checks::gone;
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::plan::{Context, Planned, Planner};
use crate::run::Run;
use crate::{Flow, Stop};

/// Whether a loop that has done `rounds` rounds ends early.
#[inline]
fn is_over(run: &Run<impl Executor>, timer: Option<u64>, rounds: u64) -> bool {
    run.world.is_stopping() || timer.is_some_and(|timer| run.executor.has_expired(timer, rounds))
}

pub fn repeat(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &Repeat,
) -> Flow {
    let timer = keys.time.map(|time| run.executor.start_timer(time.0));
    let outer = run.position.iteration;
    for iteration in 0..keys.times.unwrap_or(u64::MAX) {
        run.position.iteration = iteration;
        super::steps(run, groups, &step.body)?;
        if is_over(run, timer, iteration + 1) {
            break;
        }
    }
    run.position.iteration = outer;
    Ok(())
}

pub fn random(run: &mut Run<impl Executor>, step: &Planned, keys: &Random) -> Flow {
    let number = run.thread.map_or(0, |thread| u64::from(thread) + 1) << 48 | run.spawned;
    run.spawned += 1;
    let mut workload = Workload::new(keys, run.world.seed, number);
    let timer = keys.time.map(|time| run.executor.start_timer(time.0));
    stream(run, step.context, |run| {
        if is_over(run, timer, run.position.iteration) {
            workload.wind_down();
        }
        workload.next().map(Ok)
    })
}

/// Runs steps as they come, with names of their own, and gives back what they leave.
pub fn stream<'r, E: Executor>(
    run: &mut Run<'r, E>,
    context: Context,
    mut next: impl FnMut(&Run<'r, E>) -> Option<Flow<Step>>,
) -> Flow {
    let (mut planner, mut groups) = (Planner::new(run.world.machine), Groups::default());
    let outer = std::mem::take(&mut run.position.iteration);
    let mut done = Ok(());
    while let Some(step) = next(run).filter(|_| done.is_ok()) {
        done = step.and_then(|step| {
            let planned = planner.step(&step, context)?;
            groups.admit(&planned);
            super::step(run, &mut groups, &planned)
        });
        run.position.iteration += 1;
    }
    if done != Err(Stop::RuntimeUnusable) {
        free::everything(run, &mut groups);
    }
    run.position.iteration = outer;
    done
}

pub fn parallel<E: Executor>(
    run: &mut Run<E>,
    groups: &mut Groups,
    step: &Planned,
    threads: u32,
) -> Flow {
    // The groups that threads change, each with the thread that takes all of it, if one does.
    let mut takers = BTreeMap::new();
    for outer in &step.body {
        outer.visit(&mut |inner| {
            // Attaching changes a block, of which it makes a handle, and not a handle.
            let is_ipc = |id: usize| groups.0[id].kind() == Some(Kind::IpcHandle);
            let changes = |&(id, role): &(_, Role)| {
                role == Role::Destroys || (role.is_exclusive() && !is_ipc(id))
            };
            let changed = inner.used_groups().filter(changes).map(|(id, _)| id);
            takers.extend(
                changed
                    .chain(inner.made_group())
                    .map(|id| (id, outer.step.thread)),
            );
        });
    }
    let divided = &Vec::from_iter(takers.keys().copied());

    if threads > 1 {
        run.note(Circumstance::Threads);
    }
    let shares = groups.partition(takers, threads as usize);
    let (world, shared, position, spawned) = (run.world, &*groups, run.position, run.spawned);
    run.spawned += u64::from(threads);
    let job = |(thread, share)| {
        move |executor: &mut E| {
            let mut run = Run::new(world, executor, Some(thread));
            let number = spawned + 1 + u64::from(thread);
            run.rng.set_stream(!number);
            (run.position, run.spawned) = (position, number << 24);
            run.set_alone(threads == 1);
            let mut own = shared.for_thread(share);
            let body = step
                .body
                .iter()
                .filter(|it| it.step.thread.is_none_or(|own| own == thread));
            let mut body = body.take(if world.is_stopping() { 0 } else { usize::MAX });
            let done =
                body.try_for_each(|it| super::steps(&mut run, &mut own, slice::from_ref(it)));
            let done = done.inspect_err(|_| world.stop());
            done.map(|()| (own.leftovers(divided), run.postponed))
        }
    };
    run.set_alone(false);
    let ended = run.executor.parallel((0..).zip(shares).map(job).collect());
    run.set_alone(true);
    let (leftovers, postponed): (Vec<_>, Vec<_>) = ended?.into_iter().collect::<Flow<_>>()?;
    groups.merge(leftovers.into_iter().flatten().collect());
    run.account(Allowance::forget_history);
    run.enter(step.context.line);
    gone::check_postponed(run, postponed);
    Ok(())
}
