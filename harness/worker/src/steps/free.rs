//! `free`, `release`, `unreserve`, `unmap` and `close`, and giving back what a scenario leaves.

use hsa_stress_model::Discrepancy;
use hsa_stress_model::allowance::Cost;
use hsa_stress_model::object::{Block, Extent, Import, Object};
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::{Circumstance, Flaw, MemoryKind};
use hsa_stress_model::table::{Group, Table};
use hsa_stress_scenario::{Call, Check, Op, Order, Size, Via};
use rand::seq::SliceRandom;

use super::part;
use crate::hsa::take_notices;
use crate::runner::{Runner, Site, status_of};
use crate::{Flow, cpu, lock};

/// How many objects are verified before they are given back. Few, so that damage which one free
/// does to a neighbour still shows.
const BATCH: usize = 8;

impl Runner<'_> {
    #[inline]
    pub(super) fn destroy(
        &mut self,
        table: &mut Table,
        step: &Planned,
        order: Option<Order>,
        size: Option<Size>,
    ) -> Flow {
        let group = &mut table.groups[step.uses[0]];
        let indices = part(step, 0).indices(group.members.len());
        let bytes = size.map(|size| {
            self.bytes_of(
                size,
                step.place.map_or(self.world.cpu.1, |place| place.memory),
            )
        });
        if !indices.clone().any(|index| group.members[index].is_live()) {
            indices.for_each(|index| self.destroy_again(step, &group.members[index], bytes));
            return Ok(());
        }
        if let (Op::Unmap(_), Some(bytes)) = (&step.step.op, bytes) {
            for index in self.ordered(indices, order) {
                if table.groups[step.uses[0]].members[index as usize].is_live() {
                    self.unmap_span(table, step, index as usize, bytes);
                }
            }
            return Ok(());
        }
        match order.unwrap_or_default() {
            Order::Forward => self.destroy_these(group, &step.context, indices, bytes),
            Order::Reverse => self.destroy_these(group, &step.context, indices.rev(), bytes),
            Order::Random => {
                let shuffled = self.ordered(indices, order);
                self.destroy_these(
                    group,
                    &step.context,
                    shuffled.iter().map(|&index| index as usize),
                    bytes,
                );
            }
        }
        Ok(())
    }

    fn ordered(&mut self, indices: impl Iterator<Item = usize>, order: Option<Order>) -> Vec<u32> {
        let mut all: Vec<u32> = indices.map(|index| index as u32).collect();
        match order.unwrap_or_default() {
            Order::Forward => {}
            Order::Reverse => all.reverse(),
            Order::Random => all.shuffle(&mut self.rng),
        }
        all
    }

    #[inline]
    fn destroy_these(
        &mut self,
        group: &mut Group,
        context: &Context,
        indices: impl Iterator<Item = usize> + Clone,
        bytes: Option<u64>,
    ) {
        let members = group.members.to_mut();
        let mut ahead = indices.clone();
        for (turn, index) in indices.enumerate() {
            if self.world.runs(Check::Content) && turn % BATCH == 0 {
                ahead
                    .by_ref()
                    .take(BATCH)
                    .for_each(|index| self.verify(&members[index], None));
                self.flush();
            }
            let survivor = match members[index].bury() {
                Object::Gone(..) => continue,
                Object::Block(block) => self.free(context, block),
                Object::Reservation(range) => self.unreserve(context, range, bytes),
                Object::Handle(handle) => self.release(context, handle),
                Object::Mapping(mapping) => {
                    let kept = self.unmap(context, mapping.extent, vec![*mapping]).pop();
                    kept.map(|mapping| Object::Mapping(mapping.into()))
                }
                Object::Descriptor(descriptor) => self.close(context, descriptor),
            };
            match survivor {
                Some(object) => members[index] = object,
                None => group.live -= 1,
            }
        }
    }

    /// Repeats a call on an object that is gone, where the scenario means to and its value has not
    /// been given out again.
    fn destroy_again(&mut self, step: &Planned, grave: &Object, bytes: Option<u64>) {
        let (context, kind, old) = (&step.context, grave.kind(), grave.extent());
        let meant = !context.may_succeed() || self.world.scenario.allow_undefined == Some(true);
        if !meant || !self.is_stale(&step.step.op, old) {
            return;
        }
        let range = Extent {
            bytes: bytes.unwrap_or(old.bytes),
            ..old
        };
        let _ = match step.step.op {
            Op::Unreserve(_) => self.call(context, Site::on(Call::Unreserve, kind, range), |hsa| {
                hsa.unreserve(range)
            }),
            Op::Unmap(_) => self.call(context, Site::on(Call::Unmap, kind, range), |hsa| {
                hsa.unmap(range)
            }),
            Op::Release(_) => self.call(context, Site::on(Call::Release, kind, old), |hsa| {
                hsa.release(old.address)
            }),
            Op::Free(_) if !matches!(kind, MemoryKind::System | MemoryKind::Shared) => {
                self.call(context, Site::on(Call::PoolFree, kind, old), |hsa| {
                    hsa.pool_free(old.address)
                })
            }
            _ => Ok(()),
        };
    }

    /// Whether a dead object's value, as the first argument of `op`, still names nothing.
    pub(super) fn is_stale(&self, op: &Op, old: Extent) -> bool {
        let state = &self.world.state;
        self.is_alone()
            && match op {
                Op::Release(_) => self.world.use_handle(old.address, |_| ()).references == 0,
                Op::Map(_) | Op::Export(_) => {
                    self.world.use_handle(old.address, |_| ()) == Default::default()
                }
                Op::Unmap(_) | Op::SetAccess(_) | Op::Retain(_) => {
                    lock(&state.mapped).overlapping(old.range()).is_none()
                }
                _ => {
                    self.world.keeps_ledger()
                        && lock(&state.ledger).overlapping(old.range()).is_none()
                }
            }
    }

    /// Frees a block. A block whose free fails is given up, since ROCr has forgotten it by then.
    #[inline(always)]
    fn free(&mut self, context: &Context, mut block: Block) -> Option<Object> {
        let (world, extent, memory) = (self.world, block.extent, block.memory());
        while !block.locks().is_empty() {
            self.unlock(&Context::tidying(self.line), &mut block);
        }
        if let Some(import) = block.extras.as_ref().and_then(|extras| extras.import) {
            self.free_import(context, block, import);
            return None;
        }
        if block.listed && world.keeps_ledger() {
            lock(&world.state.ledger).remove(extent.address);
        }
        if block.kind == MemoryKind::VramFragment {
            world.account(|allowance| allowance.refund_fragment(memory, extent));
        }
        let call = if block.via == Via::Region {
            Call::RegionFree
        } else {
            Call::PoolFree
        };
        let site = Site::on(call, block.kind, extent);
        let reply = match block.via {
            Via::Pool => self.call(context, site, |hsa| hsa.pool_free(extent.address)),
            Via::Region => self.call(context, site, |hsa| hsa.region_free(extent.address)),
            Via::System => {
                cpu::unmap_pages(extent);
                Ok(())
            }
        };
        let cost = || Cost::buffer(world.gpu_of(memory), extent.bytes);
        match (reply, block.kind) {
            (Ok(()), MemoryKind::VramFragment) => {}
            (Ok(()), _) => world.account(|allowance| allowance.refund(cost())),
            // The runtime has said that it keeps the memory, so that is no second finding.
            (Err(_), MemoryKind::VramFragment) => {
                world.account(|allowance| allowance.charge(cost()))
            }
            (Err(_), _) => {}
        }
        if block.via != Via::System {
            self.trace(None, extent.address, status_of(&reply));
            if reply.is_ok() && block.sound && world.inspects() {
                self.query_vacated(extent.address, block.kind);
            }
        }
        if block.extras.is_some() || block.cover != Default::default() {
            self.retire(site, block);
        } else {
            world.budget.give_back(memory, extent.bytes);
        }
        None
    }

    /// Settles what a freed block had besides its memory.
    fn retire(&self, site: Site, block: Block) {
        let (world, stamp, memory) = (self.world, block.stamp(), block.memory());
        let extras = block.extras.map(|extras| *extras).unwrap_or_default();
        if let Some((token, registered)) = extras.watch {
            let (expected, actual) = (
                Vec::from_iter(registered.then_some(block.extent.address)),
                take_notices(token),
            );
            if actual != expected {
                let [expected, actual] =
                    [expected, actual].map(|calls| format!("callbacks for {calls:x?}"));
                self.flag(
                    Check::Query,
                    site,
                    Discrepancy::new(Flaw::WrongCallback, expected, actual),
                );
            }
        }
        match extras.backing {
            Some(backing) => {
                // The rest of a fragment's buffer is still in use, so the runtime hands it out again.
                backing.state().forfeit |= block.kind == MemoryKind::VramFragment;
                backing.state().aliases -= 1;
                world.let_go(backing);
            }
            None => {
                world.budget.give_back(memory, block.extent.bytes);
                world.budget.touch(memory, stamp.bytes(), 0);
            }
        }
    }

    fn free_import(&mut self, context: &Context, block: Block, import: Import) {
        let site =
            |call, address| Site::new(call, MemoryKind::Shared, [address, 0], block.extent.bytes);
        self.world.board.record(Circumstance::AfterImport);
        let _ = match import {
            Import::Interop(at) => self.call(context, site(Call::InteropUnmap, at), |hsa| {
                hsa.interop_unmap(at)
            }),
            Import::Ipc(at) => {
                self.call(context, site(Call::IpcDetach, at), |hsa| hsa.ipc_detach(at))
            }
        };
        if let Some(backing) = block.extras.and_then(|extras| extras.backing) {
            backing.state().aliases -= 1;
            self.world.let_go(backing);
        }
    }

    /// Gives back everything that is live, dependants first, with the usual checks.
    pub fn tidy(&mut self, table: &mut Table) {
        let rank = |object: &Object| match object {
            Object::Block(block) if block.kind == MemoryKind::Shared => 0,
            Object::Descriptor(_) => 1,
            Object::Mapping(_) => 2,
            Object::Handle(_) => 3,
            _ => 4,
        };
        let first_live = |group: &Group| {
            group
                .members
                .iter()
                .find(|object| object.is_live())
                .map(rank)
        };
        let mut groups: Vec<_> = table
            .groups
            .iter_mut()
            .filter_map(|group| Some((first_live(group)?, group)))
            .collect();
        groups.sort_by_key(|&(rank, _)| rank);
        let line = self.line;
        for (_, group) in groups {
            let (context, calls) = (Context::tidying(group.line), self.measures.calls);
            (self.line, self.site) = (group.line, None);
            self.destroy_these(group, &context, 0..group.members.len(), None);
            if self.watch.is_some() {
                self.checkpoint(&context, self.measures.calls - calls, true, false);
            }
        }
        self.line = line;
    }
}
