//! An emulated amdgpu and KFD kernel driver, in safe Rust.
