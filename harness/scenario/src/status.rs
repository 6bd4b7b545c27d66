//! Statuses as scenarios and results write them.

use std::fmt;
use std::str::FromStr;

use crate::text::UnknownWord;

/// An `hsa_status_t`, written by its short name, its C name or its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($prefix:ident::$short:ident = $number:literal,)*) => {
        impl Status {
            $(
                #[doc = concat!("`", stringify!($prefix), "_", stringify!($short), "`")]
                pub const $short: Self = Self($number);
            )*

            /// Every status that has a name, with its short name and its C name.
            pub const NAMED: &[(Self, &str, &str)] = &[$(
                (Self::$short, stringify!($short), concat!(stringify!($prefix), "_", stringify!($short)))
            ),*];
        }
    };
}

// This crate links no bindings. A test of the worker holds these rows to the headers.
statuses! {
    HSA_STATUS::SUCCESS = 0,
    HSA_STATUS::INFO_BREAK = 1,
    HSA_STATUS::ERROR = 0x1000,
    HSA_STATUS::CU_MASK_REDUCED = 44,
    HSA_STATUS_ERROR::INVALID_ARGUMENT = 0x1001,
    HSA_STATUS_ERROR::INVALID_QUEUE_CREATION = 0x1002,
    HSA_STATUS_ERROR::INVALID_ALLOCATION = 0x1003,
    HSA_STATUS_ERROR::INVALID_AGENT = 0x1004,
    HSA_STATUS_ERROR::INVALID_REGION = 0x1005,
    HSA_STATUS_ERROR::INVALID_SIGNAL = 0x1006,
    HSA_STATUS_ERROR::INVALID_QUEUE = 0x1007,
    HSA_STATUS_ERROR::OUT_OF_RESOURCES = 0x1008,
    HSA_STATUS_ERROR::INVALID_PACKET_FORMAT = 0x1009,
    HSA_STATUS_ERROR::RESOURCE_FREE = 0x100a,
    HSA_STATUS_ERROR::NOT_INITIALIZED = 0x100b,
    HSA_STATUS_ERROR::REFCOUNT_OVERFLOW = 0x100c,
    HSA_STATUS_ERROR::INCOMPATIBLE_ARGUMENTS = 0x100d,
    HSA_STATUS_ERROR::INVALID_INDEX = 0x100e,
    HSA_STATUS_ERROR::INVALID_ISA = 0x100f,
    HSA_STATUS_ERROR::INVALID_ISA_NAME = 0x1017,
    HSA_STATUS_ERROR::INVALID_CODE_OBJECT = 0x1010,
    HSA_STATUS_ERROR::INVALID_EXECUTABLE = 0x1011,
    HSA_STATUS_ERROR::FROZEN_EXECUTABLE = 0x1012,
    HSA_STATUS_ERROR::INVALID_SYMBOL_NAME = 0x1013,
    HSA_STATUS_ERROR::VARIABLE_ALREADY_DEFINED = 0x1014,
    HSA_STATUS_ERROR::VARIABLE_UNDEFINED = 0x1015,
    HSA_STATUS_ERROR::EXCEPTION = 0x1016,
    HSA_STATUS_ERROR::INVALID_CODE_SYMBOL = 0x1018,
    HSA_STATUS_ERROR::INVALID_EXECUTABLE_SYMBOL = 0x1019,
    HSA_STATUS_ERROR::INVALID_FILE = 0x1020,
    HSA_STATUS_ERROR::INVALID_CODE_OBJECT_READER = 0x1021,
    HSA_STATUS_ERROR::INVALID_CACHE = 0x1022,
    HSA_STATUS_ERROR::INVALID_WAVEFRONT = 0x1023,
    HSA_STATUS_ERROR::INVALID_SIGNAL_GROUP = 0x1024,
    HSA_STATUS_ERROR::INVALID_RUNTIME_STATE = 0x1025,
    HSA_STATUS_ERROR::FATAL = 0x1026,
    HSA_STATUS_ERROR::INVALID_MEMORY_POOL = 40,
    HSA_STATUS_ERROR::MEMORY_APERTURE_VIOLATION = 41,
    HSA_STATUS_ERROR::ILLEGAL_INSTRUCTION = 42,
    HSA_STATUS_ERROR::MEMORY_FAULT = 43,
    HSA_STATUS_ERROR::OUT_OF_REGISTERS = 45,
    HSA_STATUS_ERROR::RESOURCE_BUSY = 46,
    HSA_STATUS_ERROR::NOT_SUPPORTED = 47,
}

impl Status {
    fn short_names() -> Vec<&'static str> {
        Self::NAMED.iter().map(|&(_, short, _)| short).collect()
    }

    fn names(self) -> Option<(&'static str, &'static str)> {
        let &(_, short, c_name) = Self::NAMED.iter().find(|row| row.0 == self)?;
        Some((short, c_name))
    }

    /// The name in the headers, such as `HSA_STATUS_ERROR_INVALID_ARGUMENT`.
    pub fn c_name(self) -> Option<&'static str> {
        Some(self.names()?.1)
    }
}

impl FromStr for Status {
    type Err = UnknownWord;

    fn from_str(text: &str) -> Result<Self, UnknownWord> {
        let name = text.trim().replace(['-', ' '], "_");
        let named = Self::NAMED.iter().find(|(_, short, c_name)| {
            short.eq_ignore_ascii_case(&name) || c_name.eq_ignore_ascii_case(&name)
        });
        let status = named.map(|row| row.0).or(text.parse().ok().map(Self));
        status.ok_or_else(|| {
            let short = name
                .trim_start_matches("HSA_STATUS_")
                .trim_start_matches("ERROR_");
            UnknownWord::new("status", short, &Self::short_names())
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.names() {
            Some((short, _)) => f.pad(short),
            None => self.0.fmt(f),
        }
    }
}

text_form!(Status, "a status, such as \"INVALID_ARGUMENT\"", {
    "anyOf": [{ "enum": Status::short_names() }, { "type": "string", "pattern": "^HSA_STATUS_" }]
});
