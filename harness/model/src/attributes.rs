//! What the attributes of agents, regions and pools must satisfy.

use super::Discrepancy;
use crate::machine::{Machine, Memory, MemoryId, Reach};
use crate::signature::Flaw;

/// A discrepancy, and the memory that it is about.
pub type About = (Option<MemoryId>, Discrepancy);

fn title(machine: &Machine, id: MemoryId) -> String {
    let grain = machine.memories[id]
        .grain
        .map_or("unnamed", |grain| grain.word());
    format!("the {grain} memory of {}", machine.owner(id).label)
}

/// Attributes that contradict each other. `as_regions` holds pools as the region calls see them.
pub fn contradictions(machine: &Machine, as_regions: &[(MemoryId, Memory)]) -> Vec<About> {
    let mut wrong = Vec::new();
    let mut require = |id, holds: bool, rule: &str, actual: &dyn Fn() -> String| {
        if !holds {
            let expected = format!("{} {rule}", title(machine, id));
            wrong.push((
                Some(id),
                Discrepancy::new(Flaw::Inconsistent, expected, actual()),
            ));
        }
    };
    for (id, memory) in machine
        .memories
        .iter()
        .enumerate()
        .filter(|(_, m)| m.allocatable)
    {
        let (owner, show) = (machine.owner(id), &|| format!("{memory:?}"));
        let sane = memory.alignment_bytes.is_power_of_two() && memory.granule_bytes > 0;
        require(
            id,
            sane,
            "has a granule, and an alignment that is a power of two",
            show,
        );
        require(
            id,
            memory.max_bytes >= memory.granule_bytes,
            "accepts a request of one granule",
            show,
        );
        require(
            id,
            memory.reach[memory.owner] != Reach::Never,
            "can be reached by its owner",
            show,
        );
        if owner.is_gpu() {
            require(
                id,
                memory.max_bytes <= memory.size_bytes,
                "accepts no more than its size",
                show,
            );
            let free = owner.free_bytes.unwrap_or(0);
            let fits = free <= memory.size_bytes || owner.uses_host_ram;
            require(id, fits, "has no more free than its size", &|| {
                format!("{free} bytes free of {}", memory.size_bytes)
            });
        }
    }
    for (id, region) in as_regions {
        let pool = &machine.memories[*id];
        let rule = "is the same as a region and as a pool";
        require(*id, region == pool, rule, &|| {
            format!("region {region:?}, pool {pool:?}")
        });
    }
    wrong
}

/// Whether two descriptions have the same agents and memories in the same order.
pub fn same_shape(old: &Machine, new: &Machine) -> bool {
    let shape = |machine: &Machine| -> Vec<_> {
        machine
            .agents
            .iter()
            .map(|a| (a.label, a.node, a.pools.clone(), a.regions.clone()))
            .collect()
    };
    shape(old) == shape(new)
}

/// Attributes that have changed, which none may.
pub fn changes(old: &Machine, new: &Machine) -> Vec<About> {
    if !same_shape(old, new) {
        let [expected, actual] = [old, new].map(|m| {
            format!(
                "{} agents with {} memories",
                m.agents.len(),
                m.memories.len()
            )
        });
        return vec![(
            None,
            Discrepancy::new(
                Flaw::AttributeChanged,
                format!("the same {expected}"),
                actual,
            ),
        )];
    }
    let mut wrong = Vec::new();
    for (id, (before, now)) in old.memories.iter().zip(&new.memories).enumerate() {
        if before.max_bytes != now.max_bytes {
            let expected = format!(
                "ALLOC_MAX_SIZE of {} stays {}",
                title(old, id),
                before.max_bytes
            );
            let actual = format!("it is now {}", now.max_bytes);
            wrong.push((
                Some(id),
                Discrepancy::new(Flaw::MaxSizeChanged, expected, actual),
            ));
        }
        if *before
            != (Memory {
                max_bytes: before.max_bytes,
                ..now.clone()
            })
        {
            let expected = format!("{} stays {before:?}", title(old, id));
            wrong.push((
                Some(id),
                Discrepancy::new(Flaw::AttributeChanged, expected, format!("{now:?}")),
            ));
        }
    }
    if old.features != new.features {
        let [expected, actual] =
            [old, new].map(|machine| format!("features {:?}", machine.features));
        wrong.push((
            None,
            Discrepancy::new(Flaw::AttributeChanged, expected, actual),
        ));
    }
    wrong
}
