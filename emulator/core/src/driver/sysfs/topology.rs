//! KFD's topology: the CPU nodes, then the GPUs, with their memory and the links between them.

use super::devices::AMD;
use super::{KFD, Node, Tree};
use crate::Profile;
use crate::driver::PAGE;
use crate::driver::kernel::GpuIndex;
use crate::driver::memory::Budgets;

const HEAP_SYSTEM: u64 = 0;
const HEAP_VRAM_PUBLIC: u64 = 1;
const HEAP_VRAM_PRIVATE: u64 = 2;

const CACHE_DATA: u64 = 1;
const CACHE_CPU: u64 = 4;
const CACHE_GPU: u64 = 8;

/// Four watch points, and doorbells that take a 64-bit index.
const CAPABILITY_BASE: u32 = 0x80 | 2 << 8 | 2 << 12;
const CAPABILITY_SVM: u32 = 1 << 27;
const CAPABILITY_DEBUG_FIRMWARE: u32 = 1 << 29;
const HIVE_ID: u64 = 0xe301_a7ed_0000_1000;

#[derive(Clone, Copy)]
struct Link {
    to: u32,
    kind: u32,
    weight: u32,
    /// Whether it passes through another node.
    indirect: bool,
}

const PROCESSOR_BUS: u32 = 1;
const PCIE: u32 = 2;
const XGMI: u32 = 11;

fn properties(tree: &mut Tree, path: String, lines: &[(&str, u64)]) {
    let text = lines
        .iter()
        .map(|(name, value)| format!("{name} {value}\n"))
        .collect();
    tree.add(path, Node::Text(text));
}

pub(super) fn add(
    tree: &mut Tree,
    profile: &Profile,
    budgets: &Budgets,
    ram_bytes: u64,
    cpus: u32,
) {
    tree.text(format!("{KFD}/topology/generation_id"), 1);
    let platform = [("platform_oem", 0), ("platform_id", 0), ("platform_rev", 0)];
    properties(tree, format!("{KFD}/topology/system_properties"), &platform);

    let cores = (cpus / profile.cpu_nodes).max(1);
    let node_ram = ram_bytes / u64::from(profile.cpu_nodes) / PAGE * PAGE;
    for node in 0..profile.cpu_nodes {
        let own = [
            ("cpu_cores_count", cores.into()),
            ("simd_count", 0),
            ("cpu_core_id_base", (node * cores % cpus).into()),
            ("gfx_target_version", 0),
            ("vendor_id", 0),
            ("device_id", 0),
            ("location_id", 0),
            ("domain", 0),
            ("drm_render_minor", 0),
            ("max_engine_clk_ccompute", 3000),
        ];
        add_node(
            tree,
            profile,
            node,
            0,
            &own,
            [HEAP_SYSTEM, node_ram, 64, 3200],
        );
    }
    let chip = profile.chip;
    let heap = if profile.large_bar() {
        HEAP_VRAM_PUBLIC
    } else {
        HEAP_VRAM_PRIVATE
    };
    let bank = [
        heap,
        budgets.vram_bytes,
        chip.memory_bus_bits.into(),
        chip.memory_clock_mhz.into(),
    ];
    for gpu in GpuIndex::all(profile) {
        let node = profile.cpu_nodes + gpu.0 as u32;
        add_node(
            tree,
            profile,
            node,
            gpu.id(),
            &gpu_properties(profile, gpu),
            bank,
        );
        tree.text(format!("{KFD}/topology/nodes/{node}/name"), chip.name);
    }
}

fn gpu_properties(profile: &Profile, gpu: GpuIndex) -> Vec<(&'static str, u64)> {
    let chip = profile.chip;
    let arrays = chip.shader_engines * chip.arrays_per_engine * chip.compute_dies;
    let svm = if profile.kfd_minor >= 5 {
        CAPABILITY_SVM
    } else {
        0
    };
    let debug_firmware = if profile.kfd_minor >= 13 && profile.debug_firmware {
        CAPABILITY_DEBUG_FIRMWARE
    } else {
        0
    };
    let narrow = [
        ("cpu_cores_count", 0),
        ("simd_count", chip.compute_units * chip.simds_per_unit),
        ("cpu_core_id_base", 0),
        ("simd_id_base", 0x8000_1000 + 0x200 * gpu.0 as u32),
        ("max_waves_per_simd", chip.waves_per_simd),
        ("lds_size_in_kb", 64),
        ("gds_size_in_kb", 0),
        ("num_gws", 0),
        ("wave_front_size", chip.wavefront_size),
        ("array_count", arrays),
        ("simd_arrays_per_engine", chip.arrays_per_engine),
        (
            "cu_per_simd_array",
            chip.compute_units.div_ceil(arrays).next_multiple_of(2),
        ),
        ("simd_per_cu", chip.simds_per_unit),
        ("max_slots_scratch_cu", 32),
        ("gfx_target_version", chip.gfx_target_version),
        ("vendor_id", AMD),
        ("device_id", chip.pci_device),
        ("location_id", gpu.pci_bus() << 8),
        ("domain", GpuIndex::PCI_DOMAIN),
        ("drm_render_minor", gpu.render_minor()),
        ("num_sdma_engines", chip.sdma_engines),
        ("num_sdma_xgmi_engines", chip.xgmi_sdma_engines),
        ("num_sdma_queues_per_engine", chip.sdma_queues_per_engine),
        ("num_cp_queues", 8),
        ("max_engine_clk_fcompute", chip.clock_mhz),
        ("local_mem_size", 0),
        ("fw_version", 120),
        ("capability", CAPABILITY_BASE | svm | debug_firmware),
        ("debug_prop", 0),
        ("sdma_fw_version", 83),
        ("num_xcc", chip.compute_dies),
        ("max_engine_clk_ccompute", 3000),
    ];
    let wide = [
        ("hive_id", if profile.xgmi { HIVE_ID } else { 0 }),
        ("unique_id", gpu.unique_id()),
    ];
    narrow
        .into_iter()
        .map(|(name, value)| (name, value.into()))
        .chain(wide)
        .collect()
}

/// `bank` is the heap's type, size, width and clock.
fn add_node(
    tree: &mut Tree,
    profile: &Profile,
    node: u32,
    gpu_id: u32,
    own: &[(&str, u64)],
    bank: [u64; 4],
) {
    let directory = format!("{KFD}/topology/nodes/{node}");
    tree.text(format!("{directory}/gpu_id"), gpu_id);
    tree.text(format!("{directory}/name"), "");
    // With no cache listed for a CPU node, the runtime looks for that node on the real machine.
    let (first_processor, cache_type) = match gpu_id {
        0 => ("cpu_core_id_base", CACHE_DATA | CACHE_CPU),
        _ => ("simd_id_base", CACHE_DATA | CACHE_GPU),
    };
    let first_processor = own.iter().find(|(name, _)| *name == first_processor);
    let cache = [
        ("processor_id_low", first_processor.map_or(0, |(_, id)| *id)),
        ("level", 1),
        ("size", 32),
        ("cache_line_size", 64),
        ("type", cache_type),
    ];
    properties(tree, format!("{directory}/caches/0/properties"), &cache);
    let [heap, bytes, width, clock] = bank;
    let bank = [
        ("heap_type", heap),
        ("size_in_bytes", bytes),
        ("flags", 0),
        ("width", width),
        ("mem_clk_max", clock),
    ];
    properties(tree, format!("{directory}/mem_banks/0/properties"), &bank);

    let links = (0..profile.cpu_nodes + profile.gpus).filter_map(|to| link(profile, node, to));
    let (indirect, direct): (Vec<_>, Vec<_>) = links.partition(|link| link.indirect);
    for (folder, links) in [("io_links", &direct), ("p2p_links", &indirect)] {
        tree.add(format!("{directory}/{folder}"), Node::Directory);
        for (index, link) in links.iter().enumerate() {
            let lines = [
                ("type", link.kind),
                ("version_major", 0),
                ("version_minor", 0),
                ("node_from", node),
                ("node_to", link.to),
                ("weight", link.weight),
                ("min_latency", 0),
                ("max_latency", 0),
                ("min_bandwidth", 0),
                (
                    "max_bandwidth",
                    if link.kind == XGMI { 64_000 } else { 32_000 },
                ),
                ("recommended_transfer_size", 0),
                ("flags", 1),
            ];
            let lines = lines.map(|(name, value)| (name, value.into()));
            properties(
                tree,
                format!("{directory}/{folder}/{index}/properties"),
                &lines,
            );
        }
    }

    let counts = [
        ("mem_banks_count", 1),
        ("caches_count", 1),
        ("io_links_count", direct.len() as u64),
        ("p2p_links_count", indirect.len() as u64),
    ];
    properties(
        tree,
        format!("{directory}/properties"),
        &[&own[..2], &counts, &own[2..]].concat(),
    );
}

/// How node `from` reaches the memory of node `to`, if it does.
fn link(profile: &Profile, from: u32, to: u32) -> Option<Link> {
    let home = |node: u32| {
        node.checked_sub(profile.cpu_nodes)
            .map(|gpu| profile.cpu_node_of(gpu as usize))
    };
    // A GPU's link to a CPU node other than its own crosses the processors' bus as well.
    let over_pcie = |near: bool| (PCIE, if near { 20 } else { 52 }, !near);
    let (kind, weight, indirect) = match (home(from), home(to)) {
        _ if from == to => return None,
        (None, None) => (PROCESSOR_BUS, 32, false),
        (Some(home), None) => over_pcie(home == to),
        (_, Some(_)) if !profile.peers_reach_vram() => return None,
        (None, Some(_)) if !profile.large_bar() => return None,
        (None, Some(home)) => over_pcie(home == from),
        (Some(_), Some(_)) if profile.xgmi => (XGMI, 15, false),
        (Some(a), Some(b)) => (PCIE, if a == b { 40 } else { 72 }, true),
    };
    Some(Link {
        to,
        kind,
        weight,
        indirect,
    })
}
