//! Saves repeating, for each packet or ioctl, the system calls that check a page or a
//! descriptor. All of this is used under the driver's lock.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// Enough for the signals, doorbells, rings and pointers of a few queues.
const SLOTS: usize = 16;
const WRITABLE: u64 = 1;
/// The page is remembered from one shift to the next.
const FOLLOWED: u64 = 2;
/// Shifts that begin within this time of each other share the check of a descriptor.
const DESCRIPTOR_LEASE: Duration = Duration::from_micros(200);

/// The pages that have been reached: each one's address, with those bits.
static PAGES: [AtomicU64; SLOTS] = [const { AtomicU64::new(0) }; SLOTS];
/// How many have been added. Each replaces the oldest.
static ADDED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread is running the queues.
    static IN_SHIFT: Cell<bool> = const { Cell::new(false) };
    /// The descriptor that it has checked there, and when that check lapses.
    static DESCRIPTOR: Cell<Option<i32>> = const { Cell::new(None) };
    static LEASE_ENDS: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The page of a live frame of its stack, or 0.
    static STACK_PAGE: Cell<u64> = const { Cell::new(0) };
}

/// Runs `work`, which need not check the page of this frame. An ioctl's argument usually lies there,
/// in the frame of its caller.
#[inline(always)]
pub fn with_stack_page<T>(work: impl FnOnce() -> T) -> T {
    let marker = 0u8;
    let outer = STACK_PAGE.replace(&raw const marker as u64 & !4095);
    let result = work();
    STACK_PAGE.set(outer);
    result
}

/// See `Host::begin_shift`.
pub fn begin_shift(now: Duration) {
    IN_SHIFT.set(true);
    if now >= LEASE_ENDS.get() {
        DESCRIPTOR.set(None);
        LEASE_ENDS.set(now + DESCRIPTOR_LEASE);
    }
}

/// See `Host::end_shift`.
pub fn end_shift() {
    IN_SHIFT.set(false);
}

/// See `Host::forget_pages`.
pub fn forget_pages(is_followed: &dyn Fn(u64) -> bool) {
    for slot in &PAGES {
        let page = slot.load(Relaxed);
        if page != 0 && page & FOLLOWED == 0 {
            let kept = is_followed(page).then_some(page | FOLLOWED);
            slot.store(kept.unwrap_or(0), Relaxed);
        }
    }
}

fn is_in_shift() -> bool {
    IN_SHIFT.get()
}

/// Whether `check` holds for a descriptor. In a shift it is asked at most once.
pub fn descriptor(fd: i32, check: impl FnOnce() -> bool) -> bool {
    let holds = (is_in_shift() && DESCRIPTOR.get() == Some(fd)) || check();
    DESCRIPTOR.set(holds.then_some(fd));
    holds
}

/// Whether `check` holds for the page of `address`. What a shift learns is remembered.
pub fn page(address: u64, write: bool, check: impl FnOnce() -> bool) -> bool {
    let start = address & !4095;
    let wanted = start | u64::from(write);
    let covers = |known: u64| known == wanted || known == start | WRITABLE;
    let is_known = start != 0
        && (start == STACK_PAGE.get()
            || PAGES.iter().any(|it| covers(it.load(Relaxed) & !FOLLOWED)));
    let holds = is_known || check();
    if holds && !is_known && is_in_shift() {
        PAGES[ADDED.fetch_add(1, Relaxed) % SLOTS].store(wanted, Relaxed);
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
