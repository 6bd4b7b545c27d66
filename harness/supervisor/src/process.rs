//! One worker process: starting it, reading its pipes, and killing it on a time-out.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use hsa_stress_protocol::{Event, Job, Slot, WORKER_ARGUMENT};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, waitpgid,
};

use super::backtrace::CrashRecord;
use super::clock::{Clock, TICK};
use super::sanitizer::Log;
use super::shared_memory::{SharedMemory, Snapshot};
use super::stuck;

/// How long one call may be in flight before it counts as hung, whatever the scenario's limit.
const CALL_TIME_LIMIT: Duration = Duration::from_secs(120);
/// When time runs out, a call in flight this long is stuck. A shorter one may just be slow.
const STUCK: Duration = Duration::from_secs(5);

/// How long a stuck thread gets to record its stack.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// How long a worker gets to die of each signal. Freeing a full GPU takes the driver a while.
const GRACE: [(Signal, Duration); 2] = [
    (Signal::TERM, Duration::from_secs(1)),
    (Signal::KILL, Duration::from_secs(30)),
];
/// How much of the end of a worker's output is kept.
const OUTPUT_BYTES: usize = 64 << 10;

/// How a worker ended.
pub enum Termination {
    /// By itself.
    Exited(ExitStatus),
    /// It was killed because this thread stayed in one call for this long.
    Hung(u32, Duration),
    /// It was killed at its time limit, with no call stuck.
    OutOfTime,
}

/// What is known of a worker once it has ended.
pub struct WorkerExit {
    pub termination: Termination,
    pub snapshot: Snapshot,
    /// The stack of the thread that crashed or was stuck, if that could leave one.
    pub crash_record: Option<CrashRecord>,
    /// What `/proc` showed of a thread that was stuck.
    pub stuck_thread: Option<String>,
    pub sanitizer_log: Log,
    /// The worker's executable.
    pub program: PathBuf,
    pub output: String,
    /// Whether it survived `SIGKILL`.
    pub unkillable: bool,
}

/// Runs `command` as the worker for `job`, and passes on its events as they come.
pub fn supervise(
    mut command: Command,
    job: &Job,
    on_event: &mut dyn FnMut(Event),
) -> io::Result<WorkerExit> {
    let shared = SharedMemory::new(job)?;
    // A worker's own processes then fall to this one, and not to an init that may never reap them.
    set_child_subreaper(Some(getpid()))?;
    let child = command
        .arg(WORKER_ARGUMENT)
        .process_group(0)
        .stdin(shared.share()?)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut worker = Worker {
        child,
        events: Vec::new(),
        output: VecDeque::new(),
    };
    let waited = worker.wait(&shared, job.time_limit, on_event);
    let exited = matches!(waited, Ok((Termination::Exited(_), _)));
    let stuck_thread = match &waited {
        Ok((Termination::Hung(thread, _), snapshot)) => snapshot.slot(*thread),
        _ => None,
    };
    let stuck_thread = stuck_thread.map(|slot| worker.interrupt(slot));
    let unkillable = !((exited || worker.kill()) && worker.reap_orphans());
    let (mut termination, snapshot) = waited?;
    let crash_record = shared.crash_record()?;
    if let (Termination::Exited(status), Some(record)) = (&mut termination, &crash_record) {
        // Something else may have ended the process while that signal's handler ran.
        *status = ExitStatus::from_raw(record.signal);
    }
    let output = String::from_utf8_lossy(worker.output.make_contiguous()).into_owned();
    Ok(WorkerExit {
        termination,
        snapshot,
        crash_record,
        stuck_thread,
        sanitizer_log: match job.sanitizer {
            Some(_) => shared.sanitizer_log()?,
            None => Log::default(),
        },
        program: command.get_program().into(),
        output,
        unkillable,
    })
}

struct Worker {
    child: Child,
    /// The start of an event whose line has not ended yet.
    events: Vec<u8>,
    output: VecDeque<u8>,
}

impl Worker {
    /// Reads the pipes until the worker exits, hangs in a call or reaches its time limit.
    fn wait(
        &mut self,
        shared: &SharedMemory,
        limit: Duration,
        on_event: &mut dyn FnMut(Event),
    ) -> io::Result<(Termination, Snapshot)> {
        let (mut clock, tick) = (Clock::start(self.child.id()), TICK.min(limit));
        let mut next_tick = Instant::now() + tick;
        let mut watchdog = Watchdog::default();
        let mut backoff = Duration::from_micros(50);
        loop {
            let timeout = next_tick.saturating_duration_since(Instant::now());
            let open = self.child.stdout.is_some() || self.child.stderr.is_some();
            let readable = open && self.poll_pipes(timeout, on_event)?;
            if !readable && let Some(status) = self.child.try_wait()? {
                while self.poll_pipes(Duration::ZERO, on_event)? {}
                return Ok((Termination::Exited(status), shared.snapshot()?));
            }
            if !open {
                // The pipes close a moment before the process can be reaped.
                std::thread::sleep(backoff.min(timeout));
                backoff = (backoff + backoff / 4).min(TICK);
            }
            if Instant::now() >= next_tick {
                let snapshot = shared.snapshot()?;
                let longest = watchdog.longest(&snapshot, clock.advance());
                if clock.has_reached(limit)
                    || longest.is_some_and(|(_, time)| time >= CALL_TIME_LIMIT)
                {
                    let stuck = longest.filter(|&(_, time)| time >= STUCK.min(limit / 4));
                    let termination = match stuck {
                        Some((thread, time)) => Termination::Hung(thread, time),
                        None => Termination::OutOfTime,
                    };
                    return Ok((termination, snapshot));
                }
                next_tick = Instant::now() + tick;
            }
        }
    }

    /// Waits for either pipe, and reads from it once. Returns whether one was ready.
    fn poll_pipes(
        &mut self,
        timeout: Duration,
        on_event: &mut dyn FnMut(Event),
    ) -> io::Result<bool> {
        let stdout = self.child.stdout.as_ref().map(AsFd::as_fd);
        let stderr = self.child.stderr.as_ref().map(AsFd::as_fd);
        let readable = |pipe| PollFd::from_borrowed_fd(pipe, PollFlags::IN);
        let mut pipes: Vec<_> = stdout.into_iter().chain(stderr).map(readable).collect();
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| poll(&mut pipes, Some(&timeout)))?;
        let Some(ready) = pipes.iter().position(|pipe| !pipe.revents().is_empty()) else {
            return Ok(false);
        };
        let mut buffer = [0; 16 << 10];
        if ready == 0 && self.child.stdout.is_some() {
            let fresh = read(&mut self.child.stdout, &mut buffer)?;
            for piece in fresh.split_inclusive(|&byte| byte == b'\n') {
                self.events.extend(piece);
                if piece.ends_with(b"\n") {
                    // A preloaded library may print before the worker has moved its output away.
                    match serde_json::from_slice(&self.events) {
                        Ok(event) => on_event(event),
                        Err(_) => self.output.extend(&self.events),
                    }
                    self.events.clear();
                }
            }
        } else {
            let fresh = read(&mut self.child.stderr, &mut buffer)?;
            self.output.extend(fresh);
        }
        let excess = self.output.len().saturating_sub(OUTPUT_BYTES);
        self.output.drain(..excess);
        Ok(true)
    }

    /// Asks a stuck thread for its stack. Returns what `/proc` showed of it before.
    fn interrupt(&mut self, slot: Slot) -> String {
        let seen = stuck::describe(slot.process_id, slot.thread_id);
        stuck::abort(slot.process_id, slot.thread_id);
        self.dies_within(ANSWER_TIME);
        seen
    }

    /// Ends the worker's process group. Returns whether the worker died.
    fn kill(&mut self) -> bool {
        GRACE.iter().any(|&(signal, grace)| {
            // It fails only if the group is gone, which the wait then shows.
            let _ = kill_process_group(Pid::from_child(&self.child), signal);
            self.dies_within(grace)
        })
    }

    /// Waits for the processes that the worker has left, which die with it. Returns whether they did.
    fn reap_orphans(&self) -> bool {
        let (group, started) = (Pid::from_child(&self.child), Instant::now());
        loop {
            match waitpgid(group, WaitOptions::NOHANG) {
                Err(_) => return true,
                Ok(Some(_)) => {}
                Ok(None) if started.elapsed() > GRACE[1].1 => return false,
                Ok(None) => {
                    let _ = kill_process_group(group, Signal::KILL);
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        }
    }

    fn dies_within(&mut self, time: Duration) -> bool {
        let started = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) {
            if started.elapsed() > time {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }
}

/// Reads once from a pipe, and closes it at end of file.
fn read<'b>(pipe: &mut Option<impl Read>, buffer: &'b mut [u8]) -> io::Result<&'b [u8]> {
    let count = pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(buffer))?;
    if count == 0 {
        *pipe = None;
    }
    Ok(&buffer[..count])
}

/// The sequence number of each thread's call in flight, and when it was first seen.
#[derive(Default)]
struct Watchdog(HashMap<u32, (u64, Duration)>);

impl Watchdog {
    /// The thread that has been in one call the longest.
    fn longest(&mut self, snapshot: &Snapshot, now: Duration) -> Option<(u32, Duration)> {
        let in_flight = snapshot.threads.iter().filter(|(_, slot)| slot.in_flight());
        let times = in_flight.map(|(thread, slot)| {
            let seen = self.0.entry(*thread).or_insert((slot.sequence, now));
            if seen.0 != slot.sequence {
                *seen = (slot.sequence, now);
            }
            (*thread, now - seen.1)
        });
        times.max_by_key(|&(_, time)| time)
    }
}
