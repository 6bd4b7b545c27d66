//! Operations on content: `write`, `verify`, `fill` and `fault`.

use std::ops::Range;

use hsa_stress_scenario::op::{Fill, Touch};
use hsa_stress_scenario::{Call, Check};

use super::calls;
use super::overwrite::Overwrite;
use super::sizes::part_of;
use crate::action::Value::{Address, Agent, Bytes, Signal, Staging};
use crate::action::{Action, Executor, NULL, Probe, Site, Surface, ZERO};
use crate::checks::content::{self, CONTENDED, Purpose, is_contended, surface, surface_for};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::machine::AgentId;
use crate::object::Object;
use crate::pattern::{Cover, Pattern};
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::Flaw;
use crate::{Flow, Stop};

/// How a step reaches an object. None if the model has lost track, or an earlier call failed.
fn reach(
    run: &mut Run<impl Executor>,
    object: &Object,
    by: Option<AgentId>,
    purpose: Purpose,
) -> Flow<Option<Surface>> {
    reach_part(run, object, &(0..object.extent().bytes), by, purpose)
}

/// The same for part of it.
pub fn reach_part(
    run: &mut Run<impl Executor>,
    object: &Object,
    part: &Range<u64>,
    by: Option<AgentId>,
    purpose: Purpose,
) -> Flow<Option<Surface>> {
    let surface = surface_for(run, object, part, by, purpose);
    if surface.is_some() {
        return Ok(surface);
    } else if object.is_doubtful() || !run.state().all_succeeded() {
        run.left_out(
            Check::Content,
            "the memory may be out of reach, as after a call that went wrong",
        );
        return Ok(None);
    }
    let who = match by {
        Some(by) => format!("{} has no", run.world.machine.agents[by].label),
        None => "no agent has".to_owned(),
    };
    let how = match object {
        Object::Mapping(_) => "`set-access`",
        _ => "`allow-access` or `lock`",
    };
    let what = format!("{purpose:?}").to_lowercase();
    Err(run.invalid(format!(
        "{who} access to {what} this memory; grant it first with {how}"
    )))
}

pub fn write(
    run: &mut Run<impl Executor>,
    groups: &mut Groups,
    step: &Planned,
    keys: &Touch,
) -> Flow {
    let cover = match keys.whole {
        Some(true) => Cover::Whole,
        _ => Cover::Sampled,
    };
    for object in groups.live_mut(step.operands[0]) {
        match reach(run, object, step.agents.first().copied(), Purpose::Write)? {
            Some(_) if is_contended(run, object) => run.left_out(Check::Content, CONTENDED),
            Some(surface) => content::stamp(run, object, surface, cover),
            None => {}
        }
    }
    Ok(())
}

pub fn verify(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned, keys: &Touch) -> Flow {
    let (by, line) = (step.agents.first().copied(), step.context.line);
    for object in groups.live(step.operands[0]) {
        let reached = reach(run, object, by, Purpose::Read)?.is_some();
        let stamp = object.stamp();
        let partial = keys.whole == Some(true) && stamp.bytes() < object.extent().bytes;
        if reached && (stamp.cover == Cover::Nothing || partial) {
            let why = || format!("line {line} verifies memory that was not all written");
            run.not_checked(Check::Content, why);
        }
        content::verify(run, object, by);
    }
    Ok(())
}

pub fn fill(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned, keys: &Fill) -> Flow {
    for object in groups.live(step.operands[0]) {
        let extent = object.extent();
        let mut part = part_of(run, step.window, extent.bytes, object.memory());
        part.end -= (part.end - part.start) % 4;
        if is_contended(run, object) {
            run.left_out(Check::Content, CONTENDED);
            continue;
        } else if part.start > extent.bytes || (part.start == extent.bytes && !part.is_empty()) {
            // Another block may start there.
            return Err(run.invalid("`offset` must lie within the object"));
        } else if reach(run, object, None, Purpose::Write)?.is_none() {
            continue;
        }
        let (call, values) = calls::fill(extent.part(&part), keys.value);
        let bars_owner = object.bars_owner(run.world.machine);
        let bars_cpu = matches!(object, Object::Mapping(_))
            && surface(run, object, Some(run.world.host.agent), Purpose::Write).is_none();
        let site = Site::on(call, object.memory_kind(), extent.part(&part))
            .under(Circumstance::CpuCannotWrite, bars_cpu)
            .under(Circumstance::OwnerWithoutAccess, bars_owner);
        let broken_rule = match part.end > extent.bytes {
            true => Some("the fill would end past the block"),
            false => (part.start % 4 != 0).then_some("a fill must start at a multiple of 4"),
        };
        part.end = part.end.min(extent.bytes);
        let samples = Cover::Sampled.windows(part.end - part.start);
        let overwrite = Overwrite {
            site,
            object,
            samples: samples
                .map(|it| part.start + it.start..part.start + it.end)
                .collect(),
            source_start: part.start,
            pattern: Pattern::Repeating(keys.value.rotate_left(part.start as u32 % 4 * 8)),
            flaw: Flaw::WrongFill,
            part,
        };
        overwrite.prepare(run);
        let is_filled = run.attempt(&step.context.breaking(broken_rule), site, &values);
        overwrite.finish(run, is_filled);
    }
    Ok(())
}

pub fn fault(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned) -> Flow {
    let (gpu, cpu) = (step.agents[0], run.world.host.agent);
    let Some(target) = groups.live(step.operands[0]).find(|it| !it.is_doubtful()) else {
        run.left_out(
            Check::Access,
            "an earlier call went wrong and no GPU is sure to fault",
        );
        return Ok(());
    };
    let may_write = surface(run, target, Some(gpu), Purpose::Write).is_some();
    if may_write || !run.world.machine.agents[gpu].is_gpu() {
        return Err(run.invalid("`fault` needs a GPU that may not write this memory"));
    } else if run.executor.gpus_reach_any_page() {
        let why = "needs XNACK off: with it, a GPU is given any page that it touches";
        return Err(Stop::Skipped(why.into()));
    } else if !run.perform(Action::ResetSignal) {
        return Ok(());
    } else if !run.perform(Action::CatchFaults) {
        let why = "`fault` needs a staging buffer and a handler for faults, and one was refused";
        return Err(Stop::CouldNotTest(why.into()));
    }
    let address = target.extent().address;
    let site = Site::new(Call::AsyncCopy, target.memory_kind(), [address, 1], 1);
    let values = [
        Address(address),
        Agent(gpu),
        Staging,
        Agent(cpu),
        Bytes(1),
        ZERO,
        NULL,
        Signal,
    ];
    if run.attempt(&step.context, site, &values) {
        run.executor.probe(site, Probe::Fault(address));
    }
    Err(Stop::Faulted)
}
