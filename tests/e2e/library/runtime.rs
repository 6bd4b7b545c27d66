use std::time::Duration;
use std::{env, fs, mem, thread};

use hsa_mem::event::{Event, FaultReasons};
use hsa_mem::raw::{Api, attr};
use hsa_mem::{Error, GlobalFlags, LinkType, Memory, PoolAccess, Runtime, Segment, Signal, Status};

use super::{MIB, assert_error, assert_status, in_emulator, is_inside, library_minor, on};
use crate::support::Sandbox;

#[test]
fn a_missing_library_or_symbol_is_named() {
    // SAFETY: one file does not exist, and the other has no `hsa_*` symbol.
    let (missing, wrong) = unsafe {
        (
            Runtime::from_path("/nowhere/libhsa.so".as_ref()),
            Runtime::from_path("libm.so.6".as_ref()),
        )
    };
    assert_eq!(
        missing.unwrap_err().to_string(),
        "cannot load the HSA runtime /nowhere/libhsa.so"
    );
    assert_eq!(
        wrong.unwrap_err().to_string(),
        "this HSA runtime does not support hsa_init"
    );
}

#[test]
fn the_runtime_stops_with_its_last_user_and_starts_again() {
    in_emulator(&["radeon"], |_| {
        // SAFETY: `emulate` names ROCr there.
        let api = unsafe { Api::load(env::var("HSA_RUNTIME_LIBRARY").unwrap().as_ref()) }?;
        // SAFETY: no other thread stops the runtime.
        let version = || unsafe { api.version() };
        assert!(api.has("hsa_queue_create") && !api.has("hsa_no_such_call"));
        for _ in 0..2 {
            let (first, second) = (Runtime::new()?, Runtime::new()?);
            let mut block = second.cpu()?.default_pool()?.allocate(64)?;
            block.allow_access(&[first.gpu()?])?;
            first.shut_down()?;
            assert_eq!(version()?.unwrap().major, 1);
            mem::forget(block);
            second.shut_down()?;
            assert_status(version(), Status::NOT_INITIALIZED);
        }
        Ok(())
    });
}

#[test]
fn threads_start_and_stop_it_at_once() {
    in_emulator(&["radeon"], |_| {
        let work = |byte: u8| {
            for _ in 0..4 {
                let runtime = Runtime::new()?;
                let mut block = runtime.gpu()?.default_pool()?.allocate(1000)?;
                block.write_at(0, &[byte; 1000])?;
                assert_eq!(block.to_vec()?, [byte; 1000]);
            }
            Ok(())
        };
        let threads = [1, 2, 3].map(|byte| thread::spawn(move || work(byte)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    });
}

#[test]
fn a_second_copy_of_the_library_is_refused() {
    on(&["radeon"], |runtime| {
        let sandbox = Sandbox::new();
        let copy = sandbox.write("libhsa-copy.so", fs::read(runtime.api().path()).unwrap());
        // SAFETY: both files are ROCr.
        unsafe {
            assert_error!(Runtime::from_path(&copy), Error::AlreadyLoaded { .. });
            assert_eq!(
                Runtime::from_path(runtime.api().path())?.gpu()?,
                runtime.gpu()?
            );
        }
        Ok(())
    });
}

#[test]
fn agents_pools_and_regions_describe_the_device() {
    on(&["radeon"], |runtime| {
        let (cpu, gpu) = (runtime.cpu()?, runtime.gpu()?);
        assert_eq!(
            format!("{:?}", Vec::from_iter(runtime.agents())),
            "[CPU:0, GPU:0]"
        );
        assert_eq!(gpu.name()?, "gfx1030");
        assert_error!(cpu.pci_address(), Error::NeedsAgent(_));

        let (vram, host) = (gpu.default_pool()?, cpu.pool(GlobalFlags::KERNARG)?);
        assert_eq!(vram.size_bytes()?, 16 << 30);
        assert_eq!(
            (vram.flags()?, vram.granule_bytes()?),
            (GlobalFlags::COARSE, 4096)
        );
        assert!(host.get(attr::pool::ACCESSIBLE_BY_ALL)?);
        assert_error!(gpu.pool(GlobalFlags::KERNARG), Error::NoPool);

        assert_eq!(gpu.access_to(vram)?, PoolAccess::BY_DEFAULT);
        assert_eq!(gpu.access_to(host)?, PoolAccess::ON_REQUEST);
        assert_eq!(gpu.links_to(vram)?, []);
        assert_eq!(gpu.links_to(host)?[0].link_type, LinkType::PCIE);

        let lds = gpu
            .pools()
            .find(|pool| pool.segment().unwrap() == Segment::GROUP);
        assert_status(lds.unwrap().allocate(64), Status::INVALID_ALLOCATION);
        for region in gpu.regions() {
            assert_eq!(
                region.owner() == cpu,
                region.get(attr::region::HOST_ACCESSIBLE)?
            );
        }
        Ok(())
    });
}

#[test]
fn newer_queries_answer_or_say_that_they_cannot() {
    on(&["radeon"], |runtime| {
        let (cpu, gpu, minor) = (runtime.cpu()?, runtime.gpu()?, library_minor(runtime));
        let limits = [
            attr::agent::SCRATCH_LIMIT_CURRENT,
            attr::agent::SCRATCH_LIMIT_MAX,
        ];
        let [current, most] = limits.map(|limit| gpu.get(limit));
        match minor {
            ..15 => assert_status(most, Status::INVALID_ARGUMENT),
            _ => assert!((0..=most?).contains(&current?)),
        }
        // SAFETY: both agents are live.
        let engines = unsafe { runtime.api().preferred_copy_engines(gpu.raw(), cpu.raw()) };
        if minor < 18 {
            assert_error!(engines, Error::Unsupported { .. });
        } else {
            // This GPU has four SDMA engines at most.
            assert!(engines? < 1 << 4);
        }
        Ok(())
    });
}

#[test]
fn a_signal_wakes_a_waiter_or_times_out() {
    on(&["radeon"], |runtime| {
        let signal = Signal::new(runtime, 1)?;
        assert_eq!(signal.wait(Duration::from_millis(5))?, None);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| signal.wait(Duration::MAX));
            signal.store(-3)?;
            assert_eq!(waiter.join().unwrap()?, Some(-3));
            Ok(())
        })
    });
}

#[test]
fn a_fault_reaches_a_subscriber_and_later_copies_fail() {
    on(&["radeon"], |runtime| {
        let (cpu, gpu) = (runtime.cpu()?, runtime.gpu()?);
        let events = runtime.events();
        let mut vram = gpu.default_pool()?.allocate(MIB)?;
        vram.fill(0)?;
        let unshared = cpu.default_pool()?.allocate(4096)?;
        let done = Signal::new(runtime, 1)?;
        let (to, from) = (vram.address(), unshared.address());
        // SAFETY: the GPU cannot reach the source, so it faults and touches nothing.
        unsafe {
            runtime
                .api()
                .async_copy(to, gpu.raw(), from, cpu.raw(), 4096, &[], done.raw())
        }?;

        let event = events.recv_timeout(Duration::from_secs(30)).unwrap();
        let Event::MemoryFault {
            agent,
            address,
            reasons,
            ..
        } = event
        else {
            panic!("{event:?}");
        };
        assert_eq!((agent, address), (gpu.raw(), from));
        assert!(reasons.contains(FaultReasons::NOT_PRESENT));
        assert_error!(vram.fill(1), Error::TransferFailed);
        Ok(())
    });
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_free_that_the_driver_refuses_is_an_error_and_no_abort() {
    if !is_inside(
        "radeon",
        &["--runtime", "6.3.3", "--inject", "free-memory-of-gpu:1"],
    ) {
        return;
    }
    let runtime = Runtime::new().unwrap();
    let events = runtime.events();
    // The runtime hides a refusal to free VRAM that came through its block cache.
    let block = runtime
        .cpu()
        .unwrap()
        .default_pool()
        .unwrap()
        .allocate(4 * MIB)
        .unwrap();
    let expected = block.address();
    assert_status(block.free(), Status::ERROR);
    assert!(
        matches!(events.try_recv(), Ok(Event::FreeRefused { address, .. }) if address == expected)
    );
}
