//! Statuses as scenarios and results write them.

use std::fmt;
use std::str::FromStr;

use crate::text::{UnknownWord, text_form};

/// An HSA status, written by its short name, its C name or its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Status(pub hsa_mem::Status);

impl Status {
    /// The call worked.
    pub const SUCCESS: Self = Self(hsa_mem::Status::SUCCESS);
    /// The runtime ran out of something.
    pub const OUT_OF_RESOURCES: Self = Self(hsa_mem::Status::OUT_OF_RESOURCES);

    fn short_names() -> Vec<&'static str> {
        hsa_mem::Status::ALL
            .iter()
            .filter_map(|status| status.short_name())
            .collect()
    }
}

impl FromStr for Status {
    type Err = UnknownWord;

    fn from_str(text: &str) -> Result<Self, UnknownWord> {
        let name = text.trim().replace(['-', ' '], "_");
        let status = hsa_mem::Status::from_name(&name).or(text.parse().ok().map(hsa_mem::Status));
        status.map(Self).ok_or_else(|| {
            let short = name
                .trim_start_matches("HSA_STATUS_")
                .trim_start_matches("ERROR_");
            UnknownWord::new("status", short, &Self::short_names())
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.short_name() {
            Some(name) => f.pad(name),
            None => self.0.0.fmt(f),
        }
    }
}

text_form!(Status, "a status, such as \"INVALID_ARGUMENT\"", {
    "anyOf": [{ "enum": Status::short_names() }, { "type": "string", "pattern": "^HSA_STATUS_" }]
});
