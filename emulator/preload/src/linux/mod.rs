//! The driver's [`Host`]: this process, on Linux.

pub mod checked;
pub mod device_file;
mod engine_thread;
mod output;
mod private;
mod storage;
pub mod sys;
pub mod token;
mod user;

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use hsa_stress_emulator::driver::{CopyFault, Fd, Host, Location, NewFile, Result, Token};
use hsa_stress_emulator::{CANNOT_EMULATE_EXIT_CODE as CANNOT_EMULATE, Errno};
pub use output::Output;
pub use sys::{errno, set_errno};

use crate::watched;

/// Ends the process at once, from any thread, with a message.
pub fn exit(code: i32, message: &dyn Display) -> ! {
    complain(message);
    // ThreadSanitizer intercepts `_exit`, and on some threads puts its own code in place of this one.
    // SAFETY: the system call takes no pointer, and runs none of the program's code.
    unsafe { libc::syscall(libc::SYS_exit_group, code) };
    unreachable!("exit_group returned")
}

fn complain(message: &dyn Display) {
    sys::write(
        libc::STDERR_FILENO,
        format!("hsa-stress: {message}\n").as_bytes(),
        None,
    );
}

fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is ours to write.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn watchable(fd: Fd) -> Result<Fd> {
    if !watched::can_hold(fd) {
        sys::close(fd);
        return Err(Errno::EMFILE);
    }
    Ok(fd)
}

pub struct Linux {
    pid: AtomicU32,
    shared_memory: &'static [AtomicU64],
    log: Option<Output>,
    engines_started: AtomicBool,
}

impl Linux {
    pub fn new(log: Option<&Path>) -> Result<Self> {
        let host = Self {
            pid: AtomicU32::new(0),
            shared_memory: storage::map_shared_memory()?,
            log: log.and_then(Output::open),
            engines_started: AtomicBool::new(false),
        };
        host.start_process();
        Ok(host)
    }

    /// A child of `fork` has none of its parent's threads, and lacks some of its pages.
    pub fn start_process(&self) {
        self.pid.store(std::process::id(), Relaxed);
        self.engines_started.store(false, Relaxed);
        checked::forget(0..u64::MAX);
    }
}

// The driver names a `Location::Process` only where the program gave it that address: as an
// argument, or as memory for the GPU. Like the kernel, we take the program's word for it.
impl Host for Linux {
    fn read(&self, from: Location, bytes: &mut [u8]) -> Result {
        if let Location::Process(address) = from
            && user::load_words(address, bytes).is_ok()
        {
            return Ok(());
        }
        let to = Location::Process(bytes.as_mut_ptr() as u64);
        self.copy(to, from, bytes.len() as u64)
            .map_err(|_| Errno::EFAULT)
    }

    fn write(&self, to: Location, bytes: &[u8]) -> Result {
        if let Location::Process(address) = to
            // SAFETY: it is memory that the program offered.
            && unsafe { user::store_words(address, bytes) }.is_ok()
        {
            return Ok(());
        }
        let from = Location::Process(bytes.as_ptr() as u64);
        self.copy(to, from, bytes.len() as u64)
            .map_err(|_| Errno::EFAULT)
    }

    fn copy(
        &self,
        to: Location,
        from: Location,
        length: u64,
    ) -> std::result::Result<(), CopyFault> {
        use Location::{Process, Storage};
        match (to, from) {
            _ if length == 0 => Ok(()),
            // SAFETY: `to` is a slice lent to `read`, or memory that the program offered.
            (Process(to), Process(from)) => unsafe { user::copy(self.pid(), to, from, length) },
            (Process(to), Storage(from)) => {
                // SAFETY: `to` is a slice lent to `read`, or memory that the program offered.
                unsafe { storage::read(from, to, length) }.map_err(|_| CopyFault::Destination)
            }
            (Storage(to), Process(from)) => {
                storage::write(to, from, length).map_err(|_| CopyFault::Source)
            }
            (Storage(to), Storage(from)) => {
                storage::copy(to, from, length).map_err(|_| CopyFault::Destination)
            }
        }
    }

    fn begin_shift(&self, now: Duration) {
        checked::begin_shift(now);
    }

    fn forget_pages(&self, is_followed: &dyn Fn(u64) -> bool) {
        checked::forget_pages(is_followed);
    }

    fn end_shift(&self) {
        checked::end_shift();
    }

    fn load(&self, address: u64) -> Result<u64> {
        user::load(address)
    }

    fn update(&self, address: u64, change: &dyn Fn(u64) -> u64) -> Result {
        // SAFETY: the program mapped this word for the GPU, and told the GPU to change it.
        unsafe { user::update(address, change) }
    }

    fn is_mapped(&self, addresses: Range<u64>) -> bool {
        user::is_mapped(addresses)
    }

    fn is_readable(&self, addresses: Range<u64>) -> bool {
        user::is_readable(self.pid(), addresses)
    }

    fn discard(&self, offsets: Range<u64>) {
        // These offsets are never used again, so a failure costs only memory.
        _ = storage::discard(offsets.start, offsets.end - offsets.start);
    }

    fn storage(&self) -> Result<Fd> {
        Ok(device_file::fd())
    }

    fn shared_memory(&self) -> &[AtomicU64] {
        self.shared_memory
    }

    fn open_token(&self, token: Token, close_on_exec: bool) -> Result<Fd> {
        token::open(token, close_on_exec).and_then(watchable)
    }

    fn token_of(&self, fd: Fd) -> Option<Token> {
        token::of(fd)
    }

    fn is_token_open(&self, token: Token) -> bool {
        token::is_open(token)
    }

    fn keep_for_life(&self, fd: Fd) -> Result {
        token::keep_for_life(fd)
    }

    fn close(&self, fd: Fd) {
        sys::close(fd);
    }

    fn keep_from_children(&self, addresses: Range<u64>) {
        // It fails only at the limit on mappings, where a child's stray page is the lesser harm.
        _ = sys::advise(addresses, libc::MADV_DONTFORK);
    }

    fn create(&self, name: &str, file: NewFile<'_>, close_on_exec: bool) -> Result<Fd> {
        let fd = match file {
            NewFile::Empty => sys::memory_file(name, close_on_exec)?,
            NewFile::Text(text) => sys::memory_file(name, close_on_exec)
                .inspect(|&fd| sys::write(fd, text.as_bytes(), Some(0)))?,
            // Any process may open this one, and calls that we miss can do no harm in it.
            NewFile::Directory => {
                let flags = libc::O_DIRECTORY | if close_on_exec { libc::O_CLOEXEC } else { 0 };
                sys::open(c"/proc/self/task", flags)?
            }
        };
        watchable(fd)
    }

    fn rewrite(&self, fd: Fd, text: &str) {
        sys::write(fd, text.as_bytes(), Some(0));
        _ = sys::truncate(fd, text.len() as u64);
    }

    fn identity(&self, fd: Fd) -> Option<u64> {
        sys::identity(fd)
    }

    fn watch(&self, fd: Fd, watched: bool) {
        watched::set(fd, watched);
    }

    fn now(&self) -> Duration {
        read_clock(libc::CLOCK_BOOTTIME)
    }

    fn monotonic_now(&self) -> Duration {
        read_clock(libc::CLOCK_MONOTONIC)
    }

    fn ram_bytes(&self) -> u64 {
        // SAFETY: it takes no pointer.
        unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as u64 * 4096 }
    }

    fn cpu_count(&self) -> u32 {
        // SAFETY: it takes no pointer.
        unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u32
    }

    fn pid(&self) -> u32 {
        self.pid.load(Relaxed)
    }

    fn log(&self, line: &str) {
        if let Some(log) = &self.log {
            log.append(line);
        }
    }

    /// The thread could pass for a leak, so it starts before any baseline is taken.
    fn start_engines(&self) -> Result {
        if !self.engines_started.load(Relaxed) {
            engine_thread::spawn()?;
            self.engines_started.store(true, Relaxed);
        }
        Ok(())
    }

    fn give_up(&self, exit_code: i32, message: &str) -> ! {
        exit(exit_code, &message)
    }
}
