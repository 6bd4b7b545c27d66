//! Tokens: descriptors of which any process can ask whether one is still open.
//!
//! Each is a new opening of the device's file, with a lock on one byte. Linux drops such a lock
//! with the last reference to the opening, be that a descriptor, a message or a mapping. The byte
//! lies past the end of the file, and the opening's position is there too, so it names its token.

use hsa_stress_emulator::Errno;
use hsa_stress_emulator::driver::{Fd, Result, Token};

use super::{device_file, sys};

const FIRST_BYTE: u64 = 1 << 62;

fn lock(fd: Fd, command: i32, kind: i32, token: Token) -> Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (FIRST_BYTE + token.0).cast_signed(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the kernel reads and writes only `lock`.
    unsafe {
        sys::call(
            libc::SYS_fcntl,
            [fd as u64, command as u64, &raw mut lock as u64],
        )
    }?;
    Ok(lock.l_type.into())
}

pub fn open(token: Token, close_on_exec: bool) -> Result<Fd> {
    let fd = device_file::reopen(if close_on_exec { libc::O_CLOEXEC } else { 0 })?;
    lock(fd, libc::F_OFD_SETLK, libc::F_RDLCK, token)
        .and_then(|_| sys::seek(fd, FIRST_BYTE + token.0, libc::SEEK_SET))
        .map(|_| fd)
        .map_err(|_| {
            sys::close(fd);
            Errno::ENOMEM
        })
}

pub fn of(fd: Fd) -> Option<Token> {
    let position = device_file::is_behind(fd).then(|| sys::seek(fd, 0, libc::SEEK_CUR))?;
    position.ok()?.checked_sub(FIRST_BYTE).map(Token)
}

pub fn is_open(token: Token) -> bool {
    lock(device_file::fd(), libc::F_OFD_GETLK, libc::F_WRLCK, token) != Ok(libc::F_UNLCK)
}

/// Swaps the descriptor for a mapping, which goes at `exit` and `exec` and which no child inherits.
pub fn keep_for_life(fd: Fd) -> Result {
    let page = sys::map(4096, libc::PROT_NONE, libc::MAP_SHARED, fd, 0);
    sys::close(fd);
    page.and_then(|page| sys::advise(page..page + 4096, libc::MADV_DONTFORK))
}
