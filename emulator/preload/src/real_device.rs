//! Recognises the machine's own accelerators, which an emulated program must never reach.
//!
//! The driver hides their usual paths. A link, a relative path or an inherited descriptor can still
//! lead to one, so they are also known by their device numbers.

use std::ffi::{CStr, c_int};

use crate::linux::sys;

/// The major numbers of every DRM node, and of every node under `/dev/accel`.
const MAJORS: [u32; 2] = [226, 261];
/// The devices whose numbers are given out at boot.
const NODES: [&CStr; 3] = [c"/dev/kfd", c"/dev/dxg", c"/dev/udmabuf"];

fn device_number(directory: c_int, path: &CStr) -> Option<libc::dev_t> {
    let status = sys::status(directory, path).ok()?;
    (status.st_mode & libc::S_IFMT == libc::S_IFCHR).then_some(status.st_rdev)
}

/// Whether `path`, taken from `directory`, is one. An empty path stands for `directory` itself.
pub fn is_accelerator(directory: c_int, path: &CStr) -> bool {
    let errno = sys::errno();
    let found = device_number(directory, path).is_some_and(|number| {
        MAJORS.contains(&libc::major(number))
            || NODES
                .iter()
                .any(|node| device_number(libc::AT_FDCWD, node) == Some(number))
    });
    sys::set_errno(errno);
    found
}
