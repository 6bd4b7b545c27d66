//! The worker's dealings with the sanitizer of a runtime that was built with one.

#![allow(unsafe_code, reason = "calls C functions that are looked up by name")]

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use hsa_stress_protocol::sanitizer::{HEADER_WORDS, headline, word};
use libloading::os::unix::Library;

use crate::board::Board;

type Listener = unsafe extern "C" fn(*const c_char);
type Annotation = extern "C" fn(&'static u8);

struct Attached {
    board: Board,
    /// The [log](hsa_stress_protocol::sanitizer): its first word, and the rest.
    used_words: &'static AtomicU64,
    entries: &'static [AtomicU64],
    allocated_bytes: extern "C" fn() -> usize,
    /// ThreadSanitizer's `acquire` and `release`.
    ordering: Option<(Annotation, Annotation)>,
}

static ATTACHED: OnceLock<Attached> = OnceLock::new();
static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

/// Has whatever the sanitizer prints go into `log` too, with the call in flight.
pub fn attach(board: Board, log: &'static [AtomicU64]) -> Result<(), libloading::Error> {
    let process = Library::this();
    // SAFETY: these are the signatures in the sanitizers' headers and in `sanitizer-tap`. Preloaded
    // code is never unloaded.
    unsafe {
        let annotation = |name: &str| process.get::<Annotation>(name).ok().map(|it| *it);
        let attached = Attached {
            board,
            used_words: &log[0],
            entries: &log[1..],
            allocated_bytes: *process.get("__sanitizer_get_current_allocated_bytes")?,
            ordering: annotation("__tsan_acquire").zip(annotation("__tsan_release")),
        };
        ATTACHED.get_or_init(|| attached);
        process.get::<extern "C" fn(Listener)>("hsa_stress_sanitizer_listen")?(on_print);
    }
    Ok(())
}

/// Runs inside the sanitizer, with its locks held, so it must not allocate.
///
/// # Safety
/// `text` must be a C string, as it is when the sanitizer calls this.
unsafe extern "C" fn on_print(text: *const c_char) {
    // SAFETY: the caller's duty.
    let text = unsafe { CStr::from_ptr(text) }.to_bytes();
    let Some(attached) = ATTACHED.get().filter(|_| !text.is_empty()) else {
        return;
    };
    if headline(text).is_some() {
        HAS_REPORTED.store(true, Relaxed);
    }
    let words = HEADER_WORDS + text.len().div_ceil(8);
    let start = attached.used_words.fetch_add(words as u64, Relaxed) as usize;
    let Some(entry) = attached.entries.get(start..start + words) else {
        return;
    };
    let slot = attached.board.call_to_blame();
    let text_words = text.chunks(8).map(|chunk| {
        let padded = std::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0));
        u64::from_ne_bytes(padded)
    });
    for (place, value) in (entry[word::SLOT..].iter()).zip(slot.into_iter().chain(text_words)) {
        place.store(value, Relaxed);
    }
    entry[word::TEXT_BYTES].store(text.len() as u64, Release);
}

/// Whether there is a sanitizer. One maps memory of its own whenever the runtime touches more.
pub fn is_attached() -> bool {
    ATTACHED.get().is_some()
}

/// Whether it has begun a report. To name the functions in one, it may keep files open.
pub fn has_reported() -> bool {
    HAS_REPORTED.load(Relaxed)
}

/// How much is in use of the sanitizer's heap, which replaces the C library's.
pub fn heap_bytes() -> Option<u64> {
    Some((ATTACHED.get()?.allocated_bytes)() as u64)
}

/// Tells ThreadSanitizer, which cannot see Rust's locks, of a turn that a call holds while this lives.
pub struct Turn {
    is_exclusive: bool,
}

/// What the exclusive turns so far have done, and what the shared ones have.
static TURNS: [u8; 2] = [0; 2];

impl Turn {
    pub fn take(is_exclusive: bool) -> Self {
        if let Some((acquire, _)) = ATTACHED.get().and_then(|it| it.ordering) {
            acquire(&TURNS[0]);
            if is_exclusive {
                acquire(&TURNS[1]);
            }
        }
        Self { is_exclusive }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some((_, release)) = ATTACHED.get().and_then(|it| it.ordering) {
            release(&TURNS[usize::from(!self.is_exclusive)]);
        }
    }
}
