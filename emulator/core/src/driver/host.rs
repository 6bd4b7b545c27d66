//! What the driver needs from the process that it lives in.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::{Fd, Result};

/// Where bytes really are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location {
    /// At this address of the process, which may turn out not to be mapped.
    Process(u64),
    /// At this offset of storage: a sparse space, zero until written, that holds every buffer
    /// of every process.
    Storage(u64),
}

impl Location {
    /// The size of storage.
    pub const STORAGE_BYTES: u64 = 1 << 61;

    /// The location `bytes` further on.
    #[must_use]
    pub fn after(self, bytes: u64) -> Self {
        match self {
            Self::Process(address) => Self::Process(address.wrapping_add(bytes)),
            Self::Storage(offset) => Self::Storage(offset.wrapping_add(bytes)),
        }
    }
}

/// A number that a descriptor can carry, so that any process can ask whether one such descriptor
/// is still open anywhere: in any process, or in flight in a socket. It is below 2⁶¹.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token(pub u64);

/// The side of a copy that could not be reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyFault {
    /// The bytes could not be read.
    Source,
    /// The bytes could not be written.
    Destination,
}

/// What stands behind a descriptor that the driver hands out.
#[derive(Debug, Clone, Copy)]
pub enum NewFile<'a> {
    /// A file with this text.
    Text(&'a str),
    /// An empty file.
    Empty,
    /// Any directory.
    Directory,
}

/// The process and the machine around a [`Driver`](super::Driver).
///
/// No method may crash on a bad address: it fails with `EFAULT`.
pub trait Host: Send + Sync {
    /// Fills `bytes` from `from`.
    fn read(&self, from: Location, bytes: &mut [u8]) -> Result;
    /// Stores `bytes` at `to`.
    fn write(&self, to: Location, bytes: &[u8]) -> Result;
    /// Copies `length` bytes.
    fn copy(&self, to: Location, from: Location, length: u64)
    -> std::result::Result<(), CopyFault>;
    /// From now on the calling thread holds the driver's lock and only runs queues. So a page or a
    /// descriptor that it has found to be valid need not be checked again.
    fn begin_shift(&self, _now: Duration) {}
    /// Has the pages found so far checked again, except those that `is_followed`: they cannot go
    /// without our hearing of it.
    fn forget_pages(&self, _is_followed: &dyn Fn(u64) -> bool) {}
    /// Ends what [`begin_shift`](Self::begin_shift) began.
    fn end_shift(&self) {}
    /// Atomically reads the aligned word at an address of the process.
    fn load(&self, address: u64) -> Result<u64>;
    /// Atomically changes the aligned word at an address of the process.
    fn update(&self, address: u64, change: &dyn Fn(u64) -> u64) -> Result;
    /// Whether the process has every page of `addresses` mapped.
    fn is_mapped(&self, addresses: Range<u64>) -> bool;
    /// Whether the process may read the pages of `addresses`. Of a long range, a sample will do.
    fn is_readable(&self, addresses: Range<u64>) -> bool;
    /// A descriptor through which storage can be mapped.
    fn storage(&self) -> Result<Fd>;
    /// Gives back the memory behind part of storage.
    fn discard(&self, offsets: Range<u64>);

    /// Up to [`SHARED_WORDS`](super::SHARED_WORDS) words, at first zero, that all the processes of
    /// the device see.
    fn shared_memory(&self) -> &[AtomicU64];
    /// Makes a descriptor that carries `token`.
    fn open_token(&self, token: Token, close_on_exec: bool) -> Result<Fd>;
    /// The token that `fd` carries, if it is one of this device's.
    fn token_of(&self, fd: Fd) -> Option<Token>;
    /// Whether a descriptor that carries `token` is open anywhere.
    fn is_token_open(&self, token: Token) -> bool;
    /// Closes `fd`, but has its token stay open until this process exits or execs.
    fn keep_for_life(&self, fd: Fd) -> Result;
    /// Closes a descriptor that the program has not been given.
    fn close(&self, fd: Fd);
    /// Keeps the mappings at `addresses` from the children of `fork`.
    fn keep_from_children(&self, addresses: Range<u64>);

    /// Makes a real descriptor. `name` is for people who look in `/proc`.
    fn create(&self, name: &str, file: NewFile<'_>, close_on_exec: bool) -> Result<Fd>;
    /// Replaces the text of a descriptor made by [`create`](Self::create).
    fn rewrite(&self, fd: Fd, text: &str);
    /// A number that tells the file behind `fd` from any other, if `fd` is open.
    fn identity(&self, fd: Fd) -> Option<u64>;
    /// Says whether the driver wants to hear of what is done with `fd`.
    fn watch(&self, fd: Fd, watched: bool);

    /// The time since boot.
    fn now(&self) -> Duration;
    /// The time on `CLOCK_MONOTONIC`, which stops while the machine is suspended.
    fn monotonic_now(&self) -> Duration;
    /// The machine's RAM.
    fn ram_bytes(&self) -> u64;
    /// The machine's processors.
    fn cpu_count(&self) -> u32;
    /// The process's id.
    fn pid(&self) -> u32;
    /// Appends a line to the driver log.
    fn log(&self, line: &str);
    /// Sees to it that some thread is in [`run_engines`](super::Driver::run_engines).
    fn start_engines(&self) -> Result;
    /// Ends the process, because it gave the GPU work that cannot be emulated.
    fn give_up(&self, exit_code: i32, message: &str) -> !;
}
