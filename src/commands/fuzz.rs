//! `hsa-stress fuzz`.

use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, SystemTime};
use std::{panic, thread};

use anyhow::{Context, Result};
use hsa_stress_report::bug::{cause, title};
use hsa_stress_report::folder::{remove, replace};
use hsa_stress_report::words::{count, duration, printable};
use hsa_stress_scenario::Time;
use hsa_stress_supervisor::{Target, probe};
use hsa_stress_triage::Failure;
use hsa_stress_triage::fuzz::{FuzzEvent, FuzzOptions, Progress, fuzz, generate};
use indicatif::ProgressBar;

use super::repro::{Reproducer, reproducer};
use super::run::default_jobs;
use super::{print, shrink};
use crate::exit::{CannotTest, Exit};
use crate::stack::Stack;
use crate::suite;
use crate::target::TargetArgs;

/// How often progress gets a line of its own, where there is no terminal to redraw.
const PLAIN_PROGRESS: Duration = Duration::from_secs(10);
/// How many of the cases that are cut short are named.
const CUT_SHORT_SHOWN: u64 = 5;

#[derive(clap::Args)]
pub(super) struct Args {
    /// How long to search; findings that are not yet shrunk by then take longer
    #[arg(long, default_value = "60s")]
    time: Time,

    /// Write each new finding to DIR/findings/, as a scenario and as C
    #[arg(long, short, value_name = "DIR", default_value = "hsa-stress-fuzz")]
    out: PathBuf,

    /// The seed that the cases' seeds are drawn from [default: the clock]
    #[arg(long, env = "HSA_STRESS_SEED")]
    seed: Option<u64>,

    /// Stop after this many cases
    #[arg(long, value_name = "COUNT")]
    cases: Option<NonZeroU64>,

    /// Run only the case that was printed with this seed
    #[arg(long, value_name = "SEED", conflicts_with = "cases")]
    case: Option<u64>,

    /// Print that case as a scenario, and do not run it
    #[arg(long, requires = "case")]
    print: bool,

    /// How many cases to run at once [default: 1 on hardware, else four a core, up to 32]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,

    /// How long to shrink each finding for; 0s leaves it as it is
    #[arg(long, value_name = "TIME", default_value = "10s")]
    shrink_time: Time,

    /// The findings to pass over, in place of the built-in list
    #[arg(long, env = "HSA_STRESS_KNOWN_FAILURES", value_name = "FILE|none")]
    known_failures: Option<PathBuf>,

    #[command(flatten)]
    target: TargetArgs,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let known = suite::known_failures(args.known_failures.as_deref())?;
    let (stack, target) = args.target.resolve()?;
    let machine = probe(&target).context(CannotTest)?;
    if let Some(seed) = args.case.filter(|_| args.print) {
        print(
            generate(seed, &machine, &target.device.offers())
                .scenario
                .to_string(),
        )?;
        return Ok(Exit::Clean);
    }
    let clock = || {
        SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |now| now.subsec_nanos().into())
    };
    let options = FuzzOptions {
        seed: args.seed.unwrap_or_else(clock),
        time: args.time.0,
        cases: args.cases.map_or(u64::MAX, NonZeroU64::get),
        only: args.case,
        jobs: args
            .jobs
            .map_or_else(|| default_jobs(&stack.device, 4), NonZeroUsize::get),
        shrink_time: Some(args.shrink_time.0).filter(|time| !time.is_zero()),
        known,
    };
    let folder = args.out.join("findings");
    fs::create_dir_all(&folder).with_context(|| format!("cannot write to {}", folder.display()))?;
    let what = match options.only {
        Some(case) => format!("case {case}"),
        None => format!(
            "seed {}, {}, {}",
            options.seed,
            args.time,
            count(options.jobs, "job")
        ),
    };
    print(printable(&format!("fuzzing {stack}: {what}")) + "\n")?;

    let log = Log {
        stack: &stack,
        target: &target,
        folder,
        started: std::time::Instant::now(),
        line: ProgressBar::new_spinner(),
    };
    let (to_prove, unproven) = mpsc::channel();
    let mut listener = Listener {
        log: &log,
        to_prove,
        shrinks: options.shrink_time.is_some(),
        next_plain: PLAIN_PROGRESS,
        cut_short: 0,
    };
    let is_abandoned = AtomicBool::new(false);
    // Programs are proven on a thread of their own, so that no finding waits to be saved.
    let progress = thread::scope(|scope| {
        let prover = thread::Builder::new()
            .spawn_scoped(scope, || log.prove_each(unproven, &is_abandoned))
            .context(CannotTest)?;
        let progress = fuzz(&target, &machine, &options, move |event| {
            listener.event(event)
        });
        let is_sound = progress.as_ref().is_ok_and(|it| it.unhealthy.is_none());
        is_abandoned.store(!is_sound, Relaxed);
        let proven = prover.join().unwrap_or_else(|it| panic::resume_unwind(it));
        proven.and(progress)
    });
    log.line.finish_and_clear();
    conclude(progress?)
}

/// A finding whose program is yet to be built and run.
struct Saved {
    case: u64,
    failure: Failure,
    larger: Vec<Failure>,
}

/// Shows what happens, and keeps the findings.
struct Log<'l> {
    stack: &'l Stack,
    target: &'l Target,
    folder: PathBuf,
    started: std::time::Instant,
    /// The progress line, which is hidden where standard error is no terminal.
    line: ProgressBar,
}

/// Takes the fuzzer's events.
struct Listener<'l> {
    log: &'l Log<'l>,
    to_prove: Sender<Saved>,
    /// Whether a finding will come again, shrunk.
    shrinks: bool,
    next_plain: Duration,
    cut_short: u64,
}

impl Listener<'_> {
    fn event(&mut self, event: FuzzEvent) -> Result<()> {
        let log = self.log;
        match event {
            FuzzEvent::Progress(progress) if !log.line.is_hidden() => {
                log.line.set_message(format!(
                    "{} s: {}",
                    progress.elapsed.as_secs(),
                    totals(&progress)
                ));
            }
            FuzzEvent::Progress(progress) if progress.elapsed >= self.next_plain => {
                self.next_plain = progress.elapsed + PLAIN_PROGRESS;
                log.say(&[totals(&progress)])?;
            }
            FuzzEvent::Progress(_) => {}
            FuzzEvent::Found(case, failure) => {
                log.save(case, &failure)?;
                let finding = &failure.finding;
                log.say(&[
                    format!("found {} in case {case}", finding.signature),
                    format!("expected: {}", finding.expected),
                    format!("actual:   {}", finding.actual),
                ])?;
                if !self.shrinks {
                    self.prove(case, *failure, Vec::new());
                }
            }
            FuzzEvent::Shrunk(case, shrunk) => {
                let files = log.save(case, &shrunk.failure)?;
                let signature = shrunk.failure.finding.signature;
                log.say(&[
                    format!("shrunk {signature} to {}", shrink::summary(&shrunk)),
                    files,
                ])?;
                self.prove(case, shrunk.failure, shrunk.larger);
            }
            FuzzEvent::CutShort(case, why) => {
                self.cut_short += 1;
                if self.cut_short <= CUT_SHORT_SHOWN {
                    log.say(&[format!("case {case} was cut short: {why}")])?;
                }
            }
        }
        Ok(())
    }

    fn prove(&self, case: u64, failure: Failure, larger: Vec<Failure>) {
        // If the prover has stopped, its error ends the command.
        let _ = self.to_prove.send(Saved {
            case,
            failure,
            larger,
        });
    }
}

impl Log<'_> {
    /// Prints lines, the first of them after the time.
    fn say(&self, lines: &[String]) -> Result<()> {
        let lines: Vec<String> = lines.iter().map(|line| printable(line)).collect();
        let seconds = self.started.elapsed().as_secs_f64();
        let text = format!("{seconds:6.1} s  {}\n", lines.join("\n            "));
        self.line.suspend(|| print(text))
    }

    /// The path of one of a finding's files.
    fn path(&self, case: u64, failure: &Failure, extension: &str) -> PathBuf {
        let signature = failure.finding.signature.to_string();
        let parts: Vec<&str> = signature.split('/').filter(|&part| part != "-").collect();
        let name = format!("{}-{case}.{extension}", parts.join("-"));
        self.folder.join(name)
    }

    /// Writes a finding's files, in place of its larger forms. Returns what there is.
    fn save(&self, case: u64, failure: &Failure) -> Result<String> {
        let [scenario, program] = ["toml", "c"].map(|it| self.path(case, failure, it));
        let shown = scenario.display().to_string();
        let text = shrink::scenario_file(failure, self.stack, &shown, self.target);
        replace(&scenario, text)?;
        match Reproducer::untried(self.stack, self.target, failure) {
            Ok(made) => replace(&program, made.source).map(|()| format!("{shown} and .c")),
            Err(why) => remove(&program).map(|()| format!("{shown}; {why}")),
        }
        .map_err(Into::into)
    }

    /// Looks for a finding's cause, and says what it is.
    fn explain(&self, case: u64, failure: &Failure) -> Result<()> {
        let file = self.path(case, failure, "toml").display().to_string();
        let finding = shrink::explained(failure, self.stack, &file, self.target)?.finding;
        let cause = finding.cause.iter().flat_map(cause::lines);
        let lines = [format!("{file}: {}", title(&finding))]
            .into_iter()
            .chain(cause);
        self.say(&Vec::from_iter(lines))
    }

    /// Builds and runs each finding's program, and writes it again with the result.
    fn prove_each(&self, findings: Receiver<Saved>, is_abandoned: &AtomicBool) -> Result<()> {
        for saved in findings.iter().take_while(|_| !is_abandoned.load(Relaxed)) {
            self.explain(saved.case, &saved.failure)?;
            if let Ok(made) = reproducer(self.stack, self.target, &saved.failure, &saved.larger) {
                let path = self.path(saved.case, &saved.failure, "c");
                replace(&path, &made.source)?;
                self.say(&[format!("{} {}", path.display(), made.standing())])?;
            }
        }
        Ok(())
    }
}

fn totals(progress: &Progress) -> String {
    let rate = progress.calls as f64 / progress.busy.as_secs_f64().max(1e-3);
    format!(
        "{}, {} ({rate:.0} a second on each core), {}, {}",
        count(progress.cases as usize, "case"),
        count(progress.calls as usize, "call"),
        count(progress.combinations, "combination"),
        count(progress.findings.len(), "new finding"),
    )
}

fn conclude(progress: Progress) -> Result<Exit> {
    let known = progress
        .known
        .iter()
        .map(|(id, &cases)| (format!("known {id}"), cases));
    let new = progress
        .findings
        .iter()
        .map(|(signature, &cases)| (format!("new   {signature}"), cases));
    let not_checked = progress
        .not_checked
        .iter()
        .map(|(check, (cases, why))| (format!("not checked: {check} (first: {why})"), *cases))
        .chain(progress.left_out.clone());
    let cut_short = Some(("cut short".to_owned(), progress.cut_short)).filter(|row| row.1 > 0);
    let mut text = format!(
        "\nin {}: {}\n",
        duration(progress.elapsed),
        totals(&progress)
    );
    for (what, cases) in new.chain(known).chain(not_checked).chain(cut_short) {
        text += &format!(
            "{:>12}  {}\n",
            count(cases as usize, "case"),
            printable(&what)
        );
    }
    print(text)?;
    if let Some(unhealthy) = progress.unhealthy {
        Err(unhealthy.into())
    } else if !progress.findings.is_empty() {
        Ok(Exit::Finding)
    } else if progress.cases == progress.cut_short {
        Err(anyhow::anyhow!("no case ran to its end")).context(CannotTest)
    } else {
        Ok(Exit::Clean)
    }
}
