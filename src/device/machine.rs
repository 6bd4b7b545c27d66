//! Whether this machine has an AMD GPU that we can use and, if not, what stands in the way.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hsa_mem::PciAddress;

use crate::cache::env_path;

const KFD: &str = "dev/kfd";
/// Through this, WSL lends the GPUs of Windows, whoever made them.
const DXG: &str = "dev/dxg";
const PCI_DEVICES: &str = "sys/bus/pci/devices";
const KFD_NODES: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";

/// Why the hardware cannot be used. Each message ends in its remedy.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unusable {
    #[error(
        "there is no AMD GPU on the PCI bus, and no /dev/kfd\n  \
         remedy: use a machine with one, or pass --device emulated"
    )]
    NoGpu,
    #[error(
        "this is WSL, where Windows drives the GPU (through /dev/dxg), and hsa-stress tests only \
         the amdgpu driver's /dev/kfd\n  \
         remedy: boot Linux itself to test the GPU, or pass --device emulated"
    )]
    Wsl,
    #[error(
        "there is an AMD GPU at {address}, but no /dev/kfd, as the amdgpu driver is not loaded\n  \
         remedy: run `sudo modprobe amdgpu`, and read `dmesg` if that fails"
    )]
    NoDriver { address: String },
    #[error(
        "there is an AMD GPU at {address} and its driver is loaded, but there is no /dev/kfd\n  \
         remedy: start a container with `--device /dev/kfd --device /dev/dri`; on a host, look \
         for kfd in `dmesg`"
    )]
    NoKfd { address: String },
    #[error(
        "no permission to open /{node}, which belongs to group {group}\n  \
         remedy: run `sudo usermod -aG {group} $USER` and log in again; start a container with \
         `--group-add {group}`; under a scheduler, ask for a GPU"
    )]
    NoPermission { node: String, group: String },
    #[error(
        "cannot open /{node}: {cause}\n  \
         remedy: look for amdgpu in `dmesg`; the GPU may need a reset"
    )]
    Broken { node: String, cause: io::Error },
    #[error(
        "/dev/kfd opens, but the driver offers this process no GPU\n  \
         remedy: under a scheduler, ask for a GPU; otherwise look for amdgpu in `dmesg`, as the \
         card has failed or is not supported"
    )]
    NoComputeNode,
    #[error(
        "/dev/kfd opens, but /{node} is missing\n  \
         remedy: start the container with `--device /dev/dri`"
    )]
    NoRenderNode { node: String },
}

/// A machine, as seen through its file system.
pub(crate) struct Machine {
    root: PathBuf,
}

impl Machine {
    /// This machine, or the imitation of one in the folder `HSA_STRESS_SYSROOT`.
    pub(crate) fn current() -> Self {
        Self {
            root: env_path("HSA_STRESS_SYSROOT").unwrap_or_else(|| "/".into()),
        }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// Whether anything suggests that this machine is meant to have a working GPU.
    pub(crate) fn expects_gpu(&self) -> bool {
        self.has(KFD) || self.has("opt/rocm") || self.first_gpu_address().is_some()
    }

    /// The PCI addresses of the GPUs that are open to us, in the runtime's order. There is at least
    /// one. Containers and schedulers often hide the rest, which is no fault.
    pub(crate) fn usable_gpus(&self) -> Result<Vec<String>, Unusable> {
        self.open(KFD, || match self.first_gpu_address() {
            _ if self.is_wsl() => Unusable::Wsl,
            None => Unusable::NoGpu,
            Some(address) if self.has("sys/module/amdgpu") => Unusable::NoKfd { address },
            Some(address) => Unusable::NoDriver { address },
        })?;

        let (mut usable, mut obstacles) = (Vec::new(), Vec::new());
        for Gpu { address, node } in self.gpus().into_values() {
            match self.open(&node, || Unusable::NoRenderNode { node: node.clone() }) {
                Ok(()) => usable.push(address),
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
        if !usable.is_empty() {
            return Ok(usable);
        }
        // A node that is there but shut says more than one that is hidden.
        let is_hidden = |obstacle: &Unusable| matches!(obstacle, Unusable::NoRenderNode { .. });
        Err(obstacles
            .into_iter()
            .min_by_key(is_hidden)
            .unwrap_or(Unusable::NoComputeNode))
    }

    /// A container on WSL may lack the device, but shares the kernel.
    fn is_wsl(&self) -> bool {
        let kernel = fs::read_to_string(self.root.join("proc/sys/kernel/osrelease"));
        self.has(DXG) || kernel.is_ok_and(|name| name.to_lowercase().contains("microsoft"))
    }

    fn has(&self, path: &str) -> bool {
        self.root.join(path).exists()
    }

    fn open(&self, node: &str, missing: impl FnOnce() -> Unusable) -> Result<(), Unusable> {
        let path = self.root.join(node);
        let Err(cause) = File::options().read(true).write(true).open(&path) else {
            return Ok(());
        };
        let node = node.to_owned();
        Err(match cause.kind() {
            ErrorKind::NotFound => missing(),
            ErrorKind::PermissionDenied => Unusable::NoPermission {
                node,
                group: self.group_of(&path).unwrap_or_else(|| "render".to_owned()),
            },
            _ => Unusable::Broken { node, cause },
        })
    }

    /// The name of the group that owns `path`, or its number if it has none here.
    fn group_of(&self, path: &Path) -> Option<String> {
        let id = fs::metadata(path).ok()?.gid().to_string();
        let groups = fs::read_to_string(self.root.join("etc/group")).unwrap_or_default();
        let line = groups.lines().find(|l| l.split(':').nth(2) == Some(&id));
        Some(
            line.and_then(|l| l.split(':').next())
                .unwrap_or(&id)
                .to_owned(),
        )
    }

    fn folders_in(&self, path: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
        let entries = fs::read_dir(self.root.join(path));
        entries.into_iter().flatten().flatten()
    }

    fn first_gpu_address(&self) -> Option<String> {
        const AMD: &str = "0x1002";
        // Instinct cards from the MI300 on are "processing accelerators", not displays.
        const CLASSES: [&str; 2] = ["0x03", "0x12"];
        let is_gpu = |device: &fs::DirEntry| {
            let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
            read("vendor").trim() == AMD && CLASSES.iter().any(|c| read("class").starts_with(c))
        };
        let gpus = self.folders_in(PCI_DEVICES).filter(is_gpu);
        gpus.map(|gpu| gpu.file_name().display().to_string()).min()
    }

    /// The GPUs that the driver describes to us, by their number in its topology.
    fn gpus(&self) -> BTreeMap<u32, Gpu> {
        let read = |node: fs::DirEntry| {
            let properties = fs::read_to_string(node.path().join("properties")).ok()?;
            Some((
                node.file_name().to_str()?.parse().ok()?,
                Gpu::parse(&properties)?,
            ))
        };
        self.folders_in(KFD_NODES).filter_map(read).collect()
    }
}

struct Gpu {
    address: String,
    /// Its render node, from the root.
    node: String,
}

impl Gpu {
    /// Reads a topology node's `name value` lines. A CPU's has no render node.
    fn parse(properties: &str) -> Option<Self> {
        let property = |wanted| {
            let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
            pairs
                .find(|&(name, _)| name == wanted)?
                .1
                .parse::<u32>()
                .ok()
        };
        let minor = property("drm_render_minor").filter(|&minor| minor != 0)?;
        let address = PciAddress {
            domain: property("domain").unwrap_or(0),
            // The partitions of a card differ in the function's bits, and share its counters.
            bdf: u16::try_from(property("location_id")?).ok()? & !7,
        };
        Some(Self {
            address: address.to_string(),
            node: format!("dev/dri/renderD{minor}"),
        })
    }
}
