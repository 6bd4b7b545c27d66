//! The device nodes, and each card's directory with its memory counters.

use super::{Counter, DRM_MAJOR, KFD, Node, Tree};
use crate::Profile;
use crate::driver::device::Budgets;
use crate::driver::kernel::GpuIndex;
use crate::profile::Linux;

pub(super) const AMD: u32 = 0x1002;

pub(super) fn add(tree: &mut Tree, profile: &Profile, budgets: &Budgets) {
    tree.add("/dev/kfd".into(), Node::Kfd);
    tree.add(format!("{KFD}/proc"), Node::Directory);
    tree.link("/sys/class/kfd/kfd".into(), KFD);
    // Tools check that the module is loaded, some through `lsmod`.
    tree.text(
        "/proc/modules".into(),
        "amdgpu 4096 0 - Live 0x0000000000000000",
    );
    for (name, text) in [("initstate", "live"), ("coresize", "4096"), ("refcnt", "0")] {
        tree.text(format!("/sys/module/amdgpu/{name}"), text);
    }
    // Only AMD's own driver gives its version.
    if profile.legacy_ipc {
        tree.text("/sys/module/amdgpu/version".into(), "6.12.12");
    }
    tree.add("/sys/module/amdgpu/holders".into(), Node::Directory);
    for gpu in GpuIndex::all(profile) {
        add_card(tree, profile, budgets, gpu);
    }
}

fn add_card(tree: &mut Tree, profile: &Profile, budgets: &Budgets, gpu: GpuIndex) {
    let chip = profile.chip;
    let address = format!("{:04x}:{:02x}:00.0", GpuIndex::PCI_DOMAIN, gpu.pci_bus());
    let device = format!("/sys/devices/pci{:04x}:00/{address}", GpuIndex::PCI_DOMAIN);
    tree.link(format!("/sys/bus/pci/devices/{address}"), &device);
    tree.link(format!("{device}/subsystem"), "/sys/bus/pci");

    let card_vram = profile.card_vram_bytes();
    let uevent = format!(
        "DRIVER=amdgpu\nPCI_ID={AMD:04X}:{:04X}\nPCI_SLOT_NAME={address}",
        chip.pci_device
    );
    let numa_node = if profile.cpu_nodes > 1 {
        i64::from(profile.cpu_node_of(gpu.0))
    } else {
        -1
    };
    for (name, text) in [
        ("vendor", format!("{AMD:#06x}")),
        ("device", format!("{:#06x}", chip.pci_device)),
        ("subsystem_vendor", format!("{AMD:#06x}")),
        ("subsystem_device", format!("{:#06x}", chip.pci_device)),
        ("class", format!("{:#08x}", chip.pci_class)),
        ("revision", format!("{:#04x}", chip.pci_revision)),
        ("uevent", uevent),
        ("numa_node", numa_node.to_string()),
        ("unique_id", format!("{:016x}", gpu.unique_id())),
        ("product_name", format!("{} (emulated)", chip.product)),
        ("vbios_version", "emulated".to_owned()),
        ("mem_info_gtt_total", budgets.ttm_limit.to_string()),
    ] {
        tree.text(format!("{device}/{name}"), text);
    }
    tree.add(
        format!("{device}/mem_info_gtt_used"),
        Node::Counter(Counter::Gtt(gpu)),
    );
    // For an APU with no carve-out, Linux 6.12 reports zeros and 7.2 has no such files.
    if card_vram > 0 || profile.linux() < Linux::V7_2 {
        for (name, total, counter) in [
            ("vram", card_vram, Counter::Vram(gpu)),
            (
                "vis_vram",
                profile.bar_bytes.unwrap_or(card_vram),
                Counter::VisibleVram(gpu),
            ),
        ] {
            tree.text(format!("{device}/mem_info_{name}_total"), total);
            tree.add(
                format!("{device}/mem_info_{name}_used"),
                Node::Counter(counter),
            );
        }
    }

    for (stem, minor, node) in [
        ("card", gpu.0 as u32, Node::Card(gpu)),
        ("renderD", gpu.render_minor(), Node::Render(gpu)),
    ] {
        let name = format!("{stem}{minor}");
        let directory = format!("{device}/drm/{name}");
        tree.add(format!("/dev/dri/{name}"), node);
        tree.text(
            format!("{directory}/dev"),
            format_args!("{DRM_MAJOR}:{minor}"),
        );
        let uevent = format!("MAJOR={DRM_MAJOR}\nMINOR={minor}\nDEVNAME=dri/{name}");
        tree.text(format!("{directory}/uevent"), uevent);
        tree.link(format!("{directory}/device"), &device);
        tree.link(format!("/sys/class/drm/{name}"), &directory);
        tree.link(format!("/sys/dev/char/{DRM_MAJOR}:{minor}"), &directory);
    }
}
