//! What the command and the recorder agree on. Both compile this file.

/// Names the file. `hsa-stress record` makes it, and every process of the program appends.
pub const FILE_VARIABLE: &str = "HSA_STRESS_RECORDING";

/// Set if origins are wanted. It names the emulated driver's function that labels a thread's calls.
pub const SCOPE_VARIABLE: &str = "HSA_STRESS_RECORDING_SCOPE";
