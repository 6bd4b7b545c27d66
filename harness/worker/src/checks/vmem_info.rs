//! Asks `hsa_amd_pointer_info` about reservations and mappings, on releases that describe them.

use hsa_stress_model::Discrepancy;
use hsa_stress_model::object::{Extent, Mapping};
use hsa_stress_model::pointer::{self, Answer};
use hsa_stress_model::signature::MemoryKind::Vmem;
use hsa_stress_scenario::{Call, Check};

use crate::lock;
use crate::runner::{Runner, Site};

impl Runner<'_> {
    /// Asks about an address, and reports what `judge` finds wrong with the answer.
    fn query_vmem<Wrong: IntoIterator<Item = Discrepancy>>(
        &mut self,
        address: u64,

        judge: impl FnOnce(&Answer) -> Wrong,
    ) {
        if !self.world.contract.describes_vmem || !self.world.runs(Check::Query) {
            return;
        }
        let site = Site::new(Call::PointerInfo, Vmem, [address, 0], 0);
        let answer = self.aside(site, |hsa| hsa.pointer_info(address));
        for wrong in answer.as_ref().map(judge).into_iter().flatten() {
            self.flag(Check::Query, site, wrong);
        }
    }

    /// Asks about a mapping at its first and its last byte.
    pub fn query_mapping(&mut self, mapping: &Mapping) {
        let extent = mapping.extent;
        let owner = self.world.machine.memories[mapping.backing.memory].owner;
        for address in [extent.address, extent.end() - 1] {
            self.query_vmem(address, |answer| {
                pointer::in_mapping(extent, owner, address, answer)
            });
        }
    }

    /// Asks about a reserved address, unless something is mapped there, or another thread may map it.
    pub fn query_reserved(&mut self, address: u64) {
        let is_free = self.is_alone() && !lock(&self.world.state.mapped).holds(address);
        if let Some(reservation) = self.world.reservation_at(address).filter(|_| is_free) {
            self.query_vmem(address, |answer| {
                pointer::in_reservation(reservation.extent, reservation.registered, answer)
            });
        }
    }

    /// Asks about a reservation at its first and its last byte, and just past it.
    pub fn query_reservation(&mut self, range: Extent) {
        self.query_reserved(range.address);
        self.query_reserved(range.end() - 1);
        self.query_vmem(range.end(), |answer| {
            pointer::past_reservation(range, answer)
        });
    }

    /// Checks that a reservation is unknown once it has been freed.
    pub fn query_unreserved(&mut self, range: Extent) {
        if self.is_alone() {
            self.query_vmem(range.end() - 1, pointer::unreserved);
        }
    }
}
