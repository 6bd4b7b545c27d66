//! Runs a step's body in other processes, and passes on what they find.
//!
//! Each has a socket to its parent and slots on the trial's board. If one dies, its parent dies in the
//! same way, so the supervisor words a crash or a hang in any process as it does one in the worker.

#![allow(unsafe_code, reason = "forks, and lets descriptors through an exec")]

mod child;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hsa_stress_model::action::Site;
use hsa_stress_model::inheritance::Inheritance;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::plan::Planned;
use hsa_stress_model::{Flow, Stop, lock};
use hsa_stress_protocol::results::Finding;
use hsa_stress_protocol::{Event, WORKER_ARGUMENT};
use hsa_stress_scenario::Call;
use hsa_stress_scenario::op::{End, Processes, Start};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};

pub use self::child::run_spawned;
use crate::board::Board;
use crate::executor::Thread;
use crate::process;
use crate::session::Session;

/// The second argument of a worker that another has spawned.
pub const CHILD_ARGUMENT: &str = "child";

/// What a child is to do.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub parent_pid: u32,
    pub slots: Range<usize>,
    pub inheritance: Inheritance,
    /// The [ordinal](Planned::ordinal) of its step, in the plan for this machine.
    step: u32,
    machine: Machine,
    time_left: Duration,
    /// Whether its parent is running the steps again, and whether it is to count its own resources.
    is_rerun: bool,
    counts: bool,
}

/// A process that has been started. It is killed when this is dropped, unless it has been reaped.
struct Child {
    pid: Option<Pid>,
    board: Board,
    socket: BufReader<UnixStream>,
    /// How its steps ended, once they have.
    returned: Option<Flow<Inheritance>>,
}

pub fn run(thread: &mut Thread, step: &Planned, all: Vec<Inheritance>) -> Flow<Vec<Inheritance>> {
    let (how, count) = (
        step.step.op.processes().expect("it starts processes"),
        all.len(),
    );
    let start =
        |(number, inheritance)| Child::start(thread, step, how, (number, count), inheritance);
    let started = all
        .into_iter()
        .enumerate()
        .map(start)
        .collect::<io::Result<Vec<_>>>();
    let mut children =
        started.map_err(|error| Stop::Skipped(format!("needs another process: {error}")))?;
    // None begins before all have started their runtimes, or they would hardly race.
    children.iter_mut().for_each(|child| child.listen(thread));
    for child in children.iter_mut().filter(|it| it.returned.is_none()) {
        // It fails only if the child has died, which the wait then shows.
        let _ = child.socket.get_mut().write_all(&[0]);
    }
    children
        .into_iter()
        .map(|child| child.finish(thread, how.end))
        .collect()
}

impl Child {
    fn start(
        thread: &Thread,
        step: &Planned,
        how: Processes,
        (number, count): (usize, usize),
        inheritance: Inheritance,
    ) -> io::Result<Self> {
        let session = thread.session;
        let slots = session.board.slots_of(number, count);
        let board = session.board.of_child(inheritance.id, slots.clone());
        let is_rerun = session.rerun.load(Relaxed);
        let assignment = Assignment {
            parent_pid: std::process::id(),
            slots,
            step: step.ordinal,
            machine: session.world.machine.clone(),
            time_left: session.deadline.saturating_duration_since(Instant::now()),
            is_rerun,
            counts: !is_rerun && !lock(&session.leaking_lines).contains(&inheritance.id.line),
            inheritance,
        };
        let (mut ours, theirs) = UnixStream::pair()?;
        let pid = match how.start {
            Start::Spawn => {
                board.announce(&Site::bare(Call::Load), thread.position);
                let pid = spawn(session, &assignment, theirs.into())?;
                // As above, the wait shows why this fails.
                let _ = writeln!(ours, "{}", serde_json::to_string(&assignment)?);
                pid
            }
            Start::Fork => {
                board.announce(&Site::bare(Call::Fork), thread.position);
                let socket = File::from(OwnedFd::from(theirs));
                // SAFETY: only this thread runs steps, so no lock of ours is held, and glibc hands the
                // child a usable heap. The child never returns into its parent's frames.
                match unsafe { libc::fork() } {
                    0 => child::run_forked(session, board, socket, assignment),
                    ..0 => return Err(io::Error::last_os_error()),
                    pid => Pid::from_raw(pid),
                }
            }
        };
        Ok(Self {
            pid,
            board,
            socket: BufReader::new(ours),
            returned: None,
        })
    }

    /// Passes its events on, until it is ready, has returned or is gone.
    fn listen(&mut self, thread: &mut Thread) {
        let (session, mut line) = (thread.session, Vec::new());
        while self.returned.is_none()
            && self
                .socket
                .read_until(b'\n', &mut line)
                .is_ok_and(|count| count > 0)
        {
            match serde_json::from_slice(&line) {
                Ok(Event::Ready) => return,
                Ok(Event::Returned(returned)) => self.returned = Some(returned),
                Ok(Event::Finding(finding)) => pass_on(session, finding),
                Ok(Event::NotChecked(check, why)) => session.not_checked(check, || why),
                Ok(Event::Measured(measured)) => {
                    thread.measures.absorb_child(&measured);
                    measured
                        .occurrences
                        .iter()
                        .for_each(|it| session.outbox.add_repeats(it));
                }
                Ok(event) => session.outbox.send(&event),
                // A preloaded library may print before the child has moved its output away.
                Err(_) => _ = io::stderr().write_all(&line),
            }
            line.clear();
        }
    }

    /// Waits for its end. If that is not the one that it was to have, this process ends likewise.
    fn finish(mut self, thread: &mut Thread, end: End) -> Flow<Inheritance> {
        self.listen(thread);
        let returned = self.returned.take();
        // Its shutdown may have a finding too.
        self.listen(thread);
        let status = self.reap();
        let is_as_meant = match (&returned, end) {
            (None, _) => false,
            (Some(Ok(_)), End::Kill) => status.signal() == Some(libc::SIGKILL),
            (Some(_), _) => status.success(),
        };
        match returned {
            Some(returned) if is_as_meant => {
                self.board.retire();
                returned
            }
            _ => {
                self.board.blame();
                process::end_like(status)
            }
        }
    }

    fn reap(&mut self) -> ExitStatus {
        let wait =
            |pid: Pid| rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
        let ended = self
            .pid
            .take()
            .and_then(|pid: Pid| wait(pid).ok().flatten());
        ExitStatus::from_raw(ended.map_or(0, |(_, status)| status.as_raw()))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            let _ = kill_process(pid, Signal::KILL);
            self.reap();
            self.board.retire();
        }
    }
}

/// Starts this program again, with the board, a socket and the descriptors that it inherits.
fn spawn(session: &Session, assignment: &Assignment, socket: OwnedFd) -> io::Result<Option<Pid>> {
    // SAFETY: these calls only read and set a descriptor's flags.
    let swap_flags = |fd: u64, flags: libc::c_int| unsafe {
        let old = libc::fcntl(fd as i32, libc::F_GETFD);
        libc::fcntl(fd as i32, libc::F_SETFD, flags);
        old
    };
    let descriptors = assignment.inheritance.descriptors();
    let earlier = Vec::from_iter(descriptors.map(|fd| (fd, swap_flags(fd, 0))));
    let mut command = Command::new(&session.job.program);
    let child = command
        .args([WORKER_ARGUMENT, CHILD_ARGUMENT])
        .stdout(socket)
        .spawn();
    for (fd, flags) in earlier {
        swap_flags(fd, flags);
    }
    Ok(Some(Pid::from_child(&child?)))
}

/// Sends a child's finding, unless another has had it on the same line.
fn pass_on(session: &Session, finding: Finding) {
    if let Some(process) = finding
        .process
        .filter(|_| finding.signature.resource().is_some())
    {
        lock(&session.leaking_lines).insert(process.line);
    }
    let of_its_own = &finding.circumstances - &session.board.circumstances();
    let is_answer = finding.cause.is_some();
    if is_answer
        || session
            .outbox
            .is_new(finding.signature, of_its_own.first().copied(), finding.line)
    {
        session.outbox.send(&Event::Finding(finding));
    }
}
