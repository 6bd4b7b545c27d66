use std::{env, process};

use hsa_mem::smi::{Smi, SmiError};
use hsa_mem::{PciAddress, Runtime};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{MIB, THREE_GPUS, assert_error, in_emulator, is_inside, on, without_page_tables};

#[test]
fn sysfs_follows_an_allocation_to_the_right_gpu() {
    if !is_inside(THREE_GPUS, &[]) {
        return;
    }
    // SAFETY: this test is alone in its process, and the runtime has no threads yet.
    unsafe { env::set_var("ROCR_VISIBLE_DEVICES", "2,1") };
    let runtime = Runtime::new().unwrap();
    let figures = || {
        Vec::from_iter(runtime.gpus().map(|gpu| {
            let sysfs = gpu.sysfs().unwrap();
            [
                without_page_tables(sysfs.vram().unwrap().used_bytes),
                sysfs.process_vram_bytes(process::id()).unwrap(),
            ]
        }))
    };
    let mut expected = figures();
    let _block = runtime
        .gpu()
        .unwrap()
        .default_pool()
        .unwrap()
        .allocate(64 * MIB)
        .unwrap();
    expected[0] = expected[0].map(|bytes| bytes + 64 * MIB as u64);
    assert_eq!((figures(), expected.len()), (expected, 2));
}

#[test]
fn free_memory_falls_with_an_allocation() {
    on(&["radeon", "apu"], |runtime| {
        let gpu = runtime.gpu()?;
        let before = gpu.free_bytes()?;
        let _block = gpu.default_pool()?.allocate(64 * MIB)?;
        // Where the figure is sysfs's, page tables count too.
        assert_eq!((before - gpu.free_bytes()?) / MIB as u64, 64);
        Ok(())
    });
}

#[test]
fn a_missing_smi_library_and_a_missing_symbol_differ() {
    // SAFETY: one file does not exist, and the other has no `rsmi_*` symbol.
    unsafe {
        assert_error!(
            Smi::from_path("/nowhere/libsmi.so".as_ref()),
            SmiError::Library { .. }
        );
        assert_error!(
            Smi::from_path("libm.so.6".as_ref()),
            SmiError::Symbol("rsmi_init")
        );
    }
}

#[test]
#[ignore = "needs ROCm SMI, and no AMD GPU"]
fn smi_does_not_start_without_a_gpu() {
    assert_error!(Smi::new(), SmiError::Start(_));
}

#[test]
#[ignore = "needs ROCm SMI"]
fn smi_agrees_with_sysfs_on_every_gpu() {
    on(&[THREE_GPUS], |runtime| {
        let smi = Smi::new().unwrap();
        let mut blocks = Vec::new();
        for (count, gpu) in (1..).zip(runtime.gpus()) {
            let read = || smi.vram(gpu.pci_address().unwrap()).unwrap();
            let before = read();
            blocks.push(gpu.default_pool()?.allocate(count * 4 * MIB)?);
            assert_eq!(
                without_page_tables(read().used_bytes) - without_page_tables(before.used_bytes),
                (count * 4 * MIB) as u64
            );
            assert_eq!(read(), gpu.sysfs()?.vram()?);
        }
        assert_error!(
            smi.vram(PciAddress { domain: 99, bdf: 0 }),
            SmiError::NoSuchGpu(_)
        );
        smi.shut_down().unwrap();
        Ok(())
    });
}

#[test]
#[ignore = "needs ROCm SMI"]
fn a_failed_query_is_an_error_of_its_own() {
    in_emulator(&["radeon"], |_| {
        let (runtime, smi) = (Runtime::new()?, Smi::new().unwrap());
        let address = runtime.gpu()?.pci_address()?;
        // With no descriptors to spare, SMI cannot open the driver's files.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(0),
                ..limit
            },
        )
        .unwrap();
        let starved = smi.vram(address);
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_error!(starved, SmiError::Query(_));
        Ok(())
    });
}
