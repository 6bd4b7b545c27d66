//! Runs a compiler or a reproducer for a limited time, and never for longer than this process lives.

#![allow(
    unsafe_code,
    reason = "a child is tied to its parent between fork and exec"
)]

use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{
    Resource, Rlimit, Signal, getpid, getppid, getrlimit, set_parent_process_death_signal,
    setrlimit,
};

const POLL: Duration = Duration::from_millis(5);
/// How long a child gets to die. Freeing a full GPU takes the driver a while.
const GRACE: Duration = Duration::from_secs(30);
/// How much of the end of a child's output is kept.
const OUTPUT_BYTES: u64 = 64 << 10;

/// What a child did.
#[derive(Debug, Clone)]
pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    /// Both of its streams, in the order written.
    pub(crate) output: String,
}

/// Returns `None` if the command had to be killed.
pub(super) fn run(mut command: Command, limit: Duration) -> io::Result<Option<Ended>> {
    let mut log = tempfile::tempfile()?;
    command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?);
    confine(&mut command);
    let mut child = command.spawn()?;
    // As for a worker. Some sandboxes hide this file.
    let _ = fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");
    let Some(status) = wait(&mut child, limit)? else {
        child.kill()?;
        return wait(&mut child, GRACE).map(|_| None);
    };
    let (start, mut output) = (
        log.metadata()?.len().saturating_sub(OUTPUT_BYTES),
        Vec::new(),
    );
    log.seek(io::SeekFrom::Start(start))?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    Ok(Some(Ended { status, output }))
}

/// Has the child die with the calling thread, and dump no core.
fn confine(command: &mut Command) {
    let (parent, core) = (getpid(), getrlimit(Resource::Core));
    // A limit of 1 stops a dump also where the kernel pipes cores to a program; 0 does not.
    let current = Some(core.maximum.unwrap_or(1).min(1));
    let in_child = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        setrlimit(Resource::Core, Rlimit { current, ..core })?;
        match getppid() == Some(parent) {
            true => Ok(()),
            false => Err(io::ErrorKind::BrokenPipe.into()),
        }
    };
    // SAFETY: the closure makes three system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(in_child) };
}

fn wait(child: &mut Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    loop {
        match child.try_wait()? {
            None if started.elapsed() < limit => thread::sleep(POLL),
            status => return Ok(status),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> Option<Ended> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, limit).unwrap()
    }

    #[test]
    fn both_streams_are_kept_in_order() {
        let ended = shell("echo a; echo b >&2; echo c; exit 3", GRACE).unwrap();
        assert_eq!(
            (ended.status.code(), &*ended.output),
            (Some(3), "a\nb\nc\n")
        );
    }

    #[test]
    fn a_child_is_killed_at_its_limit() {
        let started = Instant::now();
        assert!(shell("exec sleep 600", Duration::from_millis(50)).is_none());
        assert!(started.elapsed() < GRACE);
    }
}
