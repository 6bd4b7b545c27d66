//! Sorts more calls than fit in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use hsa_stress_replay::spool::Spool;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Fault, MOST_CALLS};

/// A process, and a time within it.
pub(super) type Key = (u32, u64);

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

    pub fn push(&mut self, key: Key, item: T) -> Result<(), Fault> {
        if (self.spilled.len() * self.batch_length + self.batch.len()) as u64 == MOST_CALLS {
            return Err(Fault::TooManyCalls);
        }
        if self.batch.len() == self.batch_length {
            self.batch.sort_by_key(|(key, _)| *key);
            let mut spool = Spool::writer().map_err(Fault::Scratch)?;
            self.batch
                .drain(..)
                .try_for_each(|item| spool.push(&item))
                .map_err(Fault::Scratch)?;
            self.spilled.push(spool.finish().map_err(Fault::Scratch)?);
        }
        self.batch.push((key, item));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Merge<T>, Fault> {
        self.batch.sort_by_key(|(key, _)| *key);
        let mut merge = Merge {
            batches: Vec::new(),
            heads: BinaryHeap::new(),
        };
        for spool in self.spilled {
            merge.add(spool.read().map_err(Fault::Scratch)?)?;
        }
        merge.add(self.batch.into_iter().map(Ok))?;
        Ok(merge)
    }
}

/// The items of sorted batches, in order.
pub(super) struct Merge<T> {
    batches: Vec<Batch<T>>,
    /// The key of each batch's head, and the batch's index, which breaks ties.
    heads: BinaryHeap<Reverse<(Key, usize)>>,
}

struct Batch<T> {
    head: Option<T>,
    rest: Box<dyn Iterator<Item = io::Result<(Key, T)>>>,
}

impl<T> Merge<T> {
    fn add(
        &mut self,
        items: impl Iterator<Item = io::Result<(Key, T)>> + 'static,
    ) -> Result<(), Fault> {
        self.batches.push(Batch {
            head: None,
            rest: Box::new(items),
        });
        self.advance(self.batches.len() - 1)
            .map(drop)
            .map_err(Fault::Scratch)
    }

    /// Takes a batch's head, and reads the next.
    fn advance(&mut self, index: usize) -> io::Result<Option<T>> {
        let batch = &mut self.batches[index];
        let (key, next) = batch.rest.next().transpose()?.unzip();
        self.heads.extend(key.map(|key| Reverse((key, index))));
        Ok(std::mem::replace(&mut batch.head, next))
    }
}

impl<T> Iterator for Merge<T> {
    type Item = io::Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        let Reverse((_, index)) = self.heads.pop()?;
        self.advance(index).transpose()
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
