//! End-to-end tests: the real command, on a real runtime.

mod support;

mod devices;
mod emulate;
mod emulator;
mod fetching;
mod library;
mod running;
mod selecting;
