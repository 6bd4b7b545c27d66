//! What the command and the handover library agree on. Both compile this file.

/// Lists the folders of the newer libraries. The first holds the C library and its loader.
pub const FOLDERS_VARIABLE: &str = "HSA_STRESS_NEWER_LIBRARIES";

/// The loader that the host's programs name, as the platform's ABI fixes it.
pub const HOST_LOADER: &str = if cfg!(target_arch = "aarch64") {
    "/lib/ld-linux-aarch64.so.1"
} else {
    "/lib64/ld-linux-x86-64.so.2"
};
