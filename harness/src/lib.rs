//! The scenario engine inside hsa-stress. It is no stable interface; the command is.
//!
//! ```text
//! file -> scenario -> supervisor -> worker process: plan -> HSA call -> model, checks
//!                         ^              |
//!          results <- verdict <--- typed events, and the call in flight
//! ```

mod call;
pub mod compare;
pub mod known;
pub mod machine;
pub mod plan;
mod protocol;
pub mod report;
pub mod results;
pub mod scenario;
pub mod stack;
mod status;
pub mod supervisor;
pub mod text;
pub mod trace;
pub mod worker;

pub use call::Call;
pub use status::Status;
