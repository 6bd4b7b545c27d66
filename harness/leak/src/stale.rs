//! Tests whether CPU mappings that outlive `hsa_amd_vmem_unmap` hold memory.
//!
//! The driver keeps a buffer for as long as the process has it mapped, even with no permissions.
//! So when a GPU's counter is too high, the mappings are replaced and it is read again. A fall is
//! a leak with a proven cause, and what remains is judged as any other rise is.

use std::time::Duration;

use crate::{Counters, Detector, Metric};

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

impl<B> Detector<B> {
    /// Calls `replace`, which removes the stale mappings, only if a counter is too high.
    pub fn test_stale(&mut self, counters: &impl Counters, replace: impl FnOnce()) -> Stale {
        // The driver's count for the process falls at the release, whatever still maps the buffer.
        let mut quiet = self.counters.iter().filter(|c| c.is_shared() && !c.noisy);
        let Some(settle_time) = quiet.clone().map(|c| c.settle_time()).max() else {
            return Stale::Unknown;
        };
        counters.sleep(settle_time);
        let too_high = quiet.find_map(|counter| {
            let reading = counter.read(counters)?;
            let explained = counter.allowed(counters).saturating_add(counter.excess);
            let ceiling = counter.baseline.saturating_add_unsigned(explained);
            (reading > ceiling).then_some((counter, reading, ceiling))
        });
        let Some((counter, before, ceiling)) = too_high else {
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
