//! Asks a thread that is stuck in a call where it is.

#![allow(unsafe_code, reason = "signals one thread of another process")]

use std::fs;

/// What `/proc` shows of a thread, in words.
pub fn describe(process_id: u32, thread_id: u32) -> String {
    let read = |name| fs::read_to_string(format!("/proc/{process_id}/task/{thread_id}/{name}"));
    let status = read("status").unwrap_or_default();
    let state = status.lines().find_map(|it| it.strip_prefix("State:"));
    let state = state.map(|state| format!("its state was {}", state.trim()));
    let wchan = read("wchan").ok().filter(|it| !matches!(&**it, "" | "0"));
    let wchan = wchan.map(|function| format!("it waited in the kernel's {function}"));
    // The call's number and arguments, or else a word.
    let call = read("syscall").unwrap_or_default();
    let call = match Vec::from_iter(call.split(' '))[..] {
        [number, _, request, ..] if number.parse() == Ok(libc::SYS_ioctl) => {
            Some(format!("it was in ioctl {request}"))
        }
        [number, ..] if number.parse::<u32>().is_ok() => {
            Some(format!("it was in system call {number}"))
        }
        _ => None,
    };
    let facts = Vec::from_iter([state, call, wchan].into_iter().flatten());
    match facts.is_empty() {
        true => "/proc showed nothing of it".to_owned(),
        false => facts.join(", "),
    }
}

/// Has a worker's thread record its stack and end the process, as if it had aborted.
pub fn abort(process_id: u32, thread_id: u32) {
    // SAFETY: it takes no pointer. The kernel refuses a thread that is not of this process.
    unsafe { libc::syscall(libc::SYS_tgkill, process_id, thread_id, libc::SIGABRT) };
}
