//! Shows that long work is going on: on a line that is redrawn, or in a log by a line now and then.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::words::printable;

/// The time until the first line in a log. Each wait is twice the last, up to the longest, so that a
/// log stays short, and a CI service never takes the job for dead.
const FIRST_WAIT: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// Progress on standard error, until this is dropped.
pub struct Progress {
    bar: ProgressBar,
    /// Dropping it ends the thread that writes to a log.
    _stop: mpsc::Sender<()>,
}

impl Progress {
    /// Begins work of so many parts, if that is known.
    pub fn start(parts: Option<u64>) -> Self {
        let (stop, stopped) = mpsc::channel();
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        parts.inspect(|&parts| bar.set_length(parts));
        if io::stderr().is_terminal() {
            let style = ProgressStyle::with_template(match parts {
                Some(_) => "{elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}",
                None => "{elapsed:>4} {wide_msg}",
            });
            bar.set_style(style.expect("the template is valid").progress_chars("=> "));
            bar.enable_steady_tick(Duration::from_millis(200));
        } else {
            let bar = bar.clone();
            // The work goes on all the same if there is no room for a thread.
            let _ = std::thread::Builder::new().spawn(move || {
                let mut wait = FIRST_WAIT;
                while stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    log(&bar);
                    wait = (wait * 2).min(LONGEST_WAIT);
                }
            });
        }
        Self { bar, _stop: stop }
    }

    /// Says what is being done now.
    pub fn show(&self, activity: &str) {
        self.bar.set_message(printable(activity));
    }

    /// Counts a part as done.
    pub fn advance(&self) {
        self.bar.inc(1);
    }

    /// Takes the line off the terminal while something is printed.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn log(bar: &ProgressBar) {
    let done = bar
        .length()
        .map(|all| format!("{} of {all} done; ", bar.position()));
    let (seconds, done) = (bar.elapsed().as_secs(), done.unwrap_or_default());
    let line = crate::terminal::inert(&format!("[{seconds} s] {done}{}\n", bar.message()));
    // Progress that cannot be shown is no reason to stop.
    let _ = io::stderr().write_all(line.as_bytes());
}
