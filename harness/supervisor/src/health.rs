//! Whether the device still works, so that a run does not go on to blame the runtime for it.

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::{Call, Check, Source};

use crate::{Target, TrialOptions, run_trial};

/// The `content` check copies to and from each block by DMA.
const HEALTH_CHECK: &str = r#"
    timeout = "60s"
    checks = ["status", "content"]
    steps = [{ op = "each", of = "agent", on = "gpu", steps = [
      { op = "alloc", name = "block", size = "4 KiB" },
    ] }]"#;

/// What is wrong with the device, unless the runtime starts in a fresh process, and every GPU grants
/// a small block and copies to it.
pub fn ailment(target: &Target) -> Option<&'static str> {
    let trials = Source::new("health", HEALTH_CHECK).trials();
    let trial = &trials.expect("the text is valid")[0];
    let options = TrialOptions {
        without: [Circumstance::InjectedFault].into(),
        ..TrialOptions::default()
    };
    let outcome = run_trial(target, trial, &options);
    let symptom = |finding: &Finding| match finding.signature.call? {
        Call::PoolAllocate => Some("a small allocation fails"),
        Call::AsyncCopy if finding.signature.check == Check::Timeout => {
            Some("a GPU's copy engine does not finish a small copy")
        }
        _ => None,
    };
    if outcome.unkillable {
        Some(HUNG)
    } else if outcome.machine.is_none() {
        // A sanitizer that stops the runtime as it starts has found no fault in the device.
        let is_report = |finding: &Finding| finding.signature.check == Check::Sanitizer;
        (!outcome.findings.iter().any(is_report)).then_some("the runtime does not start")
    } else {
        outcome.findings.iter().find_map(symptom)
    }
}

const HUNG: &str = "the driver is hung, so a worker cannot be killed";

/// The same, if a trial has given cause to ask.
pub fn ailment_after(target: &Target, outcome: &Outcome) -> Option<&'static str> {
    let is_fatal = |finding: &Finding| finding.signature.check.is_fatal();
    if outcome.unkillable {
        return Some(HUNG);
    }
    outcome
        .findings
        .iter()
        .any(is_fatal)
        .then(|| ailment(target))?
}
