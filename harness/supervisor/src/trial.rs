//! Runs one trial, and gathers its worker's events into an outcome.

use std::process::Command;
use std::time::{Duration, Instant};

use hsa_stress_model::machine::Machine;
use hsa_stress_model::tally::CallRecord;
use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_protocol::{Event, Job};
use hsa_stress_replay::OpenStream;
use hsa_stress_scenario::{Call, Source, Stream, Trial};

use super::process::{Termination, supervise};
use super::{Target, TrialOptions, crash, lock};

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
    if let (Some(hooks), Some(log)) = (&target.device.hooks, &options.driver_log) {
        command.env(&hooks.log_variable, log);
    }
    let job = Job {
        supervisor_pid: std::process::id(),
        library: target.library.clone(),
        release: target.release,
        work: None,
        seed: options.seed,
        offered: target.device.offers(),
        hooks: target.device.hooks.clone(),
        timing: options.timing,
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
        let finding = crash::finding(&exit.termination, &exit.snapshot, job.time_limit);
        Err(format!("in {}, {}", finding.call, finding.actual))
    };
    answer.unwrap_or_else(crashed).map_err(|reason| ProbeError {
        reason,
        output: exit.output,
    })
}

/// Whether the runtime still starts and every GPU still grants a small allocation.
pub fn is_healthy(target: &Target) -> bool {
    const TRIAL_ALLOCATION: &str = r#"
        timeout = "60s"
        checks = ["status"]
        steps = [{ op = "each", of = "agent", on = "gpu", steps = [
          { op = "alloc", name = "block", size = "4 KiB" },
        ] }]"#;
    let trials = Source::new("health", TRIAL_ALLOCATION).trials();
    let trial = &trials.expect("the text is valid")[0];
    let outcome = run_trial(target, trial, &TrialOptions::default());
    let in_allocation = |finding: &Finding| finding.signature.call == Some(Call::PoolAllocate);
    outcome.machine.is_some() && !outcome.unkillable && !outcome.findings.iter().any(in_allocation)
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
    let exit = lock::acquire(&target.device, &trial.scenario).and_then(|_locks| {
        let started = Instant::now();
        let exit = supervise(command, &job, &mut |event| match (event, &mut on_calls) {
            (Event::Calls(calls), Some(on_calls)) => on_calls(calls),
            (event, _) => apply_event(&mut outcome, event),
        });
        outcome.duration_us = started.elapsed().as_micros() as u64;
        exit
    });
    match exit {
        Err(error) => {
            let reason = format!("cannot run a worker: {error}");
            stop(&mut outcome, Verdict::CouldNotTest, reason);
        }
        Ok(exit) => {
            let code = match &exit.termination {
                Termination::Exited(status) => status.code(),
                Termination::Hung(..) | Termination::OutOfTime => None,
            };
            if code.is_some() && code == target.device.kernel_dispatch_exit_code {
                let reason = "needs kernel dispatch: the runtime chose a GPU kernel for a step";
                stop(&mut outcome, Verdict::Skipped, reason.to_owned());
            } else if code != Some(0) || outcome.verdict == Verdict::NotRun {
                let finding = crash::finding(&exit.termination, &exit.snapshot, limit);
                outcome.findings.push(finding);
            }
            outcome.unkillable = exit.unkillable;
            outcome.output = exit.output;
        }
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
        Event::NotChecked(check, why) => drop(outcome.not_checked.entry(check).or_insert(why)),
        Event::Ceiling(ceiling) => outcome.ceilings.push(ceiling),
        Event::Calls(_) => {}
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
