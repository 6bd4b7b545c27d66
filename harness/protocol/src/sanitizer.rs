//! The sanitizers that a runtime may be built with, and the log of what one prints in a worker.
//!
//! The log is the end of the shared memory. Its first word counts the words that entries have asked
//! for, which is more than it holds if some were lost. Each entry is a [header](word) and a piece of
//! text, padded to a whole word.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The size of the log.
pub const LOG_BYTES: usize = 4 << 20;

/// Which 64-bit word of an entry's header holds what.
pub mod word {
    /// The length of the text. It is written last, so 0 ends the log.
    pub const TEXT_BYTES: usize = 0;
    /// A copy of the slot of the thread whose call was in flight, with the trial's circumstances.
    pub const SLOT: usize = 1;
}

/// How many words an entry's header has.
pub const HEADER_WORDS: usize = word::SLOT + crate::SLOT_WORDS;

/// The checker that may be built in beside a [`Sanitizer`].
pub const UNDEFINED_BEHAVIOR: &str = "UndefinedBehaviorSanitizer";
/// What its reports have between the place in the source and the fault.
pub const RUNTIME_ERROR: &str = ": runtime error: ";

/// The checker and what it found, if a report starts with `text`. This does not allocate.
pub fn headline(text: &[u8]) -> Option<(&str, &str)> {
    text.utf8_chunks().find_map(|chunk| {
        let text = chunk.valid();
        if let Some((_, rest)) = text.split_once(RUNTIME_ERROR) {
            return Some((UNDEFINED_BEHAVIOR, rest.lines().next()?));
        }
        let (_, rest) = (text.split_once("ERROR: ")).or_else(|| text.split_once("WARNING: "))?;
        let (tool, what) = rest.lines().next()?.split_once(": ")?;
        tool.ends_with("Sanitizer").then_some((tool, what))
    })
}

/// A compiler's checker, built into the runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sanitizer {
    Address,
    Thread,
}

impl Sanitizer {
    pub const ALL: [Self; 2] = [Self::Address, Self::Thread];

    /// What its libraries and symbols are named after.
    pub fn abbreviation(self) -> &'static str {
        match self {
            Self::Address => "asan",
            Self::Thread => "tsan",
        }
    }

    /// The variable that holds its options. Of two that disagree, the later counts.
    pub fn options_variable(self) -> &'static str {
        match self {
            Self::Address => "ASAN_OPTIONS",
            Self::Thread => "TSAN_OPTIONS",
        }
    }
}

impl fmt::Display for Sanitizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Address => "AddressSanitizer",
            Self::Thread => "ThreadSanitizer",
        })
    }
}
