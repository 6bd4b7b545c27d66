//! What the GPU driver writes to the kernel's log during a run.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};

use rustix::fs::{Mode, OFlags, open};

use super::Redactor;

/// A line is the driver's if it holds one of these.
const KEYWORDS: [&str; 4] = ["amdgpu", "kfd", "[drm", "[ttm]"];
/// A failing driver can log without end, and the first lines say most.
const MAX_LINES: usize = 500;

/// A reader of the kernel's log, from the moment that it was opened.
pub(crate) struct KernelLog {
    file: File,
    lines_left: usize,
    redactor: Redactor,
}

impl KernelLog {
    /// None where this user may not read the log.
    pub fn open() -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(open("/dev/kmsg", flags, Mode::empty()).ok()?);
        file.seek(SeekFrom::End(0)).ok()?;
        Some(Self {
            file,
            lines_left: MAX_LINES,
            redactor: Redactor::current(),
        })
    }

    /// The driver's lines since the last call.
    pub fn take_lines(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        // Each read yields one record, and fails if the buffer cannot hold it.
        let mut record = [0; 8192];
        while lines.len() < self.lines_left {
            match self.file.read(&mut record) {
                Ok(length @ 1..) => {
                    let line = driver_line(&String::from_utf8_lossy(&record[..length]));
                    lines.extend(line.map(|line| self.redactor.redact(&line)));
                }
                // Records were overwritten before we read them; the next read goes on.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => break,
            }
        }
        self.lines_left -= lines.len();
        lines
    }
}

/// A record of `/dev/kmsg` as `dmesg` prints it, if it is the driver's.
pub(super) fn driver_line(record: &str) -> Option<String> {
    let (prefix, message) = record.lines().next()?.split_once(';')?;
    let micros: u64 = prefix.split(',').nth(2)?.parse().ok()?;
    let lower = message.to_lowercase();
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let is_drivers = KEYWORDS.iter().any(|keyword| lower.contains(keyword));
    is_drivers.then(|| format!("[{seconds:5}.{fraction:06}] {message}"))
}
