//! When page tables are made and freed, and where they show.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::{MIB, Process, seeded};
use crate::Call;
use crate::driver::abi::Layout;
use crate::driver::abi::drm::{GemVa, Prime, va_op};
use crate::driver::abi::kfd::alloc_flags::{GTT, USERPTR, VRAM};
use crate::driver::abi::kfd::{Svm, SvmAttribute, svm_attribute, svm_op};
use crate::driver::kernel::GpuIndex;
use crate::driver::{Caller, PAGE};

const GIB: u64 = 1 << 30;
const VA: u64 = 4 * GIB;

impl Process {
    fn map_new(&self, va: u64, bytes: u64, flags: u32) -> u64 {
        let handle = self.allocate(0, va, bytes, flags).unwrap().handle;
        self.page_table(Call::MapMemoryToGpu, handle, 0).unwrap();
        handle
    }

    fn unmap_and_free(&self, handle: u64) {
        self.page_table(Call::UnmapMemoryFromGpu, handle, 0)
            .unwrap();
        self.free(handle).unwrap();
    }

    /// The pages of a card's VRAM that are neither pinned nor in a buffer.
    fn tables(&self) -> u64 {
        (self.card(0, "vram_used") - 4 * MIB - self.process_vram(0).unwrap()) / PAGE
    }
}

#[test]
fn a_table_goes_only_with_a_range_that_covers_it() {
    // The root is the first. Anything small adds one table on each of three levels.
    for (va, bytes, flags, mapped, unmapped) in [
        (VA, PAGE, VRAM, 4, 4),
        (VA + 2 * MIB - PAGE, 2 * PAGE, VRAM, 5, 5),
        (VA, 4 * MIB, VRAM, 3, 3),
        (VA + PAGE, 8 * MIB, VRAM, 5, 5),
        (VA, 2 * GIB, VRAM, 2, 2),
        (VA, 2 * GIB, GTT, 4, 2),
        (VA, 8 * MIB, USERPTR, 7, 3),
        (VA, GIB, USERPTR, 515, 2),
    ] {
        let process = Process::on("radeon");
        assert_eq!(process.tables(), 1);
        let handle = process.map_new(va, bytes, flags);
        assert_eq!(process.tables(), mapped, "{va:#x} {bytes:#x} {flags}");
        process.unmap_and_free(handle);
        assert_eq!(process.tables(), unmapped, "{va:#x} {bytes:#x} {flags}");
    }
}

#[test]
fn the_tables_of_an_svm_range_stay_until_a_buffer_covers_them() {
    let process = Process::on("radeon");
    for (kind, tables) in [(svm_attribute::NO_ACCESS, 1), (svm_attribute::ACCESS, 7)] {
        let args = Svm {
            start: VA,
            size: 8 * MIB,
            op: svm_op::SET_ATTR,
            attributes: 1,
        };
        let attribute = SvmAttribute {
            kind,
            value: GpuIndex(0).id(),
        };
        let mut bytes = [args.to_bytes(), attribute.to_bytes()].concat();
        process
            .raw(&mut Caller::default(), Call::Svm, &mut bytes)
            .unwrap();
        process.driver.unmapped(VA..VA + 8 * MIB);
        assert_eq!(process.tables(), tables);
    }
    process.map_new(VA, 6 * MIB, VRAM);
    assert_eq!(process.tables(), 4);
}

#[test]
fn closing_a_render_node_frees_its_tables_unless_kfd_has_acquired_it() {
    let mut process = Process::on("radeon");
    let fd = process.export(process.map_new(VA, PAGE, VRAM)).unwrap() as u32;
    let acquired = process.render[0];
    process.render[0] = process
        .driver
        .open("/dev/dri/renderD128", true, true)
        .unwrap();
    assert_eq!(process.tables(), 4 + 1);
    let import = Prime {
        handle: 0,
        flags: 0,
        fd,
    };
    let map = GemVa {
        handle: process.call(Call::PrimeFdToHandle, import).unwrap().handle,
        operation: va_op::MAP,
        va: VA,
        size: PAGE,
        ..Default::default()
    };
    process.call(Call::AmdgpuGemVa, map).unwrap();
    assert_eq!(process.tables(), 4 + 4);
    for fd in [acquired, process.render[0]] {
        process.driver.closing(fd, fd);
    }
    assert_eq!(process.tables(), 4);
}

#[test]
fn tables_show_in_one_device_wide_figure_of_the_gpu_that_maps() {
    let none = "untidy.page-tables = false\n[gpu]\nchip = 'gfx1030'\nvram = '1 GiB'";
    for (profile, gpu, vram, gtt) in [
        ("mi300x-8", 1, 3, 0),
        ("strix-halo", 0, 3, 0),
        ("mi300a", 1, 0, 3),
        (none, 0, 0, 0),
    ] {
        let process = Process::on(profile);
        let figures = || {
            let vram = format!("/sys/class/drm/card{gpu}/device/mem_info_vram_used");
            [
                process.figure(&vram).unwrap_or(0),
                process.card(gpu, "gtt_used"),
                process.available(gpu),
                process.process_vram(gpu).unwrap(),
            ]
        };
        let handle = process.allocate(0, VA, PAGE, VRAM).unwrap().handle;
        let mut expected = figures();
        expected[0] += vram * PAGE;
        expected[1] += gtt * PAGE;
        process
            .page_table(Call::MapMemoryToGpu, handle, gpu)
            .unwrap();
        assert_eq!(figures(), expected, "{profile}");
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Runs of tables are cut and joined. Here each table is followed singly.
    #[test]
    fn any_history_leaves_the_tables_that_were_last_covered_in_part(
        blocks in prop::collection::vec((0..64u64, 1..24u64, any::<bool>()), 1..30),
    ) {
        let (process, mut leaves) = (Process::on("radeon"), BTreeSet::new());
        // In quarters of a table's span.
        for (start, length, user_pages) in blocks {
            let flags = if user_pages { USERPTR } else { VRAM };
            process.unmap_and_free(process.map_new(VA + start * MIB / 2, length * MIB / 2, flags));
            for leaf in 0..22 {
                match (start..start + length).filter(|quarter| quarter / 4 == leaf).count() {
                    0 => {}
                    4 => _ = leaves.remove(&leaf),
                    _ => _ = leaves.insert(leaf),
                }
            }
            prop_assert_eq!(process.tables(), 3 + leaves.len() as u64);
        }
    }
}
