//! The worker's side of the memory that it shares with the supervisor. Keeping the call in flight
//! here costs a few stores, and survives any crash.

#![allow(unsafe_code, reason = "maps the shared memory")]

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, compiler_fence};

use hsa_stress_model::action::{Position, Site};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::inheritance::ProcessId;
use hsa_stress_protocol as protocol;
use hsa_stress_protocol::{
    CRASH_RECORD_OFFSET, JOB_OFFSET, Job, SLOT_WORDS, Slot, crash_bit, crash_record, word,
};

use crate::fatal_signal::{self, CrashRecord};
use crate::{hooks, sanitizer};

type Words = [AtomicU64; SLOT_WORDS];

thread_local! {
    static OWN: Cell<Option<OwnSlot>> = const { Cell::new(None) };
}

/// One slot for each thread of a trial, as one of its processes sees them.
#[derive(Clone)]
pub struct Board {
    all: &'static [Words],
    /// Those of this process: its main thread's, and then those of its threads or its children.
    own: Range<usize>,
    /// The process, unless it is the worker itself.
    pub process: Option<ProcessId>,
}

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
        let board = Self {
            all: slots,
            own: 0..slots.len(),
            process: None,
        };
        if job.sanitizer.is_some() {
            sanitizer::attach(board.clone(), log).map_err(io::Error::other)?;
        }
        Ok((board, job))
    }

    /// The slots of child `number`, of `count` that run at once.
    pub fn slots_of(&self, number: usize, count: usize) -> Range<usize> {
        let each = (self.own.len() - 1) / count;
        let first = self.own.start + 1 + number * each;
        first..first + each
    }

    /// The board as a child sees it.
    pub fn of_child(&self, process: ProcessId, own: Range<usize>) -> Self {
        Self {
            all: self.all,
            own,
            process: Some(process),
        }
    }

    /// Gives the calling thread its slot: the main one, or that of a thread of `parallel`.
    pub fn claim(&self, thread: Option<u32>) -> OwnSlot {
        let slot = OwnSlot(&self.all[self.own.start + thread.map_or(0, |it| it as usize + 1)]);
        slot.0[word::OWNER].store(Slot::owner(self.process, thread), Relaxed);
        slot.0[word::IDS].store(u64::from(std::process::id()) << 32 | thread_id(), Relaxed);
        slot.forget_unawaited();
        OWN.set(Some(slot));
        slot
    }

    /// Shows a process as about to make a call, before it can do so itself.
    pub fn announce(&self, site: &Site, at: Position) {
        let slot = OwnSlot(&self.all[self.own.start]);
        slot.0[word::OWNER].store(Slot::owner(self.process, None), Relaxed);
        slot.0[word::IDS].store(0, Relaxed);
        slot.during(site, at, || ());
    }

    /// Ends the call in which a process has exited.
    pub fn retire(&self) {
        self.all[self.own.start][word::SEQUENCE]
            .update(Relaxed, Relaxed, |it| it.next_multiple_of(2));
    }

    /// Marks a thread of a process that has died as the one at fault, unless one has marked itself.
    pub fn blame(&self) {
        let own = &self.all[self.own.clone()];
        if !self
            .all
            .iter()
            .any(|it| it[word::OWNER].load(Relaxed) & crash_bit::CRASHED != 0)
        {
            // Its slots include those of its children, which are not to blame.
            let process = own[0][word::IDS].load(Relaxed) >> 32;
            let mut threads =
                (own.iter()).filter(|it| it[word::IDS].load(Relaxed) >> 32 == process);
            let culprit = threads.find(|it| is_in_flight(it)).unwrap_or(&own[0]);
            culprit[word::OWNER].fetch_or(crash_bit::CRASHED, Relaxed);
        }
    }

    pub fn record(&self, circumstance: Circumstance) {
        let (bits, bit) = (&self.all[0][word::CIRCUMSTANCES], 1 << circumstance as u32);
        // Reading first keeps threads that record the same thing from fighting over the word.
        if bits.load(Relaxed) & bit == 0 {
            bits.fetch_or(bit, Relaxed);
        }
    }

    pub fn forget(&self, circumstance: Circumstance) {
        self.all[0][word::CIRCUMSTANCES].fetch_and(!(1 << circumstance as u32), Relaxed);
    }

    /// A copy of the calling thread's slot, as if it had crashed. For a thread of the runtime's own,
    /// it is that of the process's first thread with a call in flight.
    pub fn call_to_blame(&self) -> [u64; SLOT_WORDS] {
        let process = u64::from(std::process::id());
        let ours = || {
            self.all
                .iter()
                .filter(|it| it[word::IDS].load(Relaxed) >> 32 == process)
        };
        let slot = (OWN.get().map(|OwnSlot(own)| own))
            .or_else(|| ours().find(|it| is_in_flight(it)))
            .or_else(|| ours().next());
        let mut copy = slot
            .unwrap_or(&self.all[0])
            .each_ref()
            .map(|it| it.load(Relaxed));
        copy[word::CIRCUMSTANCES] = self.all[0][word::CIRCUMSTANCES].load(Relaxed);
        copy[word::OWNER] |= crash_bits();
        copy
    }

    pub fn circumstances(&self) -> std::collections::BTreeSet<Circumstance> {
        protocol::circumstances(self.all[0][word::CIRCUMSTANCES].load(Relaxed))
    }
}

impl OwnSlot {
    /// Makes a call, with the slot showing it as in flight.
    #[inline(always)]
    pub fn during<T>(self, site: &Site, at: Position, call: impl FnOnce() -> T) -> T {
        let words = self.0;
        let sequence = words[word::SEQUENCE].load(Relaxed);
        words[word::HEAD].store(Slot::head(site, at.line), Relaxed);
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

    /// Shows a copy that runs on while the thread makes other calls.
    pub fn show_unawaited(self, site: &Site, at: Position) {
        let [first, second] = site.arguments;
        let values = [Slot::head(site, at.line), first, second];
        for (word, value) in self.0[word::UNAWAITED..].iter().zip(values) {
            word.store(value, Relaxed);
        }
    }

    pub fn forget_unawaited(self) {
        self.0[word::UNAWAITED].store(0, Relaxed);
    }
}

/// The kernel's id of the calling thread.
pub fn thread_id() -> u64 {
    rustix::thread::gettid().as_raw_pid() as u64
}

fn is_in_flight(words: &Words) -> bool {
    words[word::SEQUENCE].load(Relaxed) % 2 == 1
}

fn crash_bits() -> u64 {
    crash_bit::CRASHED
        | if hooks::has_injected() {
            crash_bit::AFTER_INJECTION
        } else {
            0
        }
}

/// Marks the calling thread as the one that crashed. Safe to call from a signal handler.
pub fn mark_crashed() {
    if let Some(OwnSlot(words)) = OWN.get() {
        words[word::OWNER].fetch_or(crash_bits(), Relaxed);
    }
}
