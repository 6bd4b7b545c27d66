//! The memory that a GPU's page table itself takes.
//!
//! It is a tree of four levels, in which each table is one page of 512 entries. An update, whether
//! it maps or unmaps, makes the tables that it passes through. Where it covers all the addresses of
//! a table, one entry of the level above will do, and the table is freed. Nothing else frees one,
//! even when it is empty, until the address space ends.

use std::ops::Range;

use crate::driver::PAGE;
use crate::driver::ranges::Ranges;

/// How many addresses one table spans, at each level below the root.
const SPANS: [u64; 3] = [2 << 20, 1 << 30, 512 << 30];

/// How far the pages behind a mapping are consecutive, which limits what one entry can map.
#[derive(Debug, Clone, Copy)]
pub(in crate::driver) enum Contiguity {
    /// The program's own pages, which we take to be scattered.
    Page,
    /// RAM that the driver allocates, which comes in huge pages.
    HugePage,
    /// VRAM, which we take to be one extent.
    Whole,
}

impl Contiguity {
    fn bytes(self) -> u64 {
        match self {
            Self::Page => PAGE,
            Self::HugePage => SPANS[0],
            Self::Whole => u64::MAX,
        }
    }
}

/// The tables of one level, numbered by address. They are kept as runs, so that an update costs
/// the same whatever its size.
#[derive(Default)]
struct Level {
    runs: Ranges<()>,
    count: u64,
}

impl Level {
    fn make(&mut self, tables: Range<u64>) {
        let holds_all = |(run, _): (Range<u64>, _)| run.end >= tables.end;
        if !tables.is_empty() && !self.runs.get(tables.start).is_some_and(holds_all) {
            self.free(tables.clone());
            self.count += tables.end - tables.start;
            self.runs.insert_merged(tables, ());
        }
    }

    fn free(&mut self, tables: Range<u64>) {
        for (run, ()) in self.runs.take(tables) {
            self.count -= run.end - run.start;
        }
    }
}

/// The tables of one address space. The root always exists.
#[derive(Default)]
pub(super) struct Tables([Level; SPANS.len()]);

impl Tables {
    pub fn map(&mut self, addresses: Range<u64>, contiguity: Contiguity) {
        for (level, span) in self.0.iter_mut().zip(SPANS) {
            let touched = addresses.start / span..addresses.end.div_ceil(span);
            let covered = addresses.start.div_ceil(span)..addresses.end / span;
            if covered.is_empty() || contiguity.bytes() < span {
                level.make(touched);
            } else {
                level.make(touched.start..covered.start);
                level.make(covered.end..touched.end);
                level.free(covered);
            }
        }
    }

    /// An entry of any level can say that nothing is there.
    pub fn unmap(&mut self, addresses: Range<u64>) {
        self.map(addresses, Contiguity::Whole);
    }

    pub fn bytes(&self) -> u64 {
        (1 + self.0.iter().map(|level| level.count).sum::<u64>()) * PAGE
    }
}
