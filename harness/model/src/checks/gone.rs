//! Checks that the runtime no longer knows what was given back.

use std::collections::BTreeMap;

use hsa_stress_scenario::{Call, Check};

use super::access;
use super::query::{ask, ask_vmem};
use crate::PAGE_BYTES;
use crate::action::{Executor, NULL, Probe, Site, Value};
use crate::machine::AgentId;
use crate::object::{Extent, Tombstone, Vacated};
use crate::pointer::Fact;
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};
use crate::world::Uses;

/// Something that has been given back.
#[derive(Clone, Copy)]
pub enum Gone {
    Block(Tombstone),
    /// The buffer of an import, and the call that ended it.
    Import(Extent, Site),
    /// One use of a handle, and the call that ended it.
    Handle(u64, Site),
    /// A mapping, and the GPU whose memory it showed.
    Mapping(Extent, Option<AgentId>),
    Reservation(Extent),
}

impl Gone {
    /// What a question about it names, and the call that answers.
    fn key(self) -> (u64, Call) {
        match self {
            Self::Block(freed) => (freed.extent.address, Call::PointerInfo),
            Self::Import(buffer, _) => (buffer.address, Call::SetUserData),
            Self::Handle(value, _) => (value, Call::HandleProperties),
            Self::Mapping(extent, _) => (extent.end() - 1, Call::GetAccess),
            Self::Reservation(range) => (range.end() - 1, Call::PointerInfo),
        }
    }
}

/// What a thread has given back while others ran: the latest object at each address or handle.
#[derive(Default)]
pub struct Postponed(BTreeMap<(u64, Call), Gone>);

/// Checks that an object is unknown, unless another has taken its place. Another thread's could do
/// so at any moment, so with threads this waits until they have stopped.
pub fn check(run: &mut Run<impl Executor>, gone: Gone) {
    if !run.world.runs(Check::Query) {
        return;
    }
    if !run.is_alone() {
        run.postponed.0.insert(gone.key(), gone);
        return;
    }
    match gone {
        Gone::Block(freed) => block(run, freed),
        Gone::Import(buffer, site) => import(run, buffer, site),
        Gone::Handle(value, site) => handle(run, value, site),
        Gone::Mapping(extent, gpu) => {
            let what = "a mapping that is gone";
            access::unmapped(run, extent.end() - 1, gpu, Flaw::StillLive, what);
        }
        Gone::Reservation(range) => {
            if run.state().reservation_at(range.end() - 1).is_none() {
                ask_vmem(run, range.end() - 1, &[Fact::Unreserved]);
            }
        }
    }
}

/// The same for what threads have given back, now that they have stopped.
pub fn check_postponed(run: &mut Run<impl Executor>, threads: Vec<Postponed>) {
    let all = BTreeMap::from_iter(threads.into_iter().flat_map(|it| it.0));
    for gone in all.into_values() {
        let is_in_doubt = match gone {
            // Even an attach that is rightly refused may keep what it imported.
            Gone::Import(..) => !run.state().all_succeeded(),
            Gone::Handle(..) | Gone::Reservation(_) => run.state().call_failed,
            Gone::Block(..) | Gone::Mapping(..) => false,
        };
        match gone {
            _ if is_in_doubt => {
                run.not_checked(Check::Query, || {
                    "what threads gave back was not asked about, since a call that failed may \
                     have left something in its place"
                        .into()
                });
            }
            // The runtime may have put a buffer of its own there since.
            Gone::Import(buffer, _) if !run.state().is_aliased(buffer) => {
                ask(run, MemoryKind::Shared, buffer.address, &[Fact::NoImport]);
            }
            _ => check(run, gone),
        }
    }
}

/// Whether a buffer that the runtime has made since a block was freed may lie at its address.
pub fn may_be_runtimes(run: &Run<impl Executor>, freed: &Tombstone) -> bool {
    let Vacated::In(epoch) = freed.vacated else {
        return false;
    };
    (epoch != run.world.epoch() || run.world.warm_up_was_refused())
        && run.executor.is_held(freed.extent.address)
}

fn block(run: &mut Run<impl Executor>, freed: Tombstone) {
    // Since the free, the address or the rest of its page may have gone to another object.
    let address = freed.extent.address;
    let page = address / PAGE_BYTES * PAGE_BYTES;
    let just_freed = run.site.is_some_and(|site| site.arguments[0] == address);
    let state = run.state();
    let is_taken = state.ledger.overlapping(page..address + 1).is_some()
        || (!just_freed && state.is_aliased(Extent::new(address, 1)));
    drop(state);
    let fact = if is_taken {
        return;
    } else if just_freed {
        Fact::Vacant
    } else if may_be_runtimes(run, &freed) {
        run.not_checked(Check::Query, || {
            "a freed block cannot be told from a buffer of the runtime's own, which may have \
             taken its address since"
                .into()
        });
        Fact::NoImport
    } else {
        Fact::NoBase
    };
    ask(run, freed.memory, address, &[fact]);
}

fn import(run: &mut Run<impl Executor>, buffer: Extent, site: Site) {
    if !run.state().is_aliased(buffer) {
        ask(run, MemoryKind::Shared, buffer.address, &[Fact::Vacant]);
        let values = [Value::Address(buffer.address), NULL];
        let probe = Probe::Refused(Call::SetUserData, &values, "an import that is gone");
        run.executor.probe(site, probe);
    }
}

fn handle(run: &mut Run<impl Executor>, value: u64, site: Site) {
    if run.state().use_handle(value, |_| ()) == Uses::default() {
        let values = [Value::Handle(value), Value::Scratch(0), Value::Scratch(0)];
        let probe = Probe::Refused(Call::HandleProperties, &values, "a handle that is gone");
        run.executor.probe(site, probe);
    }
}
