//! Tests whether CPU mappings that outlive `hsa_amd_vmem_unmap` hold memory.
//!
//! The driver keeps a buffer for as long as the process has it mapped, even with no permissions.
//! So when a GPU's counter is too high, the mappings are replaced and it is read again. A fall is
//! a leak with a proven cause, and what remains is judged as any other rise is.

use std::time::Duration;

use crate::detector::FREE_TIMEOUT;
use crate::{Counters, Detector, Metric, wipe_time};

const POLL: Duration = Duration::from_micros(500);

/// What the stale mappings were seen to do.
#[derive(Debug, PartialEq)]
pub enum Stale {
    Harmless,
    /// No counter is quiet enough to tell.
    Unknown,
    /// This counter fell by this much once they were replaced.
    Held(Metric, u64),
}

/// When the stale mappings are tested.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Occasion {
    /// A step has just released vmem.
    Release,
    /// After some later step, when a counter may be high for the sake of another, late free. A
    /// `forced` test is made even when the pass's time for waiting is used up.
    Later { forced: bool },
}

impl<B> Detector<B> {
    /// Calls `replace`, which removes the stale mappings, only if a counter stays too high.
    pub fn test_stale(
        &mut self,
        counters: &impl Counters,
        occasion: Occasion,
        replace: impl FnOnce(),
    ) -> Stale {
        // The driver's count for the process falls at the release, whatever still maps the buffer.
        let quiet = || self.counters.iter().filter(|c| c.is_shared() && !c.noisy);
        let Some(settle_time) = quiet().map(|c| c.settle_time()).max() else {
            return Stale::Unknown;
        };
        if self.wait_budget.is_zero() && occasion == (Occasion::Later { forced: false }) {
            return Stale::Harmless;
        }
        let too_high = || {
            quiet().find_map(|counter| {
                let reading = counter.read(counters)?;
                let explained = counter.allowed(counters).saturating_add(counter.excess);
                let ceiling = counter.baseline.saturating_add_unsigned(explained);
                (reading > ceiling).then_some((counter, reading, ceiling))
            })
        };
        let (started, mut high) = (counters.now(), too_high());
        let patience = match (occasion, high) {
            (Occasion::Later { .. }, Some((_, reading, ceiling))) => {
                FREE_TIMEOUT + wipe_time(reading.abs_diff(ceiling))
            }
            _ => settle_time,
        };
        while high.is_some() && counters.now() - started < patience {
            counters.sleep(POLL);
            high = too_high();
        }
        let Some((counter, before, ceiling)) = high else {
            self.wait_budget = self.wait_budget.saturating_sub(counters.now() - started);
            return Stale::Harmless;
        };

        replace();
        let (started, mut now) = (counters.now(), before);
        while counters.now() - started <= self.wait_budget.max(settle_time) {
            now = counter.read(counters).unwrap_or(now);
            if now <= ceiling {
                break;
            }
            counters.sleep(POLL);
        }
        self.wait_budget = self.wait_budget.saturating_sub(counters.now() - started);
        match now < before {
            true => Stale::Held(counter.metric, before.abs_diff(now)),
            false => Stale::Harmless,
        }
    }
}
