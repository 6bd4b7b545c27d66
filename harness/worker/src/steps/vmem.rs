//! Reservations and mappings, and the end of a handle.

use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_model::allowance::Cost;
use hsa_stress_model::object::{Extent, Handle, Mapping, Object, Reservation};
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::MemoryKind::Vmem;
use hsa_stress_model::signature::{Circumstance, Flaw};
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::{Map, Reserve};
use hsa_stress_scenario::{Call, Need, Offset, Permission, ReserveFlag};

use super::chosen;
use crate::runner::{Runner, Site, status_of};
use crate::{Flow, Stop, lock};

impl Runner<'_> {
    pub(super) fn reserve(&mut self, table: &mut Table, step: &Planned, keys: &Reserve) -> Flow {
        let memory = step
            .place
            .expect("the planner gives a reservation a pool to measure in")
            .memory;
        let (context, sizes) = (&step.context, self.size_source(step, &keys.size, memory));
        let state = &self.world.state;
        let align = keys.align.map(|align| self.bytes_of(align, memory));
        let (flags, registered) = (ReserveFlag::bits(&keys.flags), keys.is_registered());
        for index in 0..keys.count.unwrap_or(1) * keys.size.per_count() {
            let bytes = self.next_size(&sizes, index);
            let call = if align.is_some() {
                Call::ReserveAligned
            } else {
                Call::Reserve
            };
            let total = state.reserved_bytes.load(Relaxed).saturating_add(bytes);
            if registered {
                self.admit_reservation(context, total)?;
            } else if let Some(align) = align.filter(|&to| to > 4096 && !state.rerun.is_set()) {
                let mut padding = lock(&state.padding);
                padding.address_bytes = padding.address_bytes.saturating_add(align);
                padding.mappings += 2;
            }
            let site = Site::new(call, Vmem, [bytes, align.unwrap_or(flags.into())], bytes).under(
                Circumstance::BeyondRam,
                total > self.world.budget.host_left(),
            );
            let reserve = |hsa: &crate::hsa::Hsa| {
                align.map_or_else(
                    || hsa.reserve(bytes, flags),
                    |to| hsa.reserve_aligned(bytes, to, flags),
                )
            };
            let Ok(address) = self.call_making(context, site, reserve) else {
                continue;
            };
            let range = Extent { address, bytes };
            self.check_alignment(
                site,
                address,
                align
                    .filter(|to| to.is_power_of_two())
                    .unwrap_or(0)
                    .max(4096),
            );
            self.world
                .account(|allowance| allowance.charge(Cost::addresses(bytes)));
            // One that overlaps is left alone, since freeing it would take the other with it.
            if self.enter(site, range) {
                self.check_whole(site, range);
                if registered {
                    self.check_only_addresses(site, range);
                }
                let reservation = Reservation {
                    extent: range,
                    registered,
                };
                lock(&state.reservations).insert(address, reservation);
                self.query_reservation(range);
                state.reserved_bytes.fetch_add(bytes, Relaxed);
                table.groups[step.makes].push(Object::Reservation(range), self.line);
            }
        }
        Ok(())
    }

    /// Reservations are exempt from the budget, as they should take nothing. Some releases back
    /// them with pinned host memory, though, so a run that must not disturb the machine tries a
    /// small one before it makes large ones.
    fn admit_reservation(&mut self, context: &Context, total_bytes: u64) -> Flow {
        let world = self.world;
        let within_budget = total_bytes <= world.budget.host_left();
        if within_budget
            || world.job.offered.contains(&Need::Disruptive)
            || (!context.may_succeed() && total_bytes > world.machine.ram_bytes)
        {
            return Ok(());
        }
        let site = Site::new(Call::Reserve, Vmem, [4096, 0], 4096);
        if let Some(trial) = self
            .aside(site, |hsa| hsa.reserve(4096, 0))
            .map(|address| Extent {
                address,
                bytes: 4096,
            })
        {
            self.check_only_addresses(site, trial);
            self.aside(Site::on(Call::Unreserve, Vmem, trial), |hsa| {
                hsa.unreserve(trial)
            });
        }
        if world.state.backed_reservations.is_set() {
            let total = hsa_stress_scenario::text::bytes(total_bytes);
            return Err(Stop::skip(format!(
                "needs --disruptive: it reserves {total}, which this runtime backs with host memory"
            )));
        }
        Ok(())
    }

    /// Frees a reservation, or returns it if it is still there.
    pub(super) fn unreserve(
        &mut self,
        context: &Context,
        range: Extent,
        bytes: Option<u64>,
    ) -> Option<Object> {
        let (world, given) = (
            self.world,
            Extent {
                bytes: bytes.unwrap_or(range.bytes),
                ..range
            },
        );
        let is_mapped = lock(&world.state.mapped)
            .overlapping(range.range())
            .is_some();
        if is_mapped && world.state.derailed.is_set() {
            // An unmap has failed, so this would only fail too.
            return Some(Object::Reservation(range));
        }
        let site = Site::on(Call::Unreserve, Vmem, given);
        lock(&world.state.ledger).remove(range.address);
        let reservation = lock(&world.state.reservations).remove(&range.address);
        let seams: Vec<u64> = lock(&world.state.seams)
            .extract_if(range.range(), |_| true)
            .collect();
        if self.call(context, site, |hsa| hsa.unreserve(given)).is_ok() {
            world.state.reserved_bytes.fetch_sub(range.bytes, Relaxed);
            world.account(|allowance| {
                allowance.refund(Cost::addresses(range.bytes));
                seams.iter().for_each(|_| allowance.refund(Cost::SPLIT));
            });
            self.query_unreserved(range);
            return None;
        }
        lock(&world.state.seams).extend(seams);
        (self.injected || context.expect.is_some()).then(|| {
            lock(&world.state.reservations).extend(reservation.map(|kept| (range.address, kept)));
            self.enter(site, range);
            Object::Reservation(range)
        })
    }

    /// Releases a handle, or returns it if it is still there.
    pub(super) fn release(&mut self, context: &Context, handle: Handle) -> Option<Object> {
        let (world, value) = (self.world, handle.value);
        world.use_handle(value, |uses| uses.references -= 1);
        let site = Site::new(Call::Release, Vmem, [value, 0], handle.backing.bytes);
        let reply = self.call(context, site, |hsa| hsa.release(value));
        self.trace(None, value, status_of(&reply));
        if reply.is_err() && (self.injected || context.expect.is_some()) {
            world.use_handle(value, |uses| uses.references += 1);
            return Some(Object::Handle(handle));
        }
        world.let_go(handle.backing);
        None
    }

    pub(super) fn map(&mut self, table: &mut Table, step: &Planned, keys: &Map) -> Flow {
        let mut made = Vec::new();
        let handles = chosen(table, step, 0);
        let usable = |object: &&&Object| {
            object.is_live()
                || (!step.context.may_succeed() && self.is_stale(&step.step.op, object.extent()))
        };
        let handles: Vec<&Object> = handles.iter().filter(usable).copied().collect();
        let Some(first) = handles.first() else {
            return Ok(());
        };
        let memory = first.memory().unwrap_or(self.world.cpu.1);
        let partial = keys.size.map(|size| self.bytes_of(size, memory));
        for reservation in chosen(table, step, 1) {
            let within = reservation.extent();
            let reused = || {
                lock(&self.world.state.ledger)
                    .overlapping(within.range())
                    .is_some()
            };
            if !reservation.is_live()
                && (step.context.may_succeed() || !self.is_alone() || reused())
            {
                continue;
            }
            let mut next = match keys.offset {
                None => Some(within.address),
                Some(Offset::At(offset)) => {
                    Some(within.address.saturating_add(self.bytes_of(offset, memory)))
                }
                Some(Offset::Next) => None,
            };
            for handle in &handles {
                let bytes = partial.unwrap_or(handle.extent().bytes);
                made.extend(self.map_one(&step.context, handle, within, next, bytes));
                next = next.map(|address| address.saturating_add(bytes));
            }
        }
        made.into_iter()
            .for_each(|mapping| table.groups[step.makes].push(mapping, self.line));
        Ok(())
    }

    /// Maps a handle at `address`, or else after the last mapping of the reservation `within`.
    fn map_one(
        &mut self,
        context: &Context,
        handle: &Object,
        within: Extent,
        address: Option<u64>,
        bytes: u64,
    ) -> Option<Object> {
        let world = self.world;
        // The place is claimed before the call, so that two threads never pick the same one.
        let (extent, claim) = {
            let mut mapped = lock(&world.state.mapped);
            let after_last = || {
                mapped
                    .overlapping(within.range())
                    .map_or(within.address, |last| last.end)
            };
            let extent = Extent {
                address: address.unwrap_or_else(after_last),
                bytes,
            };
            (extent, (bytes > 0).then(|| mapped.insert(extent.range())))
        };
        let outside = extent.end() > within.end() && extent.address >= within.end();
        // A place past the reservation could be in the next one, where the call would be right.
        let elsewhere = outside && lock(&world.state.ledger).holds(extent.address);
        let blocked =
            matches!(claim, Some(Err(_))) && context.may_succeed() && world.state.derailed.is_set();
        let (site, value) = (Site::on(Call::Map, Vmem, extent), handle.extent().address);
        let mapped = !elsewhere
            && !blocked
            && self
                .call(context, site, |hsa| hsa.map(extent, value))
                .is_ok();
        let handle = match (claim, handle) {
            (Some(Ok(())), Object::Handle(handle)) if mapped => handle,
            (Some(Ok(())), _) => {
                lock(&world.state.mapped).remove(extent.address);
                return None;
            }
            (Some(Err(other)), _) if mapped => {
                self.flag_overlap(site, extent, other);
                return None;
            }
            _ => return None,
        };
        world.use_handle(value, |uses| uses.mappings += 1);
        world.account(|allowance| allowance.charge(Cost::SPLIT));
        handle.backing.state().aliases += 1;
        handle.backing.state().was_mapped = true;
        // What lies past the handle's end in a longer mapping is anybody's guess.
        handle.backing.state().forfeit |= bytes > handle.backing.bytes;
        let access = vec![Some(Permission::None); world.machine.agents.len()];
        let mut mapping = Mapping {
            extent,
            handle: value,
            backing: handle.backing.clone(),
            access,
            seen_by_cpu: false,
        };
        self.check_whole(site, extent);
        self.check_permissions(site, &mut mapping, &[]);
        self.query_mapping(&mapping);
        Some(Object::Mapping(Box::new(mapping)))
    }

    /// `unmap` with a size, which may take in the mappings that follow the one named.
    pub(super) fn unmap_span(
        &mut self,
        table: &mut Table,
        step: &Planned,
        index: usize,
        bytes: u64,
    ) {
        let span = Extent {
            bytes,
            ..table.groups[step.uses[0]].members[index].extent()
        };
        let mut places = vec![(step.uses[0], index)];
        for (id, group) in table.groups.iter().enumerate() {
            let follows = |(_, object): &(usize, &Object)| {
                let extent = object.extent();
                matches!(object, Object::Mapping(_))
                    && span.address < extent.address
                    && extent.end() <= span.end()
            };
            let covered = group.members.iter().enumerate().filter(follows);
            places.extend(covered.map(|(index, _)| (id, index)));
        }
        let mut mappings = Vec::new();
        for &(id, index) in &places {
            let member = &mut table.groups[id].members.to_mut()[index];
            self.verify(member, None);
            if let Object::Mapping(mapping) = member.bury() {
                mappings.push(*mapping);
            }
        }
        self.flush();
        let mut kept = self.unmap(&step.context, span, mappings).into_iter();
        for (id, index) in places {
            let group = &mut table.groups[id];
            match kept.next() {
                Some(mapping) => group.members.to_mut()[index] = Object::Mapping(mapping.into()),
                None => group.live -= 1,
            }
        }
    }

    /// Removes the mappings that `span` covers with one call, or returns them if that fails.
    pub(super) fn unmap(
        &mut self,
        context: &Context,
        span: Extent,
        mut mappings: Vec<Mapping>,
    ) -> Vec<Mapping> {
        let world = self.world;
        let site = Site::on(Call::Unmap, Vmem, span);
        for mapping in &mappings {
            world.use_handle(mapping.handle, |uses| uses.mappings -= 1);
        }
        let spanning = site.under(Circumstance::Span, mappings.len() > 1);
        let unmapped = self.call(context, spanning, |hsa| hsa.unmap(span)).is_ok();
        for mapping in &mut mappings {
            self.check_whole(
                site.under(Circumstance::CpuAccess, mapping.seen_by_cpu),
                mapping.extent,
            );
            if !unmapped {
                world.use_handle(mapping.handle, |uses| uses.mappings += 1);
                if context.may_succeed() {
                    mapping.access.fill(None);
                }
            }
        }
        if unmapped {
            mappings
                .drain(..)
                .for_each(|mapping| self.forget_mapping(site, mapping));
        }
        mappings
    }

    /// Checks that a mapping is gone, and settles what it cost.
    fn forget_mapping(&mut self, site: Site, mapping: Mapping) {
        let (world, extent) = (self.world, mapping.extent);
        self.check_closed(site, &mapping);
        lock(&world.state.mapped).remove(extent.address);
        if let Some(gpu) = world.gpu_of(mapping.backing.memory) {
            self.check_unmapped(
                extent.end() - 1,
                gpu,
                Flaw::StillLive,
                "a mapping that is gone",
            );
        }
        self.query_reserved(extent.address);
        // What replaces a CPU mapping need not merge with the rest of the reservation.
        if !(mapping.seen_by_cpu && lock(&world.state.seams).insert(extent.address)) {
            world.account(|allowance| allowance.refund(Cost::SPLIT));
        }
        world.state.vmem_returned.set(true);
        mapping.backing.state().aliases -= 1;
        world.let_go(mapping.backing);
    }
}
