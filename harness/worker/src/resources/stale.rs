//! CPU mappings that outlive `hsa_amd_vmem_unmap`.
//!
//! The driver keeps a buffer for as long as the process has it mapped, even with no permission.
//! So when a GPU's counter is too high and a reservation still holds such a mapping, the worker
//! replaces the mapping and reads the counter again. What comes back is one finding with a proven
//! cause, and whatever stays is judged as any other leak is.

use std::time::{Duration, Instant};

use hsa_stress_model::allowance::Cost;
use hsa_stress_model::object::Extent;
use hsa_stress_model::signature::{Circumstance, Mismatch, Signature};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::Check;

use super::meter::Meter;
use super::watch::Watch;
use crate::runner::{Runner, Site};
use crate::{cpu, lock};

/// A call that gave vmem back, and where it stands in the scenario.
#[derive(Debug, Clone, Copy)]
pub struct Return {
    /// None, if several threads made such calls.
    pub site: Option<Site>,
    pub line: u32,
    pub iteration: u64,
}

impl Runner<'_> {
    /// The shared mappings inside reservations, where the model has nothing mapped.
    fn stale_mappings(&self) -> Vec<Extent> {
        let world = self.world;
        let shared = world.host.shared_mappings().into_iter();
        let reserved = shared.filter(|range| world.reservation_at(range.start).is_some());
        let mapped = lock(&world.state.mapped);
        let stale = reserved.flat_map(|range| mapped.gaps(range));
        stale.map(Extent::from).collect()
    }

    /// Finds out whether stale mappings hold memory that was due back by the call `after`.
    pub(super) fn test_stale_mappings(&self, watch: &mut Watch, after: Return) {
        let (world, stale) = (self.world, self.stale_mappings());
        if stale.is_empty() {
            return;
        }
        // Like any CPU mapping, each leaves its reservation in pieces.
        for mapping in &stale {
            if lock(&world.state.seams).insert(mapping.address) {
                world.account(|allowance| allowance.charge(Cost::SPLIT));
            }
        }
        // The driver's count for the process falls at the release, whatever still maps the buffer.
        let of_devices = watch.gauges.iter().filter(|gauge| gauge.meter.is_shared());
        let quiet: Vec<_> = of_devices.filter(|gauge| !gauge.meter.noisy).collect();
        let Some(lateness) = quiet.iter().map(|gauge| gauge.meter.lateness).max() else {
            return world.not_checked(Check::Leak, || {
                "hsa_amd_vmem_unmap left a CPU mapping, and no quiet counter can tell whether \
                 that holds memory"
                    .to_owned()
            });
        };
        std::thread::sleep(lateness * 2);
        let too_high = quiet.into_iter().find_map(|gauge| {
            let reading = self.read(&gauge.meter)?;
            let ceiling = gauge.ceiling(&lock(&world.state.allowance));
            (reading > ceiling).then_some((&gauge.meter, reading, ceiling))
        });
        let Some((meter, before, ceiling)) = too_high else {
            return;
        };

        stale.iter().for_each(|&mapping| cpu::cover(mapping));
        let (started, mut now) = (Instant::now(), before);
        while now > ceiling && started.elapsed() <= watch.patience.max(lateness * 2) {
            now = self.read(meter).unwrap_or(now);
            std::thread::sleep(Duration::from_micros(if now > ceiling { 500 } else { 0 }));
        }
        if now < before {
            self.report_stale(meter, after, &stale, before.abs_diff(now));
        }
        watch.patience = watch.patience.saturating_sub(started.elapsed());
    }

    fn report_stale(&self, meter: &Meter, after: Return, stale: &[Extent], returned: u64) {
        let signature = Signature {
            check: Check::Leak,
            call: after.site.map(|site| site.call),
            memory: after.site.and_then(|site| site.memory),
            mismatch: Mismatch::Holds(meter.resource),
        };
        let under = Some(Circumstance::StaleMapping);
        self.submit(signature, after.line, under, || {
            let call = after.site.map(|s| s.call.with_arguments(s.arguments));
            let expected = "the memory is released once it is unmapped and its handle is released";
            let actual = format!(
                "{} stayed, by {}. hsa_amd_vmem_unmap had left a CPU mapping of it, as at {:#x}, \
                 and it came back when hsa-stress replaced that",
                meter.resource.amount(returned),
                meter.witness(),
                stale[0].address,
            );
            Finding {
                iteration: after.iteration,
                ..Finding::new(signature, call.unwrap_or_default(), expected.into(), actual)
            }
        });
    }
}
