//! What can go wrong in a call to the runtime.

use std::path::PathBuf;

use crate::{Status, budget::Refusal, sysfs::ReadError};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the runtime, or a request that this crate would not pass on to it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library could not be opened.
    #[error("cannot load the HSA runtime {}", path.display())]
    #[non_exhaustive]
    Load {
        /// The path or name that was tried.
        path: PathBuf,
        /// The loader's reason.
        source: hsa_sys::LoadError,
    },
    /// The loaded release lacks this call, or has it switched off for this driver.
    #[error("this HSA runtime does not support {call}")]
    #[non_exhaustive]
    Unsupported {
        /// The C function.
        call: &'static str,
    },
    /// A call returned a status other than success.
    #[error("{call} returned {status}: {text}")]
    #[non_exhaustive]
    Call {
        /// The C function.
        call: &'static str,
        /// What it returned.
        status: Status,
        /// The runtime's own description of the status.
        text: Box<str>,
    },
    /// The memory budget refused the request.
    #[error(transparent)]
    Budget(#[from] Refusal),
    /// A file of the kernel's could not be read.
    #[error(transparent)]
    Read(#[from] ReadError),
}

impl Error {
    /// The status that the runtime returned, if it was the runtime that refused.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Call { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// The C function that failed or is missing.
    pub fn call(&self) -> Option<&'static str> {
        match self {
            Self::Call { call, .. } | Self::Unsupported { call } => Some(call),
            _ => None,
        }
    }
}
