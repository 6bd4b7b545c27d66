//! `hsa-stress bisect`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_report::Results;
use hsa_stress_report::words::{printable, unchecked};
use hsa_stress_scenario::Trial;
use hsa_stress_supervisor::TrialOptions;
use hsa_stress_supervisor::known::Pattern;
use hsa_stress_triage::Runner;
use hsa_stress_triage::bisect::{History, Standing};

use super::print;
use crate::exit::{CannotTest, Exit};
use crate::suite;
use crate::target::TargetArgs;

#[derive(clap::Args)]
#[command(mut_arg("runtime", |runtime| runtime.hide(true)))]
pub(super) struct Args {
    /// A scenario file, or a built-in scenario
    #[arg(value_name = "FILE|NAME")]
    scenario: PathBuf,

    /// Runtimes, as --runtime takes them, or results folders, from oldest to newest
    #[arg(value_name = "RUNTIME|DIR", required = true)]
    entries: Vec<PathBuf>,

    /// The findings that count, in which all but the check may be `*` [default: all, less those
    /// that every entry has]
    #[arg(long, value_name = "CHECK/CALL/MEMORY/MISMATCH")]
    signature: Option<Pattern>,

    /// The seed of random choices; each repeat takes the next
    #[arg(long, env = "HSA_STRESS_SEED", default_value_t = 0)]
    seed: u64,

    /// Run the scenario this many times on each runtime; one failure among them makes it bad
    #[arg(long, value_name = "TIMES", default_value = "3")]
    repeat: NonZeroU32,

    /// Accepted as in `run`. Known failures count here like any other, so it changes nothing
    #[arg(long, hide = true)]
    known_failures: Option<PathBuf>,

    #[command(flatten)]
    target: TargetArgs,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let trials = suite::load(&args.scenario)?;
    let mut history = History::default();
    for entry in &args.entries {
        let mut not_checked = BTreeMap::new();
        let (stack, standing) = match args.outcomes(entry, &trials) {
            Ok((stack, outcomes)) => {
                not_checked.extend(outcomes.iter().flat_map(|it| it.not_checked.clone()));
                (
                    format!(" [{stack}]"),
                    Standing::of(&outcomes, args.signature),
                )
            }
            Err(error) if error.is::<CannotTest>() => {
                let why = format!("{error:#}");
                (
                    String::new(),
                    Standing::Skipped(why.lines().next().unwrap_or_default().to_owned()),
                )
            }
            Err(error) => return Err(error),
        };
        let name = printable(&entry.to_string_lossy());
        print(format!(
            "{name}: {}\n",
            printable(&format!("{standing}{stack}"))
        ))?;
        // One that is bad may yet count as good, once the findings that all have are left out.
        for what in unchecked(&not_checked) {
            print(format!("  not checked: {}\n", printable(&what)))?;
        }
        history.0.push((name, standing));
    }
    for signature in history.drop_background() {
        print(format!("left out, since all have it: {signature}\n"))?;
    }
    print(history.to_string())?;
    Ok(match history.has_bad() {
        Some(true) => Exit::Finding,
        Some(false) => Exit::Clean,
        None => Exit::CannotTest,
    })
}

impl Args {
    /// What an entry is, and how the trials went there.
    fn outcomes(&self, entry: &Path, trials: &[Trial]) -> Result<(String, Vec<Outcome>)> {
        if Results::is_folder(entry) {
            return stored(&Results::load(entry)?, trials);
        }
        let mut chosen = self.target.clone();
        chosen.stack.runtime = Some(entry.into());
        let (mut stack, target) = chosen.resolve()?;
        let mut outcomes = Vec::new();
        for attempt in 0..self.repeat.get() {
            let options = TrialOptions {
                seed: self.seed.wrapping_add(attempt.into()),
                ..TrialOptions::default()
            };
            for trial in trials {
                let outcome = target.run(trial, &options)?;
                ensure!(
                    outcome.verdict != Verdict::Invalid,
                    outcome.reason.unwrap_or_default()
                );
                if let Some(machine) = &outcome.machine {
                    stack.runtime.learn_from(machine);
                }
                outcomes.push(outcome);
            }
        }
        Ok((stack.to_string(), outcomes))
    }
}

/// A trial's name depends on the folder that was run, so the text of its file counts too.
fn stored(results: &Results, trials: &[Trial]) -> Result<(String, Vec<Outcome>)> {
    let mut outcomes = Vec::new();
    for run in &results.runs {
        let is_run_of = |outcome: &Outcome, trial: &Trial| {
            let label = trial
                .name
                .strip_prefix(&trial.source.name)
                .unwrap_or_default();
            let same_text = run.sources.get(&outcome.file) == Some(&trial.source.text);
            outcome.name == trial.name || (same_text && outcome.name.ends_with(label))
        };
        let wanted = |outcome: &&Outcome| trials.iter().any(|trial| is_run_of(outcome, trial));
        outcomes.extend(run.outcomes.iter().filter(wanted).cloned());
    }
    let stack = results.runs.first().map(|run| run.stack.to_string());
    Ok((stack.unwrap_or_default(), outcomes))
}
