//! Saves the engines from repeating, for each packet, the system calls that check a page or a
//! descriptor. All of this is used under the driver's lock.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Enough for the signals, doorbells, rings and pointers of a few queues.
const SLOTS: usize = 61;
const WRITABLE: u64 = 1;
/// The page is remembered from one shift to the next.
const FOLLOWED: u64 = 2;

/// The pages that have been reached: each one's address, with those bits.
static PAGES: [AtomicU64; SLOTS] = [const { AtomicU64::new(0) }; SLOTS];

thread_local! {
    /// While this thread runs the queues: the descriptor that it has checked, or -1.
    static SHIFT: Cell<Option<i32>> = const { Cell::new(None) };
}

/// See `Host::begin_shift`.
pub fn begin_shift() {
    SHIFT.set(Some(-1));
}

/// See `Host::end_shift`.
pub fn end_shift(is_followed: &dyn Fn(u64) -> bool) {
    SHIFT.set(None);
    for slot in &PAGES {
        let page = slot.load(Relaxed);
        if page != 0 && page & FOLLOWED == 0 {
            slot.store(
                if is_followed(page) {
                    page | FOLLOWED
                } else {
                    0
                },
                Relaxed,
            );
        }
    }
}

pub fn is_in_shift() -> bool {
    SHIFT.get().is_some()
}

/// Whether `check` holds for a descriptor. In a shift it is asked once.
pub fn descriptor(fd: i32, check: impl FnOnce() -> bool) -> bool {
    let holds = SHIFT.get() == Some(fd) || check();
    SHIFT.set(SHIFT.get().map(|_| if holds { fd } else { -1 }));
    holds
}

/// Whether `check` holds for the page of `address`. What a shift learns is remembered.
pub fn page(address: u64, write: bool, check: impl FnOnce() -> bool) -> bool {
    let (start, slot) = (address & !4095, &PAGES[(address / 4096) as usize % SLOTS]);
    let (wanted, known) = (start | u64::from(write), slot.load(Relaxed) & !FOLLOWED);
    let is_known = start != 0 && (known == wanted || known == start | WRITABLE);
    let holds = is_known || check();
    if holds && !is_known && is_in_shift() {
        slot.store(wanted, Relaxed);
    }
    holds
}

/// Precedes any change to what is mapped at `addresses`.
pub fn forget(addresses: Range<u64>) {
    let stale = PAGES
        .iter()
        .filter(|it| addresses.contains(&it.load(Relaxed)));
    stale.for_each(|slot| slot.store(0, Relaxed));
}
