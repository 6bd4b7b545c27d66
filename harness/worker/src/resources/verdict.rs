//! Turns what the counters did into findings, running the steps again while one is in doubt.

use std::time::{Duration, Instant};

use hsa_stress_model::evidence::{self, Judgement, Rise};
use hsa_stress_model::signature::{Circumstance, Mismatch, Resource, Signature};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::Check;

use super::meter::{PATIENCE, Source};
use super::watch::{Gauge, Watch};
use crate::runner::Runner;
use crate::{Flow, lock};

/// The allocator's own caches move the heap by about this much.
const HEAP_FLOOR_BYTES: u64 = 64 << 10;
/// What the runtime may keep for good of a resource measured in bytes, with no reason that shows.
const KEPT_BYTES: u64 = 4 << 20;
/// The address space that the C library reserves for a thread's heap.
const ARENA_BYTES: u64 = 64 << 20;
/// A shared counter that falls this far below its baseline has been moved by someone else.
const STRAY_BYTES: i64 = 32 << 20;

impl Runner<'_> {
    fn judge_gauge(&self, gauge: &Gauge) -> Judgement {
        // The C library's caches of small blocks and of stacks take a few passes to fill, so the
        // counts that they move need as many as a shared one.
        let (cached, floor) = match gauge.meter.resource {
            Resource::Heap => (true, HEAP_FLOOR_BYTES),
            // Threads start in `parallel`, and for each asynchronous copy between CPUs.
            Resource::AddressSpace | Resource::Mappings => (self.world.state.first_use.is_set(), 0),
            _ => (false, 0),
        };
        evidence::judge(&gauge.history, cached || gauge.meter.is_shared(), floor)
    }

    /// Judges the counters after the first pass, which took `first`. `pass` runs the steps again
    /// and gives everything back; no further one starts that could not end by `deadline`.
    pub fn judge_resources(
        &mut self,
        first: Duration,
        deadline: Instant,
        mut pass: impl FnMut(&mut Self) -> Flow,
    ) -> Flow {
        let (world, mut took) = (self.world, first);
        for done in 1.. {
            let Some(mut watch) = self.watch.take() else {
                break;
            };
            self.end_pass(&mut watch);
            self.measure_drift(&mut watch, took.min(Duration::from_secs(20)));
            let in_doubt = self.close_settled(&mut watch);
            self.watch = Some(watch);
            let Some(resource) = in_doubt else { break };
            // Steps that run for a time are cut short in later passes.
            let expected = if done == 1 {
                took.saturating_sub(world.scenario.named_time())
            } else {
                took
            };
            if Instant::now() + expected * 3 > deadline {
                let why = || {
                    format!(
                        "the count of {resource} rose, and there was no time to run the steps again"
                    )
                };
                [Check::Leak, Check::Cost]
                    .into_iter()
                    .for_each(|check| world.not_checked(check, why));
                break;
            }
            world.state.rerun.set(true);
            self.warm_up();
            self.begin_pass(evidence::is_deciding(done));
            let started = Instant::now();
            pass(self)?;
            took = started.elapsed();
        }
        Ok(())
    }

    /// Rests for as long as a pass took, to see what the shared counters in doubt do by themselves.
    fn measure_drift(&self, watch: &mut Watch, pause: Duration) {
        // The first pass only raises the doubt, and its own time may be long.
        let doubted = |gauge: &&mut Gauge| {
            gauge.active
                && gauge.meter.is_shared()
                && gauge.history.len() > 1
                && self.judge_gauge(gauge) != Judgement::Cleared
        };
        let doubted: Vec<_> = watch
            .gauges
            .iter_mut()
            .filter(doubted)
            .map(|gauge| (self.read(&gauge.meter), gauge))
            .collect();
        let lateness = doubted
            .iter()
            .map(|(_, gauge)| gauge.meter.lateness * 2)
            .max();
        lateness
            .into_iter()
            .for_each(|lateness| std::thread::sleep(pause + lateness));
        for (before, gauge) in doubted {
            let drift = before
                .zip(self.read(&gauge.meter))
                .map_or(0, |(before, now)| now.abs_diff(before));
            gauge.meter.noisy |= drift > 0;
            gauge
                .history
                .last_mut()
                .into_iter()
                .for_each(|pass| pass.drift = drift);
        }
    }

    /// Reports and stops reading every counter whose case is closed. Returns one that is not.
    fn close_settled(&self, watch: &mut Watch) -> Option<Resource> {
        let mut blamed = Vec::new();
        for gauge in watch.gauges.iter_mut().filter(|gauge| gauge.active) {
            let subject = (gauge.meter.gpu, gauge.meter.resource);
            let judgement = if blamed.contains(&subject) {
                Judgement::Cleared
            } else {
                self.judge_gauge(gauge)
            };
            gauge.active = judgement == Judgement::Open;
            gauge.meter.noisy |= gauge.meter.is_shared()
                && gauge
                    .history
                    .iter()
                    .any(|pass| pass.residual < -STRAY_BYTES);
            if self.report_judgement(gauge, judgement) {
                blamed.push(subject);
            }
        }
        let in_doubt = watch
            .gauges
            .iter()
            .find(|gauge| gauge.active)
            .map(|gauge| gauge.meter.resource);
        let of_gpus = watch
            .gauges
            .chunk_by(|a, b| a.meter.gpu == b.meter.gpu)
            .filter(|_| in_doubt.is_none());
        for gauges in of_gpus.filter(|gauges| gauges.iter().any(|gauge| gauge.meter.noisy)) {
            let Some(gpu) = gauges[0]
                .meter
                .gpu
                .filter(|_| gauges.iter().all(|gauge| gauge.meter.is_shared()))
            else {
                continue;
            };
            let label = self.world.machine.agents[gpu].label;
            let why = || {
                format!(
                    "other processes move every counter of {label}'s memory, so only a large leak would show"
                )
            };
            [Check::Leak, Check::Cost]
                .into_iter()
                .for_each(|check| self.world.not_checked(check, why));
        }
        in_doubt
    }

    /// Returns whether there was anything to report.
    fn report_judgement(&self, gauge: &Gauge, judgement: Judgement) -> bool {
        let (resource, passes) = (gauge.meter.resource, gauge.history.len());
        let all_back = "everything that was given back comes back";
        match judgement {
            Judgement::Grows { least, culprit } => {
                let actual = format!(
                    "each of {passes} runs of the steps left at least {} more",
                    resource.amount(least)
                );
                self.report_counter(gauge, Check::Leak, culprit, least, all_back, actual);
            }
            Judgement::Holds(rises) => {
                for (check, rise) in rises {
                    let expected = if check == Check::Leak {
                        "what this gives back comes back now"
                    } else {
                        "no more than such a step costs"
                    };
                    let actual = format!(
                        "{} too many, in each of {passes} runs of the steps",
                        resource.amount(rise.amount)
                    );
                    self.report_counter(gauge, check, Some(rise), rise.amount, expected, actual);
                }
            }
            Judgement::Cleared if let Some(kept) = self.kept(gauge) => {
                let actual = format!(
                    "{} stayed after the first run of the steps",
                    resource.amount(kept)
                );
                self.report_counter(
                    gauge,
                    Check::Leak,
                    gauge.history[0].culprit(),
                    kept,
                    all_back,
                    actual,
                );
            }
            Judgement::Cleared | Judgement::Open => return false,
        }
        true
    }

    /// What the first pass left for good, where a private counter shows it and no first use
    /// explains it. That is a leak which does not recur, or a cache with no bound but its first size.
    fn kept(&self, gauge: &Gauge) -> Option<u64> {
        let least = match (&gauge.meter.source, gauge.meter.resource) {
            (Source::Process(_), _) | (_, Resource::AddressSpace) => KEPT_BYTES,
            (_, Resource::Descriptors) => 1,
            _ => return None,
        };
        let explained = self.world.state.first_use.is_set();
        let is_kept = |&kept: &u64| {
            // Any thread of the runtime may be given an arena, whenever it first allocates.
            let arenas = gauge.meter.resource == Resource::AddressSpace
                && [1, 2]
                    .iter()
                    .any(|count| kept.abs_diff(count * ARENA_BYTES) < KEPT_BYTES);
            !explained && !arenas && kept >= least
        };
        let at_end = gauge.carried + gauge.history.last()?.residual;
        let mut kept = u64::try_from(at_end).ok().filter(is_kept)?;
        // A thread that is making its arena holds more for a moment, which on a loaded machine can
        // outlast both passes. What is kept for good is still there after a wait.
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            std::thread::sleep(PATIENCE / 50);
            kept = u64::try_from(at_end + self.read(&gauge.meter)? - gauge.latest())
                .ok()
                .filter(is_kept)?;
        }
        Some(kept)
    }

    fn report_counter(
        &self,
        gauge: &Gauge,
        check: Check,
        rise: Option<Rise>,
        amount: u64,
        expected: &str,
        actual: String,
    ) {
        let (call, memory) = rise.map_or((None, None), |rise| (rise.call, rise.memory));
        let signature = Signature {
            check,
            call,
            memory,
            mismatch: Mismatch::Holds(gauge.meter.resource),
        };
        let padding = *lock(&self.world.state.padding);
        let is_padding = match gauge.meter.resource {
            Resource::AddressSpace => amount <= padding.address_bytes,
            Resource::Mappings => amount <= padding.mappings,
            _ => false,
        };
        let under = is_padding.then_some(Circumstance::AlignedUnregistered);
        self.submit(signature, rise.map_or(0, |rise| rise.line), under, || {
            let call = rise
                .and_then(|rise| Some(rise.call?.with_arguments(rise.arguments)))
                .unwrap_or_default();
            let mut finding = Finding::new(
                signature,
                call,
                expected.to_owned(),
                format!("{actual}, by {}", gauge.meter.witness()),
            );
            finding.iteration = rise.map_or(0, |rise| rise.iteration);
            finding
        });
    }
}
