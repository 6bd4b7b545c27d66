//! Carries a failure to write a file from our libraries, in other processes, to the command.
//!
//! The driver log and recordings are written inside programs whose exit codes and output are not
//! ours. The message goes through an abstract socket, which needs no room on any disk, and no
//! descriptor that a program might close.

#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::sync::OnceLock;
use std::{env, io};

/// Holds the socket's name.
const VARIABLE: &str = "HSA_STRESS_WRITE_ERRORS";

static LISTENER: OnceLock<(UnixDatagram, String)> = OnceLock::new();

/// Starts to take reports. The process must [`check`] before it ends.
pub fn listen() -> io::Result<()> {
    let name = format!("hsa-stress-{:x}", RandomState::new().hash_one(()));
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    socket.set_nonblocking(true)?;
    LISTENER.get_or_init(|| (socket, name));
    Ok(())
}

/// What a child needs in its environment to report to this process, if it listens.
pub fn env() -> Option<(OsString, OsString)> {
    let (_, name) = LISTENER.get()?;
    Some((VARIABLE.into(), name.into()))
}

/// Fails with the next report, if there is one.
pub fn check() -> io::Result<()> {
    let mut message = [0; 8192];
    match LISTENER.get().map(|(socket, _)| socket.recv(&mut message)) {
        Some(Ok(length)) => Err(io::Error::other(String::from_utf8_lossy(
            &message[..length],
        ))),
        _ => Ok(()),
    }
}

/// Tells the command that `path` could not be written. If none listens, returns the message.
pub fn report(path: &Path, cause: &io::Error) -> Result<(), String> {
    let message = format!("cannot write {}: {cause}", path.display());
    let send = |name: String| {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(message.as_bytes(), &SocketAddr::from_abstract_name(name)?)
    };
    match env::var(VARIABLE).map(send) {
        Ok(Ok(_)) => Ok(()),
        // The command has other reports waiting.
        Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        _ => Err(message),
    }
}
