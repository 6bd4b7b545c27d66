//! Made-up histories on a fake clock. Thresholds are written as numbers, and tested on both sides.

mod calibration;
mod readings;
mod verdicts;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::Metric::*;
use crate::*;

const MIB: i64 = 1 << 20;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub type Step = &'static str;

impl Blame for Step {
    fn releases(&self) -> bool {
        *self == "free"
    }

    fn is_like(&self, other: &Self) -> bool {
        self == other
    }
}

/// A process with one GPU.
#[derive(Default)]
struct Fake {
    now: Cell<Duration>,
    /// When each counter moves, and how far.
    changes: RefCell<Vec<(Duration, Metric, i64)>>,
    /// The GPU's counters, and how far successive trials move each. The last figure repeats.
    gpu: Vec<(Metric, Vec<i64>)>,
    trials: usize,
    /// What comes back during the first trial.
    earlier_free: i64,
    /// How long a trial allocation takes to be released.
    lag: Duration,
    /// What another process holds of the GPU, changing every 5 ms. The figures repeat.
    neighbour: Vec<i64>,
    /// How long it takes to get ready for a further pass.
    warm_up: Duration,
    allowed: u64,
    live_entries: u64,
}

impl Clock for Fake {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn sleep(&self, time: Duration) {
        self.now.set(self.now() + time);
    }
}

impl Counters for Fake {
    fn read(&self, metric: Metric, gpu: Option<Gpu>) -> Option<i64> {
        let changes = self.changes.borrow();
        let past = changes
            .iter()
            .filter(|c| c.0 <= self.now() && c.1 == metric);
        let exists = gpu.is_none() || self.gpu.iter().any(|counter| counter.0 == metric);
        let turn = self.now().as_millis() as usize / 5;
        let foreign = gpu.and(self.neighbour.iter().cycle().nth(turn));
        exists.then(|| past.map(|change| change.2).chain(foreign.copied()).sum())
    }

    fn allowed(&self, _: Metric, _: &[Gpu]) -> u64 {
        self.allowed
    }

    fn live_entries(&self) -> u64 {
        self.live_entries
    }

    fn trial<T>(&mut self, _: Gpu, bytes: u64, during: impl FnOnce(&Self) -> T) -> Option<T> {
        assert_eq!(bytes, 6 << 20);
        for (metric, moves) in &self.gpu {
            let amount = moves[self.trials.min(moves.len() - 1)];
            self.hold(*metric, amount, self.lag.max(Duration::from_nanos(1)));
            if self.trials == 0 {
                self.add(*metric, -self.earlier_free, ms(0));
            }
        }
        self.trials += 1;
        let result = during(self);
        self.sleep(Duration::from_nanos(self.lag.is_zero().into()));
        Some(result)
    }
}

impl Fake {
    /// A GPU with these counters, all exact.
    fn with(metrics: &[Metric], lag: Duration) -> Self {
        let gpu = metrics.iter().map(|&m| (m, vec![6 * MIB])).collect();
        Self {
            gpu,
            lag,
            ..Self::default()
        }
    }

    fn add(&self, metric: Metric, amount: i64, after: Duration) {
        let change = (self.now() + after, metric, amount);
        self.changes.borrow_mut().push(change);
    }

    fn hold(&self, metric: Metric, amount: i64, time: Duration) {
        self.add(metric, amount, ms(0));
        self.add(metric, -amount, time);
    }

    /// A detector at the start of its first pass.
    fn start(mut self) -> (Self, Detector<Step>) {
        let (mut detector, _) = Detector::calibrate(&mut self, &[0]);
        detector.begin_pass(&self);
        (self, detector)
    }

    fn time(&self, action: impl FnOnce()) -> Duration {
        let started = self.now();
        action();
        self.now() - started
    }
}

/// A pass of a second, with no deadline in sight.
const INFO: PassInfo = PassInfo {
    took: ms(1000),
    timed: ms(0),
    deadline: Duration::MAX,
};
