//! Checks that a call which was free to fail has left every object as it was.

use hsa_stress_scenario::Check;

use super::content::{self, gpus_of};
use super::{access, query};
use crate::action::{Action, Executor, Probe, Site};
use crate::groups::Groups;
use crate::machine::AgentId;
use crate::object::{Extent, Object};
use crate::pointer::{Fact, PointerType};
use crate::run::Run;
use crate::signature::MemoryKind;

/// How many of the newest members of each group are looked at, and how many objects in all.
const MOST_OF_A_GROUP: usize = 4;
const MOST: usize = 32;

/// Checks that the object which the call at `site` was wrongly given is still there. What is wrong
/// is laid at that call.
pub fn to_operand(run: &mut Run<impl Executor>, site: Site, object: &mut Object) {
    let extent = object.extent();
    match object {
        Object::Block(block) if block.sound && run.world.inspects() => {
            let gpus = gpus_of(run.world.machine, block);
            let known = match block.kind {
                MemoryKind::System => None,
                MemoryKind::Shared => Some(Fact::Imported),
                _ => Some(Fact::Type(PointerType::Allocated, "a live allocation")),
            };
            block.sound = known.is_none_or(|known| is_described(run, site, extent, known, &gpus));
            if block.kind != MemoryKind::Shared {
                access::usable(run, site, block);
            }
        }
        Object::Reservation(_) => access::whole(run, site, extent),
        Object::Descriptor(held) => _ = run.executor.probe(site, Probe::Descriptor(held.fd, true)),
        _ => {}
    }
}

/// Whether the runtime still knows a block, and has it mapped for its GPUs. A reservation that ends at
/// the block may answer for its first byte, which says nothing of the block, so the second decides then.
fn is_described(
    run: &mut Run<impl Executor>,
    site: Site,
    block: Extent,
    known: Fact,
    gpus: &[AgentId],
) -> bool {
    // Another thread may make a reservation at any moment.
    let may_be_hidden = run.world.contract.describes_vmem
        && (!run.is_alone() || run.state().follows_reservation(block.address));
    let mut addresses = block.range().take(if may_be_hidden { 2 } else { 1 });
    let mut holds = |at, fact| run.executor.probe(site, Probe::PointerInfo(at, &[fact]));
    if let Some(at) = addresses.find(|&at| holds(at, known)) {
        return holds(at, Fact::Gpus(gpus, false));
    }
    if may_be_hidden && block.bytes == 1 {
        run.not_checked(Check::Query, || {
            "a reservation that ends at a block of one byte may hide what a wrong call did to it"
                .into()
        });
    }
    false
}

/// Puts the usual checks to the live objects, or to a sample of them, after the call at `site`.
pub fn to_others(run: &mut Run<impl Executor>, groups: &Groups, site: Site) {
    let newest = groups
        .0
        .iter()
        .rev()
        .filter(|it| it.live > 0)
        .flat_map(|group| {
            let live = group.members.iter().rev().filter(|it| it.is_live());
            live.take(MOST_OF_A_GROUP)
        });
    for object in newest.take(MOST) {
        match object {
            Object::Block(block) => {
                let mut block = block.clone();
                query::block(run, &mut block);
                if !block.sound {
                    continue;
                }
            }
            Object::Handle(handle) => query::handle(run, handle),
            Object::Mapping(mapping) => access::permissions(run, site, &mut mapping.clone(), &[]),
            Object::Descriptor(held) => {
                run.executor.probe(site, Probe::Descriptor(held.fd, true));
            }
            Object::Reservation(_) | Object::IpcHandle(_) | Object::Tombstone(_) => {}
        }
        if run.world.runs(Check::Content) {
            content::verify(run, object, None);
        }
    }
    run.perform(Action::Flush);
}
