//! Our structures, constants and request numbers are those of the kernel's headers.
//!
//! Each belief becomes an assertion for the C compiler to check.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::Process;
use crate::call::Number;
use crate::driver::Caller;
use crate::driver::abi::{self, Structure, drm, kfd};
use crate::{Call, Errno};

/// Names the `include` folder of the headers of Linux 7.2 or later.
const HEADERS_VARIABLE: &str = "HSA_STRESS_KERNEL_HEADERS";
/// Where `ci/unpack-debian linux-headers` puts them.
const USUAL_HEADERS: &str = "../../target/ci/linux-headers/usr/include";

/// A later kernel may add to the end of a structure, which the driver is made to tolerate.
const PRELUDE: &str = r#"
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <drm/amdgpu_drm.h>
#include <linux/kfd_ioctl.h>
#include <linux/kfd_sysfs.h>
#include <linux/version.h>
#if LINUX_VERSION_CODE < KERNEL_VERSION(7, 2, 0)
#error "these headers are older than Linux 7.2"
#elif LINUX_VERSION_CODE < KERNEL_VERSION(7, 3, 0)
#define HAS_SIZE(theirs, ours) ((theirs) == (ours))
#else
#define HAS_SIZE(theirs, ours) ((theirs) >= (ours))
#endif
"#;

fn structure_beliefs(Structure { c_type, fields }: &Structure) -> Vec<String> {
    let (mut beliefs, mut offset) = (Vec::new(), 0);
    for (field, bytes) in *fields {
        if !abi::is_padding(field) {
            beliefs.push(format!("offsetof({c_type}, {field}) == {offset}"));
            beliefs.push(format!("sizeof((({c_type} *)0)->{field}) == {bytes}"));
        }
        offset += bytes;
    }
    beliefs.push(format!("HAS_SIZE(sizeof({c_type}), {offset})"));
    beliefs
}

fn request_beliefs(call: Call) -> Vec<String> {
    let name = call
        .name()
        .trim_start_matches("drm-")
        .to_uppercase()
        .replace('-', "_");
    let (request, family, number) = match call.number() {
        // Linux's headers lack the calls of AMD's own driver.
        Number::Kfd(0x80..) | Number::NotAnIoctl => return Vec::new(),
        Number::Kfd(number) => (format!("AMDKFD_IOC_{name}"), 'K', number),
        Number::Drm(number) => (format!("DRM_IOCTL_{name}"), 'd', number),
    };
    // The driver reads no more of a long argument than the structure that it has for the call.
    let process = Process::on("radeon");
    process.host.state().read_lengths.clear();
    _ = process.raw(&mut Caller::default(), call, &mut [0; 1024]);
    let bytes = process.host.state().read_lengths[0];
    vec![
        format!("_IOC_TYPE({request}) == '{family}' && _IOC_NR({request}) == {number}"),
        format!("HAS_SIZE(_IOC_SIZE({request}), {bytes})"),
    ]
}

#[test]
#[ignore = "needs the headers of Linux 7.2 or later, which ci/unpack-debian linux-headers fetches"]
fn the_interface_is_the_kernels() {
    let headers = std::env::var_os(HEADERS_VARIABLE).map_or_else(
        || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(USUAL_HEADERS),
        PathBuf::from,
    );
    assert!(
        headers.join("linux/kfd_ioctl.h").exists(),
        "{} has no kernel headers: run ci/unpack-debian linux-headers, or set {HEADERS_VARIABLE}",
        headers.display()
    );
    let errnos = Errno::NAMED
        .iter()
        .map(|(name, errno)| (*name, errno.code() as u64));
    let constants = ([kfd::CONSTANTS, drm::CONSTANTS].concat().into_iter())
        .chain(errnos)
        .chain([("DRM_CLOEXEC", abi::CLOSE_ON_EXEC.into())])
        .map(|(name, value)| format!("(uint32_t)({name}) == {value}u"));
    let source: String = (kfd::STRUCTURES.iter().chain(drm::STRUCTURES))
        .flat_map(structure_beliefs)
        .chain(Call::ALL.iter().copied().flat_map(request_beliefs))
        .chain(constants)
        .map(|belief| format!("_Static_assert({belief}, \"{belief}\");\n"))
        .collect();

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-", "-isystem"])
        .arg(headers)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    write!(compiler.stdin.take().unwrap(), "{PRELUDE}{source}").unwrap();
    assert!(
        compiler.wait().unwrap().success(),
        "see the compiler's errors"
    );
}
