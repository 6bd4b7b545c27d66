//! How the C library of a worker is configured.

use std::env;
use std::ffi::{OsStr, OsString};

/// The variable that holds the settings. Of two that disagree, the later counts.
pub const VARIABLE: &str = "GLIBC_TUNABLES";

/// Fills freed memory with 0xa5 and new memory with 0x5a, neither of which makes a valid pointer.
/// Blocks that pass through a thread's cache are not filled, so there is none.
const HEAP_POISON: &str = "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0";

/// A cache that overflows keeps other stacks each time, which merge into more or fewer mappings.
const KEEP_STACKS: &str = "glibc.pthread.stack_cache_size=0x10000000000";

/// The variable's value. The user's own settings can take the poison away.
pub fn value(poisons_heap: bool) -> OsString {
    let inherited = env::var_os(VARIABLE).filter(|it| !it.is_empty());
    let settings = [
        poisons_heap.then_some(OsStr::new(HEAP_POISON)),
        inherited.as_deref(),
        Some(OsStr::new(KEEP_STACKS)),
    ];
    Vec::from_iter(settings.into_iter().flatten()).join(OsStr::new(":"))
}
