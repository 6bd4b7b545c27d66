//! Safe access to ROCm memory.

pub mod budget;
mod error;
pub mod raw;
mod status;
pub mod sysfs;
mod values;

pub use budget::Budget;
pub use error::{Error, Result};
pub use hsa_sys as sys;
pub use status::Status;
pub use values::*;
