//! Numbers a trace's agents afresh, so that a replay needs no more of them than the trace used.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_replay::notes::Notes;
use hsa_stress_scenario::{AgentKind, AgentRef};

use super::Entries;

/// Closes the gaps among the `used` agents of each kind, and keeps their order.
pub(super) fn renumber(entries: Entries, used: BTreeSet<AgentRef>, notes: &mut Notes) -> Entries {
    let mut moved = BTreeMap::new();
    for &kind in AgentKind::ALL {
        let of_kind = |agent: &&AgentRef| matches!(agent, AgentRef::Nth(own, _) if *own == kind);
        let numbered = (0..=u16::MAX).map(|index| AgentRef::Nth(kind, index));
        let pairs = used.iter().filter(of_kind).copied().zip(numbered);
        moved.extend(pairs.filter(|(old, new)| old != new));
    }
    if !moved.is_empty() {
        let moves = Vec::from_iter(moved.iter().map(|(old, new)| format!("{old} as {new}")));
        let moves = moves.join(", ");
        notes.push(format!("unused agents are not counted: replayed {moves}"));
    }
    Box::new(entries.map(move |entry| {
        let mut entry = entry?;
        for agent in entry.call.agents_mut() {
            *agent = *moved.get(agent).unwrap_or(agent);
        }
        Ok(entry)
    }))
}
