//! Adds up a scenario's allocate and free calls, and holds them against its `[expect]` table.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hsa_stress_scenario::{AgentRef, Call, Status, Totals};
use serde::{Deserialize, Serialize};

use super::Discrepancy;
use crate::signature::Flaw;

/// One allocate, create, free or release call of a scenario, as a profiler would trace it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CallRecord {
    /// The call.
    pub call: Call,
    /// The agent allocated from, and its node; none for a free.
    pub agent: Option<(AgentRef, u32)>,
    /// The size asked for; 0 for a free.
    pub size_bytes: u64,
    /// The address or handle; 0 if an allocation failed.
    pub address: u64,
    /// The status.
    pub status: Status,
    /// The call's number in its process, from 1.
    pub correlation_id: u64,
    /// When it began, on the monotonic clock.
    pub start_ns: u64,
    /// When it returned.
    pub end_ns: u64,
}

/// The calls so far. Like a profiler's trace, it counts failed calls too.
#[derive(Debug, Default)]
pub struct Tally {
    allocations: BTreeMap<u64, u64>,
    frees: u64,
    agents: BTreeSet<AgentRef>,
    /// Allocations less frees, by address.
    balance: HashMap<u64, i64>,
    malformed: Option<CallRecord>,
}

impl Tally {
    pub fn add(&mut self, record: &CallRecord) {
        let timed = 0 < record.start_ns && record.start_ns < record.end_ns;
        if !timed || record.correlation_id == 0 {
            self.malformed.get_or_insert(*record);
        }
        match record.agent {
            Some((agent, _)) => {
                *self.allocations.entry(record.size_bytes).or_default() += 1;
                self.agents.insert(agent);
            }
            None => self.frees += 1,
        }
        if record.status == Status::SUCCESS {
            let balance = self.balance.entry(record.address).or_default();
            *balance += if record.agent.is_some() { 1 } else { -1 };
            if *balance == 0 {
                self.balance.remove(&record.address);
            }
        }
    }

    /// Every way in which the calls differ from `totals`, each with the line at fault.
    pub fn compare(&self, totals: &Totals) -> Vec<(u32, Discrepancy)> {
        let line = |key: &str| totals.locations.get(key).map_or(0, |at| at.line);
        let mut wrong = Vec::new();
        let mut differs = |key, flaw, expected: u64, actual: u64, what: &str| {
            if expected != actual {
                wrong.push((
                    line(key),
                    Discrepancy::new(
                        flaw,
                        format!("{expected} {what}"),
                        format!("{actual} {what}"),
                    ),
                ));
            }
        };
        let listed = totals.by_size().unwrap_or_default();
        let made = self
            .allocations
            .keys()
            .filter(|_| totals.allocations.is_some());
        for &size in listed.keys().chain(made).collect::<BTreeSet<_>>() {
            let (expected, key) = listed.get(&size).copied().unwrap_or((0, "allocations"));
            let actual = self.allocations.get(&size).copied().unwrap_or(0);
            differs(
                key,
                Flaw::Allocations,
                expected,
                actual,
                &format!("allocations of {size} bytes"),
            );
        }
        if let Some(frees) = totals.frees {
            differs("frees", Flaw::Frees, frees, self.frees, "frees");
        }
        if let Some(agents) = totals.agents {
            differs(
                "agents",
                Flaw::Agents,
                agents,
                self.agents.len() as u64,
                "agents allocated from",
            );
        }
        if let Some((address, _)) = self
            .balance
            .iter()
            .filter(|(_, balance)| **balance > 0)
            .min()
        {
            let actual = format!("{address:#x} was allocated and not freed");
            wrong.push((
                line("expect"),
                Discrepancy::new(
                    Flaw::Records,
                    "the addresses freed are those allocated",
                    actual,
                ),
            ));
        }
        if let Some(record) = self.malformed {
            let expected = "every call starts after 0, ends after it starts, and has an id";
            wrong.push((
                line("expect"),
                Discrepancy::new(Flaw::Records, expected, format!("{record:?}")),
            ));
        }
        wrong
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(size_bytes: u64, address: u64) -> CallRecord {
        let agent = (size_bytes > 0).then_some((AgentRef::GPU, 1));
        let (call, status) = (Call::PoolAllocate, Status::SUCCESS);
        CallRecord {
            call,
            agent,
            size_bytes,
            address,
            status,
            correlation_id: 1,
            start_ns: 1,
            end_ns: 2,
        }
    }

    fn flaws(records: &[CallRecord]) -> Vec<Flaw> {
        let allocations = Some([("1 KiB".to_owned(), 1)].into());
        let totals = Totals {
            allocations,
            frees: Some(1),
            agents: Some(1),
            ..Totals::default()
        };
        let mut tally = Tally::default();
        records.iter().for_each(|record| tally.add(record));
        tally
            .compare(&totals)
            .into_iter()
            .map(|(_, wrong)| wrong.flaw)
            .collect()
    }

    #[test]
    fn other_sizes_addresses_and_times_are_each_noticed() {
        assert_eq!(flaws(&[record(1024, 8), record(0, 8)]), []);
        assert_eq!(flaws(&[record(1024, 8), record(0, 16)]), [Flaw::Records]);
        assert_eq!(
            flaws(&[record(2048, 8), record(0, 8)]),
            [Flaw::Allocations; 2]
        );
        assert_eq!(
            flaws(&[
                record(1024, 8),
                CallRecord {
                    end_ns: 1,
                    ..record(0, 8)
                }
            ]),
            [Flaw::Records]
        );
        assert_eq!(flaws(&[]), [Flaw::Allocations, Flaw::Frees, Flaw::Agents]);
    }
}
