//! The worker's process as the leak detector sees it: real counters and a real clock.

use std::cell::Cell;
use std::time::Duration;

use hsa_stress_leak::{
    Clock, Conclusion, Counters, Detector, Excess, Metric, Occasion, Stale, Symptom,
};
use hsa_stress_model::action::Executor;
use hsa_stress_model::allowance::Cost;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::Extent;

use hsa_stress_model::world::State;
use hsa_stress_scenario::Check;

use super::counters::{self, Files};
use super::findings::{self, Culprit, Worded};
use crate::cpu;
use crate::executor::Thread;
use crate::stopwatch::now_ns;

/// How the warm-up before the counters' first readings went. One at a restart does not change those
/// readings, and a refusal there may well come from a leak.
#[derive(Clone, Copy, PartialEq)]
pub enum WarmUp {
    Complete,
    Refused,
}

pub struct Process<'a, 'w> {
    pub thread: &'a mut Thread<'w>,
    files: &'a Files,
    state: &'a State,
    /// The count of mappings, if they have just been listed. That is the slowest of the readings.
    pub listed_mappings: Cell<Option<u64>>,
}

impl Clock for Process<'_, '_> {
    fn now(&self) -> Duration {
        Duration::from_nanos(now_ns())
    }

    fn sleep(&self, time: Duration) {
        self.listed_mappings.take();
        std::thread::sleep(time);
    }
}

impl Counters for Process<'_, '_> {
    fn read(&self, metric: Metric, gpu: Option<AgentId>) -> Option<i64> {
        let session = self.thread.session;
        match metric {
            // On an APU the runtime's figure is the least of several budgets, and follows none.
            Metric::RuntimeVram if session.world.machine.agents[gpu?].uses_host_ram => None,
            Metric::RuntimeVram => Some(-(self.thread.runtime_free_bytes(gpu?)? as i64)),
            Metric::Mappings if let Some(count) = self.listed_mappings.take() => Some(count as i64),
            _ => Some(self.files.read(&session.host, metric, gpu)? as i64),
        }
    }

    fn allowed(&self, metric: Metric, gpus: &[AgentId]) -> u64 {
        counters::allowed(&self.state.allowance, metric, gpus)
    }

    /// ROCr's server of IPC handles closes its ends once the attach has returned.
    fn closes_descriptors_late(&self) -> bool {
        self.thread.has_dmabuf_ipc()
    }

    fn live_entries(&self) -> u64 {
        let live = self.state.allowance.total(|_| true);
        live.mappings + live.descriptors
    }

    fn trial<T>(&mut self, gpu: AgentId, bytes: u64, during: impl FnOnce(&Self) -> T) -> Option<T> {
        let block = self.thread.trial_block(gpu, bytes)?;
        let result = during(self);
        self.thread.trial_free(block);
        Some(result)
    }
}

impl<'a, 'w> Process<'a, 'w> {
    pub fn new(thread: &'a mut Thread<'w>, files: &'a Files, state: &'a State) -> Self {
        Self {
            thread,
            files,
            state,
            listed_mappings: Cell::default(),
        }
    }

    /// Finds out whether stale mappings hold memory that `release` should have released. Returns how
    /// much they held until now.
    pub fn test_stale_mappings(
        &self,
        detector: &mut Detector<Culprit>,
        occasion: Occasion,
        release: Culprit,
        stale: &[Extent],
    ) -> u64 {
        let Some(first) = stale.first() else { return 0 };
        let session = self.thread.session;
        match detector.test_stale(self, occasion, || {
            self.listed_mappings.take();
            stale.iter().copied().for_each(cpu::cover)
        }) {
            Stale::Harmless => {}
            Stale::Unknown => session.not_checked(Check::Leak, || {
                "hsa_amd_vmem_unmap left a CPU mapping, and no quiet counter can tell whether \
                 that holds memory"
                    .to_owned()
            }),
            Stale::Held(metric, bytes) => {
                self.submit(findings::stale_mapping(
                    release,
                    metric,
                    bytes,
                    first.address,
                ));
                return bytes;
            }
        }
        0
    }

    /// Whether an excess may be a queue that the runtime made at its first use, and rightly keeps.
    fn may_be_new_queue(&self, excess: &Excess<Culprit>) -> bool {
        self.state.has_pulled_from_peer
            && matches!(excess.symptom, Symptom::Retained)
            && excess.metric == Metric::AddressSpace
    }

    /// Whether an excess may be what a refused warm-up would have made: a queue, or the server of IPC
    /// handles. A restart drops those, so they may come and go in every run.
    fn may_be_late_warm_up(&self, excess: &Excess<Culprit>) -> bool {
        !matches!(excess.symptom, Symptom::Grows)
            && match excess.metric {
                Metric::AddressSpace | Metric::Mappings | Metric::Heap | Metric::DeviceGtt => true,
                Metric::Threads | Metric::Descriptors => self.thread.uses_ipc(),
                Metric::ProcessVram | Metric::DeviceVram | Metric::RuntimeVram => false,
            }
    }

    pub fn report(&self, conclusions: Vec<Conclusion<Culprit>>, first_warm_up: WarmUp) {
        let session = self.thread.session;
        let label = |gpu: AgentId| session.world.machine.agents[gpu].label;
        let not_checked = |why: String| {
            session.not_checked(Check::Leak, || why.clone());
            session.not_checked(Check::Cost, || why);
        };
        for conclusion in conclusions {
            match conclusion {
                // The checks were reported as not checked when counting started.
                Conclusion::Excess(excess)
                    if first_warm_up == WarmUp::Refused && self.may_be_late_warm_up(&excess) => {}
                Conclusion::Excess(excess) if self.may_be_new_queue(&excess) => {
                    let amount = findings::describe(excess.metric).0.amount(excess.amount);
                    not_checked(format!(
                        "{amount} stayed for good, which may be the queue for a copy from a peer's attached block"
                    ))
                }
                Conclusion::Excess(excess) => self.submit(findings::excess(
                    excess,
                    self.state,
                    self.thread.has_dmabuf_ipc(),
                )),
                Conclusion::WrongFreeMemory { fall } => {
                    self.submit(findings::wrong_free_memory(fall));
                }
                Conclusion::NoCounter(gpu) => {
                    not_checked(format!("no counter follows the memory of {}", label(gpu)));
                }
                Conclusion::Noisy(gpu) => not_checked(format!(
                    "other processes move every counter of {}'s memory, so only a large leak \
                     would show",
                    label(gpu)
                )),
                Conclusion::NoRoom(gpu) => not_checked(format!(
                    "{} refused the block that shows which counters follow its memory",
                    label(gpu)
                )),
                Conclusion::Slow(gpu) => not_checked(format!(
                    "freed memory of {} came back too slowly to be counted after each step",
                    label(gpu)
                )),
                Conclusion::Unreadable(metric) if counters::is_moved_by_sanitizer(metric) => {}
                Conclusion::Unreadable(metric) => not_checked(format!(
                    "the count of {} could not be read",
                    findings::describe(metric).0
                )),
                Conclusion::RoseOnce(metric, bytes) => {
                    let (resource, _, counter) = findings::describe(metric);
                    let amount = resource.amount(bytes);
                    not_checked(format!(
                        "{amount} stayed for good, but only by {counter}, which another process could have raised"
                    ))
                }
                Conclusion::OutOfTime(metric) => not_checked(format!(
                    "the count of {} rose, and there was no time to run the steps again",
                    findings::describe(metric).0
                )),
            }
        }
    }

    fn submit(&self, (finding, under): Worded) {
        let (signature, line) = (finding.signature, finding.line);
        self.thread.submit(signature, line, under, || finding);
    }
}

/// The shared mappings inside reservations, where the model has nothing mapped. Like any CPU
/// mapping, each splits its reservation, and the allowance is told so. Also returns the reading of
/// [`Metric::Mappings`], if this took one.
pub fn stale_mappings(thread: &Thread, state: &mut State) -> (Vec<Extent>, Option<u64>) {
    if !state.has_reservations() {
        return Default::default();
    }
    let (count, shared) = thread.session.host.shared_mappings();
    let (count, shared) = (counters::beside_heap(count), shared.into_iter());
    let reserved = shared.filter(|range| state.reservation_at(range.start).is_some());
    let stale = Vec::from_iter(reserved.flat_map(|range| state.mapped.gaps(range)));
    for mapping in &stale {
        if state.seams.insert(mapping.start) {
            state.allowance.charge(Cost::SPLIT);
        }
    }
    (stale.into_iter().map(Extent::from).collect(), count)
}
