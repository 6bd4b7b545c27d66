//! The GPUs that the driver can pose as, from AMD's product specifications.

/// What is fixed in silicon.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Chip {
    pub name: &'static str,
    pub product: &'static str,
    pub gfx_target_version: u32,
    pub pci_device: u32,
    pub pci_revision: u32,
    pub drm_family: u32,
    pub compute_units: u32,
    pub simds_per_unit: u32,
    pub waves_per_simd: u32,
    pub wavefront_size: u32,
    /// Shader engines on each compute die.
    pub shader_engines: u32,
    pub arrays_per_engine: u32,
    pub compute_dies: u32,
    pub clock_mhz: u32,
    pub memory_bus_bits: u32,
    pub memory_clock_mhz: u32,
    pub sdma_engines: u32,
    pub xgmi_sdma_engines: u32,
    pub sdma_queues_per_engine: u32,
    /// Whether it can retry a page fault.
    pub xnack: bool,
    /// Whether it shares a package, and memory, with the CPU.
    pub integrated: bool,
    /// The oldest runtime that is known to start on it: its library version and ROCm release.
    pub oldest_runtime: ((u64, u64), &'static str),
}

const GFX1030: Chip = Chip {
    name: "gfx1030",
    product: "AMD Radeon RX 6800 XT",
    gfx_target_version: 100300,
    pci_device: 0x73bf,
    pci_revision: 0xc1,
    drm_family: 143,
    compute_units: 72,
    simds_per_unit: 2,
    waves_per_simd: 16,
    wavefront_size: 32,
    shader_engines: 4,
    arrays_per_engine: 2,
    compute_dies: 1,
    clock_mhz: 2250,
    memory_bus_bits: 256,
    memory_clock_mhz: 1000,
    sdma_engines: 4,
    xgmi_sdma_engines: 0,
    sdma_queues_per_engine: 8,
    xnack: false,
    integrated: false,
    oldest_runtime: ((1, 5), "5.2"),
};

const GFX1035: Chip = Chip {
    name: "gfx1035",
    product: "AMD Radeon 680M",
    gfx_target_version: 100305,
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
    integrated: true,
    ..GFX1030
};

const GFX942: Chip = Chip {
    name: "gfx942",
    product: "AMD Instinct MI300X",
    gfx_target_version: 90402,
    pci_device: 0x74a1,
    pci_revision: 0,
    drm_family: 141,
    compute_units: 304,
    simds_per_unit: 4,
    waves_per_simd: 8,
    wavefront_size: 64,
    shader_engines: 4,
    arrays_per_engine: 1,
    compute_dies: 8,
    clock_mhz: 2100,
    memory_bus_bits: 8192,
    memory_clock_mhz: 1300,
    sdma_engines: 2,
    xgmi_sdma_engines: 14,
    sdma_queues_per_engine: 8,
    xnack: true,
    integrated: false,
    oldest_runtime: ((1, 12), "6.0"),
};

impl Chip {
    pub const ALL: [&Self; 3] = [&GFX1030, &GFX1035, &GFX942];
}
