//! Ends objects in the model alone, as when the runtime stops with them alive.

use std::time::Duration;

use hsa_stress_scenario::{Need, Tuning};

use super::{free, locks};
use crate::Flow;
use crate::action::{Action, Executor, Position, Probe, Reply, Report, Site, Value};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::inheritance::Inheritance;
use crate::object::{Object, Tombstone, Vacated};
use crate::plan::{Context, Planned};
use crate::run::Run;

/// Settles the cost of all that does not outlive the runtime, as if it had been given back.
pub fn everything(run: &mut Run<impl Executor>, groups: &mut Groups) {
    // This sets the blocks that end here apart from those that were freed.
    run.world.end_epoch();
    let mut objects = groups.0.iter().flat_map(|group| group.members.iter());
    if objects.any(|it| matches!(it, Object::Mapping(it) if it.maybe_seen_by_cpu)) {
        run.note(Circumstance::KeptCpuGrant);
    }
    run.set_alone(false);
    let mut executor = Inert;
    let mut inert = Run::new(run.world, &mut executor, None);
    inert.set_alone(true);
    free::every(&mut inert, groups, Object::ends_with_runtime);
    let keeps_locks = locks::unlock_all_pages(&mut inert, groups);
    drop(inert);
    run.set_alone(true);
    let now = Vacated::In(run.world.epoch());
    for block in tombstones(groups).filter(|it| it.vacated == now) {
        block.vacated = Vacated::Never;
    }
    let has_svm = run.world.machine.features.contains(&Need::Svm)
        && run.world.contract.locks_through_svm
        && !run.world.scenario.turns_off(Tuning::UseSvm);
    if keeps_locks && !has_svm {
        run.note(Circumstance::KeptLocks);
    }
}

/// Notes which abandoned blocks the runtime has unmapped in stopping. Its next start may use their addresses.
pub fn find_released(run: &Run<impl Executor>, groups: &mut Groups) {
    for block in tombstones(groups).filter(|it| it.vacated == Vacated::Never) {
        if !run.executor.is_held(block.extent.address) {
            block.vacated = Vacated::EARLIER;
        }
    }
}

fn tombstones<'a>(groups: &'a mut Groups) -> impl Iterator<Item = &'a mut Tombstone> {
    let members = groups.0.iter_mut().flat_map(|it| it.members.to_mut());
    members.filter_map(|object| match object {
        Object::Tombstone(tombstone) => Some(tombstone),
        _ => None,
    })
}

/// An executor that does nothing, and says that all went well.
struct Inert;

impl Executor for Inert {
    fn enter(&mut self, _: Position) {}

    fn call(&mut self, _: Option<&Context>, _: &Site, _: &[Value]) -> Reply {
        Ok([0; 2])
    }

    fn perform(&mut self, _: Action) -> bool {
        true
    }

    fn probe(&mut self, _: Site, _: Probe) -> bool {
        true
    }

    fn report(&mut self, _: Report) {}

    fn map_pages(&mut self, _: u64) -> Option<u64> {
        None
    }

    fn duplicate(&mut self, _: u64) -> Option<u64> {
        None
    }

    fn parallel<T: Send>(&mut self, _: Vec<impl FnOnce(&mut Self) -> T + Send>) -> Flow<Vec<T>> {
        Ok(Vec::new())
    }

    fn processes(&mut self, _: &Planned, children: Vec<Inheritance>) -> Flow<Vec<Inheritance>> {
        Ok(children)
    }

    fn start_timer(&self, _: Duration) -> u64 {
        0
    }

    fn has_expired(&self, _: u64, _: u64) -> bool {
        true
    }
}
