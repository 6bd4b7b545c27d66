//! Drives the leak detector from the main thread.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hsa_stress_leak::{Clock, Counters, Detector, Metric, Occasion, PassInfo, Samples};
use hsa_stress_model::Flow;
use hsa_stress_model::action::{Checkpoint, Position};
use hsa_stress_model::signature::Resource;
use hsa_stress_model::world::State;
use hsa_stress_protocol::results::MemorySample;
use hsa_stress_scenario::Check;

use super::counters::Files;
use super::findings::{self, Culprit};
use super::process::{Process, WarmUp, stale_mappings};
use crate::executor::Thread;
use crate::session::Session;

/// How each step moved the process's VRAM and descriptors, where they were read on both sides.
type StepCosts = HashMap<u32, Option<BTreeMap<Resource, i64>>>;

/// How many of a file's steps earn a reading the first time that they run.
const EAGER_STEPS: usize = 1000;

pub struct LeakCheck {
    detector: Detector<Culprit>,
    first_warm_up: WarmUp,
    files: Files,
    started: Instant,
    samples: Samples<MemorySample>,
    costs: StepCosts,
    /// How many of the thread's calls the detector has been told of.
    counted_calls: u64,
    /// Which of the first steps of the file have run.
    has_run: [bool; EAGER_STEPS],
    /// Whether the counters were read after the previous step.
    read_last: bool,
    /// The latest step that released vmem, until no stale mapping is left. What those hold may stay
    /// within the allowance of other objects for a time.
    vmem_release: Option<Culprit>,
    /// Whether that step has run since the counters were last read.
    is_release_new: bool,
}

/// Finds the counters and begins the first pass, if resources are counted.
pub fn start(thread: &mut Thread) {
    let world = &thread.session.world;
    if !world.counts() {
        return;
    }
    // Processes that race move each other's counters of a GPU, which their parent reads afterwards.
    let gpus = Vec::from_iter(world.demand.gpus.iter().copied().filter(|_| !world.races));
    let mut files = Files::default();
    for &gpu in &gpus {
        if let Some(sysfs) = thread.session.sysfs(gpu) {
            files.open(thread, gpu, &sysfs);
        }
    }
    let state = world.state();
    let mut first_warm_up = WarmUp::Complete;
    if world.warm_up_was_refused() {
        first_warm_up = WarmUp::Refused;
        // A check keeps its first reason, and this one is the cause of those that follow.
        let why = "the warm-up was refused memory, so a GPU's counters may be missing, and host memory \
            is checked only for a leak that grows with every run";
        for check in [Check::Leak, Check::Cost] {
            thread.session.not_checked(check, || why.into());
        }
    }
    let mut process = Process::new(thread, &files, &state);
    let (mut detector, conclusions) = Detector::calibrate(&mut process, &gpus);
    process.report(conclusions, first_warm_up);
    files.retain(|metric| detector.level(metric).is_some());
    thread.refill_caches();
    detector.begin_pass(&Process::new(thread, &files, &state));
    thread.leak_check = Some(Box::new(LeakCheck {
        detector,
        first_warm_up,
        files,
        started: Instant::now(),
        samples: Samples::default(),
        costs: HashMap::new(),
        counted_calls: 0,
        has_run: [false; EAGER_STEPS],
        read_last: true,
        vmem_release: None,
        is_release_new: false,
    }));
}

/// Reads the counters after a step, if that is due or the step demands it.
pub fn checkpoint(thread: &mut Thread, checkpoint: Checkpoint, state: &mut State) {
    let Some(mut check) = thread.leak_check.take() else {
        let explainer = thread.session.explainer.as_ref();
        return explainer.map_or((), |it| it.checkpoint(thread, checkpoint, state));
    };
    let Position { line, iteration } = thread.position;
    let step = Culprit {
        site: checkpoint.site,
        line,
        iteration,
        releases: checkpoint.releases,
    };
    if std::mem::take(&mut state.vmem_returned) {
        (check.vmem_release, check.is_release_new) = (Some(step), true);
    }
    if let Some(has_run @ false) = check.has_run.get_mut(checkpoint.context.index as usize) {
        *has_run = true;
        check.detector.count_new_step();
    }
    let calls = thread.measures.calls - check.counted_calls;
    check.counted_calls = thread.measures.calls;
    let is_due = check.detector.count_calls(calls) || checkpoint.settles;
    if is_due {
        check.read(thread, state, step, checkpoint);
    }
    check.read_last = is_due;
    thread.leak_check = Some(check);
}

impl LeakCheck {
    fn read(&mut self, thread: &mut Thread, state: &mut State, step: Culprit, at: Checkpoint) {
        let detector = &mut self.detector;
        let stale = self
            .vmem_release
            .map(|release| (release, stale_mappings(thread, state)));
        let process = Process::new(thread, &self.files, state);
        let mut stale_bytes = 0;
        if let Some((release, (stale, mappings))) = stale {
            process.listed_mappings.set(mappings);
            self.vmem_release.take_if(|_| stale.is_empty());
            let occasion = match std::mem::take(&mut self.is_release_new) {
                true => Occasion::Release,
                false => Occasion::Later { forced: at.settles },
            };
            stale_bytes = process.test_stale_mappings(detector, occasion, release, &stale);
        }
        let before = [Metric::ProcessVram, Metric::Descriptors].map(|m| (m, detector.level(m)));
        detector.read(&process, step, at.settles);
        if !process.thread.session.rerun.load(Relaxed) {
            let change = |(metric, before): (_, Option<i64>)| {
                let change = detector.level(metric)? - before?;
                Some((findings::describe(metric).0, change))
            };
            let cost = || before.into_iter().filter_map(change).collect();
            let entry = self.costs.entry(at.context.index);
            entry.or_insert_with(|| self.read_last.then(cost));
            let at_us = self.started.elapsed().as_micros() as u64;
            self.samples
                .offer(|| samples(detector, &process, at_us, step.line, stale_bytes));
        }
    }
}

/// The first pass's samples, and each step's cost. Calls are counted from 0 again.
pub fn take_measures(thread: &mut Thread) -> (Vec<MemorySample>, StepCosts) {
    let Some(check) = &mut thread.leak_check else {
        return Default::default();
    };
    check.counted_calls = 0;
    // Counts of mappings and descriptors are of interest only where they are too high.
    let mut samples = std::mem::take(&mut check.samples.kept);
    let over = samples.iter().filter(|it| it.observed > it.allowed);
    let over = BTreeSet::from_iter(over.map(|it| it.resource));
    samples.retain(|it| it.resource.is_bytes() || over.contains(&it.resource));
    (samples, std::mem::take(&mut check.costs))
}

/// Judges the first pass, which `took` this long. `pass` runs the steps again and releases
/// everything; no further one starts that could not end by `deadline`.
pub fn conclude(
    thread: &mut Thread,
    mut took: Duration,
    deadline: Instant,
    mut pass: impl FnMut(&mut Thread) -> Flow,
) -> Flow {
    let Session { world, rerun, .. } = thread.session;
    while let Some(mut check) = thread.leak_check.take() {
        let state = world.state();
        thread.refill_caches();
        let process = Process::new(thread, &check.files, &state);
        let info = PassInfo {
            took,
            timed: world.scenario.named_time(),
            deadline: process.now() + deadline.saturating_duration_since(Instant::now()),
        };
        let (conclusions, again) = check.detector.end_pass(&process, info);
        process.report(conclusions, check.first_warm_up);
        if !again {
            let has_others = world.demand.processes > 0;
            for gpu in check.detector.blind_to_others().filter(|_| has_others) {
                let gpu = world.machine.agents[gpu].label;
                process.thread.session.not_checked(Check::Leak, || {
                    format!("no quiet counter of {gpu} shows what the other processes leave")
                });
            }
            break;
        }
        rerun.store(true, Relaxed);
        process.thread.warm_up();
        process.thread.refill_caches();
        check.detector.begin_pass(&process);
        drop(state);
        thread.leak_check = Some(check);
        let started = Instant::now();
        pass(thread)?;
        took = started.elapsed();
    }
    Ok(())
}

/// `stale_bytes` were held at this reading, until the test of stale mappings released them.
fn samples(
    detector: &Detector<Culprit>,
    process: &Process,
    at_us: u64,
    line: u32,
    stale_bytes: u64,
) -> Vec<MemorySample> {
    let sample = |resource, (observed, allowed)| MemorySample {
        at_us,
        line,
        resource,
        observed,
        allowed,
    };
    let own = [Metric::AddressSpace, Metric::Mappings, Metric::Descriptors].map(|metric| {
        let sums = (detector.level(metric)?, process.allowed(metric, &[]) as i64);
        Some(sample(findings::describe(metric).0, sums))
    });
    let vram = detector.gpu_memory(process);
    let vram =
        vram.map(|(level, allowed)| sample(Resource::Vram, (level + stale_bytes as i64, allowed)));
    vram.into_iter().chain(own.into_iter().flatten()).collect()
}
