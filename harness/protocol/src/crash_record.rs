//! What the first thread to receive a fatal signal leaves in the shared memory: raw addresses, and
//! the files that they lie in. The supervisor gives them names.

/// How many of a stack's innermost frames are kept.
pub const MOST_FRAMES: usize = 64;

/// Which 64-bit word of the record holds what.
pub mod word {
    /// The signal, or 0 while there has been none.
    pub const SIGNAL: usize = 0;
    /// The kernel's id of the thread.
    pub const THREAD_ID: usize = 1;
    pub const FRAME_COUNT: usize = 2;
    /// An address within the current instruction of each frame, from the innermost.
    pub const FRAMES: usize = 3;
}

/// How many words the record starts with.
pub const WORDS: usize = word::FRAMES + MOST_FRAMES;
/// The room after them for the executable lines of `/proc/self/maps`, which end at a zero byte.
pub const MAPS_BYTES: usize = 32 << 10;
/// The size of the record.
pub const BYTES: usize = WORDS * 8 + MAPS_BYTES;
