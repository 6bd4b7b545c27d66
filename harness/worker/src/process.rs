//! Makes this process a worker that is safe to lose.

#![allow(unsafe_code, reason = "a timer, and ways to end")]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use hsa_stress_model::machine::Unmet;
use hsa_stress_protocol::results::Verdict;
use hsa_stress_protocol::{Event, Job};
use hsa_stress_scenario::{Limit, Limits};
use rustix::process::{Resource, Rlimit, Signal, getppid, getrlimit, setrlimit};

use crate::board::Board;
use crate::children::{Assignment, CHILD_ARGUMENT};
use crate::outbox::Outbox;

/// A process that runs steps.
pub struct Worker {
    pub job: Job,
    pub board: Board,
    pub outbox: &'static Outbox,
    /// What it is to do, if another worker started it.
    pub assignment: Option<Assignment>,
}

/// Has this process killed when its parent ends, and fails if that has ended already.
pub fn tie_to_parent(parent_pid: u32) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    match getppid().map(|parent| parent.as_raw_pid()) == Some(parent_pid as i32) {
        true => Ok(()),
        false => Err(io::Error::other("the process that started it has gone")),
    }
}

/// Takes the job, and ties this process's life to its parent's.
pub fn become_worker() -> io::Result<Worker> {
    super::threads::configure();
    let (mut board, job) = Board::open()?;
    // Events get a descriptor of their own, and whatever the runtime prints goes to stderr.
    let events = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?);
    rustix::stdio::dup2_stdout(io::stderr())?;
    let mut assignment = None;
    if std::env::args_os()
        .nth(2)
        .is_some_and(|word| word == CHILD_ARGUMENT)
    {
        let mut line = String::new();
        BufReader::new(&events).read_line(&mut line)?;
        let own: &Assignment = assignment.insert(serde_json::from_str(&line)?);
        board = board.of_child(own.inheritance.id, own.slots.clone());
    }
    tie_to_parent(
        assignment
            .as_ref()
            .map_or(job.supervisor_pid, |it| it.parent_pid),
    )?;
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
    Ok(Worker {
        job,
        board,
        outbox,
        assignment,
    })
}

/// Ends the process without running the runtime's exit handlers.
pub fn exit_at_once() -> ! {
    // SAFETY: `_exit` has no preconditions, and events are written unbuffered.
    unsafe { libc::_exit(0) }
}

/// Ends the process in the way that another has ended, so that the supervisor sees that.
pub fn end_like(status: ExitStatus) -> ! {
    // SAFETY: none of these calls takes a pointer.
    unsafe {
        if let Some(signal) = status.signal() {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        libc::_exit(status.code().unwrap_or(1))
    }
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
