//! Makes this process a worker that is safe to lose.

#![allow(unsafe_code, reason = "a timer and _exit")]

use std::fs::File;
use std::io;

use hsa_stress_model::machine::Unmet;
use hsa_stress_protocol::results::Verdict;
use hsa_stress_protocol::{Event, Job};
use hsa_stress_scenario::{Limit, Limits};
use rustix::process::{Resource, Rlimit, Signal, getppid, getrlimit, setrlimit};

use super::board::Board;
use super::outbox::Outbox;

/// Takes the job, and ties this process's life to the supervisor's.
pub fn become_worker() -> io::Result<(Job, &'static Board, &'static Outbox)> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    super::threads::configure();
    let (board, job) = Board::open()?;
    if getppid().map(|parent| parent.as_raw_pid()) != Some(job.supervisor_pid as i32) {
        return Err(io::Error::other("the supervisor has gone"));
    }
    // Events get a descriptor of their own, and whatever the runtime prints goes to stderr.
    let events = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?);
    rustix::stdio::dup2_stdout(io::stderr())?;
    let outbox: &Outbox = Box::leak(Box::new(Outbox::new(events)));

    // A limit of 1 stops a dump also where the kernel pipes cores to a program; 0 does not.
    let no_core = getrlimit(Resource::Core).maximum.unwrap_or(1).min(1);
    lower(Resource::Core, no_core)?;
    // Some sandboxes hide this file, and a worker is of use without it.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    std::panic::set_hook(Box::new(|panic| {
        outbox.send(&Event::Stopped(
            Verdict::CouldNotTest,
            format!("a bug in hsa-stress: {panic}"),
        ));
        outbox.send(&Event::Finished);
        exit_at_once();
    }));
    forestall_cpu_limit();
    Ok((job, Box::leak(Box::new(board)), outbox))
}

/// Ends the process without running the runtime's exit handlers.
pub fn exit_at_once() -> ! {
    // SAFETY: `_exit` has no preconditions, and events are written unbuffered.
    unsafe { libc::_exit(0) }
}

/// Applies a scenario's `limits`.
pub fn restrict(limits: &Limits) -> Result<(), Unmet> {
    for (key, most) in limits.each() {
        let resource = match key {
            Limit::Nofile => Resource::Nofile,
            Limit::AddressSpace => Resource::As,
            Limit::Memlock => Resource::Memlock,
        };
        let unmet = |_| Unmet(format!("a hard limit on `{key}` of {most} or more"));
        lower(resource, most).map_err(unmet)?;
    }
    Ok(())
}

fn lower(resource: Resource, limit: u64) -> rustix::io::Result<()> {
    setrlimit(
        resource,
        Rlimit {
            current: Some(limit),
            ..getrlimit(resource)
        },
    )
}

/// Has `SIGPROF` end the process just before `ulimit -t` would. That may send `SIGKILL`, which says
/// nothing of its cause.
fn forestall_cpu_limit() {
    let Some(seconds) = getrlimit(Resource::Cpu).current else {
        return;
    };
    let time = |tv_sec, tv_usec| libc::timeval { tv_sec, tv_usec };
    let timer = libc::itimerval {
        it_interval: time(0, 0),
        it_value: time(seconds.saturating_sub(1).min(i32::MAX as u64) as _, 800_000),
    };
    // SAFETY: the call only reads `timer`, and a null pointer declines the old value.
    unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_PROF, &timer, 0_usize) };
}
