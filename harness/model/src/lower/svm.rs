//! Managed memory: `svm-set` and `prefetch`.

use std::ops::Range;

use hsa_stress_scenario::op::{SvmAccess, SvmSet};
use hsa_stress_scenario::{Call, Check};

use super::calls;
use super::sizes::{out_of_bounds, part_of};
use crate::PAGE_BYTES;
use crate::action::{Action, Executor, Probe, Site, SvmAttribute, SvmFlag};
use crate::allowance::Cost;
use crate::circumstance::Circumstance;
use crate::object::{Block, Extent};
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::MemoryKind;
use crate::world::World;

/// What a step passes of a block, and the whole pages that the call then acts on.
struct Pages {
    passed: Extent,
    part: Range<u64>,
    /// The size of all of the block's pages.
    whole_bytes: u64,
}

impl Pages {
    /// None, if the step names pages that are not the block's. The harness's own may lie there.
    fn of(run: &mut Run<impl Executor>, step: &Planned, block: &Block) -> Option<Self> {
        let whole_bytes = block.extent.bytes.next_multiple_of(PAGE_BYTES);
        let part = part_of(run, step.window, whole_bytes, Some(block.memory()));
        if let Some(rule) = out_of_bounds(&part, whole_bytes).filter(|_| part.end > whole_bytes) {
            run.mistake = Some(run.invalid(rule));
            return None;
        }
        Some(Self {
            passed: block.extent.part(&part),
            part: part.start / PAGE_BYTES * PAGE_BYTES..part.end.next_multiple_of(PAGE_BYTES),
            whole_bytes,
        })
    }

    fn is_whole(&self) -> bool {
        self.part == (0..self.whole_bytes)
    }

    fn site(&self, call: Call) -> Site {
        Site::on(call, MemoryKind::System, self.passed).under(Circumstance::Part, !self.is_whole())
    }

    /// Checks that they have attributes.
    fn have(&self, run: &mut Run<impl Executor>, block: &Block, wanted: &[SvmAttribute]) -> bool {
        self.passed.bytes > 0 && self.read_back(run, block.extent.part(&self.part), wanted)
    }

    /// Returns whether all that could be read are as wanted. `GPU_EXEC` is asked for by itself,
    /// since ROCr refuses the whole of a call that names it.
    fn read_back(
        &self,
        run: &mut Run<impl Executor>,
        range: Extent,
        wanted: &[SvmAttribute],
    ) -> bool {
        let is_exec = |it: &SvmAttribute| matches!(it, SvmAttribute::Flag(SvmFlag::GpuExec, _));
        let (exec, others): (Vec<_>, Vec<_>) = wanted.iter().copied().partition(is_exec);
        let site = self.site(Call::SvmGet);
        if !exec.is_empty() {
            let site = site.under(Circumstance::GpuExec, true);
            run.executor.probe(site, Probe::Svm(range, &exec));
        }
        !others.is_empty() && run.executor.probe(site, Probe::Svm(range, &others))
    }

    /// Checks that the block's pages on either side of them have attributes.
    fn neighbours_have(
        &self,
        run: &mut Run<impl Executor>,
        block: &Block,
        wanted: &[SvmAttribute],
    ) {
        let before = self.part.start.saturating_sub(PAGE_BYTES)..self.part.start;
        let after = self.part.end..self.whole_bytes.min(self.part.end + PAGE_BYTES);
        for page in [before, after].iter().filter(|page| !page.is_empty()) {
            self.read_back(run, block.extent.part(page), wanted);
        }
    }
}

/// The attributes that a step sets.
pub fn attributes(world: &World, step: &Planned, keys: &SvmSet) -> Vec<SvmAttribute> {
    let accesses = step.agents.iter().zip(keys.accesses());
    let accesses = accesses.filter(|&(&agent, _)| world.machine.agents[agent].is_gpu());
    let mut all = Vec::from_iter(accesses.map(|(&gpu, (_, it))| SvmAttribute::Access(gpu, it)));
    let preferred = keys.preferred.and(step.agents.last().copied());
    all.extend(preferred.map(SvmAttribute::PreferredLocation));
    let has_gpu_exec = world.machine.contract().has_gpu_exec;
    for (flag, is_on) in [
        (SvmFlag::ReadMostly, keys.read_mostly),
        (SvmFlag::Coarse, keys.coarse),
        (SvmFlag::ReadOnly, keys.read_only),
        (SvmFlag::HiveLocal, keys.hive_local),
        (SvmFlag::GpuExec, keys.gpu_exec.filter(|_| has_gpu_exec)),
    ] {
        all.extend(is_on.map(|is_on| SvmAttribute::Flag(flag, is_on)));
    }
    all.extend(keys.granularity.map(SvmAttribute::Granularity));
    all
}

pub fn set(run: &mut Run<impl Executor>, step: &Planned, keys: &SvmSet, block: &mut Block) {
    let Some(pages) = Pages::of(run, step, block) else {
        return;
    };
    let wanted = attributes(run.world, step, keys);
    if keys.gpu_exec.is_some() && !run.world.machine.contract().has_gpu_exec {
        let why = || "this runtime has no attribute GPU_EXEC, so that was left out".into();
        run.not_checked(Check::Query, why);
    }
    let (call, values) = calls::svm_set(pages.passed, &wanted);
    let is_set =
        run.attempt(&step.context, pages.site(call), &values) && pages.have(run, block, &wanted);
    let is_everywhere = is_set && pages.is_whole();
    let mut new_flags = Vec::new();
    let extras = block.extras_mut();
    for &attribute in &wanted {
        match attribute {
            SvmAttribute::Access(gpu, SvmAccess::None) => {
                // A lock may be no more than this same attribute.
                let locks = extras.locks.iter_mut().map(|lock| &mut lock.gpus);
                locks
                    .chain(&mut extras.gpus)
                    .for_each(|gpus| gpus.retain(|&it| it != gpu));
            }
            SvmAttribute::Access(gpu, _) if is_everywhere => {
                extras.gpus.get_or_insert_default().push(gpu)
            }
            SvmAttribute::Flag(SvmFlag::ReadOnly, false) if is_everywhere => {
                extras.is_read_only = false
            }
            SvmAttribute::Flag(flag, true) if attribute.is_boolean() => {
                extras.is_read_only |= flag == SvmFlag::ReadOnly;
                if !extras.svm_flags.contains(&flag) {
                    extras.svm_flags.push(flag);
                    new_flags.push(SvmAttribute::Flag(flag, false));
                }
            }
            _ => {}
        }
    }
    if is_set {
        pages.neighbours_have(run, block, &new_flags);
    }
}

pub fn prefetch(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let pages = Pages::of(run, step, block);
    let Some(pages) = pages.filter(|_| run.perform(Action::ResetSignal)) else {
        return;
    };
    let agent = step.agents[0];
    charge_prefetch(run, agent, pages.part.end - pages.part.start);
    let (call, values) = calls::prefetch(pages.passed, agent);
    let site = pages.site(call);
    let is_first = !std::mem::replace(&mut block.extras_mut().was_prefetched, true);
    if run.attempt(&step.context, site, &values) && run.executor.probe(site, Probe::Completion) {
        // The driver knows the host as one place, whichever of its CPUs was named.
        let is_gpu = run.world.machine.agents[agent].is_gpu();
        let place = if is_gpu { agent } else { run.world.host.agent };
        if pages.have(run, block, &[SvmAttribute::PrefetchLocation(place)]) && is_first {
            pages.neighbours_have(run, block, &[SvmAttribute::NeverPrefetched]);
        }
    }
}

/// The driver frees the VRAM that pages moved to in its own time, so this is for good.
pub fn charge_prefetch(run: &mut Run<impl Executor>, agent: usize, bytes: u64) {
    if run.world.machine.agents[agent].is_gpu() {
        run.charge(Cost {
            address_bytes: 0,
            ..Cost::buffer(Some(agent), bytes)
        });
    }
}
