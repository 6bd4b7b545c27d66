//! Hands out the lowest unused number, as the kernel does for handles and ids.
//!
//! A stale handle therefore soon names something else, just as on hardware.

use std::collections::BTreeSet;

pub(super) struct Numbers {
    /// This number and all above it are unused.
    next: u32,
    /// The unused numbers below it.
    gaps: BTreeSet<u32>,
}

impl Numbers {
    pub fn starting_at(first: u32) -> Self {
        Self {
            next: first,
            gaps: BTreeSet::new(),
        }
    }

    pub fn take(&mut self) -> u32 {
        self.gaps.pop_first().unwrap_or_else(|| {
            self.next += 1;
            self.next - 1
        })
    }

    pub fn give_back(&mut self, number: u32) {
        self.gaps.insert(number);
        while self.gaps.last().is_some_and(|last| last + 1 == self.next) {
            self.gaps.pop_last();
            self.next -= 1;
        }
    }
}
