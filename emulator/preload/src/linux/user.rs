//! The program's memory, reached so that a bad address is an error and never a crash.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{CopyFault, Result};

use super::checked;
use super::{CANNOT_EMULATE, exit, sys};

/// An address and a length, laid out as an `iovec`.
type Span = [u64; 2];

/// Copies `from` into `to` within process `pid`, which is this one, and says how far it got.
///
/// # Safety
/// Whatever is mapped at `to` may be overwritten.
unsafe fn gather(pid: u32, to: Span, from: &[Span]) -> u64 {
    let arguments = [
        pid.into(),
        to.as_ptr() as u64,
        1,
        from.as_ptr() as u64,
        from.len() as u64,
        0,
    ];
    // SAFETY: the kernel only reads the spans themselves, and the caller gave up the destination.
    match unsafe { sys::call(libc::SYS_process_vm_readv, arguments) } {
        Err(errno @ (Errno::EPERM | Errno::ENOSYS)) => exit(
            CANNOT_EMULATE,
            &format_args!("the emulator needs process_vm_readv, which is forbidden here ({errno})"),
        ),
        result => result.unwrap_or(0),
    }
}

/// Reads a byte from some evenly spaced pages of `addresses`, the first and last among them.
///
/// Linux would touch every page, but then memory that is never used would take time and page
/// tables. Reading an untouched page commits no memory.
pub fn is_readable(pid: u32, addresses: Range<u64>) -> bool {
    const MOST_SAMPLES: u64 = 64;
    let pages = (addresses.end - addresses.start).div_ceil(4096);
    let count = pages.min(MOST_SAMPLES);
    let page = |sample: u64| sample * (pages - 1) / (count - 1).max(1);
    let samples: Vec<Span> = (0..count)
        .map(|sample| [addresses.start + 4096 * page(sample), 1])
        .collect();
    let mut bytes = [0u8; MOST_SAMPLES as usize];
    // SAFETY: `bytes` is ours, and has room for every sample.
    unsafe { gather(pid, [bytes.as_mut_ptr() as u64, count], &samples) == count }
}

/// Copies between two addresses of process `pid`, which is this one.
///
/// # Safety
/// Whatever is mapped at `to` may be overwritten.
pub unsafe fn copy(
    pid: u32,
    to: u64,
    from: u64,
    length: u64,
) -> std::result::Result<(), CopyFault> {
    // SAFETY: the caller gave up the destination, and `byte` below is ours.
    let attempt =
        |to: u64, from: u64, length: u64| unsafe { gather(pid, [to, length], &[[from, length]]) };
    let done = attempt(to, from, length);
    if done == length {
        return Ok(());
    }
    let mut byte = 0u8;
    let readable = attempt(&raw mut byte as u64, from.wrapping_add(done), 1) == 1;
    Err(if readable {
        CopyFault::Destination
    } else {
        CopyFault::Source
    })
}

/// Has the kernel touch the word at `address` with a futex operation that changes nothing.
///
/// # Safety
/// The program must not unmap the word while the reference is in use. It has given the word to the
/// GPU, and owes it the same.
unsafe fn probe<'a>(address: u64, write: bool) -> Result<&'a AtomicU64> {
    if !address.is_multiple_of(8) {
        return Err(Errno::EFAULT);
    }
    let nobody = 0u32;
    let nobody = &raw const nobody as u64;
    let private = |operation: i32| (operation | libc::FUTEX_PRIVATE_FLAG) as u64;
    let arguments = if write {
        let or_with_zero = (libc::FUTEX_OP_OR << 28) as u64;
        [
            nobody,
            private(libc::FUTEX_WAKE_OP),
            0,
            0,
            address,
            or_with_zero,
        ]
    } else {
        [address, private(libc::FUTEX_CMP_REQUEUE), 0, 0, nobody, 0]
    };
    let touch = || {
        // SAFETY: neither operation alters memory.
        let result = unsafe { sys::call(libc::SYS_futex, arguments) };
        matches!(result, Ok(_) | Err(Errno::EAGAIN))
    };
    if !checked::page(address, write, touch) {
        return Err(Errno::EFAULT);
    }
    // SAFETY: it is aligned, the kernel has reached it, and the caller keeps it mapped.
    Ok(unsafe { AtomicU64::from_ptr(address as *mut u64) })
}

/// Visits the aligned 32-bit words of a short span. That takes one cheap system call for each page,
/// or none if the page has been reached before.
fn for_each_word(
    address: u64,
    length: usize,
    write: bool,
    mut visit: impl FnMut(usize, &AtomicU32),
) -> Result {
    if length > 4096 || !(address | length as u64).is_multiple_of(4) {
        return Err(Errno::EINVAL);
    }
    for index in 0..length / 4 {
        let at = address.wrapping_add(4 * index as u64);
        // SAFETY: the word is aligned, and its page has been probed. Calls that unmap or protect wait
        // for the lock that we hold.
        unsafe {
            if index == 0 || at.is_multiple_of(4096) {
                probe(at & !7, write)?;
            }
            visit(index, AtomicU32::from_ptr(at as *mut u32));
        }
    }
    Ok(())
}

/// A quicker way to read, which refuses what is long or unaligned.
pub fn load_words(address: u64, bytes: &mut [u8]) -> Result {
    for_each_word(address, bytes.len(), false, |index, word| {
        bytes.as_chunks_mut().0[index] = word.load(Relaxed).to_ne_bytes();
    })
}

/// The same, to write.
///
/// # Safety
/// Whatever is mapped at `address` may be overwritten.
pub unsafe fn store_words(address: u64, bytes: &[u8]) -> Result {
    for_each_word(address, bytes.len(), true, |index, word| {
        word.store(u32::from_ne_bytes(bytes.as_chunks().0[index]), Relaxed);
    })
}

pub fn load(address: u64) -> Result<u64> {
    // SAFETY: the reference ends here, and calls that unmap or protect wait for the lock that we hold.
    Ok(unsafe { probe(address, false) }?.load(SeqCst))
}

/// # Safety
/// The word at `address` may be overwritten.
pub unsafe fn update(address: u64, change: &dyn Fn(u64) -> u64) -> Result {
    // SAFETY: the reference ends here, and calls that unmap or protect wait for the lock that we hold.
    unsafe { probe(address, true) }?.update(SeqCst, SeqCst, change);
    Ok(())
}

pub fn is_mapped(addresses: Range<u64>) -> bool {
    let arguments = [
        addresses.start,
        addresses.end - addresses.start,
        libc::MS_ASYNC as u64,
    ];
    // SAFETY: with `MS_ASYNC` the call does nothing but check the range.
    addresses.end < 1 << 57 && unsafe { sys::call(libc::SYS_msync, arguments) }.is_ok()
}
