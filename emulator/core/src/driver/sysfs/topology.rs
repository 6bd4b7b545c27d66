//! KFD's topology: the CPU nodes, then the GPUs, each with its memory and its links.

use super::devices::AMD;
use super::links::Link;
use super::{KFD, Node, Tree};
use crate::Profile;
use crate::driver::PAGE;
use crate::driver::abi::kfd::{cache_type, capability, heap_type};
use crate::driver::device::Budgets;
use crate::driver::kernel::GpuIndex;
use crate::profile::{Linux, Package};

/// Four watch points, and doorbells that take a 64-bit index.
const BASE_CAPABILITIES: u32 = capability::WATCH_POINTS_SUPPORTED
    | 2 << capability::WATCH_POINTS_TOTALBITS_SHIFT
    | capability::DOORBELL_TYPE_2_0 << capability::DOORBELL_TYPE_TOTALBITS_SHIFT;
const HIVE_ID: u64 = 0xe301_a7ed_0000_1000;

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
        // A CPU that is on XGMI joins the hive of its GPU.
        let gpu = GpuIndex::all(profile).find(|gpu| profile.cpu_node_of(gpu.0) == node);
        let gpu = gpu.filter(|_| profile.chip.package == Package::UnifiedApu);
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
            ("hive_id", gpu.map_or(0, |gpu| hive_id(profile, gpu))),
            ("max_engine_clk_ccompute", 3000),
        ];
        add_node(
            tree,
            profile,
            node,
            0,
            &own,
            [heap_type::SYSTEM, node_ram, 64, 3200],
        );
    }
    let chip = profile.chip;
    let heap = if profile.large_bar() {
        heap_type::FB_PUBLIC
    } else {
        heap_type::FB_PRIVATE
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

fn hive_id(profile: &Profile, gpu: GpuIndex) -> u64 {
    match profile.chip.package {
        _ if profile.xgmi => HIVE_ID,
        Package::UnifiedApu => (gpu.pci_bus() << 8).into(),
        _ => 0,
    }
}

fn capabilities(profile: &Profile) -> u32 {
    let only_if = |condition, flag| if condition { flag } else { 0 };
    BASE_CAPABILITIES
        | only_if(profile.kfd_minor >= 5, capability::SVMAPI_SUPPORTED)
        | only_if(
            profile.kfd_minor >= 13 && profile.debug_firmware,
            capability::TRAP_DEBUG_FIRMWARE_SUPPORTED,
        )
        | only_if(
            profile.chip.package == Package::UnifiedApu,
            capability::FLAGS_COHERENTHOSTACCESS,
        )
}

fn gpu_properties(profile: &Profile, gpu: GpuIndex) -> Vec<(&'static str, u64)> {
    let chip = profile.chip;
    let arrays = chip.shader_engines * chip.arrays_per_engine * chip.compute_dies;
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
        ("capability", capabilities(profile)),
        ("debug_prop", 0),
        ("sdma_fw_version", 83),
        ("num_xcc", chip.compute_dies),
        ("max_engine_clk_ccompute", 3000),
    ];
    let wide = [
        ("hive_id", hive_id(profile, gpu)),
        ("unique_id", gpu.unique_id()),
    ];
    let save_area = [
        ("cwsr_size", chip.save_area_bytes()),
        ("ctl_stack_size", chip.control_stack_bytes()),
    ];
    narrow
        .into_iter()
        .chain(save_area.into_iter().filter(|_| profile.kfd_minor >= 17))
        .chain((profile.linux() >= Linux::V7_2).then_some(("capability2", 0)))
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
        0 => ("cpu_core_id_base", cache_type::DATA | cache_type::CPU),
        _ => ("simd_id_base", cache_type::DATA | cache_type::HSACU),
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

    let links =
        (0..profile.cpu_nodes + profile.gpus).filter_map(|to| Link::between(profile, node, to));
    let (indirect, direct): (Vec<_>, Vec<_>) = links.partition(|link| link.indirect);
    for (folder, links) in [("io_links", &direct), ("p2p_links", &indirect)] {
        tree.add(format!("{directory}/{folder}"), Node::Directory);
        for (index, link) in links.iter().enumerate() {
            let path = format!("{directory}/{folder}/{index}/properties");
            properties(tree, path, &link.properties(profile));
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
