//! `hsa-stress triage`: takes each new bug of a results folder from its first report to its last.

mod stored;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use hsa_stress_model::lock;
use hsa_stress_report::bug::{Bug, Program, Triage, title};
use hsa_stress_report::words::{count, duration, printable, printable_lines};
use hsa_stress_report::{Progress, Results};
use hsa_stress_scenario::Time;
use hsa_stress_scenario::folder::SHRUNK;
use hsa_stress_scenario::text::UnknownWord;
use hsa_stress_triage::bisect::History;
use hsa_stress_triage::repro::Proof;
use hsa_stress_triage::shrink::shrink;
use hsa_stress_triage::{Failure, Subject, is_same_bug};

use super::bisect::Bisection;
use super::repro::{Reproducer, reproducer};
use super::run::usual_jobs;
use super::{print, shrink};
use crate::device::Device;
use crate::exit::{CannotTest, Exit};
use crate::runtime::Runtime;
use crate::stack::Stack;
use crate::target::TargetArgs;
use crate::watched::Watched;

/// How often the shrunk scenario runs on each runtime, if it fails every time and if not.
const STEADY_REPEATS: u32 = 3;
const FLAKY_REPEATS: u32 = 20;

#[derive(clap::Args)]
#[command(
    mut_arg("runtime", |it| it.env(None).help("The runtime to shrink on [default: that of the results]")),
    mut_arg("device", |it| it.env(None).hide_default_value(true).help("The device [default: that of the results]")),
    after_help = "Exit codes: 0 done, 2 bad usage or input, 3 the device became unhealthy, 125 no bug showed again."
)]
pub(super) struct Args {
    /// A results folder. The reports in its bugs/ are written again
    #[arg(value_name = "DIR")]
    results: PathBuf,

    /// Runtimes to bisect over, as --runtime takes them, from oldest to newest
    #[arg(value_name = "RUNTIME")]
    runtimes: Vec<PathBuf>,

    /// Only these bugs, by the names of their folders
    #[arg(long = "bug", value_name = "NAME", value_delimiter = ',')]
    bugs: Vec<String>,

    /// How long to shrink each bug for
    #[arg(long, value_name = "TIME", default_value = "30s")]
    shrink_time: Time,

    /// How many bugs to work on at once [default: 1 on hardware, else one a core, up to 8]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,

    #[command(flatten)]
    target: TargetArgs,
}

pub(super) fn run(mut args: Args) -> Result<Exit> {
    let results = Results::load(&args.results)?;
    if args.results.is_file() {
        args.results.pop();
    }
    let mut bugs = results.bugs();
    bugs.retain(Bug::is_new);
    let names = Vec::from_iter(bugs.iter().map(|bug| &bug.name));
    if let Some(unknown) = args.bugs.iter().find(|name| !names.contains(name)) {
        bail!(UnknownWord::new("new bug", unknown, &names));
    }
    bugs.retain(|bug| args.bugs.is_empty() || args.bugs.contains(&bug.name));
    let Some(first) = bugs.first() else {
        print("There is no new bug. For the known ones, run with --known-failures none.\n")?;
        return Ok(Exit::Clean);
    };

    // A misspelt runtime is reported before any work.
    let own = stored::target_of(first, &args.target)?;
    let (stack, _) = own.resolve()?;
    for runtime in &args.runtimes {
        own.on(runtime).stack.runtime_spec()?;
    }
    let jobs = match args.jobs {
        Some(jobs) => jobs.get(),
        None if bugs.iter().all(|bug| bug.stack.emulated) => usual_jobs(&stack.device),
        None => usual_jobs(&Device::Hardware),
    };
    print(format!("Triaging {}\n", count(bugs.len(), "bug")))?;
    let (pending, progress) = (
        Mutex::new(bugs.iter()),
        Progress::start(Some(bugs.len() as u64)),
    );
    let work = || -> Result<usize> {
        let mut done = 0;
        while let Some(bug) = { lock(&pending).next() } {
            let text = match args.triage(&results, bug, &progress) {
                Err(error) if error.is::<CannotTest>() => {
                    let why = printable(&format!("{error:#}"));
                    format!(
                        "\n{}: {}\n  its report stays as it was: {why}\n",
                        bug.name,
                        bug.title()
                    )
                }
                other => other
                    .inspect(|_| done += 1)
                    .inspect_err(|_| *lock(&pending) = [].iter())?,
            };
            progress.advance();
            progress.suspend(|| print(text))?;
        }
        Ok(done)
    };
    let done = thread::scope(|scope| {
        // Fewer jobs will do.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers = Vec::from_iter((1..jobs.min(bugs.len())).map_while(spawn));
        let joined = helpers
            .into_iter()
            .map(|it| it.join().expect("no job panics"));
        [work()].into_iter().chain(joined).sum::<Result<usize>>()
    })?;
    drop(progress);
    print(format!(
        "\nFinished {done} of {}\n",
        count(bugs.len(), "report")
    ))?;
    Ok(if done > 0 {
        Exit::Clean
    } else {
        Exit::CannotTest
    })
}

impl Args {
    /// Finishes a bug's report, and returns what to say of it.
    fn triage(&self, results: &Results, bug: &Bug, progress: &Progress) -> Result<String> {
        let (started, chosen) = (Instant::now(), stored::target_of(bug, &self.target)?);
        let (stack, target) = chosen.resolve()?;
        let mut watched = Watched::new(&target, progress, format!("shrinking {}", bug.name));
        watched.explains = stored::shares_its_counter(results, bug);
        let failure = stored::show_again(results, bug, &watched)?;
        let shrunk = shrink(&watched, failure, self.shrink_time.0)?;

        let scenario = shrink::scenario_file(&shrunk.failure, &stack, SHRUNK, &target);
        let failure = shrink::explained(&shrunk.failure, &stack, SHRUNK, &target)?;
        if failure.finding.has_other_cause(bug.lead()) {
            let why =
                "shrinking led to another leak with the same signature; mend or avoid that first";
            return Err(anyhow!(why)).context(CannotTest);
        }

        let runtimes = self.runtimes_around(&stack.runtime, &chosen);
        let is_steady = shrunk.rate.failed == shrunk.rate.runs;
        let repeat = if is_steady {
            STEADY_REPEATS
        } else {
            FLAKY_REPEATS
        };
        let (history, lines) = bisect(&failure, &chosen, &runtimes, repeat, progress)?;
        let conclusion = (!runtimes.is_empty()).then(|| history.to_string());
        let conclusion = conclusion.unwrap_or_default();

        progress.show(&format!("building the program of {}", bug.name));
        let made = reproducer(&stack, &target, &shrunk.failure, &shrunk.larger);
        let last_good = history
            .turn()
            .and_then(|(good, _)| Some(chosen.on(&runtimes[good?])));
        let program = match made {
            Ok(made) => Ok(program(made, &stack, last_good)),
            Err(no_form) => Err(no_form.to_string()),
        };

        let triage = Triage {
            scenario,
            shrinking: format!("It was shrunk to {}", shrink::summary(&shrunk)),
            releases: lines + &conclusion,
            finding: failure.finding,
            program,
        };
        let report = results.write_bug(&self.results, bug, Some(&triage))?;
        let mut lines = format!("shrunk to {}\n{conclusion}", shrink::summary(&shrunk));
        match &triage.program {
            Ok(program) => lines.extend(program.runs.iter().map(|run| format!("{}\n", run.0))),
            Err(why) => lines += &format!("{why}\n"),
        }
        lines += &format!(
            "report: {} ({})",
            report.display(),
            duration(started.elapsed())
        );
        let lines: String = printable_lines(&lines)
            .lines()
            .map(|it| format!("  {it}\n"))
            .collect();
        Ok(format!(
            "\n{}: {}\n{lines}",
            bug.name,
            title(&triage.finding)
        ))
    }

    /// The runtimes to bisect over. The bug's own follows those given, unless it is one of them or is
    /// known to be older than one.
    fn runtimes_around(&self, own: &Runtime, chosen: &TargetArgs) -> Vec<PathBuf> {
        let covers = |given: &PathBuf| {
            chosen
                .on(given)
                .stack
                .resolve()
                .is_ok_and(|Stack { runtime, .. }| {
                    runtime.library == own.library
                        || runtime
                            .release
                            .zip(own.release)
                            .is_some_and(|(given, own)| given > own)
                })
        };
        let lacks_own = !self.runtimes.is_empty() && !self.runtimes.iter().any(covers);
        let own = lacks_own.then(|| own.argument().into());
        self.runtimes.iter().cloned().chain(own).collect()
    }
}

/// How a failure stands on each runtime, and a line for each.
fn bisect(
    failure: &Failure,
    target: &TargetArgs,
    runtimes: &[impl AsRef<Path>],
    repeat: u32,
    progress: &Progress,
) -> Result<(History, String)> {
    let bisection = Bisection {
        trials: std::slice::from_ref(&failure.trial),
        is_valid: true,
        target,
        seed: failure.outcome.seed,
        repeat,
        check: Some(failure.finding.signature.check),
        counts: &|finding| is_same_bug(&failure.finding, finding),
        sought: Some(Subject::from(&failure.finding)),
        explains: failure.finding.holder().is_some(),
    };
    let (mut history, mut lines) = (History::default(), String::new());
    for runtime in runtimes {
        let judged = bisection.judge(runtime.as_ref(), progress)?;
        lines += &judged.text;
        history.0.push((judged.name, judged.standing));
    }
    Ok((history, lines))
}

/// A reproducer, with what it did on its own stack. If it failed there, it runs on the last good one too.
fn program(made: Reproducer, stack: &Stack, last_good: Option<TargetArgs>) -> Program {
    let standing = format!("the program {}", made.standing());
    let Proof::Failed { output } = &made.proof else {
        let runs = vec![(standing, String::new())];
        return Program {
            source: made.source,
            runs,
        };
    };
    let mut runs = vec![(format!("the program exits 1 on {stack}"), output.clone())];
    // An entry may be a results folder, where no program can run.
    if let Some((stack, target)) = last_good.and_then(|it| it.resolve().ok()) {
        runs.push(match made.run_on(&stack, &target) {
            Ok(ended) => {
                let result = match ended.status.code() {
                    Some(1) => format!(
                        "exits 1 on {stack} too, where it cannot tell this bug from another"
                    ),
                    Some(code) => format!("exits {code} on {stack}"),
                    None => format!("ends with {} on {stack}", ended.status),
                };
                (format!("the program {result}"), ended.output)
            }
            Err(why) => (
                format!("the program could not be run on {stack}: {why}"),
                String::new(),
            ),
        });
    }
    Program {
        source: made.source,
        runs,
    }
}
