//! Reads the counters between steps.
//!
//! A reading costs as much as hundreds of small calls. So the first steps each get one, and after
//! that the calls pay for them: the more there is to read, the larger the batch.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use hsa_stress_model::allowance::Allowance;
use hsa_stress_model::evidence::{Pass, Rise};
use hsa_stress_model::plan::Context;
use hsa_stress_model::signature::{Circumstance, Resource};
use hsa_stress_protocol::results::MemorySample;
use hsa_stress_scenario::Call;

use super::meter::{Meter, PATIENCE, Source};
use super::stale::Return;
use crate::lock;
use crate::runner::Runner;

/// How many calls pay for a reading, and how many readings are free. In a later pass, which reads
/// only the counters in doubt, the batch is small so that the right call gets the blame.
const FIRST_PASS: (u64, u64) = (251, 48);
const LATER_PASS: (u64, u64) = (3, 4000);
/// How many samples are kept for the report.
const SAMPLES: usize = 512;
/// How long a thread that has finished may take to go.
const THREAD_PATIENCE: Duration = Duration::from_millis(200);

/// How each step moved the steady counts, where they were read on both sides of it.
type StepCosts = HashMap<u32, Option<BTreeMap<Resource, i64>>>;

/// One counter, through one pass.
pub(super) struct Gauge {
    pub meter: Meter,
    /// Whether this pass reads it.
    pub active: bool,
    /// Whether this pass still reads it between steps.
    between_steps: bool,
    baseline: i64,
    /// Its latest reading, less the baseline.
    level: i64,
    /// How far its latest baseline is above that of the first pass.
    pub carried: i64,
    /// How far above the allowance its latest reading was.
    over: u64,
    pass: Pass,
    /// What earlier passes showed.
    pub history: Vec<Pass>,
}

impl Gauge {
    /// Its latest reading.
    pub fn latest(&self) -> i64 {
        self.baseline + self.level
    }

    /// The highest reading that would show nothing new.
    pub fn ceiling(&self, allowance: &Allowance) -> i64 {
        let above = self.meter.allowed(allowance).saturating_add(self.over);
        self.baseline.saturating_add_unsigned(above)
    }
}

/// The counters, and what has been read from them.
pub struct Watch {
    pub(super) gauges: Vec<Gauge>,
    price: u64,
    credit: u64,
    /// Whether the counters were read after the step before this one.
    read_last: bool,
    /// What is left of this pass's time for waiting between steps.
    pub(super) patience: Duration,
    /// Whether to wait as long as memory could possibly take.
    thorough: bool,
    started: Instant,
    samples: Vec<MemorySample>,
    /// One reading in `stride` becomes a sample.
    stride: u64,
    readings: u64,
    costs: StepCosts,
    /// The latest step that gave vmem back, if the counters have not been read since.
    vmem_return: Option<Return>,
}

impl Watch {
    /// The samples, and each step's cost.
    pub fn take_measures(&mut self) -> (Vec<MemorySample>, StepCosts) {
        (
            std::mem::take(&mut self.samples),
            std::mem::take(&mut self.costs),
        )
    }

    /// Each GPU's best counter, which is the first that it has.
    fn best(&self) -> impl Iterator<Item = &Gauge> {
        self.gauges
            .chunk_by(|a, b| a.meter.gpu == b.meter.gpu)
            .map(|all| &all[0])
            .filter(|best| best.meter.gpu.is_some())
    }

    /// The steady counts: the process's own VRAM and descriptors.
    fn steady(&self) -> BTreeMap<Resource, i64> {
        let mut sums = BTreeMap::new();
        for Gauge { meter, level, .. } in &self.gauges {
            if matches!(meter.source, Source::Process(_)) || meter.resource == Resource::Descriptors
            {
                *sums.entry(meter.resource).or_default() += level;
            }
        }
        sums
    }
}

impl Runner<'_> {
    /// Finds the counters.
    pub fn start_watch(&mut self) {
        let gauge = |meter| Gauge {
            meter,
            active: true,
            between_steps: true,
            baseline: 0,
            level: 0,
            carried: 0,
            over: 0,
            pass: Pass::default(),
            history: Vec::new(),
        };
        self.watch = Some(Watch {
            gauges: self.find_meters().into_iter().map(gauge).collect(),
            price: 0,
            credit: 0,
            read_last: true,
            patience: PATIENCE,
            thorough: true,
            started: Instant::now(),
            samples: Vec::new(),
            stride: 1,
            readings: 0,
            costs: HashMap::new(),
            vmem_return: None,
        });
    }

    fn rates(&self) -> (u64, u64) {
        if self.world.state.rerun.is_set() {
            LATER_PASS
        } else {
            FIRST_PASS
        }
    }

    /// Takes the baseline of a pass.
    pub fn begin_pass(&mut self, thorough: bool) {
        let Some(mut watch) = self.watch.take() else {
            return;
        };
        let (batch, free) = self.rates();
        (watch.price, watch.credit, watch.patience, watch.thorough) =
            (batch, batch * free, PATIENCE, thorough);
        for gauge in watch.gauges.iter_mut().filter(|gauge| gauge.active) {
            let baseline = self.read(&gauge.meter);
            gauge.active = baseline.is_some();
            // Objects live on the heap too, so it can be judged only when none is.
            gauge.between_steps = gauge.meter.resource != Resource::Heap && !gauge.meter.noisy;
            if !gauge.history.is_empty() {
                gauge.carried += baseline.unwrap_or(gauge.baseline) - gauge.baseline;
            }
            (gauge.baseline, gauge.level, gauge.over) = (baseline.unwrap_or(0), 0, 0);
        }
        watch.started = Instant::now();
        self.watch = Some(watch);
    }

    /// Reads the counters after a step of `calls` calls, if they have paid for it or it `demands`.
    pub fn checkpoint(&mut self, context: &Context, calls: u64, on_return: bool, demands: bool) {
        let ((batch, free), Some(watch)) = (self.rates(), &mut self.watch) else {
            return;
        };
        if self.world.state.vmem_returned.take() {
            watch.vmem_return = Some(Return {
                site: self.site,
                line: self.line,
                iteration: self.iteration,
            });
        }
        watch.credit = (watch.credit + calls).min((batch * free).max(watch.price));
        if watch.credit < watch.price && !demands {
            watch.read_last = false;
            return;
        }
        let Some(mut watch) = self.watch.take() else {
            return;
        };
        watch.credit = watch.credit.saturating_sub(watch.price);
        if let Some(after) = watch.vmem_return.take() {
            self.test_stale_mappings(&mut watch, after);
        }
        let (site, before) = (self.site, watch.steady());
        let arguments = site.map_or([0; 2], |site| site.arguments);
        let (call, memory) = (
            site.map(|site| site.call),
            site.and_then(|site| site.memory),
        );
        let rise = Rise {
            call,
            memory,
            on_return,
            arguments,
            line: self.line,
            iteration: self.iteration,
            amount: 0,
        };
        // Queues and threads that a call starts at first use are started again after each restart,
        // so running the steps again does not clear them. A leak still shows at the end.
        let starts_anew = matches!(
            call,
            Some(Call::Copy | Call::AsyncCopy | Call::Fill | Call::SvmPrefetch)
        ) && self
            .world
            .board
            .circumstances()
            .contains(&Circumstance::Reinit);
        for index in 0..watch.gauges.len() {
            let gauge = &watch.gauges[index];
            let can_wait = demands || !watch.patience.is_zero() || !gauge.meter.is_shared();
            if gauge.active && gauge.between_steps && can_wait {
                let earlier = gauge.over;
                self.settle(&mut watch, index, demands);
                let gauge = &mut watch.gauges[index];
                if gauge.over > earlier && !gauge.meter.noisy && !starts_anew {
                    gauge.pass.add(Rise {
                        amount: gauge.over - earlier,
                        ..rise
                    });
                    // Each rise of a shared counter takes a wait to believe, and one is enough.
                    gauge.between_steps = !gauge.meter.is_shared();
                }
            }
        }
        let live = lock(&self.world.state.allowance).total(|_| true);
        watch.price = batch + (live.mappings + live.descriptors) * batch / FIRST_PASS.0;
        if !self.world.state.rerun.is_set() {
            let after = watch.steady();
            let change = after
                .into_iter()
                .map(|(resource, now)| (resource, now - before[&resource]));
            watch
                .costs
                .entry(context.index)
                .or_insert(watch.read_last.then(|| change.collect()));
            self.sample(&mut watch);
        }
        watch.read_last = true;
        self.watch = Some(watch);
    }

    /// Reads one counter. While it is further above the allowance than it was, waits for memory
    /// that may yet come back.
    fn settle(&self, watch: &mut Watch, index: usize, demands: bool) {
        let (earlier, rest) = watch.gauges.split_at_mut(index);
        let gauge = &mut rest[0];
        let allowed = gauge.meter.allowed(&lock(&self.world.state.allowance)) as i64;
        let confirmed = earlier
            .iter()
            .any(|other| other.active && other.over > 0 && other.meter.gpu == gauge.meter.gpu);
        let usual = gauge.meter.lateness * 2;
        let patience = match gauge.meter.resource {
            Resource::Threads => THREAD_PATIENCE,
            _ if !gauge.meter.is_shared() => Duration::ZERO,
            _ if confirmed || gauge.meter.noisy || !watch.thorough => usual,
            _ if demands => PATIENCE,
            _ => PATIENCE.min(watch.patience).max(usual),
        };
        let (started, mut nap) = (Instant::now(), Duration::from_micros(100));
        let mut previous = i64::MAX;
        while let Some(now) = self.read(&gauge.meter) {
            // This process is idle, so whoever raised it is someone else.
            gauge.meter.noisy |= gauge.meter.is_shared() && now > previous;
            let over = (now - gauge.baseline).saturating_sub(allowed).max(0) as u64;
            let waited = started.elapsed();
            if over <= gauge.over || waited >= patience || (gauge.meter.noisy && waited >= usual) {
                (gauge.level, gauge.over) = (now - gauge.baseline, over);
                break;
            }
            std::thread::sleep(nap);
            (previous, nap) = (now, (nap * 2).min(Duration::from_millis(4)));
        }
        if gauge.meter.is_shared() {
            gauge.between_steps &= !gauge.meter.noisy;
            watch.patience = watch.patience.saturating_sub(started.elapsed());
        }
    }

    fn sample(&self, watch: &mut Watch) {
        watch.readings += 1;
        if !watch.readings.is_multiple_of(watch.stride) {
            return;
        }
        let (allowance, at_us) = (
            lock(&self.world.state.allowance),
            watch.started.elapsed().as_micros() as u64,
        );
        let sum = |resource, gauges: &mut dyn Iterator<Item = &Gauge>| {
            let levels = gauges.map(|gauge| (gauge.level, gauge.meter.allowed(&allowance) as i64));
            let (observed, allowed) = levels.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
            Some(MemorySample {
                at_us,
                line: self.line,
                resource,
                observed,
                allowed,
            })
        };
        let mut addresses = watch
            .gauges
            .iter()
            .filter(|gauge| gauge.meter.resource == Resource::AddressSpace);
        let fresh = [
            sum(Resource::Vram, &mut watch.best()),
            sum(Resource::AddressSpace, &mut addresses),
        ];
        let width = fresh.iter().flatten().count().max(1);
        watch.samples.extend(fresh.into_iter().flatten());
        if watch.samples.len() >= SAMPLES {
            watch.samples = watch
                .samples
                .chunks(width)
                .step_by(2)
                .flatten()
                .cloned()
                .collect();
            watch.stride *= 2;
        }
    }

    /// Reads what is left once everything has been given back, and files the pass.
    pub(super) fn end_pass(&self, watch: &mut Watch) {
        for index in 0..watch.gauges.len() {
            if watch.gauges[index].active {
                let waited_already = !watch.gauges[index].pass.rises.is_empty()
                    && watch.gauges[index].meter.is_shared();
                watch.gauges[index].over = 0;
                self.settle(watch, index, !waited_already);
                let gauge = &mut watch.gauges[index];
                let allowed = gauge.meter.allowed(&lock(&self.world.state.allowance)) as i64;
                gauge.history.push(Pass {
                    residual: gauge.level - allowed,
                    ..std::mem::take(&mut gauge.pass)
                });
            }
        }
    }
}
