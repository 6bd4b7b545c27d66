//! `emulate --check`: holds a program's HSA memory calls against what the emulated driver saw.
//!
//! The recorder and the driver append to one journal, so each of the driver's events lies between the
//! two lines of the call that caused it. A buffer must be gone once the call that ends its last user has
//! returned.
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "internal to hsa-stress")]

mod buffers;
mod process;
mod summary;
#[cfg(test)]
mod tests;
mod text;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead};

use hsa_stress_protocol::observed::Observed;
use hsa_stress_replay::entry::{Identity, Record};

use self::buffers::{BufferId, Size};
use self::process::Process;
pub use self::summary::{Ending, Summary};

/// What all the processes of a program have in common.
#[derive(Default)]
struct Device {
    sizes: HashMap<BufferId, Size>,
    /// The buffers behind each IPC handle and dmabuf.
    exports: HashMap<Identity, Vec<BufferId>>,
    summary: Summary,
}

/// Reads a journal to its end.
pub fn audit(mut journal: impl BufRead) -> io::Result<Summary> {
    let (mut device, mut processes) = (Device::default(), BTreeMap::<u32, Process>::new());
    let mut line = String::new();
    // A process that is still running may be in the middle of the last line.
    while journal.read_line(&mut line)? > 0 && line.pop() == Some('\n') {
        if line.starts_with('{') {
            let record: Record = serde_json::from_str(&line)?;
            let process = processes.entry(record.process).or_default();
            process.record(&mut device, record);
        } else {
            let unreadable = || io::Error::other(format!("the line `{line}` has no meaning"));
            let (process, thread, scope, event) = driver_line(&line).ok_or_else(unreadable)?;
            let process = processes.entry(process).or_default();
            process.observe(&mut device, thread, scope, event);
        }
        line.clear();
    }
    for process in processes.into_values() {
        process.end(&mut device);
    }
    Ok(device.summary)
}

/// A process, a thread, its scope, and an event.
fn driver_line(line: &str) -> Option<(u32, u64, &str, Observed)> {
    let mut fields = line.splitn(4, '\t');
    Some((
        fields.next()?.parse().ok()?,
        fields.next()?.parse().ok()?,
        fields.next()?,
        Observed::parse(fields.next()?)?,
    ))
}
