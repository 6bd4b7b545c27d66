//! `junit.xml`: a suite for each runtime and device, and a case for each trial.

use std::time::Duration;

use hsa_stress_protocol::results::Verdict;
use hsa_stress_supervisor::{Conclusion, Summary};
use quick_junit::{NonSuccessKind, Report, SerializeError, TestCase, TestCaseStatus, TestSuite};

use super::words::{self, printable, printable_lines};
use super::{Group, TrialTally, finding_text};

pub(super) fn render(groups: &[Group], summary: &Summary) -> Result<String, SerializeError> {
    let mut report = Report::new("hsa-stress");
    for Group { stack, tally } in groups {
        let mut suite = TestSuite::new(printable(&stack.to_string()));
        suite.add_properties([
            ("runtime", printable(&stack.runtime).as_str()),
            ("device", printable(&stack.device).as_str()),
            ("emulated", stack.emulated.to_string().as_str()),
        ]);
        // CI services know a case by its class and name, so the class tells the stacks apart.
        let class = printable(&format!("{} on {}", stack.runtime, stack.device));
        for trial in tally.trials() {
            let mut case = case(trial);
            case.set_classname(&class);
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    // Without this, a missing shard or a hung driver would look green.
    if summary.conclusion != Conclusion::Clean && !summary.problems.is_empty() {
        let problems: Vec<_> = summary
            .problems
            .iter()
            .map(|what| printable(what))
            .collect();
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(problems.join("; "));
        let mut suite = TestSuite::new("hsa-stress");
        suite.add_test_case(TestCase::new("the run as a whole", status));
        report.add_test_suite(suite);
    }
    report.to_string()
}

fn case(trial: &TrialTally) -> TestCase {
    let outcome = &trial.shown;
    let mut status = match outcome.verdict {
        Verdict::Passed => TestCaseStatus::success(),
        Verdict::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Invalid | Verdict::CouldNotTest => {
            TestCaseStatus::non_success(NonSuccessKind::Error)
        }
        Verdict::KnownFailure | Verdict::Skipped | Verdict::NotRun => TestCaseStatus::skipped(),
    };
    let (kind, mut message) = match trial.new_findings().next() {
        Some(finding) => (finding.signature.to_string(), words::mismatch(finding)),
        None => {
            let excuse = trial.findings().find_map(|finding| finding.excuse.as_ref());
            let reason = outcome.reason.clone().or(excuse.map(words::excuse));
            let verdict = words::verdict(outcome.verdict);
            (
                outcome.verdict.to_string(),
                format!("{verdict}: {}", reason.unwrap_or_default()),
            )
        }
    };
    message.extend(trial.failure_rate().map(|rate| format!("; {rate}")));
    status.set_type(kind).set_message(printable(&message));
    if !trial.sightings.is_empty() {
        status.set_description(trial.findings().map(finding_text).collect::<String>());
    }

    let mut case = TestCase::new(printable(&outcome.name), status);
    case.set_time(Duration::from_micros(trial.duration_us));
    let unchecked = trial.not_checked.iter();
    let unchecked = unchecked.map(|(check, why)| format!("not checked: {check}: {why}"));
    let notes: Vec<_> = unchecked.chain(outcome.notes.iter().cloned()).collect();
    if !notes.is_empty() {
        case.set_system_out(printable_lines(&notes.join("\n")));
    }
    if !outcome.output.is_empty() {
        case.set_system_err(printable_lines(&outcome.output));
    }
    case
}
