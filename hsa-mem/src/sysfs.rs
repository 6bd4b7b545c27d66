//! A GPU's memory figures, straight from the kernel driver's files.
//!
//! These are the files that ROCm SMI reads. They count every process, where the runtime's own
//! figure also counts its caches as free. A GPU is found by its PCI address, never by index,
//! since `ROCR_VISIBLE_DEVICES` and containers renumber the agents.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::PciAddress;

/// A kernel file that could not be read, or did not hold the figure expected.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}", path.display())]
#[non_exhaustive]
pub struct ReadError {
    /// The file or folder.
    pub path: PathBuf,
    /// What was wrong with it.
    pub source: io::Error,
}

impl ReadError {
    fn new(path: &Path, source: io::Error) -> Self {
        let path = path.to_owned();
        Self { path, source }
    }

    pub(crate) fn lacks(path: &Path, what: impl std::fmt::Display) -> Self {
        let reason = format!("it has no {what}");
        Self::new(path, io::Error::new(io::ErrorKind::InvalidData, reason))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.source.kind() == io::ErrorKind::NotFound
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, ReadError> {
    fs::read_to_string(path).map_err(|source| ReadError::new(path, source))
}

pub(crate) fn read_number(path: &Path) -> Result<u64, ReadError> {
    let number = read_text(path)?.trim().parse();
    number.map_err(|_| ReadError::lacks(path, "number"))
}

/// The number on the line that starts with `key`, in a file of `key value` lines.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// How much of one kind of memory a GPU has, and how much all processes use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// All there is.
    pub total_bytes: u64,
    /// What is in use.
    pub used_bytes: u64,
}

impl Usage {
    /// What is not in use.
    pub fn free_bytes(&self) -> u64 {
        self.total_bytes.saturating_sub(self.used_bytes)
    }
}

/// One GPU's place in sysfs. For a partition, the device-wide figures describe the whole card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    gpu_id: u64,
    kfd: PathBuf,
    device: PathBuf,
}

impl Gpu {
    /// Finds the GPU at an address from [`Agent::pci_address`](crate::Agent::pci_address).
    pub fn find(address: PciAddress) -> Result<Self, ReadError> {
        Self::find_under(Path::new("/sys"), address)
    }

    fn find_under(sys: &Path, address: PciAddress) -> Result<Self, ReadError> {
        let kfd = sys.join("class/kfd/kfd");
        let nodes = kfd.join("topology/nodes");
        let entries = fs::read_dir(&nodes).map_err(|source| ReadError::new(&nodes, source))?;
        // The nodes of GPUs that a container hides are listed, but cannot be read.
        let (gpu_id, minor) = entries
            .flatten()
            .find_map(|node| identify(&node.path(), address))
            .ok_or_else(|| ReadError::lacks(&nodes, format_args!("GPU at {address}")))?;
        let mut device = sys.join(format!("class/drm/renderD{minor}/device"));
        if !device.join("mem_info_gtt_total").exists() {
            // A partition's render node has no figures.
            device = sys.join(format!("bus/pci/devices/{}", address.card()));
        }
        Ok(Self {
            gpu_id,
            kfd,
            device,
        })
    }

    /// The driver's id for the GPU, which can change at a reboot.
    pub fn gpu_id(&self) -> u64 {
        self.gpu_id
    }

    /// The GPU's own memory. On an APU, this is the firmware's carve-out.
    pub fn vram(&self) -> Result<Usage, ReadError> {
        self.usage("vram")
    }

    /// The part of [`Gpu::vram`] that the CPU can see.
    pub fn visible_vram(&self) -> Result<Usage, ReadError> {
        self.usage("vis_vram")
    }

    /// The host RAM that the driver may lend to the GPU.
    pub fn gtt(&self) -> Result<Usage, ReadError> {
        self.usage("gtt")
    }

    /// The VRAM that one process has allocated on this GPU. `pid` is as the host sees it, which
    /// inside a container is not [`std::process::id`].
    pub fn process_vram_bytes(&self, pid: u32) -> Result<u64, ReadError> {
        read_number(&self.process_vram_path(pid))
    }

    /// The file that holds the used bytes of [`Gpu::vram`], for a caller that keeps it open.
    pub fn vram_used_path(&self) -> PathBuf {
        self.path("vram", "used")
    }

    /// The file that holds the used bytes of [`Gpu::gtt`].
    pub fn gtt_used_path(&self) -> PathBuf {
        self.path("gtt", "used")
    }

    /// The file that holds [`Gpu::process_vram_bytes`].
    pub fn process_vram_path(&self, pid: u32) -> PathBuf {
        self.kfd.join(format!("proc/{pid}/vram_{}", self.gpu_id))
    }

    /// Whether the GPU's pool, of the size given, is host RAM (GTT) rather than memory of its own.
    ///
    /// The runtime's APU flag cannot tell: older releases lack it, and an APU may work from its
    /// carve-out. But the driver sizes the pool from whichever memory it allocates.
    pub fn pool_is_host_ram(&self, pool_bytes: u64) -> Result<bool, ReadError> {
        const ROUNDING_BYTES: u64 = 2 << 20;
        let is_pool = |total_bytes: u64| total_bytes.abs_diff(pool_bytes) < ROUNDING_BYTES;
        let gtt_bytes = read_number(&self.path("gtt", "total"))?;
        let vram_bytes = match read_number(&self.path("vram", "total")) {
            // An APU with no carve-out has no VRAM files.
            Err(error) if error.is_not_found() => 0,
            other => other?,
        };
        Ok(!is_pool(vram_bytes) && (pool_bytes > vram_bytes || is_pool(gtt_bytes)))
    }

    fn path(&self, memory: &str, figure: &str) -> PathBuf {
        self.device.join(format!("mem_info_{memory}_{figure}"))
    }

    fn usage(&self, memory: &str) -> Result<Usage, ReadError> {
        Ok(Usage {
            total_bytes: read_number(&self.path(memory, "total"))?,
            used_bytes: read_number(&self.path(memory, "used"))?,
        })
    }
}

/// The GPU id and render minor of a topology node, if it is the GPU at `address`.
fn identify(node: &Path, address: PciAddress) -> Option<(u64, u64)> {
    let gpu_id = read_number(&node.join("gpu_id")).ok()?;
    let properties = read_text(&node.join("properties")).ok()?;
    let property = |name| field(&properties, name);
    let found = gpu_id != 0
        && property("domain")? == u64::from(address.domain)
        && property("location_id")? == u64::from(address.bdf);
    found.then_some((gpu_id, property("drm_render_minor")?))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    pub(crate) fn write(root: &Path, path: &str, text: impl ToString) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string()).unwrap();
    }

    fn add_node(sys: &Path, node: u32, bdf: u16) {
        let folder = format!("class/kfd/kfd/topology/nodes/{node}");
        let minor = 128 + node;
        let properties = format!("location_id {bdf}\ndomain 0\ndrm_render_minor {minor}\n");
        write(sys, &format!("{folder}/properties"), properties);
        write(sys, &format!("{folder}/gpu_id"), 1000 + node);
    }

    fn add_figures(sys: &Path, device: &str, vram_bytes: Option<u64>, gtt_bytes: u64) {
        write(sys, &format!("{device}/mem_info_gtt_total"), gtt_bytes);
        if let Some(bytes) = vram_bytes {
            write(sys, &format!("{device}/mem_info_vram_total"), bytes);
            write(sys, &format!("{device}/mem_info_vram_used"), bytes / 4);
        }
    }

    #[test]
    fn gpus_and_partitions_are_found_by_address() {
        let sys = tempfile::tempdir().unwrap();
        let sys = sys.path();
        add_node(sys, 1, 0x4300);
        add_node(sys, 2, 0x0302);
        add_figures(sys, "class/drm/renderD129/device", Some(8 * GIB), GIB);
        add_figures(sys, "bus/pci/devices/0000:03:00.0", Some(16 * GIB), GIB);
        let find = |bdf| Gpu::find_under(sys, PciAddress { domain: 0, bdf });

        assert_eq!(find(0x4300).unwrap().vram().unwrap().free_bytes(), 6 * GIB);
        let partition = find(0x0302).unwrap();
        assert_eq!(partition.vram().unwrap().total_bytes, 16 * GIB);
        assert!(partition.process_vram_path(7).ends_with("proc/7/vram_1002"));
        let absent = find(0x0500).unwrap_err();
        assert_eq!(absent.source.to_string(), "it has no GPU at 0000:05:00.0");
    }

    #[test]
    fn host_ram_is_told_from_a_gpus_own_memory() {
        for (case, vram_gib, gtt_gib, pool_gib, expected) in [
            ("discrete", Some(16), 32, 16, false),
            ("discrete, with as much GTT", Some(16), 16, 16, false),
            ("partition", Some(192), 512, 48, false),
            ("APU on its carve-out", Some(4), 14, 4, false),
            ("APU on GTT", Some(1), 15, 15, true),
            (
                "APU on GTT, with a larger carve-out",
                Some(96),
                16,
                16,
                true,
            ),
            ("APU with no carve-out", None, 512, 128, true),
        ] {
            let sys = tempfile::tempdir().unwrap();
            add_node(sys.path(), 1, 0x300);
            let vram_bytes = vram_gib.map(|gib| gib * GIB);
            add_figures(
                sys.path(),
                "class/drm/renderD129/device",
                vram_bytes,
                gtt_gib * GIB,
            );
            let gpu = Gpu::find_under(
                sys.path(),
                PciAddress {
                    domain: 0,
                    bdf: 0x300,
                },
            )
            .unwrap();
            assert_eq!(
                gpu.pool_is_host_ram(pool_gib * GIB).unwrap(),
                expected,
                "{case}"
            );
        }
    }
}
