//! Runs one trial, and gathers its worker's events into an outcome.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::tally::CallRecord;
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_protocol::{Event, Job, Timing};
use hsa_stress_replay::OpenStream;
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{Check, Limit, Source, Stream, Trial};
use rustix::process::{Resource, getrlimit};

use super::process::{Termination, WorkerExit, supervise};
use super::{Device, Target, TrialOptions, crash, lock, sanitizer, tunables};

/// The runtime did not start.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct ProbeError {
    /// Why.
    pub reason: String,
    /// What it printed.
    pub output: String,
}

/// The command that starts a worker, and a job with no scenario yet.
fn job(target: &Target, options: &TrialOptions, time_limit: Duration) -> (Command, Job) {
    let mut command = Command::new(&target.worker);
    command.envs(target.device.env.iter().cloned());
    // The poison would distort a benchmark.
    let poisons_heap = options.timing != Timing::Marked;
    command.env(tunables::VARIABLE, tunables::value(poisons_heap));
    if let Some(sanitizer) = target.sanitizer {
        command.envs(sanitizer::options(sanitizer, &target.device));
    }
    if let (Some(hooks), Some(log)) = (&target.device.hooks, &options.driver_log) {
        command.env(&hooks.log_variable, log);
    }
    if let Some(hooks) = &target.device.hooks
        && options.without.contains(&Circumstance::InjectedFault)
    {
        command.env(&hooks.faults_variable, "");
    }
    let job = Job {
        supervisor_pid: std::process::id(),
        program: target.worker.clone(),
        library: target.library.clone(),
        release: target.release,
        sanitizer: target.sanitizer,
        work: None,
        seed: options.seed,
        offered: target.device.offers(),
        hooks: target.device.hooks.clone(),
        timing: options.timing,
        without: options.without.clone(),
        explain: options.explain.clone(),
        explain_in: options.explain_in,
        record_calls: false,
        time_limit,
    };
    (command, job)
}

/// Starts the runtime in a worker, and returns what it says of the machine.
pub fn probe(target: &Target) -> Result<Machine, ProbeError> {
    let (command, job) = job(target, &TrialOptions::default(), Duration::from_secs(60));
    let mut answer = None;
    let exit = supervise(command, &job, &mut |event| match event {
        Event::Started(machine) => answer = Some(Ok(machine)),
        Event::Stopped(_, reason) => answer = Some(Err(reason)),
        _ => {}
    });
    let exit = exit.map_err(|error| ProbeError {
        reason: format!("cannot run a worker: {error}"),
        output: String::new(),
    })?;
    let crashed = || {
        if let Some(report) = exit.sanitizer_log.findings(&exit.program).last() {
            return Err(format!("in {}, {}", report.call, report.actual));
        }
        if let Some((_, reason)) = outside_cause(&target.device, &exit).or(limited_start(&exit)) {
            return Err(reason);
        }
        let finding = crash::finding(&exit, job.time_limit);
        Err(format!("in {}, {}", finding.call, finding.actual))
    };
    answer.unwrap_or_else(crashed).map_err(|reason| ProbeError {
        reason,
        output: exit.output,
    })
}

/// Runs a trial. No known failure is applied to the outcome.
pub fn run_trial(target: &Target, trial: &Trial, options: &TrialOptions) -> Outcome {
    run_trial_recording(target, trial, options, None)
}

/// Runs a trial, and hands its allocate and free calls to `on_calls` in batches.
pub fn run_trial_recording(
    target: &Target,
    trial: &Trial,
    options: &TrialOptions,
    mut on_calls: Option<&mut dyn FnMut(Vec<CallRecord>)>,
) -> Outcome {
    let limit = options.timeout.unwrap_or(trial.scenario.time_limit());
    let (mut command, mut job) = job(target, options, limit);
    for (name, value) in &trial.scenario.env {
        command.env(name.word(), value.to_string());
    }
    job.work = Some((Source::clone(&trial.source), trial.combination));
    job.record_calls = on_calls.is_some();

    let mut outcome = Outcome::not_run(trial, options.seed);
    let mut limits = trial.scenario.limits.iter().flat_map(|it| it.each());
    if let Some(sanitizer) = target.sanitizer
        && limits.any(|(limit, _)| limit == Limit::AddressSpace)
    {
        let reason = format!("needs a limit on address space, under which {sanitizer} cannot run");
        stop(&mut outcome, Verdict::Skipped, reason);
        return outcome;
    }
    let exit = lock::acquire(&target.device, &trial.scenario).and_then(|_locks| {
        let started = Instant::now();
        let exit = supervise(command, &job, &mut |event| match (event, &mut on_calls) {
            (Event::Calls(calls), Some(on_calls)) => on_calls(calls),
            (event, _) => apply_event(&mut outcome, event),
        });
        outcome.duration_us = started.elapsed().as_micros() as u64;
        exit
    });
    let mut sanitizer_log = sanitizer::Log::default();
    match exit {
        Err(error) => {
            let reason = format!("cannot run a worker: {error}");
            stop(&mut outcome, Verdict::CouldNotTest, reason);
        }
        Ok(exit) => {
            let exited_well =
                matches!(exit.termination, Termination::Exited(status) if status.success());
            let reports = exit.sanitizer_log.findings(&exit.program);
            let has_finished = outcome.verdict != Verdict::NotRun;
            let ended_well =
                (exited_well && has_finished) || sanitizer::explains(&exit, has_finished);
            outcome.findings.extend(reports);
            // If the runtime starts without the scenario's settings, the limit is not the cause.
            let limited = || limited_start(&exit).filter(|_| probe(target).is_err());
            if let Some((verdict, reason)) = outside_cause(&target.device, &exit).or_else(limited) {
                stop(&mut outcome, verdict, reason);
            } else if !ended_well {
                let finding = crash::finding(&exit, limit);
                outcome.findings.push(finding);
            }
            outcome.unkillable = exit.unkillable;
            outcome.output = exit.output;
            sanitizer_log = exit.sanitizer_log;
        }
    }

    if !outcome.is_complete && outcome.stopped.is_none() {
        let skipped = |&&check: &&Check| match check {
            Check::Expect => trial.scenario.expect.is_some(),
            _ => trial.scenario.runs(check) && !check.is_fatal(),
        };
        for &check in Check::ALL.iter().filter(skipped) {
            outcome.waive(check, "a finding ended the trial early".to_owned());
        }
    }
    if let Some(sanitizer) = target.sanitizer.filter(|_| outcome.stopped.is_none()) {
        sanitizer::waive(sanitizer, &sanitizer_log, &trial.scenario, &mut outcome);
    }

    let replay = replay_command(target, trial, options);
    for finding in &mut outcome.findings {
        finding.file.clone_from(&trial.source.file);
        let text = trial.source.line(finding.line);
        finding.source_line = text.unwrap_or_default().to_owned();
        finding.replay.clone_from(&replay);
    }
    if let Some(stream) = &trial.source.stream {
        annotate(stream, &mut outcome);
    }
    outcome.judge();
    outcome
}

/// Why a worker ended, if that was the doing of the device, of the user's limits or of its own needs.
fn outside_cause(device: &Device, exit: &WorkerExit) -> Option<(Verdict, String)> {
    let Termination::Exited(status) = exit.termination else {
        return None;
    };
    let (verdict, reason) = match (status.code(), status.signal()) {
        (code @ Some(_), _) if code == device.kernel_dispatch_exit_code => (
            Verdict::Skipped,
            "needs kernel dispatch: the runtime chose a GPU kernel that the emulator does not recognise",
        ),
        (code @ Some(_), _) if code == device.refusal_exit_code => {
            let mut lines = exit.output.lines().rev();
            (
                Verdict::CouldNotTest,
                lines.find_map(|line| line.strip_prefix("hsa-stress: "))?,
            )
        }
        (_, Some(libc::SIGXCPU | libc::SIGPROF)) => (
            Verdict::Skipped,
            "needs more CPU time than `ulimit -t` allows",
        ),
        (_, Some(libc::SIGXFSZ)) => (Verdict::CouldNotTest, "a file grew past `ulimit -f`"),
        (_, Some(libc::SIGABRT)) if exit.output.lines().any(is_rusts_allocation_error) => (
            Verdict::CouldNotTest,
            "hsa-stress was refused memory for its own use: the worker has run out of memory, address space or mappings",
        ),
        _ => return None,
    };
    Some((verdict, reason.to_owned()))
}

/// Whether a line is what Rust prints before it aborts for want of memory. ROCr has no Rust in it.
fn is_rusts_allocation_error(line: &str) -> bool {
    line.contains("memory allocation of ") && line.ends_with(" bytes failed")
}

/// The user's limit on memory, if there is one and the runtime died as it started.
fn limited_start(exit: &WorkerExit) -> Option<(Verdict, String)> {
    let Termination::Exited(status) = exit.termination else {
        return None;
    };
    let signal = status.signal().filter(|_| exit.snapshot.is_starting())?;
    let limits = [("-v", Resource::As), ("-d", Resource::Data)].into_iter();
    let mut set = limits.filter_map(|(option, it)| Some((option, getrlimit(it).current?)));
    let (option, limit) = set.next().map(|(option, limit)| (option, bytes(limit)))?;
    let why = format!(
        "the runtime died of signal {signal} as it started, with `ulimit {option}` at {limit}"
    );
    Some((Verdict::CouldNotTest, why))
}

/// Adds a trace's notes to an outcome, and shows each finding with the step that its line became.
fn annotate(stream: &Stream, outcome: &mut Outcome) {
    outcome.notes.splice(..0, stream.notes.iter().cloned());
    for finding in &mut outcome.findings {
        finding.source_line.clear();
    }
    let mut pending: Vec<_> = outcome.findings.iter_mut().filter(|f| f.line > 0).collect();
    let open = OpenStream::new(stream);
    let steps = open.iter().flat_map(OpenStream::steps).flatten();
    let mut steps = steps.map_while(Result::ok);
    while !pending.is_empty()
        && let Some(step) = steps.next()
    {
        for finding in pending.extract_if(.., |finding| finding.line == step.at.line) {
            finding.source_line = step.to_string();
        }
    }
}

fn stop(outcome: &mut Outcome, verdict: Verdict, reason: String) {
    outcome.verdict = verdict;
    outcome.stopped = Some(verdict);
    outcome.reason = Some(reason);
}

fn apply_event(outcome: &mut Outcome, event: Event) {
    match event {
        Event::Started(machine) => outcome.machine = Some(machine),
        Event::Finding(finding) => outcome.findings.push(finding),
        Event::NotChecked(check, why) => outcome.waive(check, why),
        Event::LeftOut(what) => outcome.leave_out(&what),
        Event::Checked => outcome.is_complete = true,
        Event::Ceiling(ceiling) => outcome.ceilings.push(ceiling),
        Event::Calls(_) | Event::Ready | Event::Returned(_) => {}
        Event::Stopped(verdict, reason) => stop(outcome, verdict, reason),
        Event::Measured(totals) => {
            for seen in totals.occurrences {
                let same = outcome.findings.iter_mut().filter(|finding| {
                    (finding.signature, finding.line) == (seen.signature, seen.line)
                        && (seen.under).is_none_or(|under| finding.circumstances.contains(&under))
                });
                if let Some(finding) = same.min_by_key(|finding| finding.circumstances.len()) {
                    finding.occurrences = seen.count;
                }
            }
            outcome.steps = totals.steps;
            outcome.latencies = totals.latencies;
            outcome.memory = totals.memory;
            outcome.calls = totals.calls;
            outcome.steps_us = totals.steps_us;
            outcome.peak_rss_bytes = totals.peak_rss_bytes;
        }
        Event::Finished if outcome.reason.is_none() => outcome.verdict = Verdict::Passed,
        Event::Finished => {}
    }
}

fn replay_command(target: &Target, trial: &Trial, options: &TrialOptions) -> String {
    let source = &trial.source;
    let what = match &source.argument {
        argument if *argument == source.name => &trial.name,
        argument => argument,
    };
    let prefix = if what.starts_with('-') { "./" } else { "" };
    let what = format!("{prefix}{what}");
    let seed = options.seed.to_string();
    let timeout = (options.timeout).map(|limit| format!("--timeout={}ms", limit.as_millis()));
    let mut words = vec!["hsa-stress", "run", &what, "--seed", &seed];
    words.extend(timeout.as_deref());
    words.extend(target.replay_arguments.iter().map(String::as_str));
    let quoter = shlex::Quoter::new().allow_nul(true);
    quoter.join(words).unwrap_or_default()
}
