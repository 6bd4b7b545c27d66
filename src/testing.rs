//! Scenarios as the tests of `cargo test` and `cargo nextest`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, fs, process};

use anyhow::{Context, Result, anyhow, bail};
use clap::{CommandFactory, FromArgMatches, Parser};
use hsa_stress_model::machine::Machine;
use hsa_stress_model::plan;
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_report::finding_text;
use hsa_stress_report::words::{printable_lines, unchecked};
use hsa_stress_scenario::{Check, Trial};
use hsa_stress_supervisor::{Conclusion, RunEvent, RunOptions, Target, probe, run_all};
use hsa_stress_worker as worker;
use libtest_mimic::{Arguments, Completion, Failed, Trial as Test};

use crate::commands::without_empty_variables;
use crate::exit::Exit;
use crate::suite::{self, KNOWN_FAILURES_FILE, SOAK};
use crate::target::TargetArgs;

/// Runs each scenario under `folder` as a test. It is the whole `main` of a test target:
///
/// ```no_run
/// fn main() -> std::process::ExitCode {
///     hsa_stress::test_scenarios("scenarios")
/// }
/// ```
///
/// ```toml
/// [[test]]
/// name = "scenarios"
/// harness = false
/// ```
///
/// Call it before anything else, because workers are this same executable, run again. A relative
/// `folder` starts at the package's root, where Cargo runs tests.
///
/// The tests run on the GPU where there is one, and otherwise on an emulated one. The variables
/// `HSA_STRESS_RUNTIME`, `HSA_STRESS_DEVICE` and so on stand in for the options of
/// `hsa-stress run`. A `known-failures.toml` in `folder` replaces the built-in list.
///
/// A scenario tagged `soak` is left out, also of `--ignored`, unless the filter is its name or
/// holds the word `soak`.
///
/// A scenario that needs something the machine lacks is ignored, never passed. If there is no
/// usable runtime or device, or not as many GPUs as `HSA_STRESS_EXPECT_GPUS` says, every test fails
/// with the reason. A test prints what it could not check, and fails if that is among
/// `HSA_STRESS_REQUIRE_CHECKS`. If the device becomes unhealthy, the process exits with 3.
pub fn test_scenarios(folder: impl AsRef<Path>) -> ExitCode {
    worker::run_if_asked();
    let arguments = Arguments::from_args();
    let folder = folder.as_ref();
    let tests = match suite::files(folder) {
        Ok(files) => tests(&files, Setup::new(folder), arguments.filter.as_deref()),
        Err(error) => vec![failing(folder.display().to_string(), &error)],
    };
    libtest_mimic::run(&arguments, tests).exit_code()
}

/// The command line is the test runner's, so these come from the environment alone.
#[derive(Parser)]
struct Settings {
    #[command(flatten)]
    target: TargetArgs,

    #[arg(long, env = "HSA_STRESS_SEED", default_value_t = 0)]
    seed: u64,

    #[arg(long, env = "HSA_STRESS_KNOWN_FAILURES")]
    known_failures: Option<PathBuf>,

    #[arg(long, env = "HSA_STRESS_EXPECT_GPUS")]
    expect_gpus: Option<usize>,

    #[arg(long, env = "HSA_STRESS_REQUIRE_CHECKS", value_delimiter = ',')]
    require_checks: Vec<Check>,
}

/// What all the tests share.
struct Setup {
    target: Target,
    machine: Machine,
    options: RunOptions,
    required: Vec<Check>,
    /// The file through which the processes of one nextest run learn that the device is unhealthy.
    notice: Option<PathBuf>,
}

impl Setup {
    fn new(folder: &Path) -> Result<Self> {
        let command = without_empty_variables(Settings::command());
        let settings = Settings::from_arg_matches(&command.try_get_matches_from(["hsa-stress"])?)?;
        let own_list = Some(folder.join(KNOWN_FAILURES_FILE)).filter(|list| list.exists());
        let mut options = RunOptions {
            known: suite::known_failures(settings.known_failures.or(own_list).as_deref())?,
            ..RunOptions::default()
        };
        options.trial.seed = settings.seed;

        let (mut stack, target) = settings.target.resolve()?;
        let machine = probe(&target).with_context(|| format!("cannot start {stack}"))?;
        stack.runtime.learn_from(&machine);
        eprintln!("Testing {stack}");
        if let Some(expected) = settings.expect_gpus {
            machine.expect_gpus(expected).map_err(anyhow::Error::msg)?;
        }
        if let Some(why) = settings
            .require_checks
            .iter()
            .find_map(|&it| target.lacks(it))
        {
            bail!(why);
        }
        let notice = |run| {
            settings
                .target
                .lock_dir
                .join(format!("hsa-stress-unhealthy-{run}"))
        };
        Ok(Self {
            required: settings.require_checks,
            notice: env::var("NEXTEST_RUN_ID").ok().map(notice),
            target,
            machine,
            options,
        })
    }

    /// Skips are decided here, for the listing, since that is where nextest learns of them.
    fn test(self: &Arc<Self>, trial: Trial) -> Test {
        let unmet = plan::unmet(&trial.scenario, &self.machine, &self.target.device.offers());
        let setup = Arc::clone(self);
        Test::ignorable_test(trial.name.clone(), move || setup.run(trial))
            .with_ignored_flag(unmet.is_some())
    }

    fn run(&self, trial: Trial) -> Result<Completion, Failed> {
        if let Some(Ok(why)) = self.notice.as_ref().map(fs::read_to_string) {
            stop_as_unhealthy(&why);
        }
        let mut finished = None;
        let summary = run_all(
            &self.target,
            std::slice::from_ref(&trial),
            &self.options,
            |event| {
                if let RunEvent::Finished(_, outcome) = event {
                    finished = Some(outcome);
                }
                Ok::<_, Failed>(())
            },
        )?;
        let outcome = finished.ok_or("the scenario did not run")?;
        let reason = outcome.reason.as_deref().unwrap_or_default();
        let problems = Vec::from_iter(summary.problems).join("\n");
        if summary.conclusion == Conclusion::Unhealthy {
            // Without the notice, each later test finds out for itself.
            let _ = self.notice.as_ref().map(|file| fs::write(file, &problems));
            stop_as_unhealthy(&format!("{}{problems}", explain(&outcome)));
        }
        let unchecked = |&check: &&Check| {
            outcome
                .unmet_checks(&trial.scenario)
                .any(|it| it.0 == check)
        };
        match outcome.verdict {
            Verdict::Passed | Verdict::KnownFailure => match self.required.iter().find(unchecked) {
                Some(check) => {
                    Err(format!("{}the `{check}` check is required", explain(&outcome)).into())
                }
                None => {
                    let is_whole = outcome.not_checked.is_empty() && outcome.notes.is_empty();
                    if !outcome.findings.is_empty() || !is_whole {
                        eprint!(
                            "{} passes with reservations:\n{}",
                            outcome.name,
                            explain(&outcome)
                        );
                    }
                    Ok(Completion::Completed)
                }
            },
            // To nextest, a test that starts and does not fail has passed.
            Verdict::Skipped if env::var_os("NEXTEST").is_some() => Err(format!(
                "skipped, which nextest would show as a pass: {reason}\n\
                 Name the need in the scenario's `requires`, and it is skipped beforehand."
            )
            .into()),
            Verdict::Skipped => Ok(Completion::ignored_with(reason)),
            _ => Err(format!("{}{problems}", explain(&outcome)).into()),
        }
    }
}

fn stop_as_unhealthy(why: &str) -> ! {
    eprintln!("{why}");
    process::exit(Exit::Unhealthy as i32)
}

fn tests(files: &[suite::ScenarioFile], setup: Result<Setup>, filter: Option<&str>) -> Vec<Test> {
    let is_wanted = |trial: &Trial| {
        let names_it =
            |filter: &str| filter.starts_with(&trial.source.name) || filter.contains(SOAK);
        !trial.scenario.has_tag(SOAK) || filter.is_some_and(names_it)
    };
    let setup = setup.map(Arc::new);
    let test = |trial: Trial| match &setup {
        Ok(setup) => setup.test(trial),
        Err(error) => failing(trial.name, error),
    };
    let (mut tests, mut made) = (Vec::new(), BTreeSet::<Check>::new());
    for file in files {
        match file.read().and_then(|source| Ok(source.trials()?)) {
            Ok(trials) => {
                for trial in trials.into_iter().filter(is_wanted) {
                    let is_on = |check: &&Check| trial.scenario.runs(**check);
                    let checks = Vec::from_iter(Check::ALL.iter().filter(is_on));
                    let test = test(trial);
                    made.extend(checks.into_iter().filter(|_| !test.has_ignored_flag()));
                    tests.push(test);
                }
            }
            Err(error) => tests.push(failing(file.name.clone(), &error)),
        }
    }
    let required = setup.iter().flat_map(|setup| &setup.required);
    for check in required.filter(|check| !made.contains(check)) {
        let error = anyhow!(
            "the `{check}` check is required, and every scenario that can run leaves it out"
        );
        tests.push(failing(format!("required-check-{check}"), &error));
    }
    tests
}

fn failing(name: String, error: &anyhow::Error) -> Test {
    let message = format!("{error:#}");
    Test::test(name, || Err(message.into()))
}

/// Why a trial did not simply pass.
fn explain(outcome: &Outcome) -> String {
    let reason = outcome.reason.iter().map(|why| format!("{why}\n"));
    let findings = outcome.findings.iter().map(finding_text);
    let unchecked = unchecked(&outcome.not_checked)
        .into_iter()
        .map(|what| format!("  not checked: {what}\n"));
    let notes = outcome.notes.iter().map(|note| format!("  note: {note}\n"));
    reason
        .chain(findings)
        .chain(unchecked.chain(notes).map(|line| printable_lines(&line)))
        .chain([printable_lines(&outcome.output)])
        .collect()
}
