//! The address ranges that are live.
//!
//! With threads, a range goes in after the call that made it and comes out before the call that
//! frees it. In the other order, another thread could be given the address first.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges that do not overlap.
#[derive(Debug, Default)]
pub struct Ledger {
    ends: BTreeMap<u64, u64>,
}

impl Ledger {
    /// The highest live range that shares a byte with `range`.
    #[inline]
    pub fn overlapping(&self, range: Range<u64>) -> Option<Range<u64>> {
        let (&start, &end) = self.ends.range(..range.end).next_back()?;
        (end > range.start).then_some(start..end)
    }

    /// Whether a live range holds `address`.
    pub fn holds(&self, address: u64) -> bool {
        self.overlapping(address..address.saturating_add(1))
            .is_some()
    }

    /// Adds a range, or returns a live one that it overlaps.
    #[inline]
    pub fn insert(&mut self, range: Range<u64>) -> Result<(), Range<u64>> {
        match self.overlapping(range.clone()) {
            Some(other) => Err(other),
            None => {
                self.ends.insert(range.start, range.end);
                Ok(())
            }
        }
    }

    /// Removes the range that starts at `start`.
    #[inline]
    pub fn remove(&mut self, start: u64) {
        self.ends.remove(&start);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn agrees_with_a_plain_list(actions in prop::collection::vec((any::<bool>(), 0..200_u64, 1..30_u64), 0..80)) {
            let (mut ledger, mut list) = (Ledger::default(), Vec::<Range<u64>>::new());
            for (adds, start, len) in actions {
                if adds {
                    let clear = list.iter().all(|live| live.end <= start || start + len <= live.start);
                    prop_assert_eq!(ledger.insert(start..start + len).is_ok(), clear);
                    list.extend(clear.then_some(start..start + len));
                } else if !list.is_empty() {
                    ledger.remove(list.swap_remove(start as usize % list.len()).start);
                }
                prop_assert_eq!(ledger.holds(start), list.iter().any(|live| live.contains(&start)));
            }
        }
    }
}
