//! `until = "refused"`: finds the ceiling, and holds the free memory reported against it.

use std::time::Duration;

use hsa_stress_scenario::op::Alloc;
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Call, Check, Status, Via, limits};

use super::alloc;
use super::sizes::{Measured, bytes_of};
use crate::action::{Action, Claim, Executor, Report, Site};
use crate::allowance::VRAM_BLOCK_BYTES;
use crate::ceiling::{Ceiling, Refuser};
use crate::checks::results;
use crate::groups::Group;
use crate::machine::AgentId;
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::{Flaw, MemoryKind};

/// How often the runtime's figure must disagree with real attempts in a row. A neighbour could
/// make it do so once.
const DISAGREEMENTS: u32 = 5;
/// The pause before another attempt, in which memory freed earlier can come back.
const PAUSE: Duration = Duration::from_millis(40);
/// How far the figure may be off through rounding.
const SLACK_BYTES: u64 = 4 * VRAM_BLOCK_BYTES;
/// In how many rounds of a loop the ceiling is reported.
const REPORTED_ROUNDS: u64 = 16;

#[inline(never)]
pub fn until_refused(
    run: &mut Run<impl Executor>,
    group: &mut Group,
    step: &Planned,
    keys: &Alloc,
) {
    let (world, place, line) = (run.world, step.place(), step.context.line);
    let refusals = step.context.expect.unwrap_or(&[Status::OUT_OF_RESOURCES]);
    let allowed = [refusals, &[Status::SUCCESS]].concat();
    let mut context = step.context.expecting(&allowed);
    let gpu = world.machine.vram_of(place.memory);
    let reported = |run: &Run<_>| Executor::runtime_free_bytes(run.executor, gpu?);
    let runtime_free_bytes = reported(run);
    if gpu.is_some() && runtime_free_bytes.is_none() {
        let why = || "the runtime does not report a GPU's free memory (MEMORY_AVAIL)".into();
        run.not_checked(Check::Query, why);
    }
    let checks_free = gpu.is_some() && run.may_check(Check::Query, "free memory");
    let driver_free_bytes = gpu.and_then(|gpu| run.executor.driver_free_bytes(gpu));
    let at_least = keys
        .at_least
        .map_or(0, |size| bytes_of(run, size, Some(place.memory)));
    let sizes = Measured::new(run, step, &keys.size);
    // The driver's figure rounds every buffer up, so small ones make it too low.
    let held = run.state().allowance.total(|on| on == gpu);
    let rounding = held.mappings * VRAM_BLOCK_BYTES;
    // Memory that the runtime has leaked counts as room, though the driver's figure lacks it.
    let free_at_start = gpu.and_then(|gpu| world.machine.agents[gpu].free_bytes);
    let unused = free_at_start.map(|free| free.saturating_sub(held.memory_bytes));
    let room_bytes = unused.max(driver_free_bytes).unwrap_or(u64::MAX);
    let (mut granted, mut objects, mut too_low, mut too_high) = (0_u64, 0, 0, 0);
    let (refused_by, reason) = loop {
        let size = sizes.nth(run, objects);
        if objects == limits::COUNT {
            break (
                Refuser::Limit,
                format!("one step makes at most {objects} objects"),
            );
        } else if let Err(figures) = alloc::admit(run, place.memory, size) {
            break (Refuser::Budget, figures);
        }
        let free = reported(run).filter(|_| checks_free);
        let least_bytes = size.saturating_sub(rounding + VRAM_BLOCK_BYTES - 1);
        let ample_bytes = size.saturating_add(SLACK_BYTES);
        if let Some(gpu) = gpu.filter(|_| checks_free) {
            let claim = Claim::FreeMemory {
                gpu,
                least_bytes,
                ample_bytes,
            };
            results::claim(run, &Site::at(Call::AgentInfo, MemoryKind::Vram, 0), claim);
        }
        let made = alloc::one(run, group, step, &context, keys, size);
        let of_pages = Site::new(Call::PoolAllocate, MemoryKind::System, [size, 0], size);
        let site = run.site.unwrap_or(of_pages);
        match made {
            Ok(value) => {
                context.only_after = Some(value);

                if (granted..granted.saturating_add(size)).contains(&at_least.wrapping_sub(1)) {
                    results::claim(run, &site, Claim::Granted(value));
                }
                (granted, objects, too_high) = (granted.saturating_add(size), objects + 1, 0);
                let whole_blocks = granted.is_multiple_of(VRAM_BLOCK_BYTES) && world.counts();
                let short = free.is_some_and(|free| free < least_bytes);
                too_low = if whole_blocks && short {
                    too_low + 1
                } else {
                    0
                };
                if too_low == DISAGREEMENTS {
                    flag_free_memory(run, gpu, size, "were granted");
                }
                if granted > world.machine.memories[place.memory].size_bytes && gpu.is_some() {
                    results::claim(run, &site, Claim::Refused(value));
                    let actual = format!("{} granted", bytes(granted));
                    let expected = "a refusal once the pool is full";
                    run.flag(Check::Status, site, Flaw::Overcommitted, expected, &actual);
                    break (
                        Refuser::Limit,
                        "more was granted than the pool holds".into(),
                    );
                }
            }
            Err(_) if place.via == Via::System => {
                break (Refuser::Limit, run.executor.scarcity(site));
            }
            Err(Status::SUCCESS) => break (Refuser::Runtime, "success with no result".into()),
            Err(status @ Status::OUT_OF_RESOURCES) => {
                let has_room = |free| free >= Some(ample_bytes);
                let unexplained =
                    !run.executor.was_injected() && run.executor.process_shortage(size).is_none();
                too_high += 1;
                let early = unexplained && (has_room(free) || granted < at_least);
                if early && too_high < DISAGREEMENTS && run.perform(Action::Pause(PAUSE)) {
                    continue;
                } else if unexplained && has_room(free) && has_room(reported(run)) {
                    flag_free_memory(run, gpu, size, "were refused");
                }
                break (
                    Refuser::Runtime,
                    format!("{status}: {}", run.executor.scarcity(site)),
                );
            }
            Err(status) => break (Refuser::Runtime, status.to_string()),
        }
    };
    let ceiling = Ceiling {
        line,
        bytes: granted,
        objects,
        refused_by,
        reason,
        runtime_free_bytes,
        driver_free_bytes,
    };
    if granted < at_least && at_least > room_bytes {
        let [asked, short] = [at_least, at_least - room_bytes].map(bytes);
        let why = || format!("`at-least` on line {line} is {asked}, {short} more than was free");
        run.not_checked(Check::Status, why);
    } else if granted < at_least {
        refused_early(run, &ceiling, at_least);
    }
    if run.position.iteration < REPORTED_ROUNDS && run.thread.unwrap_or(0) == 0 {
        run.executor.report(Report::Ceiling(ceiling));
    }
}

fn refused_early(run: &mut Run<impl Executor>, ceiling: &Ceiling, at_least: u64) {
    let Ceiling { line, reason, .. } = ceiling;
    if ceiling.refused_by != Refuser::Runtime {
        run.not_checked(Check::Status, || {
            format!("`at-least` on line {line}: {reason}")
        });
    } else if let Some(site) = run.site.filter(|_| !run.executor.was_injected())
        && !run.state().call_failed
    {
        let expected = format!("at least {}", bytes(at_least));
        let actual = format!("{} granted, then {reason}", bytes(ceiling.bytes));
        run.flag(Check::Status, site, Flaw::RefusedEarly, &expected, &actual);
    }
}

/// Reports the runtime's figure, the driver's and the real attempts, side by side.
fn flag_free_memory(run: &mut Run<impl Executor>, gpu: Option<AgentId>, size: u64, result: &str) {
    let Some(gpu) = gpu else { return };
    let text = |free: Option<u64>| free.map_or("nothing".to_owned(), bytes);
    let actual = format!(
        "the runtime reports {} free and the driver {}, and {DISAGREEMENTS} requests for {} {result}",
        text(run.executor.runtime_free_bytes(gpu)),
        text(run.executor.driver_free_bytes(gpu)),
        bytes(size)
    );
    let site = Site::at(Call::AgentInfo, MemoryKind::Vram, 0);
    let expected = "MEMORY_AVAIL is what can be allocated";
    run.flag(Check::Query, site, Flaw::FreeMemory, expected, &actual);
}
