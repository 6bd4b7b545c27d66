//! The amdgpu driver and its cards, from sysfs.
//!
//! The version of the KFD interface is in no file, so one `unsafe` ioctl asks for it.

use std::fs::File;

use hsa_stress_scenario::text::bytes;
use rustix::ioctl::{Getter, Opcode, ioctl, opcode};

use super::{StackRecord, Sysroot};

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

pub(super) fn describe(stack: &mut StackRecord, root: &Sysroot) {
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
            let value = root.read(format!("{folder}/{name}"));
            stack.optional_fact(format!("{module}.parameter.{name}"), value);
        }
    }
    let mut addresses: Vec<_> = root.list(CARDS).filter(|name| name.contains(':')).collect();
    addresses.sort();
    for (index, address) in addresses.iter().enumerate() {
        describe_card(stack, root, &format!("card.{index}"), address);
    }
}

fn describe_card(stack: &mut StackRecord, root: &Sysroot, card: &str, address: &str) {
    let read = |file: &str| root.read(format!("{CARDS}/{address}/{file}"));
    stack.optional_reading(format!("{card}.address"), Some(address.to_owned()));
    for (name, file) in CARD_FILES {
        stack.optional_fact(format!("{card}.{name}"), read(file));
    }
    for file in root.list(format!("{CARDS}/{address}/fw_version")) {
        let name = file.trim_end_matches("_fw_version");
        let version = read(&format!("fw_version/{file}"));
        stack.optional_fact(format!("{card}.firmware.{name}"), version);
    }
    for (name, file) in [
        ("vram", "vram"),
        ("visible-vram", "vis_vram"),
        ("gtt", "gtt"),
    ] {
        let size = |what| {
            read(&format!("mem_info_{file}_{what}"))?
                .parse()
                .ok()
                .map(bytes)
        };
        stack.optional_fact(format!("{card}.{name}"), size("total"));
        stack.optional_reading(format!("{card}.{name}-used"), size("used"));
    }
}

#[expect(unsafe_code)]
fn kfd_version(root: &Sysroot) -> Option<[u32; 2]> {
    const GET_VERSION: Opcode = opcode::read::<[u32; 2]>(b'K', 1);
    let kfd = File::open(root.0.join("dev/kfd")).ok()?;
    // SAFETY: this is AMDKFD_IOC_GET_VERSION, which writes two `u32`s and has no other effect.
    unsafe { ioctl(&kfd, Getter::<GET_VERSION, [u32; 2]>::new()) }.ok()
}
