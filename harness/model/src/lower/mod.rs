//! What each operation does, as calls and probes.
//!
//! A step passes over objects that were never made, so that one failed call neither ends a scenario
//! nor hides what comes after it.

mod alloc;
mod blocks;
mod control;
mod exhaust;
mod free;
mod grants;
mod lifecycle;
mod locks;
mod mapping;
mod misuse;
mod reserve;
mod sharing;
mod sizes;
mod transfer;

use hsa_stress_scenario::{Call, Op};

pub use self::control::stream;
pub use self::lifecycle::tear_down;
use crate::Flow;
use crate::action::{Action, Executor};
use crate::checks::{content, query};
use crate::groups::Groups;
use crate::object::{Block, Object};
use crate::plan::Planned;
use crate::run::Run;

/// Runs steps in order.
#[inline]
pub fn steps(run: &mut Run<impl Executor>, groups: &mut Groups, steps: &[Planned]) -> Flow {
    let flow = steps.iter().try_for_each(|each| step(run, groups, each));
    // A step that stops part-way may have queued reads that are yet to be compared.
    flow.inspect_err(|_| _ = run.perform(Action::Flush))
}

/// Runs one step with its checks.
fn step(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) -> Flow {
    run.enter(step.context.line);
    if step.indexed {
        check_indices(run, groups, step)?;
    }
    match &step.step.op {
        Op::Repeat(keys) => return control::repeat(run, groups, step, keys),
        Op::Each(_) => return steps(run, groups, &step.body),
        Op::Random(keys) => return control::random(run, step, keys),
        Op::Parallel(keys) => control::parallel(run, groups, step, keys.threads)?,
        Op::Alloc(keys) | Op::Create(keys) => alloc::all(run, groups, step, keys)?,
        Op::Free(keys) | Op::Release(keys) => free::all(run, groups, step, keys.order, None),
        Op::Unreserve(keys) | Op::Unmap(keys) => {
            free::all(run, groups, step, keys.order, keys.size)
        }
        Op::Close(_) => free::all(run, groups, step, None, None),
        Op::Write(keys) => transfer::write(run, groups, step, keys)?,
        Op::Verify(keys) => transfer::verify(run, groups, step, keys)?,
        Op::Fill(keys) => transfer::fill(run, groups, step, keys)?,
        Op::Copy(keys) => transfer::copy(run, groups, step, keys)?,
        Op::Fault(_) => transfer::fault(run, groups, step)?,
        Op::Lock(_) => locks::lock_all(run, groups, step)?,
        Op::Unlock(_) => each_block(run, groups, step, |run, step, it| {
            locks::unlock(run, &step.context, it)
        }),
        Op::SvmSet(keys) => each_block(run, groups, step, |run, step, it| {
            locks::svm_set(run, step, keys, it)
        }),
        Op::Prefetch(_) => each_block(run, groups, step, locks::prefetch),
        Op::AllowAccess(_) => each_block(run, groups, step, blocks::allow_access),
        Op::SetUserdata(_) => each_block(run, groups, step, blocks::set_userdata),
        Op::Watch(_) | Op::Unwatch(_) => each_block(run, groups, step, blocks::set_callback),
        Op::Register(_) => blocks::hint(run, groups, step, Call::Register),
        Op::Deregister(_) => blocks::hint(run, groups, step, Call::Deregister),
        Op::Assign(_) => blocks::hint(run, groups, step, Call::AssignAgent),
        Op::Query(keys) if keys.name.is_none() => blocks::query_machine(run, step),
        Op::Query(_) => blocks::query_objects(run, groups, step),
        Op::Reserve(keys) => reserve::reserve(run, groups, step, keys)?,
        Op::Map(keys) => mapping::map(run, groups, step, keys),
        Op::SetAccess(keys) => grants::set_access(run, groups, step, keys),
        Op::Retain(_) => sharing::derive(run, groups, step, sharing::retain),
        Op::Import(_) => sharing::derive(run, groups, step, sharing::import),
        Op::Export(keys) => sharing::export(run, groups, step, keys),
        Op::IpcAttach(_) => sharing::ipc_attach(run, groups, step),
        Op::Misuse(keys) => misuse::misuse(run, step, keys.case)?,
        Op::Reinit(_) => lifecycle::reinit(run, groups, step)?,
        Op::Init(_) => lifecycle::init(run, step),
        Op::ShutDown(_) => lifecycle::shut_down(run, step),
        Op::Inject(keys) => lifecycle::inject(run, keys)?,
        Op::Recover(_) => _ = run.perform(Action::Recover),
        Op::Settle(_) => {}
    }
    run.perform(Action::Flush);
    run.mistake.take().map_or(Ok(()), Err)?;
    run.checkpoint(
        &step.context,
        step.releases,
        matches!(step.step.op, Op::Settle(_)),
    );
    Ok(())
}

/// Refuses an index past the end of a group whose size only shows now. After a failed call, or
/// threads, a group may be short through no fault of the scenario's.
fn check_indices(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned) -> Flow {
    for (which, used) in step.operands.iter().enumerate() {
        let len = groups.0[used.group].members.len() as u64;
        if (1..used.part.least_len()).contains(&len)
            && run.world.demand.threads == 0
            && run.state().all_succeeded()
            && let Some(operand) = step.step.op.row().operands[which]
        {
            let used = operand.objects;
            return Err(run.invalid(format!("`{used}` is past the end of a group of {len}")));
        }
    }
    Ok(())
}

/// Does something to each live block of a step, and checks the block afterwards.
fn each_block<'r, E: Executor>(
    run: &mut Run<'r, E>,
    groups: &mut Groups,
    step: &Planned,
    action: impl Fn(&mut Run<'r, E>, &Planned, &mut Block),
) {
    for object in groups.live_mut(step.operands[0]) {
        if let Object::Block(block) = object {
            action(run, step, block);
            query::block(run, block);
            content::verify_from_everywhere(run, object, &step.agents);
            run.perform(Action::Flush);
        }
    }
}
