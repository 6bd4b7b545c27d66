//! The amdgpu driver and its cards, from sysfs.
//!
//! The version of the KFD interface is in no file, so one `unsafe` ioctl asks for it.

use std::fs::File;

use hsa_stress_scenario::text::bytes;
use rustix::ioctl::{Getter, Opcode, ioctl, opcode};

use super::{Root, StackRecord};

const CARDS: &str = "sys/bus/pci/drivers/amdgpu";

/// The DKMS package installs its own copy of `ttm` under another name.
const MODULES: [&str; 3] = ["amdgpu", "ttm", "amdttm"];

/// A card's files that say what it is. Its serial number and unique id stay out.
const CARD_FILES: [(&str, &str); 6] = [
    ("product", "product_name"),
    ("device-id", "device"),
    ("revision", "revision"),
    ("vbios", "vbios_version"),
    ("compute-partition", "current_compute_partition"),
    ("memory-partition", "current_memory_partition"),
];

pub(super) fn describe(stack: &mut StackRecord, root: &Root) {
    // Only AMD's packaged driver declares a version of its own.
    match root.read("sys/module/amdgpu/version") {
        Some(version) => stack.fact("amdgpu.version", format!("{version} (DKMS)")),
        None => stack.fact("amdgpu.version", "in-tree"),
    }
    if let Some([major, minor]) = kfd_version(root) {
        stack.fact("kfd.version", format!("{major}.{minor}"));
    }
    for module in MODULES {
        let folder = format!("sys/module/{module}/parameters");
        for name in root.list(&folder) {
            if let Some(value) = root.read(format!("{folder}/{name}")) {
                stack.fact(format!("{module}.parameter.{name}"), value);
            }
        }
    }
    let mut addresses: Vec<_> = root.list(CARDS).filter(|name| name.contains(':')).collect();
    addresses.sort();
    for (index, address) in addresses.iter().enumerate() {
        describe_card(stack, root, &format!("card.{index}"), address);
    }
}

fn describe_card(stack: &mut StackRecord, root: &Root, card: &str, address: &str) {
    let read = |file: &str| root.read(format!("{CARDS}/{address}/{file}"));
    let size = |file: String| read(&file)?.parse().ok().map(bytes);
    stack.reading(format!("{card}.address"), address);
    for (name, file) in CARD_FILES {
        if let Some(value) = read(file) {
            stack.fact(format!("{card}.{name}"), value);
        }
    }
    for file in root.list(format!("{CARDS}/{address}/fw_version")) {
        if let Some(version) = read(&format!("fw_version/{file}")) {
            let name = file.trim_end_matches("_fw_version");
            stack.fact(format!("{card}.firmware.{name}"), version);
        }
    }
    for (name, file) in [
        ("vram", "vram"),
        ("visible-vram", "vis_vram"),
        ("gtt", "gtt"),
    ] {
        if let Some(total) = size(format!("mem_info_{file}_total")) {
            stack.fact(format!("{card}.{name}"), total);
        }
        if let Some(used) = size(format!("mem_info_{file}_used")) {
            stack.reading(format!("{card}.{name}-used"), used);
        }
    }
}

#[expect(unsafe_code)]
fn kfd_version(root: &Root) -> Option<[u32; 2]> {
    const GET_VERSION: Opcode = opcode::read::<[u32; 2]>(b'K', 1);
    let kfd = File::open(root.0.join("dev/kfd")).ok()?;
    // SAFETY: this is AMDKFD_IOC_GET_VERSION, which writes two `u32`s and has no other effect.
    unsafe { ioctl(&kfd, Getter::<GET_VERSION, [u32; 2]>::new()) }.ok()
}
