//! `until = "refused"`: finds the ceiling, and holds the free memory reported against it.

use std::time::Duration;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::allowance::VRAM_BLOCK_BYTES;
use hsa_stress_model::machine::{AgentId, Place};
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::table::Table;
use hsa_stress_protocol::Event;
use hsa_stress_protocol::results::{Ceiling, Refuser};
use hsa_stress_scenario::op::Alloc;
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Call, Check, Status, Via, limits};

use crate::runner::{Runner, Site};
use crate::{Flow, lock};

/// How often the runtime's figure must disagree with real attempts in a row. A neighbour could
/// make it do so once.
const DISAGREEMENTS: u32 = 5;
/// The pause before another attempt, in which memory freed earlier can come back.
const PAUSE: Duration = Duration::from_millis(40);
/// How far the figure may be off through rounding.
const SLACK_BYTES: u64 = 4 * VRAM_BLOCK_BYTES;

impl Runner<'_> {
    pub(super) fn until_refused(
        &mut self,
        table: &mut Table,
        step: &Planned,
        keys: &Alloc,
        place: Place,
    ) -> Flow {
        let world = self.world;
        let mut allowed = step
            .context
            .expect
            .map_or(vec![Status::OUT_OF_RESOURCES], <[_]>::to_vec);
        allowed.push(Status::SUCCESS);
        let context = step.context.expecting(&allowed);

        let gpu = world
            .gpu_of(place.memory)
            .filter(|&gpu| !world.machine.agents[gpu].uses_host_ram);
        let reported = |this: &Self| gpu.and_then(|gpu| this.runtime_free_bytes(gpu));
        let (runtime_free_bytes, driver_free_bytes) = (
            reported(self),
            gpu.and_then(|gpu| self.driver_free_bytes(gpu)),
        );
        let at_least = keys
            .at_least
            .map_or(0, |size| self.bytes_of(size, place.memory));
        let sizes = self.size_source(step, &keys.size, place.memory);
        // The driver's figure rounds every buffer up, so small ones make it too low.
        let rounding =
            lock(&world.state.allowance).total(|on| on == gpu).mappings * VRAM_BLOCK_BYTES;
        let (mut granted, mut objects, mut too_low, mut too_high) = (0_u64, 0, 0, 0);
        let (refused_by, reason) = loop {
            let size = self.next_size(&sizes, objects);
            if objects == limits::COUNT {
                break (
                    Refuser::Limit,
                    format!("one step makes at most {objects} objects"),
                );
            } else if let Err(figures) = world.budget.admit(place.memory, size) {
                break (Refuser::Budget, figures);
            }
            let free = reported(self).filter(|_| self.is_alone());
            match self.make_one(step, &context, keys, size) {
                Ok(object) => {
                    table.groups[step.makes].push(object, self.line);
                    (granted, objects, too_high) = (granted.saturating_add(size), objects + 1, 0);
                    let whole_blocks = granted.is_multiple_of(VRAM_BLOCK_BYTES) && world.counts();
                    let short =
                        |free: u64| whole_blocks && free + rounding + VRAM_BLOCK_BYTES <= size;
                    too_low = if free.is_some_and(short) {
                        too_low + 1
                    } else {
                        0
                    };
                    if too_low == DISAGREEMENTS {
                        self.flag_free_memory(gpu, size, "were granted");
                    }
                    if granted > world.machine.memories[place.memory].size_bytes && gpu.is_some() {
                        self.flag_total(
                            Flaw::Overcommitted,
                            "a refusal once the pool is full".into(),
                            granted,
                            "",
                        );
                        break (
                            Refuser::Limit,
                            "more was granted than the pool holds".into(),
                        );
                    }
                }
                Err(_) if place.via == Via::System => break (Refuser::Limit, self.scarcity(size)),
                Err(Status::SUCCESS) => break (Refuser::Runtime, "success with no result".into()),
                Err(status) => {
                    let has_room = |free: Option<u64>| {
                        free.is_some_and(|free| free >= size.saturating_add(SLACK_BYTES))
                    };
                    let puzzling = status == Status::OUT_OF_RESOURCES
                        && !self.injected
                        && self.process_shortage(size).is_none();
                    too_high += 1;
                    if puzzling
                        && too_high < DISAGREEMENTS
                        && (has_room(free) || granted < at_least)
                    {
                        std::thread::sleep(PAUSE);
                        continue;
                    } else if puzzling && has_room(free) && has_room(reported(self)) {
                        self.flag_free_memory(gpu, size, "were refused");
                    }
                    break (Refuser::Runtime, self.explain(status, size));
                }
            }
        };
        if granted < at_least {
            match refused_by {
                Refuser::Runtime if self.injected || world.state.derailed.is_set() => {}
                Refuser::Runtime => self.flag_total(
                    Flaw::RefusedEarly,
                    format!("at least {}", bytes(at_least)),
                    granted,
                    &reason,
                ),
                _ => world.not_checked(Check::Status, || {
                    format!("`at-least` on line {}: {reason}", self.line)
                }),
            }
        }
        if !world.state.rerun.is_set() && self.iteration < 16 && self.thread.unwrap_or(0) == 0 {
            let line = self.line;
            let ceiling = Ceiling {
                line,
                bytes: granted,
                objects,
                refused_by,
                reason,
                runtime_free_bytes,
                driver_free_bytes,
            };
            world.outbox.send(&Event::Ceiling(ceiling));
        }
        Ok(())
    }

    fn flag_total(&self, flaw: Flaw, expected: String, granted: u64, then: &str) {
        let actual = format!(
            "{} granted{}{then}",
            bytes(granted),
            if then.is_empty() { "" } else { ", then " }
        );
        self.site.into_iter().for_each(|site| {
            self.flag(
                Check::Status,
                site,
                Discrepancy::new(flaw, &expected, &actual),
            )
        });
    }

    /// Reports the runtime's figure, the driver's and the real attempts, side by side.
    fn flag_free_memory(&self, gpu: Option<AgentId>, size: u64, result: &str) {
        let Some(gpu) = gpu else { return };
        let [runtime, driver] = [self.runtime_free_bytes(gpu), self.driver_free_bytes(gpu)]
            .map(|free| free.map_or("nothing".to_owned(), bytes));
        let attempts = format!("{DISAGREEMENTS} requests for {} {result}", bytes(size));
        let actual =
            format!("the runtime reports {runtime} free and the driver {driver}, and {attempts}");
        let site = Site {
            memory: Some(MemoryKind::Vram),
            ..Site::bare(Call::AgentInfo)
        };
        self.flag(
            Check::Query,
            site,
            Discrepancy::new(
                Flaw::FreeMemory,
                "MEMORY_AVAIL is what can be allocated",
                actual,
            ),
        );
    }
}
