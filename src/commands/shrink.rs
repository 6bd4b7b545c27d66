//! `hsa-stress shrink`, and the search for a failure that it shares with `repro`.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use hsa_stress_protocol::results::{Finding, Verdict};
use hsa_stress_report::Progress;
use hsa_stress_report::words::{count, printable};
use hsa_stress_scenario::{Source, Time, Trial, walk};
use hsa_stress_supervisor::known::Pattern;
use hsa_stress_supervisor::{Target, TrialOptions};
use hsa_stress_triage::shrink::{Shrunk, shrink};
use hsa_stress_triage::{Failure, Runner, Subject, with_subject};

use super::print;
use crate::exit::{CannotTest, Exit};
use crate::note::note;
use crate::stack::Stack;
use crate::suite;
use crate::target::TargetArgs;
use crate::watched::Watched;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A scenario file, or a built-in scenario
    #[arg(value_name = "FILE|NAME")]
    scenario: PathBuf,

    /// The finding to keep, in which all but the check may be `*` [default: the subject of a
    /// shrunk file; else the worst that is not a known failure, or that was fixed later, or of all]
    #[arg(long, value_name = "CHECK/CALL/MEMORY/MISMATCH")]
    signature: Option<Pattern>,

    /// The seed of random choices; each further try takes the next
    #[arg(long, env = "HSA_STRESS_SEED", default_value_t = 0)]
    seed: u64,

    /// How many times to run a scenario that does not fail at once
    #[arg(long, value_name = "TIMES", default_value = "10")]
    tries: NonZeroU32,

    /// How long to shrink for
    #[arg(long, default_value = "5min")]
    time: Time,

    /// Accepted as in `run`. Known failures are shrunk like any other, so it changes nothing
    #[arg(long, hide = true)]
    known_failures: Option<PathBuf>,

    #[command(flatten)]
    target: TargetArgs,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let (stack, target, failure) = args.find_failure()?;
    let shrunk = args.shrink(&target, failure)?;
    print(scenario_file(&shrunk.failure, &stack, "FILE", &target))?;
    Ok(Exit::Clean)
}

impl Args {
    /// Runs the scenario until it fails.
    pub(super) fn find_failure(&self) -> Result<(Stack, Target, Failure)> {
        let (trials, known) = (suite::load(&self.scenario)?, suite::known_failures(None)?);
        let (stack, target) = self.target.resolve()?;
        let subject = common_subject(&trials);
        let wanted = |finding: &&Finding| is_sought(finding, self.signature, subject);
        let progress = Progress::start(None);
        let watched = Watched::new(&target, &progress, "looking for the failure".into());
        let mut why = String::new();
        for attempt in 0..self.tries.get() {
            let options = TrialOptions {
                seed: self.seed.wrapping_add(attempt.into()),
                ..TrialOptions::default()
            };
            let mut any_ran = false;
            for trial in &trials {
                let mut outcome = watched.run(trial, &options)?;
                known.apply(&mut outcome, &target, trial, &options);
                let findings = || outcome.findings.iter().filter(wanted);
                let found = findings().min_by_key(|finding| {
                    (
                        !trial.source.text.contains(&finding.signature.to_string()),
                        finding.excuse.is_some(),
                        finding.excuse.is_some() && !known.is_fixed_later(finding),
                        finding.signature.severity(),
                    )
                });
                if let Some(finding) = found {
                    drop(progress);
                    note(&format!(
                        "{} shows {} on {stack}",
                        trial.name, finding.signature
                    ));
                    let others: BTreeSet<_> = findings().map(|other| other.signature).collect();
                    for other in others.iter().filter(|&&other| other != finding.signature) {
                        note(&format!(
                            "it also shows {other}, which --signature can choose"
                        ));
                    }
                    return Ok((stack, target, Failure::new(trial, &outcome, finding)));
                }
                anyhow::ensure!(
                    outcome.verdict != Verdict::Invalid,
                    outcome.reason.unwrap_or_default()
                );
                any_ran |= outcome.reason.is_none();
                why = outcome.reason.unwrap_or(why);
            }
            if !any_ran {
                return Err(anyhow!(why)).context(CannotTest);
            }
        }
        let (name, runs) = (
            self.scenario.display(),
            count(self.tries.get() as usize, "run"),
        );
        let how = match (self.signature, subject) {
            (Some(_), _) => " with that signature",
            (None, Some(_)) => " with the signature that its description names",
            (None, None) => "",
        };
        Err(anyhow!("{name} did not fail{how} in {runs} on {stack}")).context(CannotTest)
    }

    pub(super) fn shrink(&self, target: &Target, failure: Failure) -> Result<Shrunk> {
        let before = count(walk(&failure.trial.scenario.steps).count(), "step");
        let progress = Progress::start(None);
        let watched = Watched::new(target, &progress, "shrinking".into());
        let shrunk = shrink(&watched, failure, self.time.0)?;
        drop(progress);
        note(&format!("shrunk from {before} to {}", summary(&shrunk)));
        Ok(shrunk)
    }
}

/// The subject that all these trials have, if they have one.
pub(super) fn common_subject(trials: &[Trial]) -> Option<Subject> {
    let subjects = BTreeSet::from_iter(trials.iter().map(|trial| Subject::of(&trial.scenario)));
    *subjects.first().filter(|_| subjects.len() == 1)?
}

/// Whether a finding fits `--signature`, or for want of that the scenario's subject.
pub(super) fn is_sought(
    finding: &Finding,
    signature: Option<Pattern>,
    subject: Option<Subject>,
) -> bool {
    match signature {
        Some(pattern) => pattern.matches(finding.signature),
        None => subject.is_none_or(|it| it.matches(finding)),
    }
}

pub(super) fn summary(shrunk: &Shrunk) -> String {
    let steps = count(walk(&shrunk.failure.trial.scenario.steps).count(), "step");
    let unfinished = if shrunk.finished {
        ""
    } else {
        "; more time might make it smaller"
    };
    format!("{steps}, which failed in {}{unfinished}", shrunk.rate)
}

/// A failure with its cause, and with the lines and the replay command of its [`scenario_file`].
pub(super) fn explained(
    failure: &Failure,
    stack: &Stack,
    file: &str,
    target: &Target,
) -> Result<Failure> {
    let (text, mut failure) = (scenario_file(failure, stack, file, target), failure.clone());
    failure.move_to(Source::new(&failure.trial.name, text).trials()?.remove(0));
    failure.explain(target);
    failure.finding.replay = replay(&failure, file, target);
    Ok(failure)
}

/// The command that shows a failure again, once its scenario is saved as `file`.
fn replay(failure: &Failure, file: &str, target: &Target) -> String {
    let seed = failure.outcome.seed.to_string();
    let words = [
        "hsa-stress",
        "run",
        file,
        "--seed",
        &seed,
        "--known-failures",
        "none",
    ];
    let words = (words.into_iter()).chain(target.replay_arguments.iter().map(String::as_str));
    shlex::try_join(words).unwrap_or_default()
}

/// A failure's scenario, under a comment that says what it showed and how to run it as `file`.
pub(super) fn scenario_file(
    failure: &Failure,
    stack: &Stack,
    file: &str,
    target: &Target,
) -> String {
    let comments = [
        format!("Seen with {stack}: {}", failure.finding.signature),
        format!("  expected: {}", failure.finding.expected),
        format!("  actual:   {}", failure.finding.actual),
        format!("Replay: {}", replay(failure, file, target)),
    ];
    let comments = comments.map(|line| format!("# {}\n", printable(&line)));
    let scenario = with_subject(&failure.trial.scenario, &failure.finding);
    format!("{}{scenario}", comments.concat())
}
