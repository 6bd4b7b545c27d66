//! The checks that follow steps by themselves, lowered to probes. None grants access to anything.

pub mod access;
pub mod content;
pub mod gone;
pub mod harm;
pub mod query;
pub mod results;
