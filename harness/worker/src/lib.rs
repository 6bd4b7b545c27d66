//! The process that loads the runtime and runs one scenario.
//!
//! `session` goes through the steps with a `runner` for each thread. `steps` makes the calls and
//! keeps the model current, `checks` holds the runtime to the model, and `resources` watches the
//! counters. Only `hsa`, `cpu`, `board`, `hooks`, `process` and `resources::host` are `unsafe`.

mod board;
mod budget;
mod checks;
mod cpu;
mod hooks;
mod hsa;
mod outbox;
mod process;
mod resources;
mod runner;
mod session;
mod steps;
mod stopwatch;
mod world;

use hsa_stress_model::machine::Unmet;
use hsa_stress_protocol::WORKER_ARGUMENT;
use hsa_stress_protocol::results::Verdict;

/// Becomes a worker, never to return, if the supervisor started this process as one. Every
/// program that runs scenarios calls this first.
pub fn run_if_asked() {
    if std::env::args_os()
        .nth(1)
        .is_none_or(|word| word != WORKER_ARGUMENT)
    {
        return;
    }
    match process::become_worker() {
        Ok((job, board, outbox)) => session::run(job, board, outbox),
        Err(error) => {
            eprintln!("{WORKER_ARGUMENT} is for hsa-stress's own use: {error}");
            std::process::exit(2);
        }
    }
}

/// Why the steps end early.
#[derive(Debug)]
enum Stop {
    /// They cannot go on, and that is no finding.
    Because(Verdict, String),
    /// The runtime is in no state for more, or to be shut down. Any finding has been sent.
    Spent,
}

/// How a step ends.
type Flow<T = ()> = Result<T, Stop>;

impl Stop {
    fn skip(reason: String) -> Self {
        Self::Because(Verdict::Skipped, reason)
    }
}

impl From<Unmet> for Stop {
    fn from(unmet: Unmet) -> Self {
        Self::skip(unmet.to_string())
    }
}

/// Takes a lock. A panic ends the whole worker, so nobody is left to see a poisoned one.
#[inline]
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
