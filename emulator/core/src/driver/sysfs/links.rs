//! The links between topology nodes, from which the runtime picks the engines for a copy.

use std::ops::Range;

use crate::Profile;
use crate::driver::abi::kfd::link_flags::{ENABLED, NON_COHERENT};
use crate::driver::abi::kfd::link_type::{HYPERTRANSPORT, PCIEXPRESS, XGMI};
use crate::profile::{Linux, Package};

/// The distance between two CPU nodes.
const NUMA_DISTANCE: u32 = 32;
/// On a board of eight GPUs, the SDMA engine that is wired nearest to each peer, as a hexadecimal
/// digit. A GPU's own place holds 0.
const NEAREST_ENGINES: [u32; 8] = [
    0x0ec2_48a6,
    0xe02a_846c,
    0xa20c_e648,
    0x2ca0_6e84,
    0x48e6_0ac2,
    0x846e_c02a,
    0xa648_c20e,
    0x6c84_2ae0,
];

/// How one node reaches the memory of another.
#[derive(Clone, Copy)]
pub(super) struct Link {
    from: u32,
    to: u32,
    kind: u32,
    weight: u32,
    /// The least and the most, in MB/s. Zero where Linux does not know.
    bandwidth: (u32, u32),
    flags: u32,
    /// The SDMA engines that Linux recommends, as a mask.
    engines: u32,
    /// Whether it passes through another node.
    pub indirect: bool,
}

fn mask(engines: Range<u32>) -> u32 {
    engines.map(|engine| 1 << engine).sum()
}

impl Link {
    pub fn between(profile: &Profile, from: u32, to: u32) -> Option<Self> {
        let gpu = |node: u32| node.checked_sub(profile.cpu_nodes).map(|gpu| gpu as usize);
        let cpu_link = Self {
            from,
            to,
            kind: HYPERTRANSPORT,
            weight: NUMA_DISTANCE,
            bandwidth: (0, 0),
            flags: 0,
            engines: 0,
            indirect: false,
        };
        let host_link = cpu_link.between_gpu_and_its_cpu(profile);
        let home = |gpu| profile.cpu_node_of(gpu);
        Some(match (gpu(from), gpu(to)) {
            _ if from == to => return None,
            (None, None) => cpu_link,
            (Some(gpu), None) => host_link.across_cpus_if(home(gpu) != to),
            (None, Some(gpu)) if profile.large_bar() => {
                host_link.into_vram().across_cpus_if(home(gpu) != from)
            }
            (Some(a), Some(b)) if profile.xgmi => cpu_link.within_hive(profile, a, b),
            (Some(a), Some(b)) if profile.large_bar() => Self {
                weight: 2 * host_link.weight,
                engines: 0,
                indirect: true,
                ..host_link.into_vram()
            }
            .across_cpus_if(home(a) != home(b)),
            (_, Some(_)) => return None,
        })
    }

    fn between_gpu_and_its_cpu(self, profile: &Profile) -> Self {
        let chip = profile.chip;
        let (kind, weight, bandwidth) = match chip.package {
            Package::UnifiedApu => (XGMI, 13, (819_200, 819_200)),
            // From one lane of the first generation to sixteen of the chip's own.
            _ => (PCIEXPRESS, 20, (312, 2000 * chip.pcie_gigatransfers)),
        };
        Self {
            kind,
            weight,
            bandwidth,
            flags: ENABLED,
            // Linux recommends engines only for a link that runs both ways.
            engines: if profile.large_bar() {
                mask(chip.pcie_sdma_engines())
            } else {
                0
            },
            ..self
        }
    }

    fn within_hive(self, profile: &Profile, from: usize, to: usize) -> Self {
        let is_apu = profile.chip.is_apu();
        let per_link = match profile.linux() {
            Linux::V6_12 => 50_000,
            Linux::V7_2 => 64_000,
        };
        // Two links join each pair of APUs, which makes the runtime split a copy between engines.
        let links = if is_apu { 2 } else { 1 };
        let engines = if !is_apu && profile.gpus == 8 && profile.untidy.partitions == 1 {
            1 << (NEAREST_ENGINES[from] >> (28 - 4 * to) & 0xf)
        } else {
            mask(profile.chip.xgmi_sdma_engines())
        };
        Self {
            kind: XGMI,
            weight: 15,
            bandwidth: (per_link, links * per_link),
            flags: ENABLED,
            engines,
            ..self
        }
    }

    /// Access to VRAM over PCIe is not coherent.
    fn into_vram(mut self) -> Self {
        if self.kind == PCIEXPRESS {
            self.flags |= NON_COHERENT;
        }
        self
    }

    /// Lengthens the link by the hop from one CPU node to another.
    fn across_cpus_if(self, crosses: bool) -> Self {
        if !crosses {
            return self;
        }
        Self {
            weight: self.weight + NUMA_DISTANCE,
            bandwidth: (0, 0),
            engines: 0,
            indirect: true,
            ..self
        }
    }

    pub fn properties(&self, profile: &Profile) -> Vec<(&'static str, u64)> {
        let engines = ("recommended_sdma_engine_id_mask", self.engines);
        [
            ("type", self.kind),
            ("version_major", 0),
            ("version_minor", 0),
            ("node_from", self.from),
            ("node_to", self.to),
            ("weight", self.weight),
            ("min_latency", 0),
            ("max_latency", 0),
            ("min_bandwidth", self.bandwidth.0),
            ("max_bandwidth", self.bandwidth.1),
            ("recommended_transfer_size", 0),
        ]
        .into_iter()
        .chain((profile.kfd_minor >= 17).then_some(engines))
        .chain([("flags", self.flags)])
        .map(|(name, value)| (name, value.into()))
        .collect()
    }
}
