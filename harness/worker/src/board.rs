//! The worker's side of the memory that it shares with the supervisor. Keeping the call in flight
//! here costs a few stores, and survives any crash.

#![allow(unsafe_code, reason = "maps the shared memory")]

use std::cell::Cell;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, compiler_fence};

use hsa_stress_model::action::{Position, Site};
use hsa_stress_model::signature::Circumstance;
use hsa_stress_protocol as protocol;
use hsa_stress_protocol::{CRASH_RECORD_OFFSET, JOB_OFFSET, Job, SLOT_WORDS, crash_record, word};

use crate::fatal_signal::{self, CrashRecord};
use crate::{hooks, sanitizer};

type Words = [AtomicU64; SLOT_WORDS];

thread_local! {
    static OWN: Cell<Option<OwnSlot>> = const { Cell::new(None) };
}

/// One slot for each thread.
#[derive(Clone, Copy)]
pub struct Board(&'static [Words]);

/// One thread's slot. Only that thread writes to it.
#[derive(Clone, Copy)]
pub struct OwnSlot(&'static Words);

impl Board {
    /// Maps standard input, reads the job from it, and has a crash and a sanitizer's reports be
    /// recorded there.
    pub fn open() -> io::Result<(Self, Job)> {
        // SAFETY: the file is the supervisor's memfd, which it only reads from now on.
        let shared = unsafe { memmap2::MmapMut::map_mut(&io::stdin()) }?;
        let shared = Box::leak(Box::new(shared));
        let (head, tail) = shared
            .split_at_mut_checked(JOB_OFFSET)
            .ok_or(io::ErrorKind::InvalidInput)?;
        let mut values = serde_json::Deserializer::from_slice(tail).into_iter::<Job>();
        let job = values.next().ok_or(io::ErrorKind::InvalidInput)??;
        let log = job.sanitizer.map_or(0, |_| protocol::sanitizer::LOG_BYTES);
        let (_, log) = tail.split_at_mut(tail.len().saturating_sub(log));
        let (slots, record) = head.split_at_mut(CRASH_RECORD_OFFSET);
        let (words, maps) = record.split_at_mut(crash_record::WORDS * 8);
        // SAFETY: any bytes are valid atomics. Each part starts on a word, so none is skipped.
        let (slots, words, maps, log) = unsafe {
            (
                slots.align_to_mut::<Words>().1,
                words.align_to_mut::<AtomicU64>().1,
                maps.align_to_mut::<AtomicU8>().1,
                log.align_to_mut::<AtomicU64>().1,
            )
        };
        fatal_signal::record_in(CrashRecord { words, maps });
        if job.sanitizer.is_some() {
            sanitizer::attach(Self(slots), log).map_err(io::Error::other)?;
        }
        Ok((Self(slots), job))
    }

    /// Gives the calling thread its slot: the main one, or that of a thread of `parallel`.
    pub fn claim(&self, thread: Option<u32>) -> OwnSlot {
        let slot = OwnSlot(&self.0[thread.map_or(0, |thread| thread as usize + 1)]);
        slot.0[word::THREAD_ID].store(thread_id(), Relaxed);
        OWN.set(Some(slot));
        slot
    }

    pub fn record(&self, circumstance: Circumstance) {
        let (bits, bit) = (&self.0[0][word::CIRCUMSTANCES], 1 << circumstance as u32);
        // Reading first keeps threads that record the same thing from fighting over the word.
        if bits.load(Relaxed) & bit == 0 {
            bits.fetch_or(bit, Relaxed);
        }
    }

    /// The calling thread's number and a copy of its slot, as if it had crashed. For a thread of the
    /// runtime's own, they are those of the first thread with a call in flight.
    pub fn call_to_blame(&self) -> (usize, [u64; SLOT_WORDS]) {
        let own = (OWN.get()).and_then(|OwnSlot(own)| self.0.element_offset(own));
        let is_in_flight = |words: &Words| words[word::SEQUENCE].load(Relaxed) % 2 == 1;
        let thread = own.or_else(|| self.0.iter().position(is_in_flight));
        let thread = thread.unwrap_or(0);
        let mut copy = self.0[thread].each_ref().map(|it| it.load(Relaxed));
        copy[word::CIRCUMSTANCES] = self.0[0][word::CIRCUMSTANCES].load(Relaxed);
        copy[word::CRASHED] = crashed_word();
        (thread, copy)
    }

    pub fn circumstances(&self) -> std::collections::BTreeSet<Circumstance> {
        protocol::circumstances(self.0[0][word::CIRCUMSTANCES].load(Relaxed))
    }
}

impl OwnSlot {
    /// Makes a call, with the slot showing it as in flight.
    #[inline(always)]
    pub fn during<T>(self, site: &Site, at: Position, call: impl FnOnce() -> T) -> T {
        let words = self.0;
        let sequence = words[word::SEQUENCE].load(Relaxed);
        words[word::HEAD].store(
            protocol::Slot::head(site.call, site.memory, at.line),
            Relaxed,
        );
        words[word::FIRST_ARGUMENT].store(site.arguments[0], Relaxed);
        words[word::SECOND_ARGUMENT].store(site.arguments[1], Relaxed);
        words[word::ITERATION].store(at.iteration, Relaxed);
        words[word::SEQUENCE].store(sequence + 1, Relaxed);
        compiler_fence(SeqCst);
        let result = call();
        compiler_fence(SeqCst);
        words[word::SEQUENCE].store(sequence + 2, Relaxed);
        result
    }
}

/// The kernel's id of the calling thread.
pub fn thread_id() -> u64 {
    rustix::thread::gettid().as_raw_pid() as u64
}

fn crashed_word() -> u64 {
    1 + u64::from(hooks::has_injected())
}

/// Marks the calling thread as the one that crashed. Safe to call from a signal handler.
pub fn mark_crashed() {
    if let Some(OwnSlot(words)) = OWN.get() {
        words[word::CRASHED].store(crashed_word(), Relaxed);
    }
}
