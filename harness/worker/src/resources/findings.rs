//! Words the leak detector's conclusions as findings.

use std::collections::BTreeMap;

use hsa_stress_leak::Metric::*;
use hsa_stress_leak::{Blame, Excess, Metric, Symptom, TRIAL_BYTES};
use hsa_stress_model::action::Site;
use hsa_stress_model::allowance::Cost;
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch, Resource, Signature};
use hsa_stress_model::world::State;
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::{Call, Check};

/// A step that has just run.
#[derive(Clone, Copy, Default)]
pub struct Culprit {
    /// Its latest call; none if several threads made calls.
    pub site: Option<Site>,
    pub line: u32,
    pub iteration: u64,
    pub releases: bool,
}

impl Blame for Culprit {
    fn releases(&self) -> bool {
        self.releases
    }

    fn is_like(&self, other: &Self) -> bool {
        let kind = |step: &Self| (step.site.map(|s| (s.call, s.memory)), step.releases);
        kind(self) == kind(other)
    }
}

/// A finding, and a circumstance that holds for it alone.
pub type Worded = (Finding, Option<Circumstance>);

/// What a counter counts, that as the subject of a sentence, and who does the counting.
pub fn describe(metric: Metric) -> (Resource, &'static str, &'static str) {
    let (own, device) = (
        "the process's own count",
        "the driver's count for the device",
    );
    let vram = |counter| (Resource::Vram, "the VRAM is", counter);
    match metric {
        Threads => (Resource::Threads, "the threads are", own),
        Descriptors => (Resource::Descriptors, "the descriptors are", own),
        AddressSpace => (Resource::AddressSpace, "the address space is", own),
        Mappings => (Resource::Mappings, "the mappings are", own),
        Heap => (Resource::Heap, "the heap memory is", own),
        ProcessVram => vram("the driver's count for this process"),
        DeviceVram => vram(device),
        DeviceGtt => (Resource::Gtt, "the GTT is", device),
        RuntimeVram => vram("the runtime's MEMORY_AVAIL"),
    }
}

fn finding(
    check: Check,
    mismatch: Mismatch,
    step: Culprit,
    amount: Option<u64>,
    [expected, actual]: [String; 2],
) -> Finding {
    let signature = Signature {
        check,
        call: step.site.map(|site| site.call),
        memory: step.site.and_then(|site| site.memory),
        mismatch,
    };
    let call = step.site.map(|s| s.call.with_arguments(s.arguments));
    Finding {
        line: step.line,
        iteration: step.iteration,
        amount,
        ..Finding::new(signature, call.unwrap_or_default(), expected, actual)
    }
}

pub fn excess(excess: Excess<Culprit>, state: &State, has_dmabuf_ipc: bool) -> Worded {
    let (resource, subject, counter) = describe(excess.metric);
    let amount = resource.amount(excess.amount);
    let runs = format!("each of {} runs of the steps", excess.residuals.len());
    let (check, expected) = match excess.symptom {
        Symptom::Costly => (Check::Cost, "no more than the step's allowance".to_owned()),
        Symptom::ReleasedLate => (Check::Leak, format!("{subject} released by this call")),
        _ => (
            Check::Leak,
            format!("{subject} released once no object is live"),
        ),
    };
    let actual = match excess.symptom {
        Symptom::Grows => format!("{runs} left at least {amount} more"),
        Symptom::Retained if excess.residuals.iter().skip(1).any(|&it| it > 0) => {
            format!("{amount} stayed in all, though not every run of the steps added to it")
        }
        Symptom::Retained => format!("{amount} stayed after the first run of the steps"),
        Symptom::Costly | Symptom::ReleasedLate => format!("{amount} too many, in {runs}"),
    };
    // The circumstances that can each account for all of the amount.
    let of_other_ipc = match has_dmabuf_ipc {
        true => Circumstance::IpcFragment,
        false => Circumstance::IpcExport,
    };
    let accounts = |cost: Cost, amount: u64| match excess.metric {
        AddressSpace => amount <= cost.address_bytes,
        Mappings => amount <= cost.mappings,
        ProcessVram | RuntimeVram => amount <= cost.memory_bytes,
        DeviceVram | DeviceGtt => amount <= cost.memory_bytes.saturating_add(cost.page_table_bytes),
        Threads | Descriptors | Heap => false,
    };
    // Threads may leak more in one pass than in another, and the first also fills caches. Another
    // leak would come on top in every pass, so one pass that is accounted for rules it out.
    let residuals = excess.residuals.iter().map(|it| it.unsigned_abs());
    let passes = state.bounds.iter();
    let mut in_all = BTreeMap::<_, Cost>::new();
    let amounts = match excess.symptom {
        Symptom::Grows => Vec::from_iter(passes.zip(residuals)),
        // Its amount is the rise over all passes: the first, and later ones that left something.
        Symptom::Retained => {
            let later = passes.zip(&excess.residuals).skip(1).filter(|it| *it.1 > 0);
            let leaking = state.bounds.iter().take(1).chain(later.map(|it| it.0));
            for (&circumstance, &bound) in leaking.flatten() {
                let sum = in_all.entry(circumstance).or_default();
                *sum = sum.saturating_plus(bound);
            }
            vec![(&in_all, excess.amount)]
        }
        // Their amounts are the last pass's.
        Symptom::Costly | Symptom::ReleasedLate => {
            Vec::from_iter(passes.last().zip(Some(excess.amount)))
        }
    };
    let circumstances = amounts.into_iter().flat_map(|(bounds, amount)| {
        let accounting = bounds.iter().filter(move |it| accounts(*it.1, amount));
        accounting.map(|it| *it.0).filter(|&it| it != of_other_ipc)
    });
    let texts = [expected, format!("{actual}, by {counter}")];
    let step = excess.step.unwrap_or_default();
    let mut finding = finding(
        check,
        Mismatch::Holds(resource),
        step,
        Some(excess.amount),
        texts,
    );
    finding.circumstances.extend(circumstances);
    (finding, None)
}

/// Memory that `step` should have released, and that a CPU mapping such as at `address` held.
pub fn stale_mapping(step: Culprit, metric: Metric, bytes: u64, address: u64) -> Worded {
    let (resource, subject, counter) = describe(metric);
    let expected = format!("{subject} released once it is unmapped and its handle is released");
    let actual = format!(
        "{} stayed, by {counter}. hsa_amd_vmem_unmap had left a CPU mapping of it, as at \
         {address:#x}, and it was released when hsa-stress replaced that",
        resource.amount(bytes),
    );
    let texts = [expected, actual];
    let finding = finding(
        Check::Leak,
        Mismatch::Holds(resource),
        step,
        Some(bytes),
        texts,
    );
    (finding, Some(Circumstance::StaleMapping))
}

pub fn wrong_free_memory(fall: i64) -> Worded {
    let step = Culprit {
        site: Some(Site::new(Call::AgentInfo, MemoryKind::Vram, [0; 2], 0)),
        ..Culprit::default()
    };
    let texts = [
        format!("MEMORY_AVAIL falls by the {TRIAL_BYTES} bytes of an allocation"),
        format!("it fell by {fall}, while the driver's count followed"),
    ];
    (
        finding(Check::Query, Flaw::FreeMemory.into(), step, None, texts),
        None,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Whether refused attaches account for address space that stayed. Each pass left the first
    /// number of MiB, and refused attaches of the second.
    fn is_accounted_for(passes: &[(u64, u64)]) -> bool {
        let bound = |address_bytes| Cost {
            address_bytes,
            ..Cost::default()
        };
        let bounds = |it: &(_, u64)| [(Circumstance::RefusedAttach, bound(it.1 * MIB))].into();
        let mut state = State::default();
        state.bounds.extend(passes.iter().map(bounds));
        let retained = Excess {
            symptom: Symptom::Retained,
            metric: AddressSpace,
            amount: passes.iter().map(|it| it.0 * MIB).sum(),
            residuals: passes.iter().map(|it| (it.0 * MIB) as i64).collect(),
            step: None,
        };
        let (finding, _) = excess(retained, &state, true);
        finding.circumstances.contains(&Circumstance::RefusedAttach)
    }

    #[test]
    fn what_some_passes_left_is_held_to_the_bounds_of_those_passes() {
        assert!(is_accounted_for(&[(4, 4), (8, 8), (0, 0)]));
        assert!(!is_accounted_for(&[(4, 4), (9, 8), (0, 0)]));
        assert!(!is_accounted_for(&[(4, 4), (9, 8), (0, 100)]));
    }
}
