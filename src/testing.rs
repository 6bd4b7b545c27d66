//! Scenarios as the tests of `cargo test` and `cargo nextest`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::plan;
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_report::finding_text;
use hsa_stress_report::words::printable_lines;
use hsa_stress_scenario::Trial;
use hsa_stress_supervisor::{RunEvent, RunOptions, Target, probe, run_all};
use hsa_stress_worker as worker;
use libtest_mimic::{Arguments, Completion, Failed, Trial as Test};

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
/// usable runtime or device, every test fails with the reason.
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
}

/// What all the tests share.
struct Setup {
    target: Target,
    machine: Machine,
    options: RunOptions,
}

impl Setup {
    fn new(folder: &Path) -> Result<Self> {
        let settings = Settings::try_parse_from(["hsa-stress"])?;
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
        Ok(Self {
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
        let mut finished = None;
        let summary = run_all(&self.target, &[trial], &self.options, |event| {
            if let RunEvent::Finished(_, outcome) = event {
                finished = Some(outcome);
            }
            Ok::<_, Failed>(())
        })?;
        let outcome = finished.ok_or("the scenario did not run")?;
        let reason = outcome.reason.as_deref().unwrap_or_default();
        match outcome.verdict {
            Verdict::Passed => Ok(Completion::Completed),
            Verdict::KnownFailure => {
                eprint!(
                    "{} has known failures:\n{}",
                    outcome.name,
                    explain(&outcome)
                );
                Ok(Completion::Completed)
            }
            // To nextest, a test that starts and does not fail has passed.
            Verdict::Skipped if env::var_os("NEXTEST").is_some() => Err(format!(
                "skipped, which nextest would show as a pass: {reason}\n\
                 Name the need in the scenario's `requires`, and it is skipped beforehand."
            )
            .into()),
            Verdict::Skipped => Ok(Completion::ignored_with(reason)),
            _ => {
                let problems = Vec::from_iter(summary.problems).join("\n");
                Err(format!("{}{problems}", explain(&outcome)).into())
            }
        }
    }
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
    let mut tests = Vec::new();
    for file in files {
        match file.read().and_then(|source| Ok(source.trials()?)) {
            Ok(trials) => tests.extend(trials.into_iter().filter(is_wanted).map(test)),
            Err(error) => tests.push(failing(file.name.clone(), &error)),
        }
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
    reason
        .chain(findings)
        .chain([printable_lines(&outcome.output)])
        .collect()
}
