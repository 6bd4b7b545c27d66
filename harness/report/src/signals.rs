//! Writes a run's reports on `SIGINT`, on `SIGTERM` and after an error, as well as at its end.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hsa_stress_supervisor::{RunEvent, Summary};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::ReportError;
use super::journal::Journal;

/// A journal, shared with a thread that closes it on Ctrl-C or when a scheduler cancels the job.
pub(super) struct SharedJournal(Arc<Mutex<Option<Journal>>>);

fn lock(journal: &Mutex<Option<Journal>>) -> MutexGuard<'_, Option<Journal>> {
    journal.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedJournal {
    pub fn new(journal: Journal) -> Self {
        let shared = Arc::new(Mutex::new(Some(journal)));
        // Without a handler a signal still leaves the journal, which `report` reads.
        if let Ok(signals) = Signals::new([SIGINT, SIGTERM]) {
            let shared = Arc::clone(&shared);
            let _ = std::thread::Builder::new().spawn(move || close_on_signal(signals, &shared));
        }
        Self(shared)
    }

    pub fn event(&self, event: &RunEvent<'_>) -> Result<(), ReportError> {
        match lock(&self.0).as_mut() {
            Some(journal) => journal.event(event),
            None => Ok(()),
        }
    }

    /// Writes the reports of a run that has ended, and returns their folder.
    pub fn finish(self, summary: &Summary) -> Result<Option<PathBuf>, ReportError> {
        match lock(&self.0).take() {
            Some(journal) => journal.close(Some(summary)).map(Some),
            None => Ok(None),
        }
    }
}

impl Drop for SharedJournal {
    fn drop(&mut self) {
        if let Some(journal) = lock(&self.0).take() {
            // The run is ending in an error of its own, and if this fails the journal stays.
            let _ = journal.close(None);
        }
    }
}

fn close_on_signal(mut signals: Signals, shared: &Mutex<Option<Journal>>) {
    for signal in &mut signals {
        // The lock is held until the process exits, so that no further event is recorded. A worker
        // that the same signal killed is then not recorded as a crash.
        let mut journal = lock(shared);
        let _ = match journal.take().map(|journal| journal.close(None)) {
            Some(Ok(folder)) => writeln!(
                io::stderr(),
                "\ninterrupted; what had finished is in {}",
                folder.display()
            ),
            Some(Err(error)) => writeln!(io::stderr(), "\nerror: {error}"),
            None => Ok(()),
        };
        // Dying of the signal itself tells a calling shell to stop too.
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
}
