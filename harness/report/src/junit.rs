//! `junit.xml`: a suite for each runtime and device, and a case for each trial.

use std::collections::HashMap;
use std::time::Duration;

use hsa_stress_protocol::results::Verdict;
use hsa_stress_supervisor::{Conclusion, Summary};
use quick_junit::{NonSuccessKind, Report, SerializeError, TestCase, TestCaseStatus, TestSuite};

use super::words::{self, printable, printable_lines};
use super::{StackGroup, TrialResults, finding_text};

pub(super) fn render(groups: &[StackGroup], summary: &Summary) -> Result<String, SerializeError> {
    let mut report = Report::new("hsa-stress");
    let mut namesakes = HashMap::<_, u32>::new();
    for group in groups {
        let stack = group.stack.without_paths();
        let count = namesakes.entry(stack.name()).or_default();
        *count += 1;
        let number = Some(format!(" #{count}"))
            .filter(|_| *count > 1)
            .unwrap_or_default();
        let mut suite = TestSuite::new(printable(&format!("{stack}{number}")));
        suite.add_properties([
            ("runtime", printable(&group.stack.runtime).as_str()),
            ("device", printable(&group.stack.device).as_str()),
            ("emulated", stack.emulated.to_string().as_str()),
        ]);
        suite.add_properties(summary.notes.iter().map(|note| ("note", note.as_str())));
        // CI services know a case by its class and name, so the class tells the stacks apart.
        let class = printable(&(stack.name() + &number));
        for trial in group.trials() {
            let mut case = case(trial);
            case.set_classname(&class);
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    // Without this, a missing shard or a hung driver would look green.
    if summary.conclusion != Conclusion::Clean && !summary.problems.is_empty() {
        let problems = Vec::from_iter(summary.problems.iter().map(String::as_str));
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(printable(&problems.join("; ")));
        let mut suite = TestSuite::new("hsa-stress");
        suite.add_test_case(TestCase::new("the run as a whole", status));
        report.add_test_suite(suite);
    }
    report.to_string()
}

fn case(trial: &TrialResults) -> TestCase {
    let outcome = &trial.worst;
    let mut status = match outcome.verdict {
        Verdict::Passed | Verdict::KnownFailure => TestCaseStatus::success(),
        Verdict::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Invalid | Verdict::CouldNotTest => {
            TestCaseStatus::non_success(NonSuccessKind::Error)
        }
        Verdict::Skipped | Verdict::NotRun => TestCaseStatus::skipped(),
    };
    let (kind, mut message) = match trial.new_findings().next() {
        Some(finding) => (finding.signature.to_string(), words::mismatch(finding)),
        None => {
            let reason = outcome.reason.clone();
            let verdict = words::verdict(outcome.verdict);
            let message = format!("{verdict}: {}", reason.unwrap_or_default());
            (outcome.verdict.to_string(), message)
        }
    };
    message.extend(trial.failure_rate().map(|rate| format!("; {rate}")));
    status.set_type(kind).set_message(printable(&message));
    if !trial.distinct_findings.is_empty() {
        status.set_description(trial.findings().map(finding_text).collect::<String>());
    }

    let mut case = TestCase::new(printable(&outcome.name), status);
    case.set_time(Duration::from_micros(trial.duration_us));
    let unchecked = trial.unchecked().into_iter();
    let unchecked = unchecked.map(|what| format!("not checked: {what}"));
    let passes = outcome.unexpected_passes.iter();
    let passes = passes.map(|id| format!("known failure that did not show: {id}"));
    // A case that has passed has no description, so its known findings go here.
    let known = trial
        .findings()
        .filter(|_| outcome.verdict == Verdict::KnownFailure);
    let notes = unchecked.chain(passes).chain(outcome.notes.iter().cloned());
    let notes = Vec::from_iter(notes.chain(known.map(finding_text)));
    if !notes.is_empty() {
        case.set_system_out(printable_lines(&notes.join("\n")));
    }
    if !outcome.output.is_empty() {
        case.set_system_err(printable_lines(&outcome.output));
    }
    case
}
