//! The supervisor's side of the memory that it shares with a worker.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_protocol::sanitizer::LOG_BYTES;
use hsa_stress_protocol::{
    CRASH_RECORD_OFFSET, JOB_OFFSET, Job, SLOT_WORDS, Slot, circumstances, crash_record, word,
};
use hsa_stress_scenario::Call;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::backtrace::CrashRecord;
use crate::sanitizer::Log;

const SLOT_BYTES: usize = SLOT_WORDS * 8;
const SLOTS: usize = CRASH_RECORD_OFFSET / SLOT_BYTES;
const SLOTS_PER_READ: usize = 256;

/// A worker's job, and the latest call of each of its threads.
pub struct SharedMemory(File);

/// The shared memory at one moment.
#[derive(Default)]
pub struct Snapshot {
    /// The threads that have made a call. The main thread is 0.
    pub threads: Vec<(u32, Slot)>,
    pub circumstances: BTreeSet<Circumstance>,
}

impl Snapshot {
    pub fn slot(&self, thread: u32) -> Option<Slot> {
        let found = self.threads.iter().find(|(number, _)| *number == thread);
        found.map(|&(_, slot)| slot)
    }

    /// Whether the runtime is being loaded, or started before any step.
    pub fn is_starting(&self) -> bool {
        matches!(self.threads[..], [(_, slot)] if slot.line == 0 && matches!(slot.call, Call::Load | Call::Init))
    }
}

impl SharedMemory {
    pub fn new(job: &Job) -> io::Result<Self> {
        let file = File::from(memfd_create("hsa-stress-worker", MemfdFlags::CLOEXEC)?);
        let text = serde_json::to_vec(job)?;
        file.write_all_at(&text, JOB_OFFSET as u64)?;
        if job.sanitizer.is_some() {
            file.set_len(((JOB_OFFSET + text.len()).next_multiple_of(8) + LOG_BYTES) as u64)?;
        }
        Ok(Self(file))
    }

    /// The worker's standard input.
    pub fn share(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn crash_record(&self) -> io::Result<Option<CrashRecord>> {
        let mut bytes = vec![0; crash_record::BYTES];
        (self.0).read_exact_at(&mut bytes, CRASH_RECORD_OFFSET as u64)?;
        Ok(CrashRecord::decode(&bytes))
    }

    /// Only a job with a sanitizer has this.
    pub fn sanitizer_log(&self) -> io::Result<Log> {
        let (start, mut used) = (self.0.metadata()?.len() - LOG_BYTES as u64, [0; 8]);
        self.0.read_exact_at(&mut used, start)?;
        let wanted = (u64::from_ne_bytes(used) as usize).saturating_mul(8);
        let mut entries = vec![0; wanted.min(LOG_BYTES - 8)];
        self.0.read_exact_at(&mut entries, start + 8)?;
        Ok(Log::decode(&entries, wanted > entries.len()))
    }

    pub fn snapshot(&self) -> io::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        // Most slots are unused, and a buffer for all of them would cost more than the reads.
        let mut slots = [[[0; 8]; SLOT_WORDS]; SLOTS_PER_READ];
        for first in (0..SLOTS).step_by(SLOTS_PER_READ) {
            let slots = &mut slots[..SLOTS_PER_READ.min(SLOTS - first)];
            let bytes = slots.as_flattened_mut().as_flattened_mut();
            self.0.read_exact_at(bytes, (first * SLOT_BYTES) as u64)?;
            for (thread, slot) in (first as u32..).zip(slots) {
                let words = slot.map(u64::from_ne_bytes);
                if thread == 0 {
                    snapshot.circumstances = circumstances(words[word::CIRCUMSTANCES]);
                }
                let used = Slot::decode(&words).map(|slot| (thread, slot));
                snapshot.threads.extend(used);
            }
        }
        Ok(snapshot)
    }
}
