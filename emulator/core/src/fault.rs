//! Driver calls that fail on demand.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use crate::names::{UnknownName, choose};
use crate::{Call, Errno};

/// An order to fail a driver call, written `CALL[:NTH[+]][:ERRNO]`.
///
/// ```
/// use hsa_stress_emulator::Fault;
///
/// let fault: Fault = "ALLOC_MEMORY_OF_GPU:3+".parse()?;
/// assert_eq!(fault.to_string(), "alloc-memory-of-gpu:3+:ENOMEM");
/// # Ok::<(), hsa_stress_emulator::FaultError>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The kind of call that fails.
    pub call: Call,
    /// Which call of that kind fails, counting from 1.
    pub nth: NonZeroU64,
    /// Whether every later call of that kind fails too.
    pub persistent: bool,
    /// The error that it fails with.
    pub errno: Errno,
}

/// Why a fault spec was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FaultError {
    /// The call or the errno is not one that we know.
    #[error(transparent)]
    Name(#[from] UnknownName),
    /// `NTH` is not a count.
    #[error("NTH must be a whole number from 1, with an optional `+` for \"from then on\"")]
    Nth,
    /// A part is missing, repeated or out of order.
    #[error("a fault is written CALL[:NTH[+]][:ERRNO], such as alloc-memory-of-gpu:3+:ENOMEM")]
    Shape,
    /// The program would repeat the call for ever.
    #[error("{0} from then on would never end: the runtime repeats a call that fails with it")]
    Endless(Errno),
}

impl FromStr for Fault {
    type Err = FaultError;

    fn from_str(spec: &str) -> Result<Self, FaultError> {
        let parts: Vec<_> = spec.splitn(4, ':').map(str::trim).collect();
        let is_name = |part: &str| part.starts_with(char::is_alphabetic);
        let (call, nth, errno) = match parts[..] {
            _ if parts.contains(&"") => return Err(FaultError::Shape),
            [call] => (call, "1", None),
            [call, errno] if is_name(errno) => (call, "1", Some(errno)),
            [call, nth] => (call, nth, None),
            [call, nth, errno] if !is_name(nth) => (call, nth, Some(errno)),
            _ => return Err(FaultError::Shape),
        };
        let call = choose(
            "driver call",
            call,
            Call::ALL.iter().map(|&c| (c.name(), c)),
        )?;
        let (nth, persistent) = nth
            .strip_suffix('+')
            .map_or((nth, false), |nth| (nth, true));
        let nth = nth.parse().map_err(|_| FaultError::Nth)?;
        let errno = match errno {
            Some(name) => choose("errno", name, Errno::NAMED.iter().copied())?,
            None => call.usual_errno(),
        };
        if persistent && call != Call::Mmap && [Errno::EINTR, Errno::EAGAIN].contains(&errno) {
            return Err(FaultError::Endless(errno));
        }
        Ok(Self {
            call,
            nth,
            persistent,
            errno,
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let onwards = if self.persistent { "+" } else { "" };
        write!(f, "{}:{}{onwards}:{}", self.call, self.nth, self.errno)
    }
}
