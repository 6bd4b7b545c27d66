//! Saves the engines' thread from repeating, for each packet, the system calls that check a page or
//! a descriptor. See `Host::remember_checks`.

use std::cell::Cell;

/// Enough for the signals, doorbells and pointers of a few queues.
const SLOTS: usize = 13;

/// Something that a system call has found to be valid.
#[derive(Clone, Copy, PartialEq)]
pub enum Checked {
    Readable { page: u64 },
    Writable { page: u64 },
    Descriptor { fd: i32, identity: Option<u64> },
}

thread_local! {
    static KNOWN: Cell<Option<[Option<Checked>; SLOTS]>> = const { Cell::new(None) };
}

/// Starts or stops remembering on this thread, from nothing.
pub fn remember(on: bool) {
    KNOWN.set(on.then_some([None; SLOTS]));
}

/// Whether `check` holds, which is not asked again while its answer is remembered.
pub fn holds(what: Checked, check: impl FnOnce() -> bool) -> bool {
    let Some(mut known) = KNOWN.get() else {
        return check();
    };
    if known.contains(&Some(what)) {
        return true;
    }
    let holds = check();
    known.rotate_right(1);
    known[0] = holds.then_some(what);
    KNOWN.set(Some(known));
    holds
}
