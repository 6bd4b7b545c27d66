//! The checks of leaks and costs.
//!
//! The program goes through its steps many times. The first round fills the runtime's caches, and
//! the others are measured against what was held after it.

use std::collections::HashSet;

use super::code::{Code, number};
use super::objects::Kind;
use super::{Program, ROUNDS};
use crate::plan::Planned;
use crate::results::{Mismatch, Resource};

/// The unit in which ROCr takes VRAM from the driver.
const VRAM_BLOCK_BYTES: u64 = 2 << 20;

/// The C that reads how much of a resource is held.
fn gauge(resource: Resource) -> &'static str {
    match resource {
        Resource::Vram => "gpu_memory_used(\"vram\")",
        Resource::Gtt => "gpu_memory_used(\"gtt\")",
        Resource::Heap => "heap_used()",
        Resource::AddressSpace => "number_in(\"/proc/self/statm\") * 4096",
        Resource::Mappings => "lines_in(\"/proc/self/maps\")",
        Resource::Descriptors => "entries_in(\"/proc/self/fd\")",
        Resource::Threads => "entries_in(\"/proc/self/task\")",
    }
}

impl Program<'_> {
    /// The most that the live objects may hold of a resource, where that can be told.
    fn allowance(&self, resource: Resource) -> Option<u64> {
        let live = || self.live().map(|slot| (slot, &self.batches[slot.batch]));
        match resource {
            Resource::Descriptors => {
                Some(live().filter(|(_, b)| b.kind.is_descriptor()).count() as u64)
            }
            Resource::Vram => {
                let mut counted = HashSet::new();
                let holders = live().filter(|(slot, batch)| {
                    let on_gpu = self.machine.owner(batch.place.memory).is_gpu();
                    on_gpu
                        && batch.kind != Kind::Reservation
                        && counted.insert((batch.origin, slot.index))
                });
                let sizes =
                    holders.map(|(slot, batch)| self.batches[batch.origin].size(slot.index).here);
                Some(
                    sizes
                        .map(|bytes| bytes.next_multiple_of(VRAM_BLOCK_BYTES))
                        .sum(),
                )
            }
            _ => None,
        }
    }

    /// After the top-level step that the finding is in, checks that no more is held than may be.
    pub(super) fn watch_usage(&mut self, planned: &Planned) {
        let mut blamed = false;
        planned.visit(&mut |inner| blamed |= inner.context.line == self.failure.finding.line);
        if let Mismatch::Holds(resource) = self.signature.mismatch
            && let Some(most) = self.allowance(resource).filter(|_| blamed)
        {
            let (gauge, most) = (gauge(resource), number(most));
            self.probe(&format!(
                "if (round == 1) CHECK({gauge} - before, <=, {most});"
            ));
        }
    }

    /// Runs `body` for many rounds, and checks that what is held does not grow with them.
    pub(super) fn measure_rounds(&mut self, resource: Resource, body: Code) {
        let gauge = gauge(resource);
        // Half of what the smallest leak in each round would add up to.
        let slack = match resource {
            Resource::Vram | Resource::Gtt | Resource::AddressSpace => 4096,
            Resource::Heap => 32,
            Resource::Mappings | Resource::Descriptors | Resource::Threads => 1,
        } * ROUNDS
            / 2;
        self.code.line("long long before = 0;");
        let mut round = Code::default();
        round.line(format!(
            "if (round == 1) before = {gauge}; /* Round 0 fills the caches. */"
        ));
        round.append(body);
        self.code.block(
            &format!("for (int round = 0; round <= {ROUNDS}; round++)"),
            round,
        );
        self.probe(&format!("CHECK({gauge} - before, <=, {slack});"));
    }
}
