//! The `cost` and `leak` checks: counters, held against the model's allowance.
//!
//! `meter` finds the counters that can be trusted. `watch` reads them as the steps run, and
//! `verdict` decides, running the steps again where it must.

mod host;
mod meter;
mod scarcity;
mod stale;
mod verdict;
mod watch;

pub use self::host::{Host, lacks_debug_firmware};
pub use self::watch::Watch;
