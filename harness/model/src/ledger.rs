//! The address ranges that are live.
//!
//! With threads, a range goes in after the call that made it and comes out before the call that
//! frees it. In the other order, another thread could be given the address first.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges that do not overlap.
///
/// Most blocks die young, and an allocator tends to hand out again what it has just got back. So
/// the newest range stays out of the tree, and once it is removed, it is space known to be clear.
#[derive(Debug, Default)]
pub struct Ledger {
    ends: BTreeMap<u64, u64>,
    /// It overlaps nothing in `ends`.
    newest: Range<u64>,
    newest_is_live: bool,
}

impl Ledger {
    /// The highest live range that shares a byte with `range`.
    #[inline(always)]
    pub fn overlapping(&self, range: Range<u64>) -> Option<Range<u64>> {
        let newest = &self.newest;
        if newest.start < range.end && range.end <= newest.end && newest.start <= range.start {
            return self.newest_is_live.then(|| newest.clone());
        }
        self.search(range)
    }

    fn search(&self, range: Range<u64>) -> Option<Range<u64>> {
        let newest = &self.newest;
        let older = self.ends.range(..range.end).next_back();
        let older = older.map(|(&start, &end)| start..end);
        let newest = (self.newest_is_live && newest.start < range.end).then(|| newest.clone());
        let highest = older
            .into_iter()
            .chain(newest)
            .max_by_key(|live| live.start);
        highest.filter(|live| live.end > range.start)
    }

    /// Whether a live range holds `address`.
    pub fn holds(&self, address: u64) -> bool {
        self.overlapping(address..address.saturating_add(1))
            .is_some()
    }

    /// The parts of `range` that no live range holds, highest first.
    pub fn gaps(&self, mut range: Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        while !range.is_empty() {
            let live = self.overlapping(range.clone());
            let live = live.unwrap_or(range.start..range.start);
            gaps.extend(Some(live.end..range.end).filter(|gap| !gap.is_empty()));
            range.end = live.start;
        }
        gaps
    }

    /// Adds a range, or returns a live one that it overlaps.
    #[inline(always)]
    pub fn insert(&mut self, range: Range<u64>) -> Result<(), Range<u64>> {
        if let Some(other) = self.overlapping(range.clone()) {
            return Err(other);
        }
        if self.newest_is_live {
            self.ends.insert(self.newest.start, self.newest.end);
        }
        (self.newest, self.newest_is_live) = (range, true);
        Ok(())
    }

    /// Removes the range that starts at `start`.
    #[inline]
    pub fn remove(&mut self, start: u64) {
        if self.newest_is_live && self.newest.start == start {
            self.newest_is_live = false;
        } else {
            self.ends.remove(&start);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn gaps_are_what_live_ranges_leave() {
        let mut ledger = Ledger::default();
        [10..20, 30..40]
            .into_iter()
            .for_each(|range| ledger.insert(range).unwrap());
        assert_eq!(ledger.gaps(0..50), [40..50, 20..30, 0..10]);
        assert_eq!(ledger.gaps(15..45), [40..45, 20..30]);
        assert_eq!(ledger.gaps(30..40), []);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn agrees_with_a_plain_list(actions in prop::collection::vec((any::<bool>(), 0..200_u64, 1..30_u64), 0..80)) {
            let (mut ledger, mut list) = (Ledger::default(), Vec::<Range<u64>>::new());
            for (adds, start, len) in actions {
                if adds {
                    let hit = list.iter().filter(|live| start < live.end && live.start < start + len);
                    let highest = hit.max_by_key(|live| live.start).cloned();
                    prop_assert_eq!(&ledger.insert(start..start + len).err(), &highest);
                    list.extend(highest.is_none().then_some(start..start + len));
                } else if !list.is_empty() {
                    ledger.remove(list.swap_remove(start as usize % list.len()).start);
                }
                prop_assert_eq!(ledger.holds(start), list.iter().any(|live| live.contains(&start)));
            }
        }
    }
}
