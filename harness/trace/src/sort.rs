//! Sorts more calls than fit in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::iter::{self, Peekable};

use hsa_stress_replay::spool::Spool;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Cause, MAX_CALLS};

/// A process, and a time within it.
type Key = (u32, u64);

/// A sorted batch, in memory or in a file.
type SortedBatch<T> = Box<dyn Iterator<Item = io::Result<(Key, T)>>>;

/// A stable merge sort that holds one batch in memory.
pub(super) struct Sorter<T> {
    batch: Vec<(Key, T)>,
    batch_length: usize,
    spilled: Vec<Spool<(Key, T)>>,
}

impl<T: Serialize + DeserializeOwned + 'static> Sorter<T> {
    /// With this batch, the longest trace stays well under the usual limit of 1024 open files.
    pub fn new() -> Self {
        Self::with_batch(1 << 18)
    }

    fn with_batch(batch_length: usize) -> Self {
        Self {
            batch: Vec::new(),
            batch_length,
            spilled: Vec::new(),
        }
    }

    pub fn push(&mut self, key: Key, item: T) -> Result<(), Cause> {
        if (self.spilled.len() * self.batch_length + self.batch.len()) as u64 == MAX_CALLS {
            return Err(Cause::TooManyCalls);
        }
        if self.batch.len() == self.batch_length {
            self.batch.sort_by_key(|(key, _)| *key);
            let mut spool = Spool::writer().map_err(Cause::TempFile)?;
            for item in self.batch.drain(..) {
                spool.push(&item).map_err(Cause::TempFile)?;
            }
            self.spilled.push(spool.finish().map_err(Cause::TempFile)?);
        }
        self.batch.push((key, item));
        Ok(())
    }

    /// Merges the batches.
    pub fn finish(mut self) -> Result<impl Iterator<Item = io::Result<T>>, Cause> {
        self.batch.sort_by_key(|(key, _)| *key);
        let mut batches: Vec<SortedBatch<T>> = Vec::new();
        for spool in self.spilled {
            batches.push(Box::new(spool.read().map_err(Cause::TempFile)?));
        }
        batches.push(Box::new(self.batch.into_iter().map(Ok)));
        let mut batches: Vec<_> = batches.into_iter().map(Iterator::peekable).collect();

        // A read error has no key, so it comes out first. The batch's index breaks ties.
        let head = |(index, batch): (usize, &mut Peekable<SortedBatch<T>>)| {
            let key = batch.peek()?.as_ref().ok().map(|(key, _)| *key);
            Some(Reverse((key, index)))
        };
        let mut heads: BinaryHeap<_> = batches.iter_mut().enumerate().filter_map(head).collect();
        Ok(iter::from_fn(move || {
            let Reverse((_, index)) = heads.pop()?;
            let next = batches[index].next()?;
            heads.extend(head((index, &mut batches[index])));
            Some(next.map(|(_, item)| item))
        }))
    }
}

#[test]
fn sorting_through_files_is_a_stable_sort() {
    let items: Vec<(Key, u64)> = (0..500)
        .map(|n| ((n as u32 % 2, n * 7919 % 31), n))
        .collect();
    let mut expected = items.clone();
    expected.sort_by_key(|(key, _)| *key);
    let expected: Vec<u64> = expected.into_iter().map(|(_, item)| item).collect();
    for batch_length in [7, 250, 499, 500, 501] {
        let mut sorter = Sorter::with_batch(batch_length);
        for &(key, item) in &items {
            sorter.push(key, item).unwrap();
        }
        let sorted: io::Result<Vec<u64>> = sorter.finish().unwrap().collect();
        assert_eq!(sorted.unwrap(), expected, "in batches of {batch_length}");
    }
}
