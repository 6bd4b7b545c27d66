//! The GPUs that the driver can pose as, from AMD's product specifications.

use std::ops::Range;

const KIB: u32 = 1 << 10;
const PAGE: u32 = 4 * KIB;

/// How a GPU is joined to the CPU and to memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Package {
    /// A card with VRAM of its own.
    Discrete,
    /// It shares RAM with the CPU, and firmware carves some out as its VRAM.
    Apu,
    /// It has no VRAM at all, and reaches RAM coherently over XGMI. Linux calls it an "APP APU".
    UnifiedApu,
}

/// What is fixed in silicon.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Chip {
    pub name: &'static str,
    pub product: &'static str,
    pub gfx_target_version: u32,
    /// The versions of its graphics core and its SDMA engines, as the chip reports them.
    pub core_version: [u8; 3],
    pub sdma_version: [u8; 3],
    pub pci_device: u32,
    pub pci_revision: u32,
    pub pci_class: u32,
    pub drm_family: u32,
    pub compute_units: u32,
    pub simds_per_unit: u32,
    pub waves_per_simd: u32,
    pub wavefront_size: u32,
    pub vector_register_bytes_per_unit: u32,
    /// Shader engines on each compute die.
    pub shader_engines: u32,
    pub arrays_per_engine: u32,
    pub compute_dies: u32,
    pub clock_mhz: u32,
    pub memory_bus_bits: u32,
    pub memory_clock_mhz: u32,
    /// The speed of a PCIe lane, in GT/s.
    pub pcie_gigatransfers: u32,
    pub sdma_engines: u32,
    pub xgmi_sdma_engines: u32,
    /// Less those that the kernel keeps for itself.
    pub sdma_queues_per_engine: u32,
    /// Whether it can retry a page fault.
    pub xnack: bool,
    /// Whether Linux trusts any of its firmware to serve a debugger.
    pub debug_firmware: bool,
    pub package: Package,
    /// The oldest runtime that is known to work on it: its library version and ROCm release.
    pub oldest_runtime: ((u64, u64), &'static str),
}

const PCI_CLASS_VGA: u32 = 0x03_0000;
const PCI_CLASS_ACCELERATOR: u32 = 0x12_0000;

const GFX1030: Chip = Chip {
    name: "gfx1030",
    product: "AMD Radeon RX 6800 XT",
    gfx_target_version: 100300,
    core_version: [10, 3, 0],
    sdma_version: [5, 2, 0],
    pci_device: 0x73bf,
    pci_revision: 0xc1,
    pci_class: PCI_CLASS_VGA,
    drm_family: 143,
    compute_units: 72,
    simds_per_unit: 2,
    waves_per_simd: 16,
    wavefront_size: 32,
    vector_register_bytes_per_unit: 256 * KIB,
    shader_engines: 4,
    arrays_per_engine: 2,
    compute_dies: 1,
    clock_mhz: 2250,
    memory_bus_bits: 256,
    memory_clock_mhz: 1000,
    pcie_gigatransfers: 16,
    sdma_engines: 4,
    xgmi_sdma_engines: 0,
    sdma_queues_per_engine: 8,
    xnack: false,
    debug_firmware: true,
    package: Package::Discrete,
    oldest_runtime: ((1, 5), "5.2"),
};

const GFX1035: Chip = Chip {
    name: "gfx1035",
    product: "AMD Radeon 680M",
    gfx_target_version: 100305,
    core_version: [10, 3, 3],
    sdma_version: [5, 2, 3],
    pci_device: 0x1681,
    pci_revision: 0xc8,
    drm_family: 146,
    compute_units: 12,
    shader_engines: 1,
    clock_mhz: 2200,
    memory_bus_bits: 128,
    memory_clock_mhz: 2400,
    sdma_engines: 1,
    sdma_queues_per_engine: 2,
    debug_firmware: false,
    package: Package::Apu,
    ..GFX1030
};

const GFX1151: Chip = Chip {
    name: "gfx1151",
    product: "AMD Radeon 8060S",
    gfx_target_version: 110501,
    core_version: [11, 5, 1],
    sdma_version: [6, 1, 1],
    pci_device: 0x1586,
    pci_revision: 0xc1,
    drm_family: 150,
    compute_units: 40,
    vector_register_bytes_per_unit: 384 * KIB,
    shader_engines: 2,
    clock_mhz: 2900,
    memory_bus_bits: 256,
    memory_clock_mhz: 1000,
    sdma_queues_per_engine: 6,
    debug_firmware: true,
    // Earlier ones start, but Linux refuses their compute queues: the save area is too small.
    oldest_runtime: ((1, 18), "7.2"),
    ..GFX1035
};

const GFX942: Chip = Chip {
    name: "gfx942",
    product: "AMD Instinct MI300X",
    gfx_target_version: 90402,
    core_version: [9, 4, 3],
    sdma_version: [4, 4, 2],
    pci_device: 0x74a1,
    pci_revision: 0,
    pci_class: PCI_CLASS_ACCELERATOR,
    drm_family: 141,
    compute_units: 304,
    simds_per_unit: 4,
    waves_per_simd: 8,
    wavefront_size: 64,
    vector_register_bytes_per_unit: 512 * KIB,
    shader_engines: 4,
    arrays_per_engine: 1,
    compute_dies: 8,
    clock_mhz: 2100,
    memory_bus_bits: 8192,
    memory_clock_mhz: 1300,
    pcie_gigatransfers: 32,
    sdma_engines: 2,
    xgmi_sdma_engines: 14,
    sdma_queues_per_engine: 8,
    xnack: true,
    debug_firmware: true,
    package: Package::Discrete,
    oldest_runtime: ((1, 12), "6.0"),
};

const GFX942_APU: Chip = Chip {
    name: "gfx942-apu",
    product: "AMD Instinct MI300A",
    pci_device: 0x74a0,
    compute_units: 228,
    compute_dies: 6,
    xgmi_sdma_engines: 10,
    package: Package::UnifiedApu,
    ..GFX942
};

impl Chip {
    pub const ALL: [&Self; 5] = [&GFX1030, &GFX1035, &GFX1151, &GFX942, &GFX942_APU];

    pub fn is_apu(&self) -> bool {
        self.package != Package::Discrete
    }

    /// The ids of the SDMA engines for copies to and from the host.
    pub fn pcie_sdma_engines(&self) -> Range<u32> {
        0..self.sdma_engines
    }

    /// The ids of the SDMA engines for copies within a hive.
    pub fn xgmi_sdma_engines(&self) -> Range<u32> {
        self.sdma_engines..self.all_sdma_engines().end
    }

    pub fn all_sdma_engines(&self) -> Range<u32> {
        0..self.sdma_engines + self.xgmi_sdma_engines
    }

    /// The part of a [save area](Self::save_area_bytes) that lists the waves.
    pub fn control_stack_bytes(&self) -> u32 {
        const HEADER_BYTES: u32 = 48;
        let units = self.compute_units / self.compute_dies;
        let (wave_bytes, most) = match self.gfx_target_version / 10_000 {
            9 => (8 * (40 * units).min(512 * self.shader_engines), u32::MAX),
            10 => (12 * 32 * units, 7 * PAGE),
            _ => (12 * 32 * units, u32::MAX),
        };
        (HEADER_BYTES + wave_bytes).next_multiple_of(PAGE).min(most)
    }

    /// The room that a compute queue needs, for each die, to save its waves when it is preempted.
    pub fn save_area_bytes(&self) -> u32 {
        // Scalar registers, local memory and hardware registers take the same on every chip.
        let per_unit = self.vector_register_bytes_per_unit + (16 + 64 + 4) * KIB;
        self.control_stack_bytes() + self.compute_units / self.compute_dies * per_unit
    }
}
