//! Made-up results, for the tests of reports and comparisons.

use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_scenario::{Source, Trial};

use super::Run;
use crate::stack::StackRecord;

pub const TEXT: &str =
    "steps = [\n{ op = 'alloc', name = 'a', size = 1 },\n{ op = 'free', name = 'a' },\n]";
pub const LEAK: &str = "leak/hsa_amd_memory_pool_free/vram/vram";
pub const CRASH: &str = "crash/hsa_amd_memory_pool_free/vram/signal-11";

pub fn trial(name: &str) -> Trial {
    Source::new(name, TEXT).trials().unwrap().remove(0)
}

/// A trial that ran to its end, with a finding on its `free` for each signature.
pub fn outcome(name: &str, signatures: &[&str]) -> Outcome {
    let mut outcome = Outcome::not_run(&trial(name), 0);
    for signature in signatures {
        let signature = signature.parse().unwrap();
        outcome.findings.push(Finding {
            file: outcome.file.clone(),
            line: 3,
            ..Finding::new(signature, "call".into(), "this".into(), "that".into())
        });
    }
    outcome.verdict = Verdict::Passed;
    outcome.judge();
    outcome
}

pub fn ended(name: &str, verdict: Verdict) -> Outcome {
    Outcome {
        verdict,
        ..outcome(name, &[])
    }
}

pub fn run(outcomes: impl IntoIterator<Item = Outcome>) -> Run {
    let mut run = Run {
        stack: StackRecord::new("ROCr", "emulated:tiny", true),
        ..Run::default()
    };
    for outcome in outcomes {
        run.summary.add(&outcome);
        run.sources.insert(outcome.file.clone(), TEXT.to_owned());
        run.outcomes.push(outcome);
    }
    run.summary.close();
    run
}
