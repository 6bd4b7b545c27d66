//! Particular answers that Linux gives.

use super::{ARGUMENT, MIB, Process};
use crate::driver::abi::drm::{GemVa, Prime};
use crate::driver::abi::kfd::alloc_flags::{GTT, PUBLIC, USERPTR, VRAM};
use crate::driver::abi::kfd::{AvailableMemory, CreateEvent, Id, Svm, Version, WaitEvents};
use crate::driver::{Caller, EntryKind, Host, Location, PAGE};
use crate::{Call, Errno};

const VA: u64 = 1 << 32;
const GIB: u64 = 1 << 30;

#[test]
fn allocation_refuses_what_linux_refuses() {
    let process = Process::on("small-bar");
    let error = |va, size, flags| process.allocate(0, va, size, flags).unwrap_err();
    assert_eq!(error(VA, 0, VRAM), Errno::EINVAL);
    assert_eq!(error(VA, PAGE, 0), Errno::EINVAL);
    assert_eq!(error(VA, PAGE, VRAM | PUBLIC), Errno::EINVAL);
    assert_eq!(error(VA, 16 * GIB, VRAM), Errno::ENOMEM);
    assert_eq!(error(VA, 8 * GIB + PAGE, GTT), Errno::ENOMEM);
    assert_eq!(error(VA, 14 * GIB + PAGE, USERPTR), Errno::ENOMEM);
    assert_eq!(error(PAGE, PAGE, USERPTR), Errno::EFAULT);
    process.allocate(0, VA, 14 * GIB, USERPTR).unwrap();
    assert_eq!(process.allocate(1, VA, PAGE, VRAM), Err(Errno::EINVAL));
    assert_eq!(process.free(7), Err(Errno::EINVAL));
}

#[test]
fn a_page_table_holds_one_thing_at_each_address() {
    let process = Process::on("radeon");
    let map = |va| {
        let handle = process.allocate(0, va, 2 * PAGE, VRAM).unwrap().handle;
        process
            .page_table(Call::MapMemoryToGpu, handle, 0)
            .map(|()| handle)
    };
    let handle = map(VA).unwrap();
    assert_eq!(map(VA + PAGE), Err(Errno::EINVAL));
    assert_eq!(map(0), Err(Errno::EINVAL));
    let svm = |start| {
        process
            .call(
                Call::Svm,
                Svm {
                    start,
                    size: PAGE,
                    op: 0,
                    attributes: 0,
                },
            )
            .err()
    };
    assert_eq!(
        (svm(VA), svm(PAGE), svm(VA + 1)),
        (
            Some(Errno::EADDRINUSE),
            Some(Errno::EFAULT),
            Some(Errno::EINVAL)
        )
    );
    process
        .page_table(Call::UnmapMemoryFromGpu, handle, 0)
        .unwrap();
    assert_eq!(
        process.page_table(Call::UnmapMemoryFromGpu, handle, 0),
        Err(Errno::EINVAL)
    );
    assert_eq!(svm(VA), None);
    assert_eq!(process.allocate(0, VA, PAGE, VRAM), Err(Errno::EADDRINUSE));
}

#[test]
fn peers_reach_vram_only_through_a_large_bar_or_xgmi() {
    for (settings, expected) in [
        ("bar = '256 MiB'", Err(Errno::EINVAL)),
        ("", Ok(())),
        ("bar = '256 MiB'\nxgmi = true", Ok(())),
    ] {
        let process = Process::on(&format!(
            "[gpu]\nchip = 'gfx942'\ncount = 2\nvram = '1 GiB'\n{settings}"
        ));
        let handle = process.allocate(0, VA, PAGE, VRAM).unwrap().handle;
        assert_eq!(
            process.page_table(Call::MapMemoryToGpu, handle, 1),
            expected
        );
    }
}

#[test]
fn a_cpu_mapping_must_fit_a_buffer_that_its_file_holds() {
    let process = Process::on("radeon");
    let buffer = process.allocate(0, VA, MIB, VRAM).unwrap();
    let (render, offset) = (process.render[0], buffer.mmap_offset);
    assert_eq!(
        process.mmap(render, offset, MIB + 1, VA),
        Err(Errno::EINVAL)
    );
    assert_eq!(
        process.mmap(render, offset + PAGE, PAGE, VA),
        Err(Errno::EINVAL)
    );
    let stranger = process
        .driver
        .open("/dev/dri/renderD128", true, true)
        .unwrap();
    assert_eq!(process.mmap(stranger, offset, MIB, VA), Err(Errno::EACCES));
    assert_eq!(process.mmap(render, offset, MIB, VA), Ok(VA));
    process.free(buffer.handle).unwrap();
    assert_eq!(process.mmap(render, offset, MIB, VA), Err(Errno::EACCES));
    // Each of the two open render nodes has a root page table.
    assert_eq!(
        (process.card(0, "vram_used"), process.process_vram(0)),
        (5 * MIB + 2 * PAGE, Ok(0))
    );
}

#[test]
fn a_gem_handle_takes_its_mappings_with_it() {
    let process = Process::on("radeon");
    let fd = process
        .export(process.allocate(0, 0, MIB, VRAM).unwrap().handle)
        .unwrap() as u32;
    let import = || {
        process
            .call(
                Call::PrimeFdToHandle,
                Prime {
                    handle: 0,
                    flags: 0,
                    fd,
                },
            )
            .unwrap()
            .handle
    };
    let va = |handle, operation, size| {
        let args = GemVa {
            handle,
            operation,
            flags: 6,
            va: VA,
            size,
            ..Default::default()
        };
        process.call(Call::AmdgpuGemVa, args).err()
    };
    let handle = import();
    assert_eq!(va(handle, 1, MIB + PAGE), Some(Errno::EINVAL));
    assert_eq!(va(handle, 2, MIB), Some(Errno::ENOENT));
    assert_eq!(va(handle, 1, MIB), None);
    assert_eq!(va(handle, 1, MIB), Some(Errno::EINVAL));
    process
        .call(Call::GemClose, Id { id: handle, pad: 0 })
        .unwrap();
    assert_eq!(va(handle, 1, MIB), Some(Errno::ENOENT));
    assert_eq!(va(import(), 1, MIB), None);
}

#[test]
fn an_old_interface_lacks_later_calls() {
    let process =
        Process::on("driver.kfd-interface = '1.8'\n[gpu]\nchip = 'gfx1030'\nvram = '1 GiB'");
    assert_eq!(
        process.call(Call::GetVersion, Version::default()),
        Ok(Version { major: 1, minor: 8 })
    );
    assert_eq!(
        process.call(Call::AvailableMemory, AvailableMemory::default()),
        Err(Errno::ENOTTY)
    );
    assert!(
        process
            .host
            .state()
            .log
            .ends_with("-\tunknown\trequest=0xc0104b23\tENOTTY\n")
    );
}

#[test]
fn a_spared_call_is_counted_as_any_other_and_never_failed() {
    let process = Process::on("radeon");
    process.driver.arm("get-version:3:EIO".parse().unwrap());
    let step = Some("step");
    let calls = [(None, true), (step, true), (step, false), (step, false)];
    let outcomes = calls.map(|(scope, is_spared)| {
        let mut caller = Caller {
            scope,
            is_spared,
            injected: false,
        };
        process
            .raw(&mut caller, Call::GetVersion, &mut [0; 8])
            .err()
    });
    assert_eq!(outcomes, [None, None, None, Some(Errno::EIO)]);
    process.driver.arm("get-version:1+".parse().unwrap());
    let mut spared = Caller {
        scope: step,
        is_spared: true,
        injected: false,
    };
    let result = process.raw(&mut spared, Call::GetVersion, &mut [0; 8]);
    assert_eq!(result, Ok(()));
}

#[test]
fn an_armed_fault_counts_only_calls_inside_a_scope() {
    let process = Process::on("radeon");
    let outcomes = |scope| {
        [(); 3].map(|()| {
            let mut caller = Caller {
                scope,
                ..Caller::default()
            };
            let result = process.raw(&mut caller, Call::GetVersion, &mut [0; 8]);
            assert_eq!(caller.injected, result.is_err());
            result.err()
        })
    };
    process.driver.arm("get-version:2:EIO".parse().unwrap());
    assert_eq!(outcomes(None), [None; 3]);
    assert_eq!(outcomes(Some("step\t1")), [None, Some(Errno::EIO), None]);
    assert!(
        process
            .host
            .state()
            .log
            .contains("\nstep 1\tget-version\tmajor=0x0 minor=0x0\tEIO injected\n")
    );
    process.driver.arm("get-version:2+".parse().unwrap());
    assert_eq!(
        outcomes(Some("2")),
        [None, Some(Errno::EINVAL), Some(Errno::EINVAL)]
    );
    process.driver.disarm();
    assert_eq!(outcomes(Some("3")), [None; 3]);
}

#[test]
fn an_auto_reset_event_wakes_one_wait_and_signals_run_out() {
    let process = Process::on("radeon");
    let create = || {
        process.call(
            Call::CreateEvent,
            CreateEvent {
                auto_reset: 1,
                ..Default::default()
            },
        )
    };
    let (id, record) = (create().unwrap().id, ARGUMENT + PAGE);
    process
        .host
        .write(Location::Process(record + 40), &id.to_le_bytes())
        .unwrap();
    let args = WaitEvents {
        events_pointer: record,
        events: 1,
        ..Default::default()
    };
    let timed_out = || process.call(Call::WaitEvents, args).unwrap().result == 1;
    assert!(timed_out());
    process.call(Call::SetEvent, Id { id, pad: 0 }).unwrap();
    assert_eq!([timed_out(), timed_out()], [false, true]);
    assert_eq!(
        std::iter::repeat_with(create)
            .take_while(Result::is_ok)
            .count(),
        4094
    );
    assert_eq!(create(), Err(Errno::ENOSPC));
}

#[test]
fn paths_resolve_as_in_sysfs() {
    let process = Process::on("radeon");
    let find = |path, follow| process.driver.lookup(path, follow);
    let device = "/sys/devices/pci00ae:00/00ae:03:00.0";
    assert_eq!(
        find("/sys/class/drm//card0/../renderD128/./device/", false)
            .unwrap()
            .path,
        device
    );
    let link = find("/sys/class/drm/card0/device", false).unwrap().kind;
    assert_eq!(link, EntryKind::Link("../../../00ae:03:00.0".into()));
    assert_eq!(find("/sys/class/drm/card1", true), Err(Errno::ENOENT));
    assert_eq!(find("/dev/kfd/", true), Err(Errno::ENOTDIR));
    assert_eq!(
        process.driver.open(&format!("{device}/vendor"), true, true),
        Err(Errno::EACCES)
    );
}
