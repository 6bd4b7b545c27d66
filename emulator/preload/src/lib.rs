//! The libc shim that puts the emulated driver under a program.
