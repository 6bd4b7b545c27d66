//! Which files the runtime and its driver libraries are.

use std::path::{Path, PathBuf};
use std::process::Command;

use hsa_stress_supervisor::Target;
use sha2::{Digest, Sha256};

use super::StackRecord;

/// The libraries between the runtime and the kernel. Later runtimes have the first built in.
const DRIVER_LIBRARIES: [&str; 3] = ["libhsakmt", "libdrm", "libdrm_amdgpu"];

pub(super) fn describe(stack: &mut StackRecord, target: &Target) {
    describe_file(stack, "runtime", &target.library);
    let Some(needed) = needed_by(target) else {
        return;
    };
    stack.fact("libhsakmt.path", "built into the runtime");
    for (name, path) in needed {
        if DRIVER_LIBRARIES.contains(&name.as_str()) {
            describe_file(stack, &name, &path);
        }
    }
}

fn describe_file(stack: &mut StackRecord, name: &str, path: &Path) {
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    stack.fact(format!("{name}.path"), real.display());
    if let Ok(contents) = std::fs::read(real) {
        let hash = Sha256::digest(contents);
        let hex: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
        stack.fact(format!("{name}.sha256"), hex);
    }
}

/// The libraries that the loader would give a worker with the runtime, without loading any.
fn needed_by(target: &Target) -> Option<Vec<(String, PathBuf)>> {
    let mut ldd = Command::new("ldd");
    ldd.envs(target.device.env.iter().cloned());
    let output = ldd.env_remove("LD_PRELOAD").arg(&target.library).output();
    let output = output.ok().filter(|output| output.status.success())?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let needed = listing.lines().filter_map(|line| {
        let (soname, place) = line.trim().split_once(" => ")?;
        let path = place.rsplit_once(" (0x").map_or(place, |(path, _)| path);
        Some((soname.split_once(".so")?.0.to_owned(), path.into()))
    });
    Some(needed.collect())
}
