//! Records allocate and free calls, for `[expect]` and for traces.

use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::tally::CallRecord;
use hsa_stress_protocol::Event;
use hsa_stress_scenario::Status;

use super::Runner;
use crate::lock;

/// How many call records go to the supervisor at once.
const RECORD_BATCH: usize = 1024;

impl Runner<'_> {
    #[inline]
    pub(super) fn is_recording(&self) -> bool {
        (self.world.job.record_calls || self.world.scenario.expect.is_some())
            && !self.world.state.rerun.is_set()
    }

    /// Records the latest call, which allocated on `agent` or else freed `address`.
    #[inline(always)]
    pub fn trace(&mut self, agent: Option<AgentId>, address: u64, status: Status) {
        let (Some(site), true) = (self.site, self.is_recording()) else {
            return;
        };
        let world = self.world;
        let record = CallRecord {
            call: site.call,
            agent: agent.map(|id| {
                (
                    world.machine.agents[id].label,
                    world.machine.agents[id].node,
                )
            }),
            size_bytes: agent.map_or(0, |_| site.bytes),
            address,
            status,
            correlation_id: world.state.last_correlation_id.fetch_add(1, Relaxed) + 1,
            start_ns: self.timed_ns.0,
            end_ns: self.timed_ns.1,
        };
        if world.scenario.expect.is_some() {
            lock(&world.state.tally).add(&record);
        }
        if world.job.record_calls {
            self.records.push(record);
        }
        if self.records.len() == RECORD_BATCH {
            self.send_records();
        }
    }

    pub fn send_records(&mut self) {
        if !self.records.is_empty() {
            self.world
                .outbox
                .send(&Event::Calls(std::mem::take(&mut self.records)));
        }
    }
}
