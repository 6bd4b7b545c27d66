//! Turns a worker that crashed or hung into a finding that names the call in flight.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use hsa_stress_model::signature::{Circumstance, Flaw, Mismatch, Signature};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::Check;

use super::board::Snapshot;
use super::process::End;

/// The finding for a worker that did not finish.
pub fn finding(end: &End, board: &Snapshot, limit: Duration) -> Finding {
    let limit = humantime::format_duration(limit);
    let (check, mismatch, expected, actual) = match end {
        End::Exited(status) => {
            let mismatch = status
                .signal()
                .map_or(Flaw::Exited.into(), Mismatch::Signal);
            let hint = match status.signal() {
                Some(libc::SIGKILL) => ", perhaps from the out-of-memory killer",
                _ => "",
            };
            let actual = format!("the process ended with {status}{hint}");
            (
                Check::Crash,
                mismatch,
                "the call returns".to_owned(),
                actual,
            )
        }
        End::TimedOut {
            stuck: Some((_, time)),
            ..
        } => {
            let actual = format!("it had not returned after at least {time:.1?}");
            (
                Check::Timeout,
                Flaw::Hung.into(),
                "the call returns".to_owned(),
                actual,
            )
        }
        End::TimedOut { stuck: None, .. } => {
            let expected = format!("the scenario ends within {limit}");
            (
                Check::Timeout,
                Flaw::OutOfTime.into(),
                expected,
                "it was still running".to_owned(),
            )
        }
    };

    let stuck = match end {
        End::TimedOut { stuck, .. } => stuck.map(|(thread, _)| thread),
        End::Exited(_) => None,
    };
    let culprit = board.threads.iter().min_by_key(|(thread, slot)| {
        (
            Some(*thread) != stuck,
            !slot.crashed,
            !slot.in_flight(),
            *thread,
        )
    });
    // A scenario that is merely slow is stopped in whatever call it happens to be in.
    let blamed = culprit
        .filter(|_| mismatch != Flaw::OutOfTime.into())
        .map(|(_, slot)| slot);
    let signature = Signature {
        check,
        call: blamed.map(|slot| slot.call),
        memory: blamed.and_then(|slot| slot.memory),
        mismatch,
    };
    let mut finding = Finding::new(signature, String::new(), expected, actual);
    finding.circumstances = board.circumstances.clone();
    if let Some((thread, slot)) = culprit {
        let when = if slot.in_flight() { "" } else { "after " };
        finding.call = format!("{when}{}", slot.call.with_arguments(slot.arguments));
        (finding.line, finding.iteration) = (slot.line, slot.iteration);
        finding.thread = thread.checked_sub(1);
        if slot.crashed_after_injection {
            let in_return = slot.call.gives_back().then_some(Circumstance::FailedReturn);
            finding
                .circumstances
                .extend([Circumstance::InjectedFault].into_iter().chain(in_return));
        }
    }
    finding
}
