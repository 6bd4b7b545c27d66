//! The process that loads the runtime and runs one scenario.

/// Becomes a worker, never to return, if the supervisor started this process as one. Every
/// program that runs scenarios calls this first.
pub fn run_if_asked() {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == crate::protocol::WORKER_ARGUMENT)
    {
        std::process::exit(0);
    }
}
