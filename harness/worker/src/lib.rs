//! The process that loads the runtime and runs one scenario.
//!
//! `session` has the model go through the steps, and `executor` performs the actions that it lowers
//! them to. `children` runs steps in other processes, and `resources` feeds the leak detector.
//! Only `hsa`, `cpu`, `board`, `children`, `fatal_signal`, `hooks`,
//! `process`, `sanitizer`, `threads` and `resources::host` are `unsafe`.

mod board;
mod children;
mod cpu;
mod executor;
mod explain;
mod fatal_signal;
mod hooks;
mod hsa;
mod outbox;
mod process;
mod resources;
mod sanitizer;
mod session;
mod start_up;
mod starvation;
mod stopwatch;
mod threads;

use hsa_stress_protocol::WORKER_ARGUMENT;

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
        Ok(worker) => session::run(worker),
        Err(error) => {
            eprintln!("{WORKER_ARGUMENT} is for hsa-stress's own use: {error}");
            std::process::exit(2);
        }
    }
}
