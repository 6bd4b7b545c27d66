//! A map from disjoint address ranges to values.

use std::collections::BTreeMap;
use std::ops::Range;

/// Neighbours stay apart even when their values are equal.
pub(super) struct Ranges<V> {
    by_start: BTreeMap<u64, (u64, V)>,
}

impl<V> Default for Ranges<V> {
    fn default() -> Self {
        Self {
            by_start: BTreeMap::new(),
        }
    }
}

impl<V: Clone> Ranges<V> {
    /// The range that holds `address`.
    pub fn get(&self, address: u64) -> Option<(Range<u64>, &V)> {
        let (&start, (end, value)) = self.by_start.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The ranges that share an address with `range`, from the highest down.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &V)> {
        (self.by_start.range(..range.end).rev())
            .take_while(move |(_, (end, _))| *end > range.start && !range.is_empty())
            .map(|(&start, (end, value))| (start..*end, value))
    }

    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.overlapping(range).next().is_some()
    }

    /// Adds a range, which must overlap no other.
    pub fn insert(&mut self, range: Range<u64>, value: V) {
        debug_assert!(!range.is_empty() && !self.overlaps(range.clone()));
        self.by_start.insert(range.start, (range.end, value));
    }

    /// Removes the whole range that begins at `start`.
    pub fn remove(&mut self, start: u64) -> Option<Range<u64>> {
        self.by_start.remove(&start).map(|(end, _)| start..end)
    }

    /// Removes and returns, in order, what lies within `range`, cutting at its ends.
    pub fn take(&mut self, range: Range<u64>) -> Vec<(Range<u64>, V)> {
        if !self.overlaps(range.clone()) {
            return Vec::new();
        }
        self.cut(range.start);
        self.cut(range.end);
        let taken = self.by_start.extract_if(range, |_, _| true);
        taken
            .map(|(start, (end, value))| (start..end, value))
            .collect()
    }

    fn cut(&mut self, at: u64) {
        if let Some((_, (end, value))) = self.by_start.range_mut(..at).next_back()
            && at < *end
        {
            let tail = (std::mem::replace(end, at), value.clone());
            self.by_start.insert(at, tail);
        }
    }
}

impl<V: Clone + PartialEq> Ranges<V> {
    /// Like [`insert`](Self::insert), but joins the range to equal neighbours.
    pub fn insert_merged(&mut self, mut range: Range<u64>, value: V) {
        for beside in [range.start.wrapping_sub(1), range.end] {
            if let Some((neighbour, _)) = self.get(beside).filter(|(_, other)| **other == value) {
                self.remove(neighbour.start);
                range = range.start.min(neighbour.start)..range.end.max(neighbour.end);
            }
        }
        self.insert(range, value);
    }
}
