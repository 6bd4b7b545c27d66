//! Runs a trial again to find the causes of its findings. A verdict never depends on these runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, Mismatch};
use hsa_stress_protocol::results::{Cause, Finding, Outcome};
use hsa_stress_scenario::Trial;

use crate::{Target, TrialOptions, run_trial};

/// Such a run may take this long, and a few times what the trial took.
const BASE_TIME: Duration = Duration::from_secs(20);
const SLOWDOWN: u32 = 4;

/// What a finding says when its counter may have counted two bugs.
const ANOTHER_LEAK: &str = "; another leak may be part of that";

/// What a run looks for. Each disturbs what the others look at, so each has a run of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    DriverCalls,
    /// The mappings that outlive `hsa_amd_vmem_unmap`.
    StaleMappings,
    /// Any other references.
    Holders,
}

impl Evidence {
    fn for_finding(finding: &Finding) -> Option<Self> {
        let is_stale = finding.proven_cause() == Some(Circumstance::StaleMapping);
        match finding.signature.mismatch {
            _ if finding.cause.is_some() => None,
            Mismatch::Returned(_) | Mismatch::Flaw(Flaw::NullResult) => Some(Self::DriverCalls),
            Mismatch::Holds(_) if is_stale => Some(Self::StaleMappings),
            Mismatch::Holds(_) => Some(Self::Holders),
            _ => None,
        }
    }
}

/// Gives a cause to each leak, cost and wrong status among the findings that `is_wanted`, and adds
/// any leak that one of those had hidden.
pub fn explain(
    outcome: &mut Outcome,
    is_wanted: impl Fn(&Finding) -> bool,
    target: &Target,
    trial: &Trial,
    options: &TrialOptions,
) {
    let limit = BASE_TIME + Duration::from_micros(outcome.duration_us) * SLOWDOWN;
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for finding in outcome.findings.iter_mut().filter(|it| is_wanted(it)) {
        let evidence = Evidence::for_finding(finding);
        let process = finding.process.map(|it| it.line);
        runs.entry((evidence, process)).or_default().push(finding);
    }
    let mut hidden = Vec::new();
    for ((evidence, explain_in), findings) in runs {
        let Some(evidence) = evidence else { continue };
        let without_stale = (evidence == Evidence::Holders).then_some(Circumstance::StaleMapping);
        let options = TrialOptions {
            explain: findings.iter().map(|it| it.signature).collect(),
            explain_in,
            without: BTreeSet::from_iter(without_stale),
            timeout: Some(limit),
            ..options.clone()
        };
        let can_tell = evidence != Evidence::DriverCalls || target.device.hooks.is_some();
        let again = can_tell.then(|| run_trial(target, trial, &options));
        let Some(again) = again else {
            let why =
                "this device does not show the calls to its driver; `strace -f -e ioctl` does";
            findings
                .into_iter()
                .for_each(|it| it.cause = Some(Cause::Unknown(why.into())));
            continue;
        };
        // A finding with a cause and no amount is an answer. One with both is a further leak.
        let (further, answers): (Vec<_>, Vec<_>) = (again.findings.iter())
            .filter(|it| it.cause.is_some())
            .partition(|it| it.amount.is_some());
        hidden.extend(further.iter().map(|&it| Finding {
            replay: findings[0].replay.clone(),
            process: findings[0].process,
            ..it.clone()
        }));
        for finding in findings {
            let mismatch = finding.signature.mismatch;
            if further.iter().any(|it| it.signature.mismatch == mismatch) {
                finding.actual += ANOTHER_LEAK;
            }
            let answer = answers.iter().find(|it| it.signature == finding.signature);
            finding.cause = answer.map_or_else(|| Some(no_cause(&again)), |it| it.cause.clone());
        }
    }
    outcome.findings.append(&mut hidden);
}

fn no_cause(again: &Outcome) -> Cause {
    let fatal = again
        .findings
        .iter()
        .rfind(|it| it.signature.check.is_fatal() && !again.is_complete);
    let how = match (fatal, &again.reason) {
        (Some(fatal), _) => format!("ended early: {}", fatal.actual),
        (None, Some(reason)) => format!("ended early: {reason}"),
        (None, None) => "did not show it".to_owned(),
    };
    Cause::Unknown(format!("the run that looked for it {how}"))
}
