//! Gives memory a pattern, and checks that it is still there.

use std::ops::Range;

use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{AgentKind, Call, Check, Via};

use crate::action::{Action, Executor, Probe, Surface};
use crate::circumstance::Circumstance;
use crate::machine::{AgentId, Machine};
use crate::object::{Block, Extent, Lock, Object};
use crate::pattern::{Cover, Pattern, Stamp, WINDOW_BYTES};
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};

/// What an agent wants to do with memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Write,
}

/// The GPUs that have a block mapped at its own address.
pub fn gpus_of(machine: &Machine, block: &Block) -> Vec<AgentId> {
    match (&block.extras().gpus, machine.gpu_of(block.memory())) {
        (Some(gpus), _) => gpus.clone(),
        (None, None) if block.via == Via::Region => machine.agents_of(AgentKind::Gpu).collect(),
        (None, owner) => Vec::from_iter(owner),
    }
}

/// How `by`, or else any agent that can, reaches all of an object.
pub fn surface(
    run: &Run<impl Executor>,
    object: &Object,
    by: Option<AgentId>,
    purpose: Purpose,
) -> Option<Surface> {
    surface_for(run, object, &(0..object.extent().bytes), by, purpose)
}

/// The same for part of it. Offsets in the surface are the object's, and only that part may be used.
pub fn surface_for(
    run: &Run<impl Executor>,
    object: &Object,
    part: &Range<u64>,
    by: Option<AgentId>,
    purpose: Purpose,
) -> Option<Surface> {
    let (machine, memory) = (run.world.machine, object.memory()?);
    let (Extent { address, bytes }, owner) = (object.extent(), machine.gpu_of(memory));
    let as_gpu = |agent: AgentId| machine.agents[agent].is_gpu().then_some(agent);
    // An import may have been given to other GPUs than the one that owns it.
    let usual_gpu = |block: &Block| match &block.extras().gpus {
        Some(gpus) if block.kind == MemoryKind::Shared => gpus.first().copied(),
        _ => owner,
    };
    let (address, gpu) = match object {
        _ if object.is_forfeit() => return None,
        Object::Block(block) if block.sound => match by.or(usual_gpu(block)).and_then(as_gpu) {
            Some(_) if run.world.is_forked => return None,
            Some(_) if purpose == Purpose::Write && block.extras().is_read_only => return None,
            Some(gpu) => {
                let covers =
                    |lock: &Lock| lock.part.start <= part.start && part.end <= lock.part.end;
                let mut locks = block.extras().locks.iter();
                let lock = locks.rfind(|lock| lock.gpus.contains(&gpu) && covers(lock));
                let own =
                    || usual_gpu(block) == Some(gpu) || gpus_of(machine, block).contains(&gpu);
                let alias = lock.map(|lock| lock.alias.wrapping_sub(lock.part.start));
                (alias.or_else(|| own().then_some(address))?, Some(gpu))
            }
            None if owner.is_some() && !run.executor.cpu_can_read(address) => return None,
            None => (address, None),
        },
        Object::Mapping(mapping) => {
            let may = |&agent: &AgentId| {
                let permitted = mapping.access[agent].is_some_and(|may| match purpose {
                    Purpose::Read => may.reads(),
                    Purpose::Write => may.writes(),
                });
                permitted && by.is_none_or(|by| by == agent) && machine.can_reach(agent, memory)
            };
            let kinds = [AgentKind::Gpu, AgentKind::Cpu].into_iter();
            (
                address,
                as_gpu(kinds.flat_map(|kind| machine.agents_of(kind)).find(may)?),
            )
        }
        _ => return None,
    };
    let (extent, kind) = (Extent::new(address, bytes), object.memory_kind());
    Some(Surface { extent, kind, gpu })
}

/// Writes a pattern into parts of a surface. Returns whether that could be done.
pub fn write(
    run: &mut Run<impl Executor>,
    surface: Surface,
    parts: impl IntoIterator<Item = Range<u64>>,
    pattern: Pattern,
) -> bool {
    let mut parts = parts.into_iter().filter(|part| !part.is_empty());
    parts.all(|part| run.perform(Action::Write(surface, part, pattern)))
}

/// Checks that an object still holds what was last written, if any agent can tell.
pub fn verify(run: &mut Run<impl Executor>, object: &Object, by: Option<AgentId>) {
    let stamp = object.stamp();
    if stamp.cover != Cover::Nothing
        && let Some(surface) = surface(run, object, by, Purpose::Read)
    {
        let is_freed = object.is_freed_fragment();
        for part in stamp.windows(surface.extent.bytes) {
            let site = surface.site(&part, Call::CpuRead);
            let site = site.under(Circumstance::FreedFragment, is_freed);
            let probe = Probe::Contents(surface, part, stamp.pattern(), Flaw::Corrupted);
            run.executor.probe(site, probe);
        }
    }
}

/// Checks an object's content as its usual agent and each of `agents` sees it.
pub fn verify_from_everywhere(run: &mut Run<impl Executor>, object: &Object, agents: &[AgentId]) {
    if run.world.runs(Check::Content) {
        let default = run.world.demand.gpus.first().filter(|_| agents.is_empty());
        verify(run, object, None);
        for &agent in agents.iter().chain(default) {
            verify(run, object, Some(agent));
        }
    }
}

/// Why a step leaves memory alone that [`is_contended`].
pub const CONTENDED: &str = "something else may be using the memory through an alias";

/// Whether something that the thread does not follow may be using the same memory, so that it must
/// not change.
pub fn is_contended(run: &Run<impl Executor>, object: &Object) -> bool {
    object.backing().is_some_and(|backing| {
        let state = backing.state();
        state.contended || state.freed_fragment || (!run.is_alone() && state.aliases > 1)
    })
}

/// The parts of `part` that hold an object's pattern. If it has one, both ends of `part` are given
/// that too, since they may fall between its samples.
pub fn covered_parts(
    run: &mut Run<impl Executor>,
    object: &Object,
    part: &Range<u64>,
) -> Vec<Range<u64>> {
    let stamp = object.stamp();
    let mut parts = Vec::from_iter(stamp.windows_within(part.clone()));
    let edge = (part.end - part.start).min(WINDOW_BYTES);
    let head = (part.start > 0).then_some(part.start..part.start + edge);
    let edges = Vec::from_iter(
        head.into_iter()
            .chain(std::iter::once(part.end - edge..part.end)),
    );
    let is_sampled =
        |edge: &Range<u64>| (parts.iter()).any(|it| it.start <= edge.start && edge.end <= it.end);
    let may_write = stamp.cover != Cover::Nothing
        && match edges.iter().all(is_sampled) {
            true => run.is_alone(),
            false => run.may_check(
                Check::Content,
                "the ends of a part that is copied or locked",
            ),
        }
        && !is_contended(run, object);
    if let Some(writer) = surface(run, object, None, Purpose::Write).filter(|_| may_write)
        && write(run, writer, edges.iter().cloned(), stamp.pattern())
    {
        parts.extend(edges);
        run.perform(Action::Flush);
    }
    parts
}

/// Gives an object a fresh pattern, through `surface`.
pub fn stamp(run: &mut Run<impl Executor>, object: &mut Object, surface: Surface, cover: Cover) {
    let Some(memory) = object.memory().filter(|_| !is_contended(run, object)) else {
        return;
    };
    let (budget, old, len) = (&run.world.budget, object.stamp(), surface.extent.bytes);
    let fits = |cover: &Cover| budget.touch(memory, old.bytes(), cover.bytes(len));
    let granted = [cover, Cover::Sampled, Cover::Nothing]
        .into_iter()
        .find(fits);
    if granted != Some(cover) {
        let cap = bytes(budget.touch_limit_bytes());
        let why = || format!("patterns cover at most {cap} at once, within the budget");
        run.not_checked(Check::Content, why);
    }
    let mut stamp = Stamp {
        identity: run.identity(),
        cover: granted.unwrap_or_default(),
        len,
    };
    if !write(run, surface, stamp.windows(len), stamp.pattern()) {
        budget.touch(memory, stamp.bytes(), 0);
        stamp.cover = Cover::Nothing;
    }
    if let Some(backing) = object.backing() {
        run.perform(Action::Flush);
        backing.state().stamp = stamp;
    } else if let Object::Block(block) = object {
        (block.identity, block.cover) = (stamp.identity, stamp.cover);
    }
}

/// Checks an object that has just become reachable, and gives it a pattern if it lacks one.
pub fn refresh(run: &mut Run<impl Executor>, object: &mut Object) {
    if !run.world.runs(Check::Content) {
        return;
    }
    verify(run, object, None);
    let old = object.stamp();
    if (old.cover == Cover::Nothing || old.len < object.extent().bytes)
        && let Some(surface) = surface(run, object, None, Purpose::Write)
    {
        if old.cover != Cover::Nothing {
            run.perform(Action::Flush);
        }
        stamp(run, object, surface, Cover::Sampled);
    }
}
