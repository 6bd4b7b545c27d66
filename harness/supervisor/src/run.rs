//! Runs many trials, several at a time, and says what they add up to.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, mpsc};

use hsa_stress_model::lock;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::signature::Signature;
use hsa_stress_model::tally::CallRecord;
use hsa_stress_protocol::results::{Excuse, Finding, Outcome, Verdict};
use hsa_stress_scenario::{Check, Trial, keywords};
use serde::{Deserialize, Serialize};

use crate::known::KnownFailures;
use crate::trial::run_trial_recording;
use crate::{Target, TrialOptions, ailment_after, explain, probe};

/// How to run a list of trials.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    /// How to run each. Each repeat's seed is one more than the last.
    pub trial: TrialOptions,
    /// How many times to run each. 0 means 1.
    pub repeat: u32,
    /// How many workers to run at once. 0 means 1.
    pub jobs: usize,
    /// Stop at the first failure.
    pub fail_fast: bool,
    /// Fail when a known failure no longer shows.
    pub strict: bool,
    /// The runtime's known failures.
    pub known: KnownFailures,
    /// The findings of an earlier run, by trial name.
    pub baseline: HashSet<(String, Signature)>,
    /// How many GPUs there must be.
    pub expect_gpus: Option<usize>,
    /// Checks that must be made, and must not end as "not checked".
    pub require_checks: BTreeSet<Check>,
    /// The trials are part of a larger run, so another part may be the one that runs anything, or
    /// makes a required check.
    pub partial: bool,
    /// Send [`RunEvent::Calls`].
    pub record_calls: bool,
}

/// What happens during a run. Every report is made from these.
#[derive(Debug)]
pub enum RunEvent<'t> {
    /// What the first worker to start saw. It comes before that worker's outcome.
    Machine(Machine),
    /// A worker is about to run this trial.
    Started(&'t Trial),
    /// Some of a trial's allocate and free calls.
    Calls(&'t Trial, Vec<CallRecord>),
    /// A trial has ended, or will not be run. Its further repeats that will not be run are only
    /// counted.
    Finished(&'t Trial, Box<Outcome>),
}

keywords! {
    /// What a run adds up to. Each takes precedence over those before it.
    #[derive(Default)]
    pub enum Conclusion: "conclusion" {
        /// Nothing new was found.
        #[default]
        Clean = "clean",
        /// There was no runtime or device, nothing ran, or something required was missing.
        CouldNotTest = "could-not-test",
        /// A scenario is impossible.
        BadInput = "bad-input",
        /// Something new was found.
        Findings = "findings",
        /// The device stopped working.
        Unhealthy = "unhealthy",
    }
}

/// The totals of a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// What it adds up to.
    pub conclusion: Conclusion,
    /// How many outcomes have each verdict.
    pub verdicts: BTreeMap<Verdict, u64>,
    /// What is wrong with the run as a whole.
    pub problems: BTreeSet<String>,
    /// What else there is to say of it.
    #[serde(default)]
    pub notes: BTreeSet<String>,
    /// For each required check, how many of the outcomes that ran had it switched on.
    #[serde(default)]
    pub required_checks: BTreeMap<Check, u64>,
}

impl Summary {
    /// Counts an outcome.
    pub fn add(&mut self, outcome: &Outcome) {
        *self.verdicts.entry(outcome.verdict).or_default() += 1;
        self.conclusion = self.conclusion.max(match outcome.verdict {
            Verdict::Failed => Conclusion::Findings,
            Verdict::Invalid => Conclusion::BadInput,
            Verdict::CouldNotTest => Conclusion::CouldNotTest,
            _ => Conclusion::Clean,
        });
    }

    /// Adds the counts of another run, and not its conclusion.
    pub fn add_counts(&mut self, other: &Self) {
        fn add<K: Copy + Ord>(totals: &mut BTreeMap<K, u64>, more: &BTreeMap<K, u64>) {
            for (&key, &count) in more {
                let total = totals.entry(key).or_default();
                *total = total.saturating_add(count);
            }
        }
        add(&mut self.verdicts, &other.verdicts);
        add(&mut self.required_checks, &other.required_checks);
    }

    /// Counts the repeats that have no outcome, of `planned` runs in all.
    pub fn count_rest_as_not_run(&mut self, planned: u64) {
        if let Some(rest @ 1..) = planned.checked_sub(self.verdicts.values().sum()) {
            let not_run = self.verdicts.entry(Verdict::NotRun).or_default();
            *not_run += rest;
            let what = format!("{not_run} of {planned} trials were not run, counting repeats");
            self.problem(Conclusion::CouldNotTest, what);
        }
    }

    /// Records something wrong with the run as a whole.
    pub fn problem(&mut self, conclusion: Conclusion, what: String) {
        self.conclusion = self.conclusion.max(conclusion);
        self.problems.insert(what);
    }

    /// How many outcomes have a verdict.
    pub fn count(&self, verdict: Verdict) -> u64 {
        self.verdicts.get(&verdict).copied().unwrap_or(0)
    }

    /// Ends the count of a whole run, which could not test if nothing ran or nothing made a
    /// required check.
    pub fn close(&mut self) {
        for what in self.omissions() {
            self.problem(Conclusion::CouldNotTest, what);
        }
    }

    /// What a run that is otherwise clean never did.
    fn omissions(&self) -> Vec<String> {
        if self.conclusion != Conclusion::Clean {
            return Vec::new();
        }
        if self.count(Verdict::Passed) == 0 && self.count(Verdict::KnownFailure) == 0 {
            return vec!["no scenario ran".to_owned()];
        }
        let never_made = self.required_checks.iter().filter(|(_, n)| **n == 0);
        let describe = |(check, _)| {
            format!("the `{check}` check is required, and every scenario that ran leaves it out")
        };
        never_made.map(describe).collect()
    }

    fn check_requirements(&mut self, trial: &Trial, outcome: &Outcome, options: &RunOptions) {
        if outcome.verdict.is_result() {
            for (&check, count) in &mut self.required_checks {
                *count += u64::from(trial.scenario.runs(check));
            }
        }
        for (check, why) in outcome.unmet_checks(&trial.scenario) {
            if options.require_checks.contains(check) {
                let what = format!("the `{check}` check is required, and could not run: {why}");
                self.problem(Conclusion::CouldNotTest, what);
            }
        }
        for id in outcome.unexpected_passes.iter().filter(|_| options.strict) {
            let what = format!("the known failure `{id}` now passes");
            self.problem(Conclusion::Findings, what);
        }
    }
}

/// Why a run ends early.
struct EarlyStop(Conclusion, String);

/// The findings whose cause has been looked for, by trial. Repeats need not look again.
type Explained = Mutex<HashSet<(String, Signature)>>;

/// Runs every trial, and calls `on_event` on this thread as things happen. If that fails, no
/// further trial starts and the error is returned.
pub fn run_all<'t, E>(
    target: &Target,
    trials: &'t [Trial],
    options: &RunOptions,
    mut on_event: impl FnMut(RunEvent<'t>) -> Result<(), E>,
) -> Result<Summary, E> {
    let total = trials.len() * options.repeat.max(1) as usize;
    let next = AtomicUsize::new(0);
    let stop = OnceLock::new();
    let explained = &Explained::default();
    if let Some(expected) = options.expect_gpus
        && let Err(reason) = probe(target)
            .map_err(|error| error.reason)
            .and_then(|it| it.expect_gpus(expected))
    {
        stop.get_or_init(|| EarlyStop(Conclusion::CouldNotTest, reason));
    }
    if let Some(reason) = options
        .require_checks
        .iter()
        .find_map(|&it| target.lacks(it))
    {
        stop.get_or_init(|| EarlyStop(Conclusion::CouldNotTest, reason.to_owned()));
    }
    let mut summary = Summary {
        required_checks: options.require_checks.iter().map(|&c| (c, 0)).collect(),
        ..Summary::default()
    };
    std::thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(16);
        for job in 0..options.jobs.max(1).min(total) {
            let (sender, next, stop) = (sender.clone(), &next, &stop);
            let started = std::thread::Builder::new().spawn_scoped(scope, move || {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    if index >= total || (index >= trials.len() && stop.get().is_some()) {
                        return Ok::<_, ()>(());
                    }
                    let trial = &trials[index % trials.len()];
                    let attempt = (index / trials.len()) as u32;
                    run_attempt(target, trial, attempt, options, stop, explained, &sender)?;
                }
            });
            // Fewer jobs will do.
            if let (Err(error), 0) = (started, job) {
                let reason = format!("cannot start a thread (see `ulimit -u`): {error}");
                stop.get_or_init(|| EarlyStop(Conclusion::CouldNotTest, reason));
            }
        }
        drop(sender);
        let mut machine_sent = false;
        receiver.into_iter().try_for_each(|event| {
            if let RunEvent::Finished(trial, outcome) = &event {
                if let Some(machine) = outcome.machine.as_ref().filter(|_| !machine_sent) {
                    machine_sent = true;
                    on_event(RunEvent::Machine(machine.clone()))?;
                }
                summary.add(outcome);
                summary.check_requirements(trial, outcome, options);
            }
            on_event(event)
        })
    })?;
    if let Some(EarlyStop(conclusion, reason)) = stop.into_inner() {
        summary.problem(conclusion, reason);
    }
    summary.count_rest_as_not_run(total as u64);
    if options.partial {
        for what in summary.omissions() {
            let note = format!("in this shard, {what}; `hsa-stress report` judges the whole run");
            summary.notes.insert(note);
        }
    } else {
        summary.close();
    }
    Ok(summary)
}

/// Runs a trial once and sends its events. Fails if the receiver has been dropped.
fn run_attempt<'t>(
    target: &Target,
    trial: &'t Trial,
    attempt: u32,
    options: &RunOptions,
    stop: &OnceLock<EarlyStop>,
    explained: &Explained,
    sender: &mpsc::SyncSender<RunEvent<'t>>,
) -> Result<(), ()> {
    let send = |event| sender.send(event).map_err(drop);
    let seed = options.trial.seed.wrapping_add(attempt.into());
    if let Some(EarlyStop(_, reason)) = stop.get() {
        let outcome = Outcome {
            attempt,
            reason: Some(reason.clone()),
            ..Outcome::not_run(trial, seed)
        };
        return send(RunEvent::Finished(trial, Box::new(outcome)));
    }
    send(RunEvent::Started(trial))?;
    // A dropped receiver is noticed at the next event.
    let mut on_calls = |calls| send(RunEvent::Calls(trial, calls)).unwrap_or_default();
    let on_calls = options
        .record_calls
        .then_some(&mut on_calls as &mut dyn FnMut(_));
    let seeded = TrialOptions {
        seed,
        ..options.trial.clone()
    };
    let mut outcome = run_trial_recording(target, trial, &seeded, on_calls);
    outcome.attempt = attempt;
    let ailment = ailment_after(target, &outcome);
    if let Some(ailment) = ailment {
        let reason = format!("the device is unhealthy after {}: {ailment}", outcome.name);
        stop.get_or_init(|| EarlyStop(Conclusion::Unhealthy, reason));
    } else {
        options.known.apply(&mut outcome, target, trial, &seeded);
    }
    let in_baseline = |finding: &Finding| {
        let key = (trial.name.clone(), finding.signature);
        options.baseline.contains(&key).then_some(Excuse::Baseline)
    };
    for finding in &mut outcome.findings {
        finding.excuse = finding.excuse.take().or_else(|| in_baseline(finding));
    }
    outcome.judge();
    if let Some(why) = reason_to_stop(target, &outcome, options) {
        stop.get_or_init(|| why);
    }
    let is_first = |it: &Finding| lock(explained).insert((trial.name.clone(), it.signature));
    let first = outcome.new_findings().filter(|it| is_first(it));
    let first = BTreeSet::from_iter(first.map(|it| it.signature));
    if ailment.is_none() {
        let is_wanted = |it: &Finding| it.excuse.is_none() && first.contains(&it.signature);
        let judged = outcome.findings.len();
        explain(&mut outcome, is_wanted, target, trial, &seeded);
        for mut hidden in outcome.findings.split_off(judged) {
            let known = options.known.plain_excuse(&outcome, &hidden);
            hidden.excuse = known.or_else(|| in_baseline(&hidden));
            outcome.findings.push(hidden);
        }
    }
    send(RunEvent::Finished(trial, Box::new(outcome)))
}

fn reason_to_stop(target: &Target, outcome: &Outcome, options: &RunOptions) -> Option<EarlyStop> {
    let name = &outcome.name;
    if outcome.verdict == Verdict::CouldNotTest && outcome.machine.is_none() {
        // The scenario's own limits or variables may be what kept the runtime from starting.
        Some(EarlyStop(
            Conclusion::CouldNotTest,
            probe(target).err()?.reason,
        ))
    } else if options.fail_fast && outcome.verdict == Verdict::Failed {
        let reason = format!("stopped at the first failure, in {name}");
        Some(EarlyStop(Conclusion::Findings, reason))
    } else {
        None
    }
}
