//! Raw system calls.
//!
//! libc's wrappers are cancellation points, and a thread must not be cancelled while it holds the
//! driver's lock.

use std::ffi::{CStr, CString, c_int, c_long};
use std::mem::MaybeUninit;
use std::ops::Range;

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Fd, Result};

pub fn errno() -> Errno {
    Errno::from_code(std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
}

pub fn set_errno(errno: Errno) {
    // SAFETY: glibc gives the address of the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = errno.code() };
}

/// Makes system call `number`, again if a signal interrupts it.
///
/// # Safety
/// Whatever that call does with these arguments must be sound.
pub unsafe fn call<const N: usize>(number: c_long, arguments: [u64; N]) -> Result<u64> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).map_or(0, |a| *a));
    loop {
        // SAFETY: the caller's duty.
        match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
            -1 if errno() == Errno::EINTR => {}
            -1 => return Err(errno()),
            value => return Ok(value as u64),
        }
    }
}

pub fn open(path: &CStr, flags: c_int) -> Result<Fd> {
    let arguments = [
        libc::AT_FDCWD as u64,
        path.as_ptr() as u64,
        flags as u64,
        0o666,
    ];
    // SAFETY: the kernel only reads `path`, which is terminated.
    unsafe { call(libc::SYS_openat, arguments) }.map(|fd| fd as Fd)
}

/// Closes a descriptor that we made and have given to nobody.
pub fn close(fd: Fd) {
    // SAFETY: it takes no pointer.
    _ = unsafe { call(libc::SYS_close, [fd as u64]) };
}

/// Makes an empty file in memory, which vanishes with its last reference.
pub fn memory_file(name: &str, close_on_exec: bool) -> Result<Fd> {
    let name = CString::new(name).map_err(|_| Errno::EINVAL)?;
    let flags = if close_on_exec { libc::MFD_CLOEXEC } else { 0 };
    // SAFETY: the kernel only reads `name`, which is terminated.
    unsafe { call(libc::SYS_memfd_create, [name.as_ptr() as u64, flags.into()]) }.map(|fd| fd as Fd)
}

/// Makes an `fcntl` call whose argument is an integer.
pub fn control(fd: Fd, command: c_int, argument: c_int) -> Result<c_int> {
    // SAFETY: half a word is no address of the program's.
    unsafe {
        call(
            libc::SYS_fcntl,
            [fd, command, argument].map(|word| word as u64),
        )
    }
    .map(|result| result as c_int)
}

pub fn seek(fd: Fd, offset: u64, whence: c_int) -> Result<u64> {
    // SAFETY: it takes no pointer.
    unsafe { call(libc::SYS_lseek, [fd as u64, offset, whence as u64]) }
}

/// Makes a mapping wherever there is room.
pub fn map(bytes: u64, protection: c_int, flags: c_int, fd: Fd, offset: u64) -> Result<u64> {
    let flags = flags & !libc::MAP_FIXED;
    let arguments = [0, bytes, protection as u64, flags as u64, fd as u64, offset];
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { call(libc::SYS_mmap, arguments) }
}

/// Says what `fork` or a core dump is to do with mappings that we made.
pub fn advise(addresses: Range<u64>, advice: c_int) -> Result {
    debug_assert!(
        [
            libc::MADV_DONTFORK,
            libc::MADV_WIPEONFORK,
            libc::MADV_DONTDUMP
        ]
        .contains(&advice)
    );
    let arguments = [
        addresses.start,
        addresses.end - addresses.start,
        advice as u64,
    ];
    // SAFETY: such advice changes nothing that this process can see.
    unsafe { call(libc::SYS_madvise, arguments) }.map(drop)
}

pub fn truncate(fd: Fd, length: u64) -> Result {
    // SAFETY: it takes no pointer.
    unsafe { call(libc::SYS_ftruncate, [fd as u64, length]) }.map(drop)
}

/// Writes `bytes` in one call: at `offset`, or else at the descriptor's own position.
pub fn write(fd: Fd, bytes: &[u8], offset: Option<u64>) {
    let number = if offset.is_some() {
        libc::SYS_pwrite64
    } else {
        libc::SYS_write
    };
    let arguments = [
        fd as u64,
        bytes.as_ptr() as u64,
        bytes.len() as u64,
        offset.unwrap_or(0),
    ];
    // SAFETY: the kernel reads only within `bytes`.
    _ = unsafe { call(number, arguments) };
}

/// Describes `path`, taken from `directory`. An empty path stands for `directory` itself.
pub fn status(directory: Fd, path: &CStr) -> Result<libc::stat> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    let arguments = [
        directory as u64,
        path.as_ptr() as u64,
        status.as_mut_ptr() as u64,
        libc::AT_EMPTY_PATH as u64,
    ];
    // SAFETY: `path` is terminated, `libc::stat` is the kernel's structure on x86-64, and success
    // fills all of it.
    unsafe { call(libc::SYS_newfstatat, arguments).map(|_| status.assume_init()) }
}

/// Tells the file behind `fd` from any other.
pub fn identity(fd: Fd) -> Option<u64> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: as in `status`, which is slower by the copy of a path.
    let status = unsafe {
        call(libc::SYS_fstat, [fd as u64, status.as_mut_ptr() as u64]).ok()?;
        status.assume_init()
    };
    Some(status.st_ino ^ status.st_dev.rotate_right(20))
}
