//! What each operation does, as calls and probes.
//!
//! A step passes over objects that were never made, so that one failed call neither ends a scenario
//! nor hides what comes after it.

mod abandon;
mod alloc;
mod blocks;
mod calls;
mod control;
mod copy;
mod exhaust;
mod free;
mod grants;
mod ipc;
mod lifecycle;
mod locks;
mod mapping;
mod misuse;
mod overwrite;
mod process;
mod reserve;
mod sharing;
mod sizes;
mod svm;
mod transfer;
mod wrong_object;

use hsa_stress_scenario::op::Parallel;
use hsa_stress_scenario::{Call, Op};

pub use self::control::stream;
pub use self::lifecycle::tear_down;
pub use self::process::child;
use crate::Flow;
use crate::action::{Action, Executor};
use crate::checks::{content, harm, query};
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
    let may_be_wrong = step.context.expect.is_some() || run.world.scenario.allows_undefined();
    let is_wrong = may_be_wrong && wrong_object::is_meant(run, groups, step);
    match &step.step.op {
        _ if is_wrong => wrong_object::call(run, groups, step),
        Op::Repeat(keys) => return control::repeat(run, groups, step, keys),
        Op::Each(_) => return steps(run, groups, &step.body),
        Op::Random(keys) => return control::random(run, step, keys),
        Op::Parallel(Parallel {
            threads: Some(threads),
            ..
        }) => control::parallel(run, groups, step, *threads)?,
        op @ (Op::Parallel(_) | Op::Process(_)) => op
            .processes()
            .map_or(Ok(()), |how| process::start(run, groups, step, how))?,
        Op::Alloc(keys) | Op::Create(keys) => alloc::all(run, groups, step, keys)?,
        Op::Free(keys) => free::blocks(run, groups, step, keys),
        Op::Release(keys) => free::all(run, groups, step, keys.order, None),
        Op::Unreserve(keys) | Op::Unmap(keys) => {
            free::all(run, groups, step, keys.order, keys.size)
        }
        Op::Close(_) => free::all(run, groups, step, None, None),
        Op::Write(keys) => transfer::write(run, groups, step, keys)?,
        Op::Verify(keys) => transfer::verify(run, groups, step, keys)?,
        Op::Fill(keys) => transfer::fill(run, groups, step, keys)?,
        Op::Copy(keys) => copy::copy(run, groups, step, keys)?,
        Op::Fault(_) => transfer::fault(run, groups, step)?,
        Op::Lock(_) => locks::lock_all(run, groups, step)?,
        Op::Unlock(_) => each_block(run, groups, step, |run, step, it| {
            locks::unlock(run, &step.context, it)
        }),
        Op::SvmSet(keys) => each_block(run, groups, step, |run, step, it| {
            svm::set(run, step, keys, it)
        }),
        Op::Prefetch(_) => each_block(run, groups, step, svm::prefetch),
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
        Op::IpcCreate(_) => ipc::create(run, groups, step),
        Op::IpcAttach(keys) => ipc::attach(run, groups, step, keys),
        Op::Misuse(keys) => misuse::misuse(run, step, keys.case)?,
        Op::Reinit(keys) => lifecycle::reinit(run, groups, step, keys)?,
        Op::Init(_) => lifecycle::init(run, step),
        Op::ShutDown(_) => lifecycle::shut_down(run, step),
        Op::Inject(keys) => lifecycle::inject(run, keys)?,
        Op::Recover(_) => _ = run.perform(Action::Recover),
        Op::Settle(_) => {}
    }
    if let Some(site) = run.site.filter(|_| step.context.expects_any && !is_wrong) {
        harm::to_others(run, groups, site);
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
