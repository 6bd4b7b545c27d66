//! The supervisor's side of the memory that it shares with a worker.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use hsa_stress_model::signature::Circumstance;
use hsa_stress_protocol::{
    CRASH_RECORD_OFFSET, JOB_OFFSET, Job, SLOT_WORDS, Slot, circumstances, crash_record, word,
};
use hsa_stress_scenario::Call;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::backtrace::CrashRecord;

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
        file.write_all_at(&serde_json::to_vec(job)?, JOB_OFFSET as u64)?;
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
