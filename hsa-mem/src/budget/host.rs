//! How much host memory is left, according to `/proc/meminfo` and this process's cgroups.

use std::{fmt, path::Path};

use super::Mib;
use crate::sysfs::{ReadError, field, read_number, read_text};

/// The host's memory at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostMemory {
    /// `MemTotal`.
    pub total_bytes: u64,
    /// `MemAvailable`.
    pub available_bytes: u64,
    /// `CmaFree`, which counts as available but cannot be pinned for a GPU.
    pub cma_free_bytes: u64,
    /// The room under the tightest cgroup limit, if there is one. File cache counts as room.
    pub cgroup_headroom_bytes: Option<u64>,
}

impl HostMemory {
    /// Reads the figures now.
    pub fn read() -> Result<Self, ReadError> {
        Self::read_under(Path::new("/"))
    }

    pub(super) fn read_under(root: &Path) -> Result<Self, ReadError> {
        let path = root.join("proc/meminfo");
        let meminfo = read_text(&path)?;
        let bytes = |name| field(&meminfo, &format!("{name}:")).map(|kib| kib.saturating_mul(1024));
        let required = |name| bytes(name).ok_or_else(|| ReadError::lacks(&path, name));
        Ok(Self {
            total_bytes: required("MemTotal")?,
            available_bytes: required("MemAvailable")?,
            cma_free_bytes: bytes("CmaFree").unwrap_or(0),
            cgroup_headroom_bytes: cgroup_headroom(root)?,
        })
    }

    /// `MemAvailable` less `CmaFree`, capped by the cgroup's headroom.
    pub fn usable_bytes(&self) -> u64 {
        let pinnable = self.available_bytes.saturating_sub(self.cma_free_bytes);
        pinnable.min(self.cgroup_headroom_bytes.unwrap_or(u64::MAX))
    }

    /// Charges the cgroup for GTT memory that this process holds, which the kernel does not.
    #[must_use]
    pub fn holding_gtt(mut self, bytes: u64) -> Self {
        self.cgroup_headroom_bytes = self
            .cgroup_headroom_bytes
            .map(|room| room.saturating_sub(bytes));
        self
    }
}

impl fmt::Display for HostMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [usable, available, cma] = [
            self.usable_bytes(),
            self.available_bytes,
            self.cma_free_bytes,
        ]
        .map(Mib);
        write!(
            f,
            "{usable} is usable (MemAvailable {available} less CmaFree {cma}"
        )?;
        if let Some(room) = self.cgroup_headroom_bytes {
            write!(f, ", capped by the cgroup's headroom of {}", Mib(room))?;
        }
        f.write_str(")")
    }
}

/// Where one version of cgroups keeps its memory figures.
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    file_cache: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    file_cache: ["total_active_file", "total_inactive_file"],
};

const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    file_cache: ["active_file", "inactive_file"],
};

impl Controller {
    /// The room in one group, or `None` if it sets no limit.
    fn headroom(&self, group: &Path) -> Result<Option<u64>, ReadError> {
        /// Version 1 writes "no limit" as a number near `i64::MAX`.
        const UNLIMITED: u64 = 1 << 62;
        let path = group.join(self.limit);
        let limit: u64 = match read_if_present(&path)?.as_deref().map(str::trim) {
            None | Some("max") => UNLIMITED,
            Some(text) => text
                .parse()
                .map_err(|_| ReadError::lacks(&path, "number"))?,
        };
        if limit >= UNLIMITED {
            return Ok(None);
        }
        let stat = read_if_present(&group.join("memory.stat"))?.unwrap_or_default();
        let cache = self.file_cache.iter().filter_map(|name| field(&stat, name));
        let used = cache.fold(read_number(&group.join(self.usage))?, u64::saturating_sub);
        Ok(Some(limit.saturating_sub(used)))
    }
}

fn cgroup_headroom(root: &Path) -> Result<Option<u64>, ReadError> {
    let memberships = read_if_present(&root.join("proc/self/cgroup"))?.unwrap_or_default();
    let mut rooms = Vec::new();
    for line in memberships.lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            ["0", "", group] => (V2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (V1, group),
            _ => continue,
        };
        // Every ancestor's limit applies. In a container only the last may be visible.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            rooms.extend(controller.headroom(&root.join(controller.mount).join(group))?);
        }
    }
    Ok(rooms.into_iter().min())
}

fn read_if_present(path: &Path) -> Result<Option<String>, ReadError> {
    match read_text(path) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
