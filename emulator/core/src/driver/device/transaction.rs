//! Changing shared memory so that a process may die at any point.
//!
//! A transaction holds the device's lock, and notes each word's old value in a journal before it
//! writes the new one. A process that finds the lock's owner dead takes the lock and undoes the
//! journal. Undoing twice does no harm, so that process may die too.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{hint, thread};

use super::layout::device::{JOURNAL, JOURNAL_LENGTH, LOCK};
use super::layout::{JOURNAL_ENTRIES, Word};
use super::{Budgets, ProcessId};
use crate::driver::{Host, Token};

/// Most transactions end within this many spins. After that a waiter naps.
const SPINS: u32 = 200;
const NAP: Duration = Duration::from_micros(20);

#[cfg(test)]
thread_local! {
    /// Has the thread unwind, as if its process were killed, after so many writes to shared memory.
    pub(in crate::driver) static WRITES_UNTIL_KILLED: std::cell::Cell<Option<u32>> =
        const { std::cell::Cell::new(None) };
}

/// Sole access to what the processes share. Other modules add the methods that give it meaning.
pub(in crate::driver) struct Transaction<'a> {
    pub(super) words: &'a [AtomicU64],
    pub(super) host: &'a dyn Host,
    pub(super) budgets: &'a mut Budgets,
    /// The process that makes it.
    pub(super) process: ProcessId,
    pub(super) reaped_at: &'a mut Duration,
    pub(super) now: Duration,
}

fn lock(word: &AtomicU64, host: &dyn Host, own: Token) {
    let (mut expected, mut spins) = (0, 0);
    while let Err(owner) = word.compare_exchange(expected, own.0, Acquire, Relaxed) {
        expected = 0;
        if spins < SPINS || owner == 0 {
            spins += 1;
            hint::spin_loop();
        } else if host.is_token_open(Token(owner)) {
            thread::sleep(NAP);
        } else {
            expected = owner;
        }
    }
}

impl<'a> Transaction<'a> {
    pub(super) fn begin(
        host: &'a dyn Host,
        budgets: &'a mut Budgets,
        process: ProcessId,
        reaped_at: &'a mut Duration,
    ) -> Self {
        let words = host.shared_memory();
        lock(&words[LOCK.0], host, process.token);
        let mut transaction = Self {
            words,
            host,
            budgets,
            process,
            reaped_at,
            now: host.now(),
        };
        transaction.undo();
        transaction
    }

    fn undo(&mut self) {
        for entry in (0..self.get(JOURNAL_LENGTH) as usize).rev() {
            let [index, old] = [0, 1].map(|half| self.get(JOURNAL.plus(2 * entry + half)));
            self.store(Word(index as usize), old);
        }
        self.commit();
    }

    pub(super) fn end(mut self) {
        self.commit();
        self.store(LOCK, 0);
    }

    /// Makes the changes so far final. Everything shared must be consistent here.
    pub(super) fn commit(&mut self) {
        self.store(JOURNAL_LENGTH, 0);
    }

    /// Its ordering keeps the stores of a process that is killed in the order of the source.
    fn store(&mut self, word: Word, value: u64) {
        #[cfg(test)]
        match WRITES_UNTIL_KILLED.take() {
            Some(0) => std::panic::resume_unwind(Box::new("killed")),
            left => WRITES_UNTIL_KILLED.set(left.map(|left| left - 1)),
        }
        self.words[word.0].store(value, Release);
    }

    pub(super) fn get(&self, word: Word) -> u64 {
        self.words[word.0].load(Acquire)
    }

    pub(super) fn set(&mut self, word: Word, value: u64) {
        let old = self.get(word);
        if old == value {
            return;
        }
        let entry = self.get(JOURNAL_LENGTH) as usize;
        assert!(entry < JOURNAL_ENTRIES, "a long transaction must commit");
        self.store(JOURNAL.plus(2 * entry), word.0 as u64);
        self.store(JOURNAL.plus(2 * entry + 1), old);
        self.store(JOURNAL_LENGTH, entry as u64 + 1);
        self.store(word, value);
    }

    pub(super) fn add(&mut self, word: Word, amount: u64) {
        self.set(word, self.get(word) + amount);
    }

    pub(super) fn subtract(&mut self, word: Word, amount: u64) {
        self.set(word, self.get(word) - amount);
    }

    pub(super) fn time(&self, word: Word) -> Duration {
        Duration::from_nanos(self.get(word))
    }

    pub(super) fn set_time(&mut self, word: Word, time: Duration) {
        self.set(word, time.as_nanos() as u64);
    }
}
