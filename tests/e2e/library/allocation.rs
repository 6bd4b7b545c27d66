use std::sync::mpsc;

use hsa_mem::{
    AllocFlags, Allocation, Error, GlobalFlags, Locked, Memory, PointerType, Status, copy,
};

use super::{MIB, THREE_GPUS, assert_error, assert_status, library_minor, on, pattern, vram_used};

#[test]
fn memory_comes_back_on_free_and_on_drop() {
    on(&["radeon"], |runtime| {
        let gpu = runtime.gpu()?;
        let region = gpu.regions().find(|region| region.owner() == gpu).unwrap();
        let before = vram_used(runtime)?;
        let (first, second) = (
            gpu.default_pool()?.allocate(64 * MIB)?,
            region.allocate(32 * MIB)?,
        );
        assert_eq!(vram_used(runtime)? - before, 96 * MIB);
        first.free()?;
        assert_eq!(vram_used(runtime)? - before, 32 * MIB);
        drop(second);
        assert_eq!(vram_used(runtime)?, before);
        Ok(())
    });
}

#[test]
fn an_error_has_the_call_the_status_and_the_runtimes_text() {
    on(&["radeon"], |runtime| {
        let pool = runtime.gpu()?.default_pool()?;
        let message = pool.allocate(0).unwrap_err().to_string();
        let start =
            "hsa_amd_memory_pool_allocate returned HSA_STATUS_ERROR_INVALID_ARGUMENT: One of";
        assert!(message.starts_with(start), "{message}");
        assert_status(pool.allocate(usize::MAX), Status::INVALID_ALLOCATION);
        let _most = pool.allocate(10 << 30)?;
        assert_status(pool.allocate(10 << 30), Status::OUT_OF_RESOURCES);

        let flagged = pool.allocate_with(4096, AllocFlags::PCIE);
        match library_minor(runtime) {
            ..12 => assert_status(flagged, Status::INVALID_ARGUMENT),
            _ => flagged?.free()?,
        }
        Ok(())
    });
}

#[test]
fn uncached_memory_reaches_the_driver_or_is_refused() {
    on(&["radeon"], |runtime| {
        let pool = runtime.gpu()?.default_pool()?;
        let uncached = pool.allocate_with(4096, AllocFlags::UNCACHED);
        if library_minor(runtime) < 18 {
            assert_error!(uncached, Error::UnsupportedFlag { .. });
            return Ok(());
        }
        // The runtime reports the driver's "uncached" as the kernarg flag.
        let is_uncached = |block: &Allocation<'_>| {
            block
                .info()
                .unwrap()
                .0
                .global_flags
                .contains(GlobalFlags::KERNARG)
        };
        let mut uncached = uncached?;
        assert!(is_uncached(&uncached) && !is_uncached(&pool.allocate(4096)?));
        uncached.write_at(0, b"direct")?;
        assert!(uncached.to_vec()?.starts_with(b"direct"));
        Ok(())
    });
}

#[test]
fn a_failed_drop_is_kept() {
    on(&["radeon"], |runtime| {
        let block = runtime.gpu()?.default_pool()?.allocate(4096)?;
        // SAFETY: nothing is allocated before the second free, so the runtime only refuses it.
        unsafe { runtime.api().pool_free(block.address()) }?;
        drop(block);
        let statuses = Vec::from_iter(runtime.take_errors().iter().map(Error::status));
        assert_eq!(statuses, [Some(Status::INVALID_ALLOCATION)]);
        Ok(())
    });
}

#[test]
fn access_only_grows() {
    on(&[THREE_GPUS], |runtime| {
        let gpus = Vec::from_iter(runtime.gpus());
        let mut block = runtime.cpu()?.default_pool()?.allocate(4 * MIB)?;
        assert_eq!(block.info()?.1, []);
        block.allow_access(&[gpus[1], gpus[1]])?;
        block.allow_access(&[runtime.cpu()?])?;
        block.allow_access(&[gpus[2]])?;
        let mapped = block.info()?.1;
        assert!(
            mapped.len() == 2 && mapped.contains(&gpus[2].raw()) && mapped.contains(&gpus[1].raw())
        );
        Ok(())
    });
}

#[test]
fn the_cpu_is_kept_off_vram_behind_a_small_bar() {
    on(&["small-bar"], |runtime| {
        let mut block = runtime.gpu()?.default_pool()?.allocate(4096)?;
        assert_error!(block.allow_access(&[runtime.cpu()?]), Error::NoAccess);
        assert_eq!(block.slice().bytes(), None);
        Ok(())
    });
}

#[test]
fn an_inside_address_gives_the_block_and_its_user_data() {
    on(&["radeon"], |runtime| {
        let gpu = runtime.gpu()?;
        let mut block = gpu.default_pool()?.allocate(8192)?;
        block.set_user_data(77)?;
        let info = runtime.pointer_info(block.address() + 5000)?.unwrap();
        assert_eq!(
            (info.pointer_type, info.owner),
            (PointerType::HSA, gpu.raw())
        );
        assert_eq!(
            (info.agent_base, info.size_bytes, info.user_data),
            (block.address(), 8192, 77)
        );
        assert_eq!(
            info.registered,
            (library_minor(runtime) >= 18).then_some(true)
        );
        for foreign in [0, (&raw const info).addr(), usize::MAX] {
            assert_eq!(runtime.pointer_info(foreign)?, None);
        }
        Ok(())
    });
}

#[test]
fn a_free_by_other_code_is_reported() {
    on(&["radeon"], |runtime| {
        let (sender, freed) = mpsc::channel();
        let block = runtime.gpu()?.default_pool()?.allocate(4096)?;
        block.notify_on_free(sender)?;
        let address = block.into_raw();
        assert_eq!(freed.try_recv(), Err(mpsc::TryRecvError::Empty));
        // SAFETY: `into_raw` handed the block over.
        unsafe { runtime.api().pool_free(address) }?;
        assert_eq!(Vec::from_iter(freed), [address]);
        Ok(())
    });
}

#[test]
fn a_locked_buffer_is_reached_by_the_gpu_and_handed_back() {
    on(&["radeon"], |runtime| {
        let (cpu, gpu) = (runtime.cpu()?, runtime.gpu()?);
        let bytes = pattern(10_001, 1);
        let mut vram = gpu.default_pool()?.allocate(bytes.len())?;
        let source = Locked::new(bytes.clone(), &[gpu])?;
        let mut target =
            Locked::to_pool(vec![0; bytes.len()], &[gpu], cpu.pool(GlobalFlags::FINE)?)?;
        copy(vram.slice_mut(), source.slice())?;
        drop(source);
        copy(target.slice_mut(), vram.slice())?;
        assert_eq!(target.unlock()?, bytes);

        let refused = Locked::to_pool(bytes.clone(), &[gpu], gpu.default_pool()?).unwrap_err();
        assert_eq!(refused.source.status(), Some(Status::INVALID_MEMORY_POOL));
        assert_eq!(refused.bytes, bytes);
        assert_eq!(
            Locked::new(Vec::new(), &[gpu]).unwrap_err().source.status(),
            Some(Status::INVALID_ARGUMENT)
        );
        Ok(())
    });
}
