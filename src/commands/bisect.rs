//! `hsa-stress bisect`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_report::bug::title;
use hsa_stress_report::words::{printable, unchecked};
use hsa_stress_report::{Progress, Results};
use hsa_stress_scenario::{Check, Trial};
use hsa_stress_supervisor::TrialOptions;
use hsa_stress_supervisor::known::Pattern;
use hsa_stress_triage::bisect::{History, Standing};
use hsa_stress_triage::{Runner, Subject};

use super::print;
use super::shrink::{common_subject, is_sought};
use crate::exit::{CannotTest, Exit};
use crate::suite;
use crate::target::TargetArgs;
use crate::watched::Watched;

#[derive(clap::Args)]
#[command(mut_arg("runtime", |runtime| runtime.hide(true)))]
pub(super) struct Args {
    /// A scenario file, or a built-in scenario
    #[arg(value_name = "FILE|NAME")]
    scenario: PathBuf,

    /// Runtimes, as --runtime takes them, or results folders, from oldest to newest
    #[arg(value_name = "RUNTIME|DIR", required = true)]
    entries: Vec<PathBuf>,

    /// The findings that count, in which all but the check may be `*` [default: the subject of a
    /// shrunk file; else all, less those that every entry has]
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
    let (signature, subject) = (args.signature, common_subject(&trials));
    let bisection = Bisection {
        trials: &trials,
        is_valid: false,
        target: &args.target,
        seed: args.seed,
        repeat: args.repeat.get(),
        check: signature
            .map(|it| it.check())
            .or(subject.map(|it| it.signature.check)),
        counts: &|finding| is_sought(finding, signature, subject),
        sought: subject.filter(|_| signature.is_none()),
        explains: false,
    };
    let (mut history, progress) = (History::default(), Progress::start(None));
    for entry in &args.entries {
        let judged = bisection.judge(entry, &progress)?;
        progress.suspend(|| print(&judged.text))?;
        history.0.push((judged.name, judged.standing));
    }
    drop(progress);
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

/// What is asked of each entry.
pub(super) struct Bisection<'b> {
    pub trials: &'b [Trial],
    /// Whether the trials are known to run somewhere. A runtime on which one is invalid is then
    /// skipped.
    pub is_valid: bool,
    /// The device. Its runtime is replaced.
    pub target: &'b TargetArgs,
    pub seed: u64,
    pub repeat: u32,
    /// The check that the findings which count are of, if they are all of one.
    pub check: Option<Check>,
    pub counts: &'b dyn Fn(&Finding) -> bool,
    /// The one finding that is sought, if there is just one.
    pub sought: Option<Subject>,
    /// Whether a leak counts only with the right holder, which is then looked for.
    pub explains: bool,
}

/// What an entry has answered.
pub(super) struct Judged {
    pub name: String,
    pub standing: Standing,
    /// The lines that say so.
    pub text: String,
}

impl Bisection<'_> {
    pub(super) fn judge(&self, entry: &Path, progress: &Progress) -> Result<Judged> {
        let (mut not_checked, mut left_out) = (BTreeMap::new(), BTreeSet::new());
        let (stack, standing) = match self.outcomes(entry, progress) {
            Ok((stack, outcomes)) => {
                not_checked.extend(outcomes.iter().flat_map(|it| it.not_checked.clone()));
                left_out.extend(outcomes.iter().flat_map(Outcome::left_out).cloned());
                let mut findings = outcomes.iter().flat_map(|it| &it.findings);
                let other = findings.find(|it| self.sought.is_some_and(|own| own.may_hide_in(it)));
                let standing = match (Standing::of(&outcomes, self.check, self.counts), other) {
                    (Standing::Good, Some(other)) => {
                        Standing::Skipped(format!("another bug may hide it: {}", title(other)))
                    }
                    (standing, _) => standing,
                };
                (format!(" [{stack}]"), standing)
            }
            Err(error) if error.is::<CannotTest>() => {
                let why = format!("{error:#}");
                let why = why.lines().next().unwrap_or_default().to_owned();
                (String::new(), Standing::Skipped(why))
            }
            Err(error) => return Err(error),
        };
        let name = printable(&entry.to_string_lossy());
        let mut text = format!("{name}: {}\n", printable(&format!("{standing}{stack}")));
        // One that is bad may yet count as good, once the findings that all have are left out.
        for what in unchecked(&not_checked) {
            text += &format!("  not checked: {}\n", printable(&what));
        }
        for note in left_out {
            text += &format!("  {}\n", printable(&note));
        }
        Ok(Judged {
            name,
            standing,
            text,
        })
    }

    /// What an entry is, and how the trials went there.
    fn outcomes(&self, entry: &Path, progress: &Progress) -> Result<(String, Vec<Outcome>)> {
        if Results::is_folder(entry) {
            return stored(&Results::load(entry)?, self.trials);
        }
        let (mut stack, target) = self.target.on(entry).resolve()?;
        let mut outcomes = Vec::new();
        let mut target = Watched::new(&target, progress, format!("trying {stack}"));
        target.explains = self.explains;
        for attempt in 0..self.repeat {
            let options = TrialOptions {
                seed: self.seed.wrapping_add(attempt.into()),
                ..TrialOptions::default()
            };
            for trial in self.trials {
                let outcome = target.run(trial, &options)?;
                ensure!(
                    outcome.verdict != Verdict::Invalid || self.is_valid,
                    outcome.reason.unwrap_or_default()
                );
                if let Some(machine) = &outcome.machine {
                    stack.runtime.learn_from(machine);
                }
                outcomes.push(outcome);
            }
            // Where any finding counts, further runs may show others.
            let findings = || outcomes.iter().flat_map(|it| &it.findings);
            if self.check.is_some() && findings().any(self.counts) {
                break;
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
