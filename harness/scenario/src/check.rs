//! The checks that a scenario can switch on and off.

keywords! {
    /// A kind of fault that the harness looks for.
    pub enum Check: "check" {
        /// A call returns what it must, and a usable result with success.
        Status = "status",
        Alignment = "alignment",
        /// Nothing live overlaps anything else.
        Overlap = "overlap",
        /// Memory holds what was put there.
        Content = "content",
        /// The runtime's answers agree with the model.
        Query = "query",
        /// What was granted works, and what was not is refused.
        Access = "access",
        /// Memory and other resources are released when their objects are freed.
        Leak = "leak",
        /// A step takes no more than it should.
        Cost = "cost",
        Latency = "latency",
        Crash = "crash",
        Timeout = "timeout",
        /// The calls add up to the scenario's `[expect]` table.
        Expect = "expect",
        /// The sanitizer that the runtime was built with, if any, reports nothing.
        Sanitizer = "sanitizer",
    }
}

impl Check {
    /// Whether its findings may end the worker, so that no scenario can leave it out.
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::Crash | Self::Timeout | Self::Sanitizer)
    }
}
