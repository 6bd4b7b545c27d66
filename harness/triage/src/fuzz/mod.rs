//! The fuzzer: runs generated cases on several threads, and shrinks each new finding.

mod coverage;
mod generate;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hsa_stress_model::machine::Machine;
use hsa_stress_model::plan::unmet;
use hsa_stress_model::signature::{Flaw, Signature};
use hsa_stress_protocol::results::{Excuse, Outcome, Verdict};
use hsa_stress_scenario::{Check, Trial};
use hsa_stress_supervisor::known::KnownFailures;
use hsa_stress_supervisor::{Target, TrialOptions, run_trial};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::coverage::Coverage;
use self::generate::Theme;
use super::shrink::{Shrunk, shrink};
use super::{Failure, Unhealthy, check_health};

pub use self::generate::{Case, generate};

/// How many cases are generated for each one that is run.
const CANDIDATES: usize = 3;
/// How many cases run before the first long one. They find shallow bugs sooner.
const SHORT_CASES_FIRST: u64 = 16;
/// How often progress is reported.
const TICK: Duration = Duration::from_millis(250);

/// How to fuzz.
#[derive(Debug, Clone)]
pub struct FuzzOptions {
    /// The seed from which the cases' seeds are drawn.
    pub seed: u64,
    /// When to stop starting cases.
    pub time: Duration,
    /// The most cases to run.
    pub cases: u64,
    /// Run only the case of this seed.
    pub only: Option<u64>,
    /// How many workers to run at once.
    pub jobs: usize,
    /// How long to shrink each finding for; none, to leave them as they are.
    pub shrink_time: Option<Duration>,
    /// The findings to pass over.
    pub known: KnownFailures,
}

/// The totals so far.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    /// The time since the start.
    pub elapsed: Duration,
    /// The cases that have run.
    pub cases: u64,
    /// Those of them that did not reach their end, for a reason that is no finding.
    pub cut_short: u64,
    /// The HSA calls that their steps made.
    pub calls: u64,
    /// The time that they took to choose and run, summed. Jobs that share a core share its time.
    pub busy: Duration,
    /// The combinations of operation, state and status that have been seen.
    pub combinations: usize,
    /// How many cases have shown each new signature.
    pub findings: BTreeMap<Signature, u64>,
    /// How many cases have shown each known failure.
    pub known: BTreeMap<String, u64>,
    /// For each check, how many cases could not make it in full, and the first one's reason.
    pub not_checked: BTreeMap<Check, (u64, String)>,
    /// How many cases have each note on a question that threads left out.
    pub left_out: BTreeMap<String, u64>,
    /// Set if the device stopped working.
    pub unhealthy: Option<Unhealthy>,
}

/// What happens while fuzzing.
#[derive(Debug)]
pub enum FuzzEvent {
    /// The totals, a few times a second.
    Progress(Progress),
    /// The case of this seed is the first to show a signature.
    Found(u64, Box<Failure>),
    /// The finding of that case has been shrunk.
    Shrunk(u64, Box<Shrunk>),
    /// The case of this seed did not reach its end, for a reason that is no finding.
    CutShort(u64, String),
}

/// Fuzzes until the time is up and every finding is shrunk. `on_event` is called on this thread;
/// if it fails, the run ends with its error.
pub fn fuzz<E>(
    target: &Target,
    machine: &Machine,
    options: &FuzzOptions,
    mut on_event: impl FnMut(FuzzEvent) -> Result<(), E>,
) -> Result<Progress, E> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let campaign = Campaign {
        target,
        machine,
        options,
        started: Instant::now(),
        core_share: cores as f64 / options.jobs.max(cores) as f64,
        shared: Mutex::new(Shared {
            seeds: ChaCha8Rng::seed_from_u64(options.seed),
            coverage: Coverage::default(),
            progress: Progress::default(),
            begun: 0,
            unshrunk: VecDeque::new(),
            shrinking: 0,
            stopped: false,
            lacks_legacy_ipc: false,
        }),
    };
    std::thread::scope(|scope| {
        let (sender, events) = mpsc::channel();
        for _ in 0..options.jobs.max(1) {
            let (campaign, sender) = (&campaign, sender.clone());
            // Fewer jobs will do, and with none the totals say that nothing ran.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || campaign.work(&sender));
        }
        drop(sender);
        loop {
            let event = match events.recv_timeout(TICK) {
                Ok(event) => event,
                Err(RecvTimeoutError::Timeout) => FuzzEvent::Progress(campaign.progress()),
                Err(RecvTimeoutError::Disconnected) => return Ok(campaign.progress()),
            };
            on_event(event).inspect_err(|_| campaign.shared().stopped = true)?;
        }
    })
}

struct Campaign<'c> {
    target: &'c Target,
    machine: &'c Machine,
    options: &'c FuzzOptions,
    started: Instant,
    /// How much of a core each job has.
    core_share: f64,
    shared: Mutex<Shared>,
}

struct Shared {
    seeds: ChaCha8Rng,
    coverage: Coverage,
    progress: Progress,
    /// The cases that have been started.
    begun: u64,
    unshrunk: VecDeque<(u64, Failure)>,
    /// The threads that are shrinking.
    shrinking: usize,
    stopped: bool,
    /// Whether a case has been skipped for that, which only a worker can find out.
    lacks_legacy_ipc: bool,
}

enum Task {
    Search,
    Shrink(u64, Box<Failure>, Duration),
}

impl Campaign<'_> {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn progress(&self) -> Progress {
        let shared = self.shared();
        Progress {
            elapsed: self.started.elapsed(),
            combinations: shared.coverage.seen(),
            ..shared.progress.clone()
        }
    }

    fn work(&self, events: &Sender<FuzzEvent>) {
        // A listener that has gone has also set `stopped`.
        let send = |event| events.send(event).unwrap_or_default();
        while let Some(task) = self.next_task() {
            let done = match task {
                Task::Search => self.search(&send),
                Task::Shrink(seed, failure, time) => {
                    let shrunk = shrink(self.target, *failure, time);
                    self.shared().shrinking -= 1;
                    shrunk.map(|shrunk| send(FuzzEvent::Shrunk(seed, Box::new(shrunk))))
                }
            };
            if let Err(unhealthy) = done {
                let mut shared = self.shared();
                shared.stopped = true;
                shared.progress.unhealthy.get_or_insert(unhealthy);
            }
        }
    }

    /// While there is time to search, only one thread shrinks, so that the search goes on.
    fn next_task(&self) -> Option<Task> {
        let mut shared = Some(self.shared()).filter(|shared| !shared.stopped)?;
        let most = self.options.only.map_or(self.options.cases, |_| 1);
        let searching = self.started.elapsed() < self.options.time && shared.begun < most;
        if let Some(time) = self.options.shrink_time
            && (shared.shrinking == 0 || !searching)
            && let Some((seed, failure)) = shared.unshrunk.pop_front()
        {
            shared.shrinking += 1;
            return Some(Task::Shrink(seed, Box::new(failure), time));
        }
        shared.begun += u64::from(searching);
        searching.then_some(Task::Search)
    }

    /// The rarest of a few cases of one theme, of those that the machine and the user's leave allow.
    fn choose(&self) -> Option<Case> {
        let offered = self.target.device.offers();
        let case = |seed| generate(seed, self.machine, &offered);
        if let Some(seed) = self.options.only {
            return Some(case(seed));
        }
        // Short seeds are easier to type, and there are enough of them.
        let seeds: [u32; CANDIDATES] = self.shared().seeds.random();
        let theme = match Theme::of(seeds[0].into()) {
            Theme::Long if self.shared().begun <= SHORT_CASES_FIRST => Theme::Plain,
            theme => theme,
        };
        let mut cases = seeds.map(|seed| case(theme.near(seed.into())));
        let shared = self.shared();
        cases.sort_by_cached_key(|case| shared.coverage.novelty(case));
        let lacks_legacy_ipc = shared.lacks_legacy_ipc;
        drop(shared);
        let allowed = |case: &Case| {
            let is_skipped = case.uses_legacy_ipc && lacks_legacy_ipc;
            !(case.scenario.steps.is_empty() || is_skipped)
                && unmet(&case.scenario, self.machine, &offered).is_none()
        };
        cases.into_iter().rev().find(allowed)
    }

    fn search(&self, send: &dyn Fn(FuzzEvent)) -> Result<(), Unhealthy> {
        let begun = Instant::now();
        let Some(case) = self.choose() else {
            self.shared().begun -= 1;
            return Ok(());
        };
        let trial = match Trial::generated(format!("fuzz-{}", case.seed), &case.scenario) {
            Ok(trial) => trial,
            Err(error) => {
                send(FuzzEvent::CutShort(case.seed, error.to_string()));
                return Ok(());
            }
        };
        // The finding is kept even if it has left the device unusable.
        let mut outcome = run_trial(self.target, &trial, &TrialOptions::default());
        let health = check_health(self.target, &outcome);
        // A case that is slow, with no call stuck, says more of the machine's load than of ROCr.
        let is_slow = |signature: Signature| signature.mismatch == Flaw::OutOfTime.into();
        if outcome
            .findings
            .extract_if(.., |f| is_slow(f.signature))
            .count()
            > 0
        {
            outcome.reason = Some("it ran out of time".into());
        }
        if health.is_ok() {
            self.options
                .known
                .apply(&mut outcome, self.target, &trial, &TrialOptions::default());
        }
        if let Some(reason) = &outcome.reason {
            send(FuzzEvent::CutShort(case.seed, reason.clone()));
        }

        let mut shared = self.shared();
        shared.lacks_legacy_ipc |= case.uses_legacy_ipc && outcome.verdict == Verdict::Skipped;
        shared.coverage.record(&case, &outcome);
        shared.progress.busy += begun.elapsed().mul_f64(self.core_share);
        for signature in shared.progress.count(&outcome) {
            if let Some(finding) = outcome.new_findings().find(|f| f.signature == signature) {
                let failure = Failure::new(&trial, &outcome, finding);
                send(FuzzEvent::Found(case.seed, Box::new(failure.clone())));
                shared.unshrunk.push_back((case.seed, failure));
            }
        }
        health
    }
}

impl Progress {
    /// Counts a case. Returns the signatures that it is the first to show.
    fn count(&mut self, outcome: &Outcome) -> Vec<Signature> {
        self.cases += 1;
        self.calls += outcome.calls;
        self.cut_short += u64::from(outcome.reason.is_some());
        for (&check, why) in &outcome.not_checked {
            self.not_checked
                .entry(check)
                .or_insert_with(|| (0, why.clone()))
                .0 += 1;
        }
        for note in outcome.left_out() {
            *self.left_out.entry(note.clone()).or_default() += 1;
        }
        let known = outcome.findings.iter().filter_map(|f| match &f.excuse {
            Some(Excuse::Known { id, .. }) => Some(id),
            _ => None,
        });
        for id in known.collect::<HashSet<_>>() {
            *self.known.entry(id.clone()).or_default() += 1;
        }
        let signatures: BTreeSet<_> = outcome.new_findings().map(|f| f.signature).collect();
        let first = signatures.into_iter().filter(|&signature| {
            let cases = self.findings.entry(signature).or_default();
            *cases += 1;
            *cases == 1
        });
        first.collect()
    }
}
