//! The checks of leaks and costs.
//!
//! The program goes through its steps many times. The first round fills the runtime's caches, and
//! the others are measured against what was held after it.

use std::collections::HashSet;

use hsa_stress_model::allowance::Cost;
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::{Mismatch, Resource};

use super::code::{Code, number};
use super::objects::Kind;
use super::{Program, ROUNDS};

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
        let mut counted = HashSet::new();
        let costs = self.live().map(|slot| {
            let batch = &self.batches[slot.batch];
            let bytes = self.batches[batch.origin].size(slot.index).here;
            let owner = self.machine.memories[batch.place.memory].owner;
            let gpu = Some(owner).filter(|&owner| self.machine.agents[owner].is_gpu());
            let own = match batch.kind {
                kind if kind.is_descriptor() => Cost::DESCRIPTOR,
                Kind::Reservation => return Cost::addresses(bytes),
                Kind::Imported | Kind::Attached => Cost::addresses(bytes),
                _ => Cost::SPLIT,
            };
            // Memory is paid for once, however many objects show it.
            let first = counted.insert((batch.origin, slot.index));
            first
                .then(|| Cost::buffer(gpu, bytes))
                .map_or(own, |buffer| buffer.plus(own))
        });
        let part: fn(Cost) -> u64 = match resource {
            Resource::Vram => |cost| cost.gpu.map_or(0, |_| cost.memory_bytes),
            Resource::AddressSpace => |cost| cost.address_bytes,
            Resource::Mappings => |cost| cost.mappings,
            Resource::Descriptors => |cost| cost.descriptors,
            Resource::Gtt | Resource::Heap | Resource::Threads => return None,
        };
        Some(costs.map(part).sum())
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
            Resource::Vram | Resource::Gtt | Resource::AddressSpace | Resource::Heap => 4096,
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
