//! The status that every HSA call returns.

use std::fmt;

/// An `hsa_status_t`. It may hold a value that this crate has no name for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($short:ident = $c_name:ident,)*) => {
        impl Status {
            $(
                #[doc = concat!("`", stringify!($c_name), "`")]
                pub const $short: Self = Self(hsa_sys::$c_name.0);
            )*

            /// Every status that has a name.
            pub const ALL: &[Self] = &[$(Self::$short),*];

            /// The C name, such as `HSA_STATUS_ERROR_INVALID_ARGUMENT`.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$short => Some(stringify!($c_name)),)*
                    _ => None,
                }
            }

            /// The name without its prefix, such as `INVALID_ARGUMENT`.
            pub fn short_name(self) -> Option<&'static str> {
                match self {
                    $(Self::$short => Some(stringify!($short)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    SUCCESS = HSA_STATUS_SUCCESS,
    INFO_BREAK = HSA_STATUS_INFO_BREAK,
    ERROR = HSA_STATUS_ERROR,
    CU_MASK_REDUCED = HSA_STATUS_CU_MASK_REDUCED,
    INVALID_ARGUMENT = HSA_STATUS_ERROR_INVALID_ARGUMENT,
    INVALID_QUEUE_CREATION = HSA_STATUS_ERROR_INVALID_QUEUE_CREATION,
    INVALID_ALLOCATION = HSA_STATUS_ERROR_INVALID_ALLOCATION,
    INVALID_AGENT = HSA_STATUS_ERROR_INVALID_AGENT,
    INVALID_REGION = HSA_STATUS_ERROR_INVALID_REGION,
    INVALID_SIGNAL = HSA_STATUS_ERROR_INVALID_SIGNAL,
    INVALID_QUEUE = HSA_STATUS_ERROR_INVALID_QUEUE,
    OUT_OF_RESOURCES = HSA_STATUS_ERROR_OUT_OF_RESOURCES,
    INVALID_PACKET_FORMAT = HSA_STATUS_ERROR_INVALID_PACKET_FORMAT,
    RESOURCE_FREE = HSA_STATUS_ERROR_RESOURCE_FREE,
    NOT_INITIALIZED = HSA_STATUS_ERROR_NOT_INITIALIZED,
    REFCOUNT_OVERFLOW = HSA_STATUS_ERROR_REFCOUNT_OVERFLOW,
    INCOMPATIBLE_ARGUMENTS = HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS,
    INVALID_INDEX = HSA_STATUS_ERROR_INVALID_INDEX,
    INVALID_ISA = HSA_STATUS_ERROR_INVALID_ISA,
    INVALID_ISA_NAME = HSA_STATUS_ERROR_INVALID_ISA_NAME,
    INVALID_CODE_OBJECT = HSA_STATUS_ERROR_INVALID_CODE_OBJECT,
    INVALID_EXECUTABLE = HSA_STATUS_ERROR_INVALID_EXECUTABLE,
    FROZEN_EXECUTABLE = HSA_STATUS_ERROR_FROZEN_EXECUTABLE,
    INVALID_SYMBOL_NAME = HSA_STATUS_ERROR_INVALID_SYMBOL_NAME,
    VARIABLE_ALREADY_DEFINED = HSA_STATUS_ERROR_VARIABLE_ALREADY_DEFINED,
    VARIABLE_UNDEFINED = HSA_STATUS_ERROR_VARIABLE_UNDEFINED,
    EXCEPTION = HSA_STATUS_ERROR_EXCEPTION,
    INVALID_CODE_SYMBOL = HSA_STATUS_ERROR_INVALID_CODE_SYMBOL,
    INVALID_EXECUTABLE_SYMBOL = HSA_STATUS_ERROR_INVALID_EXECUTABLE_SYMBOL,
    INVALID_FILE = HSA_STATUS_ERROR_INVALID_FILE,
    INVALID_CODE_OBJECT_READER = HSA_STATUS_ERROR_INVALID_CODE_OBJECT_READER,
    INVALID_CACHE = HSA_STATUS_ERROR_INVALID_CACHE,
    INVALID_WAVEFRONT = HSA_STATUS_ERROR_INVALID_WAVEFRONT,
    INVALID_SIGNAL_GROUP = HSA_STATUS_ERROR_INVALID_SIGNAL_GROUP,
    INVALID_RUNTIME_STATE = HSA_STATUS_ERROR_INVALID_RUNTIME_STATE,
    FATAL = HSA_STATUS_ERROR_FATAL,
    INVALID_MEMORY_POOL = HSA_STATUS_ERROR_INVALID_MEMORY_POOL,
    MEMORY_APERTURE_VIOLATION = HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION,
    ILLEGAL_INSTRUCTION = HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION,
    MEMORY_FAULT = HSA_STATUS_ERROR_MEMORY_FAULT,
    OUT_OF_REGISTERS = HSA_STATUS_ERROR_OUT_OF_REGISTERS,
    RESOURCE_BUSY = HSA_STATUS_ERROR_RESOURCE_BUSY,
    NOT_SUPPORTED = HSA_STATUS_ERROR_NOT_SUPPORTED,
}

impl Status {
    /// Finds a status by its C name or its short name, in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|status| {
            let mut names = status.name().into_iter().chain(status.short_name());
            names.any(|known| known.eq_ignore_ascii_case(name))
        })
    }
}

impl From<hsa_sys::hsa_status_t> for Status {
    fn from(status: hsa_sys::hsa_status_t) -> Self {
        Self(status.0)
    }
}

/// The C name, or the number where there is none.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => write!(f, "status {:#x}", self.0),
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_is_found_by_both_names() {
        for &status in Status::ALL {
            let short = status.short_name().unwrap().to_lowercase();
            assert_eq!(Status::from_name(&short), Some(status));
            assert_eq!(Status::from_name(&status.to_string()), Some(status));
        }
        assert_eq!(Status::from_name("INVALID"), None);
    }

    #[test]
    fn an_unknown_status_shows_its_number() {
        assert_eq!(Status(0x7777).to_string(), "status 0x7777");
    }
}
