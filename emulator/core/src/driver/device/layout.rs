//! Where everything lies in shared memory, which is an array of words that starts as zeros.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::Token;
use crate::driver::kernel::GpuIndex;
use crate::profile::MOST_GPUS;

/// A word of shared memory, by its index.
#[derive(Debug, Clone, Copy)]
pub(super) struct Word(pub usize);

impl Word {
    pub const fn plus(self, words: usize) -> Self {
        Self(self.0 + words)
    }

    /// The word for `gpu`, in an array that begins here.
    pub fn of(self, gpu: GpuIndex) -> Self {
        self.plus(gpu.0)
    }
}

/// Lays fields end to end. Each is a word, or as many as its brackets say.
macro_rules! fields {
    ($at:expr;) => {};
    ($at:expr; $(#[$doc:meta])* $name:ident $([$words:expr])?, $($rest:tt)*) => {
        $(#[$doc])*
        pub const $name: Word = $at;
        fields!($name.plus(1 $(* $words)?); $($rest)*);
    };
}

/// The most words that a transaction may change between two commits.
pub(super) const JOURNAL_ENTRIES: usize = 64;
pub(super) const MOST_PROCESSES: usize = 512;
const MOST_RECORDS: usize = 1_000_000;
/// The low bits of an object's token are the index of its record.
const INDEX_BITS: u32 = 20;
const _: () = assert!(MOST_RECORDS <= 1 << INDEX_BITS);

/// The size of shared memory. With less, the device has room for fewer buffers.
pub const SHARED_WORDS: usize = device::RECORDS.0 + MOST_RECORDS * record::END.0;

pub(super) mod device {
    use super::{JOURNAL_ENTRIES, MOST_GPUS, MOST_PROCESSES, Word, process};

    fields! { Word(0);
        /// The token of the process that is in a transaction, or 0.
        LOCK,
        TOKENS_ISSUED,
        JOURNAL_LENGTH,
        /// Pairs of an index and the value that its word had.
        JOURNAL[2 * JOURNAL_ENTRIES],
        /// The first process to join, or 0 before that.
        FIRST_PID,
        BOOT_NANOS,
        OFFSETS_USED,
        SYSTEM_USED,
        TTM_USED,
        VRAM_USED[MOST_GPUS],
        /// With each buffer rounded up to whole blocks.
        VRAM_ROUNDED[MOST_GPUS],
        GTT_USED[MOST_GPUS],
        WIPING_BYTES[MOST_GPUS],
        WIPING_UNTIL[MOST_GPUS],
        /// Lists of records: those being wiped, those freed late, those that only dmabuf
        /// descriptors keep alive, and those that can be used again.
        WIPING[MOST_GPUS],
        LATE,
        ORPHANS,
        FREE,
        /// How many entries of each table have ever been used.
        PROCESSES_USED,
        RECORDS_USED,
        PROCESSES[MOST_PROCESSES * process::END.0],
        RECORDS,
    }
}

pub(super) mod process {
    use super::{MOST_GPUS, Word};

    fields! { Word(0);
        /// 0 for an entry that is not in use.
        TOKEN,
        /// 0 until it opens `/dev/kfd`.
        PID,
        SVM_BYTES,
        VRAM_BYTES[MOST_GPUS],
        PAGE_TABLE_BYTES[MOST_GPUS],
        END,
    }
}

pub(super) mod record {
    use super::{MOST_PROCESSES, Word};

    fields! { Word(0);
        /// 0 once the object is gone.
        TOKEN,
        KIND,
        /// An address, an offset or a token, as the kind requires.
        TARGET,
        GPU,
        FLAGS,
        OFFSET,
        BYTES,
        HAS_HAD_DMABUF,
        NEXT,
        PREVIOUS,
        /// When it is to leave its list.
        DUE_NANOS,
        /// A bit for each process.
        HOLDERS[MOST_PROCESSES / 64],
        END,
    }
}

/// A token that the device has never had, and that [`index_in`] turns back into `index`.
pub(super) fn new_token(words: &[AtomicU64], index: usize) -> Token {
    let serial = 1 + words[device::TOKENS_ISSUED.0].fetch_add(1, Relaxed);
    Token(serial << INDEX_BITS | index as u64)
}

pub(super) fn index_in(token: Token) -> usize {
    token.0 as usize & ((1 << INDEX_BITS) - 1)
}
