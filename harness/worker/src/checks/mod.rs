//! The checks that follow steps by themselves. None of them grants access to anything.

mod access;
mod content;
mod dma;
mod query;
mod vmem_info;

pub use self::content::{Expectation, Purpose, Surface};
pub use self::dma::Channel;
