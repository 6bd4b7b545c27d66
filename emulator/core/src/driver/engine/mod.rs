//! The engines that work through the program's queues.
//!
//! A doorbell is a plain store to memory, so nothing tells us of new work. One thread polls, often
//! just after there was work and ever less often while there is none. A thread that yields its CPU, or
//! goes to sleep on an event, runs the queues first, so it never waits for a poll.

mod aql;
mod bus;
mod kernels;
mod queue;
mod scratch;
mod sdma;
mod signal;
mod transfer;

use std::time::Duration;

use bus::{Bus, Stop};
use queue::Format;

use super::abi::kfd::MemoryException;
use super::kernel::Kernel;
use super::{Driver, PAGE, sleep};
use crate::{CANNOT_EMULATE_EXIT_CODE, KERNEL_DISPATCH_EXIT_CODE};

pub(super) use kernels::KnownKernels;
pub(super) use queue::Queue;

/// The thread naps this often even during a long copy, so that others can make calls.
const LONGEST_SHIFT: Duration = Duration::from_millis(1);
/// For this long after another thread has done the work, DMA does not quicken the polls. Each change of
/// core costs more than a small copy. Kernels still do, since ROCr spins for them without yielding.
const DEFERENCE: Duration = Duration::from_millis(4);
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// A nap is this fraction of the time that the queues have been idle.
const NAP_DIVISOR: u32 = 16;

impl Driver {
    /// Runs the process's queues, for ever.
    pub fn run_engines(&self) -> ! {
        let mut kernel = self.lock();
        loop {
            kernel.run_shift();
            let now = kernel.host.now();
            let (last_needed, longest) = match now < kernel.queues_last_lent + DEFERENCE {
                true => (kernel.compute_last_active, DEFERENCE),
                false => (kernel.queues_last_active, LONGEST_NAP),
            };
            let idle = now.saturating_sub(last_needed);
            let nap = (idle / NAP_DIVISOR).clamp(SHORTEST_NAP, longest);
            let nap = (!kernel.queues.is_empty()).then_some(nap);
            kernel = sleep(&self.engines, kernel, nap);
        }
    }

    /// Quickens the polls while any thread spins, and slows them at once when the last has finished.
    pub fn announce_spin(&self, spins: bool) {
        let mut kernel = self.lock();
        let now = kernel.host.now();
        // Under deference, the polls follow `compute_last_active` alone.
        kernel.queues_last_lent = now;
        if spins {
            kernel.spinning_threads += 1;
            kernel.compute_last_active = now;
            drop(kernel);
            self.engines.notify_one();
        } else {
            kernel.spinning_threads = kernel.spinning_threads.saturating_sub(1);
            if kernel.spinning_threads == 0 {
                kernel.compute_last_active = Duration::ZERO;
            }
        }
    }

    /// Lends the calling thread to the queues, and says whether any got further.
    pub fn lend_thread(&self) -> bool {
        let mut kernel = self.lock();
        let worked = kernel.run_shift();
        if worked {
            kernel.queues_last_lent = kernel.queues_last_active;
        }
        worked
    }
}

impl Kernel {
    /// Runs the queues until they are idle or the shift is over, and says whether any got further.
    fn run_shift(&mut self) -> bool {
        let now = self.host.now();
        let ends = now + LONGEST_SHIFT;
        self.host.begin_shift(now);
        let worked = self.run_queues();
        while worked && self.queues_last_active < ends && self.run_queues() {}
        self.forget_pages();
        self.host.end_shift();
        worked
    }

    fn forget_pages(&self) {
        let is_followed =
            |page| self.cpu_mappings.get(page).is_some() || self.fixed_mappings.get(page).is_some();
        self.host.forget_pages(&is_followed);
    }

    /// Gives every queue a bounded turn, and says whether any got further.
    pub fn run_queues(&mut self) -> bool {
        let mut queues = std::mem::take(&mut self.queues);
        let mut worked = false;
        for queue in queues.values_mut().filter(|queue| queue.enabled) {
            let is_hung =
                self.profile.untidy.dead_copy_engine && matches!(queue.format, Format::Sdma { .. });
            if is_hung || self.gpus[queue.gpu.0].faulted {
                continue;
            }
            let before = (queue.read_index, queue.packet_progress);
            let bus = &mut Bus {
                kernel: self,
                gpu: queue.gpu,
            };
            let outcome = bus
                .doorbell(queue.doorbell)
                .and_then(|doorbell| match queue.format {
                    _ if doorbell == queue::NEVER_RUNG => Ok(()),
                    Format::Sdma { .. } => sdma::run(bus, queue, doorbell),
                    Format::Aql => aql::run(bus, queue),
                    Format::Pm4 => Err(unknown_pm4(bus.load_u32(queue.ring)?)),
                });
            let got_further = before != (queue.read_index, queue.packet_progress);
            worked |= got_further;
            if got_further && matches!(queue.format, Format::Aql) {
                self.compute_last_active = self.host.now();
            }
            if let Err(stop) = outcome {
                self.stop(queue, stop);
            }
        }
        self.queues = queues;
        if worked {
            self.queues_last_active = self.host.now();
        }
        worked
    }

    fn stop(&mut self, queue: &Queue, stop: Stop) {
        match stop {
            Stop::Fault { va, read_only } => {
                self.gpus[queue.gpu.0].faulted = true;
                self.observe_fault(queue.gpu, va);
                self.events.raise(MemoryException {
                    not_present: (!read_only).into(),
                    read_only: read_only.into(),
                    va: va / PAGE * PAGE,
                    gpu_id: queue.gpu.id(),
                    ..MemoryException::default()
                });
            }
            Stop::UnknownKernel(which) => self.host.give_up(
                KERNEL_DISPATCH_EXIT_CODE,
                &format!(
                    "the program dispatched a GPU kernel that the emulated GPU cannot run: {which}. \
                     With `--kernels skip`, `emulate` and `record` let it complete without effect"
                ),
            ),
            Stop::Unsupported(what) => self.host.give_up(
                CANNOT_EMULATE_EXIT_CODE,
                &format!("the program gave the GPU {what}, which the emulator does not know"),
            ),
        }
    }
}

fn unknown_pm4(header: u32) -> Stop {
    Stop::Unsupported(format!("the PM4 packet {header:#010x}"))
}
