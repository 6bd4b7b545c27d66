//! A GPU's view of memory.

use std::ops::Range;

use super::tables::{Contiguity, Tables};
use crate::Errno;
use crate::driver::ranges::Ranges;
use crate::driver::{Location, PAGE, Result};

/// Nothing is mapped below this, so that null pointers fault.
pub(in crate::driver) const LOWEST_VA: u64 = 1 << 16;
const VA_LIMIT: u64 = 1 << 48;

/// Where some consecutive pages lead, and what may be done with them.
#[derive(Debug, Clone, Copy)]
pub(in crate::driver) struct Pte {
    pub location: Location,
    pub readable: bool,
    pub writable: bool,
}

#[derive(Default)]
pub(in crate::driver) struct PageTable {
    mappings: Ranges<Pte>,
    tables: Tables,
}

impl PageTable {
    pub fn map(&mut self, va: u64, bytes: u64, pte: Pte, contiguity: Contiguity) -> Result {
        let range = va..va.saturating_add(bytes);
        let aligned = (va | bytes).is_multiple_of(PAGE);
        if !aligned || bytes == 0 || range.end > VA_LIMIT || self.overlaps(range.clone()) {
            return Err(Errno::EINVAL);
        }
        self.tables.map(range.clone(), contiguity);
        self.mappings.insert(range, pte);
        Ok(())
    }

    /// Removes the mapping that begins at `va`.
    pub fn unmap(&mut self, va: u64) {
        if let Some(range) = self.mappings.remove(va) {
            self.tables.unmap(range);
        }
    }

    /// Makes the tables for a range of shared virtual memory. They outlast it: Linux unmaps such a
    /// range from a notifier, where it may not free them.
    pub fn make_svm_tables(&mut self, range: Range<u64>) {
        self.tables.map(range, Contiguity::Page);
    }

    /// The memory that it takes itself.
    pub fn bytes(&self) -> u64 {
        self.tables.bytes()
    }

    /// The mapping that holds `va`.
    pub fn get(&self, va: u64) -> Option<(Range<u64>, Pte)> {
        self.mappings.get(va).map(|(range, pte)| (range, *pte))
    }

    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.mappings.overlaps(range)
    }
}
