//! `copy`: one copy at a time, or a chain of them in flight at once.

use std::ops::Range;

use hsa_stress_scenario::op::{CopyKeys, How};
use hsa_stress_scenario::{AgentKind, Call, Check, limits};

use super::calls::{self, Ends};
use super::locks;
use super::overwrite::Overwrite;
use super::sizes::bytes_of;
use super::transfer::reach_part;
use crate::Flow;
use crate::action::Value::{MadeSignal, Signal};
use crate::action::{Action, Executor, Probe, Site};
use crate::checks::content::{self, CONTENDED, Purpose, is_contended};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::machine::{AgentId, Machine};
use crate::object::Object;
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};

/// Part of an object.
type Side<'o> = (&'o Object, Range<u64>);

/// A copy that is ready to be made.
struct Transfer<'o> {
    ends: Ends,
    overwrite: Overwrite<'o>,
}

pub fn copy(
    run: &mut Run<impl Executor>,
    groups: &Groups,
    step: &Planned,
    keys: &CopyKeys,
) -> Flow {
    let [mut sources, destinations] = step.operands.map(|operand| groups.live(operand));
    if keys.chain == Some(true) {
        let links = sources
            .next()
            .into_iter()
            .flat_map(|first| [first].into_iter().chain(destinations.clone()));
        return chain(run, step, keys, &Vec::from_iter(links));
    }
    for (to, from) in destinations.zip(sources.cycle()) {
        let Some(Transfer { ends, overwrite }) = prepare(run, keys, &[from, to])?.pop() else {
            continue;
        };
        let (context, site) = (&step.context, overwrite.site);
        let has_worked = if site.call == Call::Copy {
            run.attempt(context, site, &calls::sync_copy(ends, site.bytes).1)
        } else {
            run.perform(Action::ResetSignal)
                && run.attempt(context, site, &calls::async_copy(ends, site.bytes, None, Signal).1)
                // A copy of nothing never touches its signal.
                && site.bytes > 0
                && run.executor.probe(site, Probe::Completion)
        };
        overwrite.finish(run, has_worked);
    }
    Ok(())
}

/// Readies a copy from each object to the next, or none if any cannot be made.
fn prepare<'o>(
    run: &mut Run<impl Executor>,
    keys: &CopyKeys,
    links: &[&'o Object],
) -> Flow<Vec<Transfer<'o>>> {
    let [first, rest @ ..] = links else {
        return Ok(Vec::new());
    };
    if (1..links.len()).any(|at| links[..at].iter().any(|it| it.is_alias_of(links[at]))) {
        run.left_out(Check::Content, "both ends of its copy are the same memory");
        return Ok(Vec::new());
    } else if rest.iter().any(|to| is_contended(run, to)) {
        run.left_out(Check::Content, CONTENDED);
        return Ok(Vec::new());
    }
    let mut measure = |size| bytes_of(run, size, rest.first().and_then(|to| to.memory()));
    let offset = keys.offset.map_or(0, &mut measure);
    let source_start = keys.from_offset.map_or(offset, &mut measure);
    let starts = || [source_start].into_iter().chain(std::iter::repeat(offset));
    let rooms = links
        .iter()
        .zip(starts())
        .map(|(it, start)| it.extent().bytes.checked_sub(start));
    let size = keys.size.map(measure);
    let Some(fits) = rooms.min().flatten() else {
        return Err(run.invalid("the copy would start past the end of an object"));
    };
    let len = size.unwrap_or(fits);
    if len > fits {
        return Err(run.invalid(format!("copying {len} bytes overruns an object of {fits}")));
    }
    let sides = Vec::from_iter(
        links
            .iter()
            .zip(starts())
            .map(|(&it, start)| (it, start..start + len)),
    );
    let sync = keys.how == Some(How::Sync);
    let (mut routes, mut pulls_from_peer) = (Vec::new(), false);
    for [from, to] in sides.array_windows() {
        let Some(ends) = ends(run, [to, from], sync)? else {
            return Ok(Vec::new());
        };
        let machine = run.world.machine;
        let bars = |it: &Object| it.is_attached() && it.bars_owner(machine);
        let bars_owner = sync && (bars(to.0) || bars(from.0));
        pulls_from_peer |= is_pull_from_peer(machine, ends, [to.0, from.0]);
        routes.push((ends, to.clone(), bars_owner));
    }
    if pulls_from_peer && !sync && len > 0 {
        run.state().has_pulled_from_peer = true;
    }
    let samples = content::covered_parts(run, first, &sides[0].1);
    let call = if sync { Call::Copy } else { Call::AsyncCopy };
    let is_freed = first.is_freed_fragment();
    let transfer = |(ends, (object, part), bars_owner): (Ends, Side<'o>, bool)| {
        let site = Site::new(call, object.memory_kind(), [ends[0].0, len], len);
        let overwrite = Overwrite {
            site: site
                .under(Circumstance::FreedFragment, is_freed)
                .under(Circumstance::OwnerWithoutAccess, bars_owner),
            object,
            part,
            source_start,
            pattern: first.stamp().pattern(),
            samples: samples.clone(),
            flaw: Flaw::WrongCopy,
        };
        overwrite.prepare(run);
        Transfer { ends, overwrite }
    };
    Ok(routes.into_iter().map(transfer).collect())
}

/// Whether a GPU copies a peer's attached block into its own memory. Given one agent for both ends,
/// ROCr takes an attached block's owner for the agent of its end, but not a mapping's.
fn is_pull_from_peer(machine: &Machine, ends: Ends, [to, from]: [&Object; 2]) -> bool {
    let [copier, other] = ends.map(|it| Some(it.1));
    let is_from_peer = from.is_attached() && from.gpu(machine) != copier;
    let is_to_own = matches!(to, Object::Mapping(_)) || to.gpu(machine) == copier;
    copier == other && is_from_peer && is_to_own
}

/// The address and the agent of each end of a copy. Every agent that takes part must reach both.
fn ends(run: &mut Run<impl Executor>, [to, from]: [&Side; 2], sync: bool) -> Flow<Option<Ends>> {
    let cpu = run.world.host.agent;
    let sides = [(to, Purpose::Write), (from, Purpose::Read)];
    let machine = run.world.machine;
    // `hsa_memory_copy` takes a mapping for host memory, leaves other memory to its owner, and pins
    // ordinary pages itself.
    let [writer, reader] = sides.map(|end @ ((object, _), _)| match object.memory_kind() {
        MemoryKind::Vmem if sync => Some(cpu),
        MemoryKind::Shared if sync && !object.bars_owner(machine) => object.gpu(machine),
        MemoryKind::Vmem | MemoryKind::Shared => copier(run, end, sides),
        _ => None,
    });
    let is_pinned = |object: &Object| sync && object.memory_kind() == MemoryKind::System;
    let target = reach_part(run, to.0, &to.1, writer, Purpose::Write)?;
    let source = reach_part(run, from.0, &from.1, reader, Purpose::Read)?;
    let Some((target, source)) = target.zip(source) else {
        return Ok(None);
    };
    let mut ends = [(target, to), (source, from)]
        .map(|(end, side)| (end.part(&side.1).address, end.gpu.unwrap_or(cpu)));
    for gpu in [target.gpu, source.gpu].into_iter().flatten() {
        for (end, ((object, part), purpose)) in ends.iter_mut().zip(sides) {
            if !is_pinned(object) {
                let Some(reached) = reach_part(run, object, part, Some(gpu), purpose)? else {
                    return Ok(None);
                };
                end.0 = reached.part(part).address;
            } else if let Object::Block(pages) = object
                && !locks::admits(run, pages, part)
            {
                return Ok(None);
            }
        }
    }
    Ok(Some(ends))
}

/// Of the GPUs that share one end of a copy, one that reaches both: its usual one, or else the first.
fn copier(
    run: &Run<impl Executor>,
    end: (&Side, Purpose),
    both: [(&Side, Purpose); 2],
) -> Option<AgentId> {
    let surface = |((object, part), purpose): (&Side, Purpose), by| {
        content::surface_for(run, object, part, by, purpose)
    };
    let usual = surface(end, None).and_then(|it| it.gpu);
    let mut gpus = usual
        .into_iter()
        .chain(run.world.machine.agents_of(AgentKind::Gpu));
    gpus.find(|&gpu| both.iter().all(|&end| surface(end, Some(gpu)).is_some()))
}

/// Each copy waits for the signal of the one before, and the first for one that falls only when all
/// are in flight. Until then no check may use DMA, as its copies would queue behind these.
fn chain(run: &mut Run<impl Executor>, step: &Planned, keys: &CopyKeys, links: &[&Object]) -> Flow {
    if links.len() > limits::CHAIN + 1 {
        return Err(run.invalid(format!("a `chain` has at most {} copies", limits::CHAIN)));
    }
    let mut transfers = prepare(run, keys, links)?;
    transfers.retain(|it| it.overwrite.site.bytes > 0);
    let signals = run.executor.take_signals(transfers.len() + 1);
    if signals.len() <= transfers.len() {
        run.left_out(Check::Content, "a signal for its chain could not be made");
    }
    let mut in_flight = Vec::new();
    for (Transfer { ends, overwrite }, &[after, done]) in
        transfers.iter().zip(signals.array_windows())
    {
        let (_, values) =
            calls::async_copy(*ends, overwrite.site.bytes, Some(after), MadeSignal(done));
        if !run.attempt(&step.context, overwrite.site, &values) {
            break;
        }
        in_flight.push((overwrite.site, done));
    }
    for &(site, done) in &in_flight {
        run.executor.probe(site, Probe::Pending(done));
    }
    signals
        .first()
        .map(|&gate| run.perform(Action::Signal(gate)));
    let awaited = in_flight
        .iter()
        .map(|&(site, done)| run.executor.probe(site, Probe::Signalled(done)));
    let worked = Vec::from_iter(awaited)
        .into_iter()
        .chain(std::iter::repeat(false));
    run.executor.return_signals(signals);
    for (transfer, has_worked) in transfers.into_iter().zip(worked) {
        transfer.overwrite.finish(run, has_worked);
    }
    Ok(())
}
