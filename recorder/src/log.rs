//! The file that calls are written to.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use hsa_sys::hsa_status_t;

use crate::settings::FILE_VARIABLE;
use crate::topology::Topology;

/// Chooses between ROCr's two ways to share by IPC handle. A replay must take the same one.
const IPC_MODE_VARIABLE: &str = "HSA_ENABLE_IPC_MODE_LEGACY";

struct Log {
    path: PathBuf,
    file: File,
    topology: Topology,
}

static LOG: RwLock<Option<Log>> = RwLock::new(None);

/// Opens the file, and notes that the runtime has started. A failure has been reported.
pub(crate) fn open(topology: Topology) -> Option<()> {
    let Some(path) = std::env::var_os(FILE_VARIABLE).map(PathBuf::from) else {
        complain(format_args!("{FILE_VARIABLE} is not set"));
        return None;
    };
    let file = File::options().append(true).open(&path);
    let file = file.inspect_err(|error| report(&path, error)).ok()?;
    *LOG.write().unwrap_or_else(PoisonError::into_inner) = Some(Log {
        path,
        file,
        topology,
    });
    let mode = std::env::var(IPC_MODE_VARIABLE).ok();
    let mode = mode.and_then(|mode| mode.parse::<u32>().ok());
    let mode = mode.map_or(String::new(), |mode| format!(r#""legacy-ipc":{mode}"#));
    append(|_| format!(r#""call":{{"init":{{{mode}}}}},"status":0"#));
    Some(())
}

/// Notes that the runtime has shut down, and closes the file.
pub(crate) fn stop() {
    append(|_| r#""call":"shut-down","status":0"#.to_owned());
    close();
}

fn close() {
    *LOG.write().unwrap_or_else(PoisonError::into_inner) = None;
}

/// Notes that a call begins. `arguments` gives the members of a JSON object, or nothing if the
/// call has one that a recording cannot express, such as a pool that the runtime never listed.
/// `origin` is any further members of the line.
pub(crate) fn begin(name: &str, origin: &str, arguments: impl FnOnce(&Topology) -> Option<String>) {
    append(|topology| match arguments(topology) {
        Some(arguments) => format!(r#""call":{{"{name}":{{{arguments}}}}}{origin}"#),
        None => format!(r#""call":"other"{origin}"#),
    });
}

/// Notes that this thread's call has returned, with the members for what it made.
pub(crate) fn end(status: hsa_status_t, made: Option<String>) {
    append(|_| match made {
        Some(made) => format!(r#""status":{},{made}"#, status.0),
        None => format!(r#""status":{}"#, status.0),
    });
}

fn append(members: impl FnOnce(&Topology) -> String) {
    let written = match &*LOG.read().unwrap_or_else(PoisonError::into_inner) {
        Some(Log {
            path,
            file,
            topology,
        }) => {
            // SAFETY: `gettid` takes no argument and touches no memory.
            let thread = unsafe { libc::syscall(libc::SYS_gettid) };
            let (process, members) = (std::process::id(), members(topology));
            let line = format!("{{\"process\":{process},\"thread\":{thread},{members}}}\n");
            // One write to a file in append mode is not interleaved with another.
            let written = { file }.write_all(line.as_bytes());
            written.inspect_err(|error| report(path, error))
        }
        None => Ok(()),
    };
    if written.is_err() {
        close();
    }
}

fn report(path: &Path, error: &io::Error) {
    hsa_stress_write_error::report(path, error).unwrap_or_else(complain);
}

/// Says why nothing more is recorded. The program goes on.
pub(crate) fn complain(why: impl Display) {
    let _ = writeln!(io::stderr(), "hsa-stress: cannot record: {why}");
}
