//! The operating system, its memory, and the limits and variables of this process.

use std::ffi::OsString;
use std::path::Path;

use hsa_stress_scenario::text::bytes;

use super::{StackRecord, Sysroot};

/// Files that each hold one fact.
const FILES: [(&str, &str); 7] = [
    ("kernel.release", "proc/sys/kernel/osrelease"),
    ("kernel.build", "proc/sys/kernel/version"),
    ("kernel.command-line", "proc/cmdline"),
    ("kernel.numa-balancing", "proc/sys/kernel/numa_balancing"),
    ("kernel.overcommit", "proc/sys/vm/overcommit_memory"),
    (
        "kernel.huge-pages",
        "sys/kernel/mm/transparent_hugepage/enabled",
    ),
    ("limit.mappings", "proc/sys/vm/max_map_count"),
];

/// Rows of `/proc/self/limits`.
const LIMITS: [(&str, &str); 5] = [
    ("limit.address-space", "Max address space"),
    ("limit.data", "Max data size"),
    ("limit.memlock", "Max locked memory"),
    ("limit.nofile", "Max open files"),
    ("limit.processes", "Max processes"),
];

/// Each cgroup limit, with its file in version 2, and its controller and file in version 1.
const CGROUP_LIMITS: [(&str, &str, &str, &str); 2] = [
    (
        "cgroup.memory",
        "memory.max",
        "memory",
        "memory.limit_in_bytes",
    ),
    ("cgroup.processes", "pids.max", "pids", "pids.max"),
];

pub(super) fn describe(stack: &mut StackRecord, root: &Sysroot) {
    let field = |file: &str, name: &str| {
        let text = root.read(file)?;
        let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(rest.trim_matches([' ', '\t', ':', '=', '"']).to_owned())
    };
    let first_word = |file: &str, name: &str| {
        field(file, name).and_then(|rest| rest.split(' ').next().map(str::to_owned))
    };
    let memory = |name| {
        let kib: u64 = first_word("proc/meminfo", name)?.parse().ok()?;
        Some(bytes(kib.saturating_mul(1024)))
    };

    stack.optional_fact("os", field("etc/os-release", "PRETTY_NAME"));
    stack.optional_fact("cpu", field("proc/cpuinfo", "model name"));
    stack.optional_fact("memory.total", memory("MemTotal"));
    stack.optional_fact("memory.swap", memory("SwapTotal"));
    stack.optional_reading("memory.available", memory("MemAvailable"));
    stack.optional_reading("memory.cma-free", memory("CmaFree"));
    for (name, file) in FILES {
        stack.optional_fact(name, root.read(file));
    }
    for (name, row) in LIMITS {
        stack.optional_fact(name, first_word("proc/self/limits", row));
    }
    cgroup_limits(stack, root);
}

/// Records the tightest limit of each kind on this process's groups and their ancestors. The
/// groups' own names stay out, since they name users and jobs.
fn cgroup_limits(stack: &mut StackRecord, root: &Sysroot) {
    /// Version 1 writes "no limit" as a number near `i64::MAX`.
    const UNLIMITED: u64 = 1 << 62;
    let Some(memberships) = root.read("proc/self/cgroup") else {
        return;
    };
    for (name, v2_file, controller, v1_file) in CGROUP_LIMITS {
        let files = memberships.lines().filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            match controllers {
                "" => Some(("", group, v2_file)),
                _ if controllers == controller => Some((controller, group, v1_file)),
                _ => None,
            }
        });
        let limits = files.flat_map(|(mount, group, file)| {
            Path::new(group).ancestors().filter_map(move |group| {
                let path = Path::new("sys/fs/cgroup").join(mount).join(group);
                root.read(path.join(file))?.parse::<u64>().ok()
            })
        });
        match limits.filter(|&limit| limit < UNLIMITED).min() {
            Some(limit) => stack.fact(name, limit),
            None => stack.fact(name, "unlimited"),
        }
    }
}

/// Records the variables that the runtime and its driver library read, and no others.
pub(super) fn variables(stack: &mut StackRecord, all: impl Iterator<Item = (OsString, OsString)>) {
    for (name, value) in all {
        let name = name.to_string_lossy();
        let runtime_reads = name.starts_with("HSA_")
            || name.starts_with("HSAKMT_")
            || name == "ROCR_VISIBLE_DEVICES";
        let ours = name.starts_with("HSA_STRESS_") || name == "HSA_RUNTIME_LIBRARY";
        if runtime_reads && !ours {
            stack.fact(format!("env.{name}"), value.display());
        }
    }
}
