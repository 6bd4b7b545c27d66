//! `hsa-stress run`.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use hsa_stress_report::words::count;
use hsa_stress_report::{Reporter, Results, Setup};
use hsa_stress_scenario::{Check, Time, Trial};
use hsa_stress_supervisor::{RunEvent, RunOptions, Target, TrialOptions, run_all};
use hsa_stress_trace::CsvWriter;
use hsa_stress_triage::sweep;

use super::verbose::Verbose;
use crate::device::Device;
use crate::exit::Exit;
use crate::note::note;
use crate::suite::{self, Selection};
use crate::target::TargetArgs;

/// Emulated GPUs all live in the host's RAM, which more workers than this would crowd.
const MOST_JOBS_BY_DEFAULT: usize = 8;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    pub(super) selection: Selection,

    /// The seed of random choices; each repeat takes the next
    #[arg(long, env = "HSA_STRESS_SEED", default_value_t = 0)]
    seed: u64,

    /// Run each scenario this many times; one failure among them is a failure
    #[arg(long, value_name = "TIMES", default_value = "1")]
    repeat: NonZeroU32,

    /// How many scenarios to run at once [default: 1 on hardware, else two a core, up to 16]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,

    /// A time limit for each scenario, such as 90s, in place of its own
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,

    /// Stop at the first failure
    #[arg(long)]
    fail_fast: bool,

    /// The findings to excuse, in place of the built-in list
    #[arg(long, env = "HSA_STRESS_KNOWN_FAILURES", value_name = "FILE|none")]
    known_failures: Option<PathBuf>,

    /// Excuse the findings that this earlier results folder has too
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,

    /// Write results.json, junit.xml, report.html and bug reports to this folder
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Write every allocation and free to this file, in rocprofv3's CSV form
    #[arg(long, value_name = "FILE.csv", conflicts_with = "jobs")]
    trace: Option<PathBuf>,

    /// Also fail each driver call that a scenario's steps make, once and from then on (emulated
    /// devices only)
    #[arg(long)]
    fault_sweep: bool,

    /// Fail when a known failure no longer shows
    #[arg(long)]
    strict: bool,

    /// Exit 125 unless the runtime sees exactly this many GPUs
    #[arg(long, env = "HSA_STRESS_EXPECT_GPUS", value_name = "COUNT")]
    expect_gpus: Option<usize>,

    /// Exit 125 if any of these checks could not be made, as in `leak,cost`
    #[arg(
        long,
        env = "HSA_STRESS_REQUIRE_CHECKS",
        value_name = "CHECK",
        value_delimiter = ','
    )]
    require_checks: Vec<Check>,

    #[command(flatten)]
    verbose: Verbose,

    #[command(flatten)]
    target: TargetArgs,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    // Bad input is reported before anything is fetched.
    let (mut trials, scenario_list) = args.selection.trials()?;
    let known = suite::known_failures(args.known_failures.as_deref())?;
    if let Some(list) = args.known_failures.as_deref().filter(|_| args.strict) {
        args.selection.find_named_trials(&known, list, &trials)?;
    }
    let baseline = args.baseline.as_deref().map(Results::load).transpose()?;
    let (stack, mut target) = args.target.resolve()?;
    if let Some(file) = &args.known_failures {
        target
            .replay_arguments
            .extend(["--known-failures".to_owned(), file.display().to_string()]);
    }
    let options = RunOptions {
        trial: TrialOptions {
            seed: args.seed,
            timeout: args.timeout.map(|time| time.0),
            ..TrialOptions::default()
        },
        repeat: args.repeat.get(),
        // The form has no column for the process, so workers must not overlap.
        jobs: match (&args.trace, args.jobs) {
            (Some(_), _) => 1,
            (None, Some(jobs)) => jobs.get(),
            (None, None) => default_jobs(&stack.device, 2),
        },
        fail_fast: args.fail_fast,
        strict: args.strict,
        known,
        baseline: baseline.as_ref().map(Results::baseline).unwrap_or_default(),
        expect_gpus: args.expect_gpus,
        require_checks: args.require_checks.into_iter().collect(),
        partial: args.selection.shard.is_some_and(|shard| shard.count > 1),
        record_calls: args.trace.is_some(),
    };

    if args.fault_sweep {
        trials = swept(trials, &target, &options.trial)?;
        target.replay_arguments.push("--fault-sweep".to_owned());
    }

    let mut trace = args
        .trace
        .as_deref()
        .map(|path| CsvWriter::create(path, &trials))
        .transpose()?;
    let mut reporter = Reporter::start(Setup {
        stack: stack.record(),
        target: &target,
        trials: &trials,
        options: &options,
        shard: args.selection.shard,
        scenario_list,
        out: args.out.as_deref(),
        verbosity: args.verbose.into(),
    })?;
    let summary = run_all(&target, &trials, &options, |event| -> Result<()> {
        match (&mut trace, &event) {
            (Some(trace), RunEvent::Machine(machine)) => trace.agents(machine)?,
            (Some(trace), RunEvent::Calls(_, calls)) => trace.calls(calls)?,
            (Some(trace), RunEvent::Started(_) | RunEvent::Finished(..)) => trace.next_worker(),
            (None, _) => {}
        }
        reporter.event(&event)?;
        Ok(hsa_stress_write_error::check()?)
    })?;
    reporter.finish(&summary)?;
    Ok(summary.conclusion.into())
}

/// Each trial, followed by the trials that fail its driver calls.
fn swept(trials: Vec<Trial>, target: &Target, options: &TrialOptions) -> Result<Vec<Trial>> {
    ensure!(
        target.device.hooks.is_some(),
        "--fault-sweep needs an emulated device"
    );
    let mut all = Vec::new();
    for trial in trials {
        let sweep = sweep::plan(target, &trial, options).context("cannot count driver calls")?;
        let (calls, failed) = (
            count(sweep.calls as usize, "driver call"),
            sweep.trials.len() / 2,
        );
        note(&format!(
            "{} makes {calls}; failing {failed} of them in turn",
            trial.name
        ));
        all.push(trial);
        all.extend(sweep.trials);
    }
    Ok(all)
}

/// A trial sleeps while it waits for leaked memory to return, and others can then have its core.
pub(super) fn default_jobs(device: &Device, per_core: usize) -> usize {
    match device {
        Device::Hardware => usual_jobs(device),
        Device::Emulated(_) => per_core * usual_jobs(device),
    }
}

pub(super) fn usual_jobs(device: &Device) -> usize {
    match device {
        Device::Hardware => 1,
        Device::Emulated(_) => {
            thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_JOBS_BY_DEFAULT))
        }
    }
}
