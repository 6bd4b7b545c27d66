//! Profiles: TOML files that describe the machine to emulate.

mod chip;
mod parse;
mod untidy;

use std::fmt;

pub(crate) use chip::{Chip, Package};
pub use parse::ProfileError;
use untidy::Untidy;

/// The most GPUs that a machine has.
pub(crate) const MOST_GPUS: usize = 16;

macro_rules! built_in {
    ($($name:literal),*) => {
        /// The names of the built-in profiles. The first is the default.
        pub const BUILT_IN: &[&str] = &[$($name),*];
        const SOURCES: &[&str] = &[$(include_str!(concat!("../../profiles/", $name, ".toml"))),*];
    };
}

/// The releases of Linux whose behaviour the driver can follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Linux {
    V6_12,
    V7_2,
}

impl Linux {
    /// The release that stands for a version of the KFD interface.
    fn with_kfd_minor(minor: u32) -> Self {
        if minor <= 17 { Self::V6_12 } else { Self::V7_2 }
    }
}

/// A machine to emulate. It prints as a profile file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Profile {
    pub(crate) description: String,
    /// The minor version of the KFD interface, whose major version is 1.
    pub(crate) kfd_minor: u32,
    /// Whether the driver is AMD's own, which has IPC calls that Linux lacks.
    pub(crate) legacy_ipc: bool,
    /// `None` stands for the RAM of the machine that we run on.
    pub(crate) ram_bytes: Option<u64>,
    pub(crate) cpu_nodes: u32,
    pub(crate) chip: &'static Chip,
    pub(crate) gpus: u32,
    /// On an APU, the carve-out.
    pub(crate) vram_bytes: u64,
    /// `None` when the CPU sees all of VRAM.
    pub(crate) bar_bytes: Option<u64>,
    /// Whether requests for VRAM are served from host RAM.
    /// Linux 7.2 decides this [when it boots](Self::booted_with).
    pub(crate) vram_in_host_ram: bool,
    pub(crate) xgmi: bool,
    /// Whether the firmware is new enough to serve a debugger.
    pub(crate) debug_firmware: bool,
    pub(crate) untidy: Box<Untidy>,
}

/// A runtime that predates a profile's GPU.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "the profile's GPU, {} ({}), is too new for this runtime (library {}.{}): use ROCm {} or later, or another profile",
    chip.name, chip.product, found.0, found.1, chip.oldest_runtime.1
)]
pub struct RuntimeTooOld {
    chip: &'static Chip,
    found: (u64, u64),
}

impl Profile {
    built_in!(
        "radeon",
        "small-bar",
        "apu",
        "apu-carveout",
        "strix-halo",
        "mi300x-8",
        "mi300a",
        "tiny",
        "busy",
        "untidy"
    );

    /// The longest profile that [`parse`](Self::parse) takes.
    pub const MAX_BYTES: usize = 64 << 10;

    /// The built-in profile of that name, in any letter case.
    pub fn built_in(name: &str) -> Option<Self> {
        Self::parse(Self::built_in_source(name)?).ok()
    }

    /// The commented text of a built-in profile, for users to copy and edit.
    pub fn built_in_source(name: &str) -> Option<&'static str> {
        let name = crate::names::fold(name);
        Self::BUILT_IN
            .iter()
            .position(|known| *known == name)
            .map(|index| Self::SOURCES[index])
    }

    /// Reads a profile file.
    pub fn parse(text: &str) -> Result<Self, ProfileError> {
        parse::profile(text)
    }

    /// What the profile says of itself.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// How many GPUs the machine has.
    pub fn gpu_count(&self) -> u32 {
        self.gpus
    }

    /// Whether the driver has the calls of ROCr's legacy IPC.
    pub fn has_legacy_ipc(&self) -> bool {
        self.legacy_ipc
    }

    /// Checks that a runtime knows this GPU, given its library version: 1 and 5 for `1.5.0`.
    pub fn check_runtime(&self, major: u64, minor: u64) -> Result<(), RuntimeTooOld> {
        let found = (major, minor);
        if found < self.chip.oldest_runtime.0 {
            return Err(RuntimeTooOld {
                chip: self.chip,
                found,
            });
        }
        Ok(())
    }

    pub(crate) fn linux(&self) -> Linux {
        Linux::with_kfd_minor(self.kfd_minor)
    }

    /// The most RAM that the driver allocates on a machine, which is also the size of GTT.
    pub(crate) fn ttm_limit(ram_bytes: u64) -> u64 {
        ram_bytes / 2 / 4096 * 4096
    }

    /// The machine once the driver has seen its RAM. Linux 7.2 serves an APU from GTT if that is
    /// larger than the carve-out.
    pub(crate) fn booted_with(mut self, ram_bytes: u64) -> Self {
        if self.chip.is_apu() && self.linux() >= Linux::V7_2 {
            self.vram_in_host_ram = self.vram_bytes < Self::ttm_limit(ram_bytes);
        }
        self
    }

    /// The VRAM of a whole card, of which a GPU may be one partition.
    pub(crate) fn card_vram_bytes(&self) -> u64 {
        self.vram_bytes * u64::from(self.untidy.partitions)
    }

    /// Whether the CPU can reach all that a GPU offers as VRAM.
    pub(crate) fn large_bar(&self) -> bool {
        self.bar_bytes.is_none() || self.vram_in_host_ram
    }

    /// Whether one GPU can reach another's VRAM.
    pub(crate) fn peers_reach_vram(&self) -> bool {
        self.xgmi || self.large_bar()
    }

    /// The CPU node that the GPU at `index` hangs from.
    pub(crate) fn cpu_node_of(&self, index: usize) -> u32 {
        index as u32 * self.cpu_nodes / self.gpus
    }
}

impl Default for Profile {
    /// The `radeon` profile.
    fn default() -> Self {
        Self::parse(Self::SOURCES[0]).expect("the built-in profiles are valid")
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = {}", parse::VERSION)?;
        writeln!(
            f,
            "description = {}",
            toml::Value::from(self.description.as_str())
        )?;
        writeln!(f, "[driver]\nkfd-interface = \"1.{}\"", self.kfd_minor)?;
        if self.legacy_ipc {
            writeln!(f, "legacy-ipc = true")?;
        }
        writeln!(f, "[host]\ncpu-nodes = {}", self.cpu_nodes)?;
        if let Some(ram) = self.ram_bytes {
            writeln!(f, "ram = {ram}")?;
        }
        writeln!(
            f,
            "[gpu]\nchip = \"{}\"\ncount = {}",
            self.chip.name, self.gpus
        )?;
        writeln!(f, "xgmi = {}", self.xgmi)?;
        if self.chip.package != Package::UnifiedApu {
            writeln!(f, "vram = {}", self.vram_bytes)?;
            if !self.chip.is_apu() || self.linux() < Linux::V7_2 {
                writeln!(f, "vram-in-host-ram = {}", self.vram_in_host_ram)?;
            }
        }
        writeln!(f, "debug-firmware = {}", self.debug_firmware)?;
        if let Some(bar) = self.bar_bytes {
            writeln!(f, "bar = {bar}")?;
        }
        write!(f, "[untidy]\n{}", self.untidy)
    }
}
