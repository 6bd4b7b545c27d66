//! The `cost` and `leak` checks, which connect `hsa_stress_leak` to the real process.
//!
//! `counters` reads the counters and gives their allowances, and `findings` words the detector's
//! conclusions. `process` joins both to the main thread, and `leak_check` drives the passes.

mod counters;
mod findings;
mod host;
mod leak_check;
mod process;

pub use self::counters::{Files, allowed};
pub use self::host::{Host, is_mainline_driver, lacks_debug_firmware};
pub use self::leak_check::{LeakCheck, checkpoint, conclude, start, take_measures};
pub use self::process::stale_mappings;
