//! Turns a worker that crashed or hung into a finding that names the call in flight, and has
//! the stack of the thread at fault.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, Mismatch, Signature};
use hsa_stress_protocol::Slot;
use hsa_stress_protocol::results::{Cause, Finding};
use hsa_stress_scenario::{Call, Check};

use super::process::{Termination, WorkerExit};
use super::sanitizer;

/// What ROCr prints before it aborts for a GPU's page fault.
const GPU_FAULT: &str = "Memory access fault by GPU";

/// The finding for a worker that did not finish.
pub fn finding(exit: &WorkerExit, limit: Duration) -> Finding {
    let (termination, snapshot) = (&exit.termination, &exit.snapshot);
    let is_runtimes_thread = exit.crash_record.is_some() && recorded_slot(exit).is_none();
    let (check, mismatch, actual) = match termination {
        Termination::Exited(status) => {
            let signal = status.signal();
            let hint = match signal {
                Some(libc::SIGKILL) => ", perhaps from the out-of-memory killer",
                _ if is_runtimes_thread => ", on a thread of the runtime's own",
                _ if sanitizer::has_set_exit_code(exit) => ", a code that the sanitizer chose",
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
    // A GPU fault ends the process on the runtime's thread, before the transfer has ended.
    let is_gpu_fault = is_runtimes_thread && exit.output.contains(GPU_FAULT);
    let threads = snapshot
        .threads
        .iter()
        .map(|&(thread, slot)| match is_gpu_fault {
            true => (thread, slot.at_transfer()),
            false => (thread, slot),
        });
    let culprit = threads.min_by_key(|&(thread, slot)| {
        let hung = matches!(*termination, Termination::Hung(hung, _) if hung == thread);
        // A child that dies is marked by its parent. With no mark, the worker itself has died.
        let is_bystander = matches!(termination, Termination::Exited(_)) && slot.process.is_some();
        let may_have_faulted = is_runtimes_thread && slot.call.transfers();
        // The checks make such copies all the time, and only where the GPU has access.
        let may_be_a_checks = may_have_faulted && slot.call == Call::AsyncCopy;
        (
            !hung,
            !slot.crashed,
            is_bystander,
            !slot.in_flight(),
            !may_have_faulted,
            may_be_a_checks,
            thread,
        )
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
    if is_runtimes_thread {
        finding.circumstances.insert(Circumstance::RuntimeThread);
    }
    finding.cause = Some(cause(exit));
    if let Some((_, slot)) = culprit {
        place(&mut finding, &slot);
    }
    finding
}

/// Puts a finding at a thread's latest call.
pub fn place(finding: &mut Finding, slot: &Slot) {
    let when = if slot.in_flight() { "" } else { "after " };
    finding.call = format!("{when}{}", slot.call.with_arguments(slot.arguments));
    finding.line = slot.line;
    finding.iteration = slot.iteration;
    (finding.thread, finding.process) = (slot.thread, slot.process);
    finding.circumstances.extend(slot.under);
    if slot.crashed_after_injection {
        finding.circumstances.insert(Circumstance::InjectedFault);
        finding
            .circumstances
            .extend(Circumstance::of_fault_in(slot.call));
    }
}

/// The thread that left the crash record, unless it is one that runs no steps.
fn recorded_slot(exit: &WorkerExit) -> Option<&(u32, Slot)> {
    let id = exit.crash_record.as_ref()?.thread_id;
    let mut threads = exit.snapshot.threads.iter();
    threads.find(|(_, slot)| slot.thread_id == id)
}

fn cause(exit: &WorkerExit) -> Cause {
    let recorded = recorded_slot(exit);
    let is_at_fault = match exit.termination {
        Termination::Exited(_) => true,
        Termination::Hung(stuck, _) => recorded.is_some_and(|&(thread, _)| thread == stuck),
        Termination::OutOfTime => false,
    };
    let record = exit.crash_record.as_ref().filter(|_| is_at_fault);
    let is_in_call = recorded.is_some_and(|(_, slot)| slot.in_flight());
    match record.map(|it| it.frames(is_in_call.then_some(&exit.program))) {
        Some(frames) if frames.is_empty() => {
            Cause::Unknown("the thread's stack could not be unwound".to_owned())
        }
        Some(frames) => Cause::Backtrace(frames),
        None => Cause::Unknown(why_no_stack(exit)),
    }
}

fn why_no_stack(exit: &WorkerExit) -> String {
    if let Some(seen) = &exit.stuck_thread {
        return format!("the stuck thread answered no signal: {seen}");
    }
    let Termination::Exited(status) = exit.termination else {
        return "no call was stuck, so no thread is to blame".to_owned();
    };
    match status.signal() {
        None => "the process exited, which leaves no stack",
        Some(libc::SIGKILL) => "SIGKILL cannot be caught, so it leaves no stack",
        Some(libc::SIGSEGV) => {
            "the signal's handler did not run, as when a thread of the runtime's own overflows its \
             stack"
        }
        Some(_) => "no handler caught the signal, so it left no stack",
    }
    .to_owned()
}
