//! Turns a worker that crashed or hung into a finding that names the call in flight.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use hsa_stress_model::signature::{Circumstance, Flaw, Mismatch, Signature};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::Check;

use super::process::Termination;
use super::shared_memory::Snapshot;

/// The finding for a worker that did not finish.
pub fn finding(termination: &Termination, snapshot: &Snapshot, limit: Duration) -> Finding {
    let (check, mismatch, actual) = match termination {
        Termination::Exited(status) => {
            let signal = status.signal();
            let hint = match signal {
                Some(libc::SIGKILL) => ", perhaps from the out-of-memory killer",
                _ => "",
            };
            let mismatch = signal.map_or(Flaw::Exited.into(), Mismatch::Signal);
            let actual = format!("the process ended with {status}{hint}");
            (Check::Crash, mismatch, actual)
        }
        Termination::Hung(_, time) => {
            let actual = format!("it had not returned after at least {time:.1?}");
            (Check::Timeout, Flaw::Hung.into(), actual)
        }
        Termination::OutOfTime => {
            let actual = "it was still running".to_owned();
            (Check::Timeout, Flaw::OutOfTime.into(), actual)
        }
    };
    let culprit = snapshot.threads.iter().min_by_key(|&&(thread, slot)| {
        let hung = matches!(*termination, Termination::Hung(hung, _) if hung == thread);
        (!hung, !slot.crashed, !slot.in_flight(), thread)
    });
    let limit = humantime::format_duration(limit);
    let (blamed, expected) = match termination {
        // A scenario that is merely slow is stopped in whatever call it happens to be in.
        Termination::OutOfTime => (None, format!("the scenario ends within {limit}")),
        _ => (culprit, "the call returns".to_owned()),
    };
    let signature = Signature {
        check,
        call: blamed.map(|(_, slot)| slot.call),
        memory: blamed.and_then(|(_, slot)| slot.memory),
        mismatch,
    };
    let mut finding = Finding::new(signature, String::new(), expected, actual);
    finding.circumstances = snapshot.circumstances.clone();
    if let Some((thread, slot)) = culprit {
        let when = if slot.in_flight() { "" } else { "after " };
        finding.call = format!("{when}{}", slot.call.with_arguments(slot.arguments));
        finding.line = slot.line;
        finding.iteration = slot.iteration;
        finding.thread = thread.checked_sub(1);
        if slot.crashed_after_injection {
            finding.circumstances.insert(Circumstance::InjectedFault);
            finding
                .circumstances
                .extend(Circumstance::of_fault_in(slot.call));
        }
    }
    finding
}
