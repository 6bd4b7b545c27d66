//! Operations on content: `write`, `verify`, `fill`, `copy` and `fault`.
//!
//! A fill or a copy is checked at once, and the destination then gets its own pattern back.

use std::ops::Range;
use std::sync::Arc;

use hsa_stress_scenario::op::{CopyKeys, Fill, How, Touch};
use hsa_stress_scenario::{Call, Check};

use super::sizes::bytes_of;
use crate::action::Value::{Address, Agent, Bytes, Number, Signal, Staging};
use crate::action::{Action, Executor, NULL, Probe, Site, Surface, ZERO};
use crate::checks::content::{self, Purpose, is_contended, surface};
use crate::groups::Groups;
use crate::machine::AgentId;
use crate::object::Object;
use crate::pattern::{Cover, Pattern, WINDOW_BYTES};
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};
use crate::{Flow, Stop};

const CONTENDED: &str = "another thread may be using the memory through an alias";

/// How a step reaches an object. None if the model has lost track, or an earlier call failed.
fn reach(
    run: &mut Run<impl Executor>,
    object: &Object,
    by: Option<AgentId>,
    purpose: Purpose,
) -> Flow<Option<Surface>> {
    let surface = surface(run, object, by, purpose);
    if surface.is_some() {
        return Ok(surface);
    } else if object.is_doubtful() || !run.state().all_succeeded() {
        run.left_out(
            Check::Content,
            "an earlier call went wrong and the memory may be out of reach",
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

/// What a call that overwrites the first `site.bytes` of an object must leave there.
struct Overwrite {
    site: Site,
    /// The parts that are checked.
    parts: Vec<Range<u64>>,
    pattern: Pattern,
    flaw: Flaw,
}

impl Overwrite {
    /// Has `change` make the call. If that worked, checks the parts, and that the bytes after the
    /// call's are untouched.
    fn check<'r, E: Executor>(
        self,
        run: &mut Run<'r, E>,
        object: &Object,
        change: impl FnOnce(&mut Run<'r, E>) -> bool,
    ) {
        let (stamp, size, len) = (object.stamp(), object.extent().bytes, self.site.bytes);
        let writer = surface(run, object, None, Purpose::Write);
        let reader = surface(run, object, None, Purpose::Read);
        let guard = len.min(size)..len.saturating_add(WINDOW_BYTES).min(size);
        let checked = run.world.runs(Check::Content);
        if let Some(writer) = writer.filter(|_| checked) {
            // Nothing left over from an earlier step may pass for the result.
            content::write(
                run,
                writer,
                self.parts.iter().chain([&guard]).cloned(),
                stamp.pattern(),
            );
            run.perform(Action::Flush);
        }
        if change(run)
            && let Some(reader) = reader.filter(|_| checked)
        {
            let parts = self
                .parts
                .into_iter()
                .map(|part| (part, self.pattern, self.flaw));
            let all = parts.chain([(guard, stamp.pattern(), Flaw::Overrun)]);
            for (part, pattern, flaw) in all.filter(|(part, ..)| !part.is_empty()) {
                run.executor
                    .probe(self.site, Probe::Contents(reader, part, pattern, flaw));
            }
            run.perform(Action::Flush);
        }
        if let Some(writer) = writer {
            content::write(run, writer, stamp.windows(len), stamp.pattern());
            run.perform(Action::Flush);
        }
    }
}

pub fn fill(run: &mut Run<impl Executor>, groups: &Groups, step: &Planned, keys: &Fill) -> Flow {
    for object in groups.live(step.operands[0]) {
        let extent = object.extent();
        let size = keys.size.map(|size| bytes_of(run, size, object.memory()));
        let len = size.unwrap_or(extent.bytes) / 4 * 4;
        if is_contended(run, object) {
            run.left_out(Check::Content, CONTENDED);
            continue;
        } else if reach(run, object, None, Purpose::Write)?.is_none() {
            continue;
        }
        let site = Site::on(Call::Fill, object.memory_kind(), extent.resized(len));
        let values = [
            Address(extent.address),
            Number(keys.value.into()),
            Number(len / 4),
        ];
        let overwrite = Overwrite {
            site,
            parts: Cover::Sampled.windows(len.min(extent.bytes)).collect(),
            pattern: Pattern::Repeating(keys.value),
            flaw: Flaw::WrongFill,
        };
        let overrun = (len > extent.bytes).then_some("the fill would end past the block");
        let context = step.context.breaking(overrun);
        overwrite.check(run, object, |run| run.attempt(&context, site, &values));
    }
    Ok(())
}

pub fn copy(
    run: &mut Run<impl Executor>,
    groups: &Groups,
    step: &Planned,
    keys: &CopyKeys,
) -> Flow {
    let [sources, destinations] = step.operands.map(|operand| groups.live(operand));
    for (to, from) in destinations.zip(sources.cycle()) {
        let backings = from.backing().zip(to.backing());
        let same = std::ptr::eq(to, from) || backings.is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        if same {
            run.left_out(Check::Content, "both ends of its copy are the same memory");
        } else if is_contended(run, to) {
            run.left_out(Check::Content, CONTENDED);
        } else {
            copy_one(run, step, keys, [to, from])?;
        }
    }
    Ok(())
}

fn copy_one(
    run: &mut Run<impl Executor>,
    step: &Planned,
    keys: &CopyKeys,
    [to, from]: [&Object; 2],
) -> Flow {
    let fits = to.extent().bytes.min(from.extent().bytes);
    let len = keys
        .size
        .map_or(fits, |size| bytes_of(run, size, to.memory()));
    if len > fits {
        return Err(run.invalid(format!("copying {len} bytes overruns an object of {fits}")));
    }
    let sync = keys.how == Some(How::Sync);
    let Some([(target, target_agent), (source, source_agent)]) = ends(run, to, from, sync)? else {
        return Ok(());
    };
    let stamp = from.stamp();
    let mut parts = Vec::from_iter(stamp.windows(len));
    // The end of a partial copy may fall between the source's samples.
    let tail = len.saturating_sub(WINDOW_BYTES)..len;
    let writer = surface(run, from, None, Purpose::Write);
    if let Some(writer) = writer.filter(|_| run.is_alone() && !parts.is_empty())
        && content::write(run, writer, [tail.clone()], stamp.pattern())
    {
        parts.push(tail);
        run.perform(Action::Flush);
    }
    let call = if sync { Call::Copy } else { Call::AsyncCopy };
    let site = Site::new(call, to.memory_kind(), [target, len], len);
    let overwrite = Overwrite {
        site,
        parts,
        pattern: stamp.pattern(),
        flaw: Flaw::WrongCopy,
    };
    let (target, source, size) = (Address(target), Address(source), Bytes(len));
    overwrite.check(run, to, |run| {
        if sync {
            return run.attempt(&step.context, site, &[target, source, size]);
        }
        let (by, of) = (Agent(target_agent), Agent(source_agent));
        run.perform(Action::ResetSignal)
            && run.attempt(&step.context, site, &[target, by, source, of, size, ZERO, NULL, Signal])
            // A copy of nothing never touches its signal.
            && len > 0
            && run.executor.probe(site, Probe::Completion)
    });
    Ok(())
}

/// The address and the agent of each end of a copy. Every agent that takes part must reach both.
fn ends(
    run: &mut Run<impl Executor>,
    to: &Object,
    from: &Object,
    sync: bool,
) -> Flow<Option<[(u64, AgentId); 2]>> {
    let cpu = run.world.host.agent;
    // `hsa_memory_copy` takes a mapping for host memory, and pins ordinary pages itself.
    let by = |object: &Object| (sync && object.memory_kind() == MemoryKind::Vmem).then_some(cpu);
    let is_pinned = |object: &Object| sync && object.memory_kind() == MemoryKind::System;
    let target = reach(run, to, by(to), Purpose::Write)?;
    let Some((target, source)) = target.zip(reach(run, from, by(from), Purpose::Read)?) else {
        return Ok(None);
    };
    let mut ends = [target, source].map(|end| (end.extent.address, end.gpu.unwrap_or(cpu)));
    let sides = [(to, Purpose::Write), (from, Purpose::Read)];
    for gpu in [target.gpu, source.gpu].into_iter().flatten() {
        for (end, (object, purpose)) in ends.iter_mut().zip(sides) {
            if !is_pinned(object) {
                let Some(reached) = reach(run, object, Some(gpu), purpose)? else {
                    return Ok(None);
                };
                end.0 = reached.extent.address;
            }
        }
    }
    Ok(Some(ends))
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
