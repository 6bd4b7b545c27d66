//! Safe access to ROCm memory.

mod error;
pub mod raw;
mod status;
mod values;

pub use error::{Error, Result};
pub use hsa_sys as sys;
pub use status::Status;
pub use values::*;
