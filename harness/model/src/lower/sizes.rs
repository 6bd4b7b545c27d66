//! From a step's sizes to bytes.

use std::ops::Range;

use hsa_stress_scenario::{Op, Size, Sizes, Window};

use crate::action::{Executor, Report};
use crate::machine::MemoryId;
use crate::plan::Planned;
use crate::run::Run;

/// What is free in a memory now, as far as anything says.
fn free_bytes(run: &Run<impl Executor>, memory: MemoryId) -> u64 {
    let machine = run.world.machine;
    let on_gpu = machine.gpu_of(memory).and_then(|gpu| {
        let reported = run.executor.runtime_free_bytes(gpu);
        let reported = reported.or_else(|| run.executor.driver_free_bytes(gpu));
        reported.or(machine.agents[gpu].free_bytes)
    });
    let free = on_gpu.unwrap_or(machine.memories[memory].size_bytes);
    match machine.vram_of(memory) {
        Some(_) => free,
        None => free.min(run.world.budget.host_left()),
    }
}

/// One size in bytes, measured in a memory, or else in the host's.
pub fn bytes_of(run: &mut Run<impl Executor>, size: Size, memory: Option<MemoryId>) -> u64 {
    let memory = memory.unwrap_or(run.world.host.memory);
    let free = size.follows_free_memory().then(|| free_bytes(run, memory));
    let bytes = run.world.machine.bytes(size, memory, free.unwrap_or(0));
    run.executor.report(Report::Size(size, memory, bytes));
    bytes
}

/// The offsets that a step's `offset` and `size` pick in an object of `bytes`. They may lie past its end.
pub fn part_of(
    run: &mut Run<impl Executor>,
    window: Window,
    bytes: u64,
    memory: Option<MemoryId>,
) -> Range<u64> {
    let mut measure = |size| bytes_of(run, size, memory);
    let start = window.offset.map_or(0, &mut measure);
    let end = window.size.map(|size| start.saturating_add(measure(size)));
    start..end.unwrap_or(bytes.max(start))
}

/// The rule that a part breaks, unless it is some of an object of `bytes`.
pub fn out_of_bounds(part: &Range<u64>, bytes: u64) -> Option<&'static str> {
    (part.end > bytes || part.is_empty())
        .then_some("`offset` and `size` must lie within the object")
}

/// The sizes of the objects that one step makes, measured as it begins.
pub struct Measured<'k> {
    sizes: &'k Sizes,
    fixed_bytes: Option<u64>,
    /// Otherwise, each of [`Sizes::written`].
    written_bytes: Vec<u64>,
    /// What a size drawn from a range is rounded to.
    unit_bytes: u64,
}

impl<'k> Measured<'k> {
    #[inline(always)]
    pub fn new(run: &mut Run<impl Executor>, step: &Planned, sizes: &'k Sizes) -> Self {
        let mut measured = Self {
            sizes,
            fixed_bytes: step.fixed_bytes,
            written_bytes: Vec::new(),
            unit_bytes: 1,
        };
        if step.fixed_bytes.is_none() {
            let memory = step.place().memory;
            let measure = |size| bytes_of(run, size, Some(memory));
            measured.written_bytes = sizes.written().into_iter().map(measure).collect();
            if !matches!(step.step.op, Op::Alloc(_)) {
                measured.unit_bytes = run.world.machine.memories[memory].granule_bytes.max(1);
            }
        }
        measured
    }

    /// The size of the step's object number `index`.
    #[inline(always)]
    pub fn nth(&self, run: &mut Run<impl Executor>, index: u64) -> u64 {
        match (self.fixed_bytes, self.sizes, &self.written_bytes[..]) {
            (Some(fixed), ..) => fixed,
            (_, Sizes::Range(range), &[min, max]) => {
                let distribution = range.distribution.unwrap_or_default();
                let drawn = distribution.draw(min, max, &mut run.rng);
                drawn
                    .div_ceil(self.unit_bytes)
                    .saturating_mul(self.unit_bytes)
            }
            (_, _, all) => all[index as usize % all.len()],
        }
    }
}
