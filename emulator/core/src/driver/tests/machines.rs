//! What each kind of machine says of itself, and the limits that Linux works out for it.

use super::{MIB, Process};
use crate::Errno;
use crate::driver::PAGE;
use crate::driver::abi::kfd::alloc_flags::{GTT, USERPTR, VRAM};

const VA: u64 = 1 << 32;
const GIB: u64 = 1 << 30;

impl Process {
    /// The values of `names` in a `properties` file under the topology's nodes.
    fn properties<const N: usize>(&self, folder: &str, names: [&str; N]) -> [Option<u64>; N] {
        let path = format!("/sys/class/kfd/kfd/topology/nodes/{folder}/properties");
        let text = self.text(&path).unwrap();
        names.map(|name| {
            let mut pairs = text.lines().filter_map(|line| line.split_once(' '));
            Some(pairs.find(|(key, _)| *key == name)?.1.parse().unwrap())
        })
    }

    #[track_caller]
    fn assert_largest(&self, flags: u32, bytes: u64) {
        assert_eq!(
            self.allocate(0, VA, bytes + PAGE, flags),
            Err(Errno::ENOMEM)
        );
        self.free(self.allocate(0, VA, bytes, flags).unwrap().handle)
            .unwrap();
    }
}

fn machine(interface: &str, ram: &str, gpu: &str) -> Process {
    Process::on(&format!(
        "driver.kfd-interface = '{interface}'\nhost.ram = '{ram}'\n[gpu]\n{gpu}"
    ))
}

#[test]
fn debug_firmware_is_reported_where_linux_finds_it() {
    for (interface, gpu, expected) in [
        ("1.13", "chip = 'gfx1030'", 0x2800_2280),
        ("1.12", "chip = 'gfx1030'", 0x0800_2280),
        (
            "1.23",
            "chip = 'gfx1030'\ndebug-firmware = false",
            0x0800_2280,
        ),
        ("1.23", "chip = 'gfx1035'", 0x0800_2280),
        ("1.23", "chip = 'gfx1151'", 0x2800_2280),
        ("1.23", "chip = 'gfx942'", 0x2800_2280),
    ] {
        let process = machine(interface, "8 GiB", &format!("vram = '1 GiB'\n{gpu}"));
        assert_eq!(
            process.properties("1", ["capability"]),
            [Some(expected)],
            "{gpu}"
        );
    }
}

#[test]
fn nodes_give_the_size_of_a_save_area() {
    for (profile, node, save_area, control_stack) in [
        ("radeon", "1", 25_096_192, 28_672),
        ("strix-halo", "1", 19_185_664, 16_384),
        ("mi300x-8", "2", 23_203_840, 12_288),
        ("mi300a", "4", 23_203_840, 12_288),
    ] {
        let found = Process::on(profile).properties(node, ["cwsr_size", "ctl_stack_size"]);
        assert_eq!(found, [save_area, control_stack].map(Some), "{profile}");
    }
}

#[test]
fn links_have_bandwidths_and_recommend_engines() {
    let names = [
        "node_to",
        "type",
        "weight",
        "min_bandwidth",
        "max_bandwidth",
        "recommended_sdma_engine_id_mask",
        "flags",
    ];
    for (profile, link, expected) in [
        ("radeon", "1/io_links/0", [0, 2, 20, 312, 32_000, 0xf, 1]),
        ("radeon", "0/io_links/0", [1, 2, 20, 312, 32_000, 0xf, 3]),
        ("small-bar", "1/io_links/0", [0, 2, 20, 312, 32_000, 0, 1]),
        (
            "mi300x-8",
            "2/io_links/1",
            [3, 11, 15, 50_000, 50_000, 1 << 14, 1],
        ),
        (
            "mi300x-8",
            "9/io_links/2",
            [3, 11, 15, 50_000, 50_000, 1 << 12, 1],
        ),
        ("mi300x-8", "2/p2p_links/0", [1, 2, 52, 0, 0, 0, 1]),
        (
            "mi300a",
            "5/io_links/0",
            [1, 11, 13, 819_200, 819_200, 3, 1],
        ),
        (
            "mi300a",
            "5/io_links/1",
            [4, 11, 15, 64_000, 128_000, 0xffc, 1],
        ),
    ] {
        let found = Process::on(profile).properties(link, names);
        assert_eq!(found, expected.map(Some), "{profile} {link}");
    }
}

#[test]
fn the_page_structures_of_vram_come_out_of_the_system_budget() {
    let limit = 14 * GIB + 256 * MIB;
    for (interface, gpu, expected) in [
        (
            "1.17",
            "chip = 'gfx1030'\nvram = '16 GiB'\ncount = 2",
            limit - 512 * MIB,
        ),
        ("1.17", "chip = 'gfx1035'\nvram = '8 GiB'", limit),
        (
            "1.23",
            "chip = 'gfx1035'\nvram = '8 GiB'",
            limit - 128 * MIB,
        ),
        ("1.23", "chip = 'gfx1035'\nvram = '4 GiB'", limit),
        // They would take more RAM than there is.
        (
            "1.17",
            "chip = 'gfx942'\nvram = '192 GiB'\ncount = 8",
            limit,
        ),
    ] {
        machine(interface, "16 GiB", gpu).assert_largest(USERPTR, expected);
    }
}

#[test]
fn linux_7_2_serves_an_apu_from_the_larger_of_gtt_and_the_carve_out() {
    let shared = Process::on("strix-halo");
    assert_eq!(shared.available(0), 64 * GIB);
    shared.assert_largest(VRAM, 64 * GIB);
    shared.allocate(0, VA, GIB, VRAM).unwrap();
    assert_eq!(
        ["gtt_used", "vram_used"].map(|name| shared.card(0, name)),
        [GIB, 4 * MIB + PAGE]
    );

    let carved = machine("1.23", "64 GiB", "chip = 'gfx1151'\nvram = '32 GiB'");
    carved.assert_largest(VRAM, 32 * GIB - 12 * MIB);
    carved.allocate(0, VA, GIB, VRAM).unwrap();
    assert_eq!(
        ["gtt_used", "vram_used"].map(|name| carved.card(0, name)),
        [0, GIB + 4 * MIB + PAGE]
    );
}

#[test]
fn each_mi300a_gets_its_share_of_gtt() {
    let process = Process::on("mi300a");
    assert_eq!(
        process.properties("4/mem_banks/0", ["size_in_bytes"]),
        [Some(64 * GIB)]
    );
    // Page tables are allowed 1/16384 of all memory.
    process.assert_largest(VRAM, 64 * GIB - 32 * MIB);
    process.allocate(1, VA, 60 * GIB, VRAM).unwrap();
    process.assert_largest(GTT, 196 * GIB);
    assert_eq!(
        [0, 1].map(|gpu| process.card(gpu, "gtt_used")),
        [PAGE, 60 * GIB + PAGE]
    );

    let vram_total = "/sys/class/drm/card0/device/mem_info_vram_total";
    assert_eq!(process.figure(vram_total), Err(Errno::ENOENT));
    assert_eq!(
        machine("1.17", "128 GiB", "chip = 'gfx942-apu'").figure(vram_total),
        Ok(0)
    );
}
