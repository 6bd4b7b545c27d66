use std::{fs, mem, ptr, thread};

use hsa_mem::raw::attr;
use hsa_mem::vmem::{Handle, Reservation};
use hsa_mem::{
    Error, GrowableBuffer, Memory, MemoryType, Permission, PointerType, Pool, ReserveFlags, Result,
    Runtime, Status,
};

use super::{MIB, THREE_GPUS, assert_error, assert_status, library_minor, on, pattern, vram_used};

/// Runs `test` with the GPU's pool. On a release without vmem, checks that it says so instead.
fn with_vmem(profiles: &[&str], test: impl FnOnce(&Runtime, Pool<'_>) -> Result<()>) {
    on(profiles, |runtime| {
        let pool = runtime.gpu()?.default_pool()?;
        if runtime.supports(attr::system::VMEM_SUPPORTED) {
            // The first copy makes a queue, which stays.
            pool.allocate(4096)?.fill(0)?;
            return test(runtime, pool);
        }
        assert!(!runtime.api().has("hsa_amd_vmem_map"));
        assert_error!(Reservation::new(runtime, MIB), Error::Unsupported { .. });
        assert_error!(handle(pool, MIB), Error::Unsupported { .. });
        assert_error!(GrowableBuffer::new(pool, MIB), Error::Unsupported { .. });
        Ok(())
    });
}

fn handle(pool: Pool<'_>, size_bytes: usize) -> Result<Handle<'_>> {
    Handle::new(pool, size_bytes, MemoryType::NONE)
}

/// Whether the process has anything mapped or reserved at `address`.
fn is_taken(address: usize) -> bool {
    fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .any(|line| {
            let mut bounds = line
                .split(['-', ' '])
                .map(|hex| usize::from_str_radix(hex, 16).unwrap());
            (bounds.next().unwrap()..bounds.next().unwrap()).contains(&address)
        })
}

#[test]
fn a_mapping_keeps_its_handle_and_reservation() {
    with_vmem(&["radeon"], |runtime, pool| {
        let before = vram_used(runtime)?;
        let (reservation, handle) = (Reservation::new(runtime, 16 * MIB)?, handle(pool, 4 * MIB)?);
        let mut mapping = reservation.map(2 * MIB, &handle)?;
        assert_eq!(mapping.address(), reservation.address() + 2 * MIB);
        handle.release()?;
        reservation.free()?;

        mapping.write_at(4 * MIB - 5, b"still")?;
        assert!(mapping.to_vec()?.ends_with(b"still"));
        assert_eq!(vram_used(runtime)? - before, 4 * MIB);
        let address = mapping.address();
        mapping.unmap()?;
        assert!(!is_taken(address));
        assert_eq!(vram_used(runtime)?, before);
        Ok(())
    });
}

#[test]
fn bad_requests_are_refused() {
    with_vmem(&["radeon"], |runtime, pool| {
        assert_error!(Reservation::new(runtime, 100), Error::Misaligned { .. });
        assert_status(Reservation::new(runtime, 0), Status::INVALID_ARGUMENT);
        assert_status(
            Reservation::new(runtime, usize::MAX - 4095),
            Status::OUT_OF_RESOURCES,
        );
        assert_status(
            Reservation::aligned(runtime, MIB, 3 * MIB),
            Status::INVALID_ARGUMENT,
        );
        assert_error!(
            handle(runtime.cpu()?.default_pool()?, MIB),
            Error::NeedsAgent(_)
        );
        assert_status(handle(pool, 100), Status::INVALID_ARGUMENT);
        let _most = handle(pool, 10 << 30)?;
        assert_status(handle(pool, 10 << 30), Status::OUT_OF_RESOURCES);

        let (reservation, handle) = (Reservation::new(runtime, 4 * MIB)?, handle(pool, 2 * MIB)?);
        assert_error!(reservation.map(100, &handle), Error::Misaligned { .. });
        assert_error!(reservation.map(3 * MIB, &handle), Error::OutOfBounds { .. });
        mem::forget(reservation.map(0, &handle)?);
        assert_status(reservation.map(MIB, &handle), Status::INVALID_ARGUMENT);
        Ok(())
    });
}

#[test]
fn a_reservation_can_be_aligned() {
    with_vmem(&["radeon"], |runtime, _| {
        let aligned = Reservation::aligned(runtime, 4096, 1 << 30);
        if runtime.api().has("hsa_amd_vmem_address_reserve_align") {
            assert_eq!(aligned?.address() % (1 << 30), 0);
        } else {
            assert_error!(aligned, Error::Unsupported { .. });
        }
        Ok(())
    });
}

#[test]
fn copies_respect_access_and_other_gpus_keep_theirs() {
    with_vmem(&[THREE_GPUS], |runtime, pool| {
        let (owner, peer) = (pool.owner(), runtime.gpus().last().unwrap());
        let mut mapping = Reservation::new(runtime, 2 * MIB)?.map(0, &handle(pool, 2 * MIB)?)?;
        mapping.fill(u32::MAX)?;
        assert_eq!(mapping.access(peer)?, Permission::NONE);
        let granted = mapping.set_access(peer, Permission::READ_WRITE);
        mapping.set_access(owner, Permission::READ_ONLY)?;
        if library_minor(runtime) < 13 {
            assert_error!(granted, Error::Unsupported { .. });
        } else {
            granted?;
            assert_eq!(mapping.access(peer)?, Permission::READ_WRITE);
        }
        assert_eq!(mapping.access(owner)?, Permission::READ_ONLY);

        assert_error!(mapping.fill(0), Error::NoAccess);
        assert_eq!(mapping.to_vec()?[MIB], 0xff);
        mapping.set_access(owner, Permission::NONE)?;
        assert_error!(mapping.to_vec(), Error::NoAccess);
        assert_error!(
            mapping.set_access(runtime.cpu()?, Permission::NONE),
            Error::NeedsAgent(_)
        );
        Ok(())
    });
}

#[test]
fn cpu_access_leaves_no_hole_behind() {
    with_vmem(&["radeon"], |runtime, pool| {
        let (reservation, handle) = (Reservation::new(runtime, 2 * MIB)?, handle(pool, 2 * MIB)?);
        for byte in [1, 2] {
            let mut mapping = reservation.map(0, &handle)?;
            mapping.write_at(7, &[byte])?;
            let bytes = mapping.allow_cpu_access()?;
            mapping.set_access(pool.owner(), Permission::READ_ONLY)?;
            // SAFETY: the CPU has access, and nothing else uses the memory.
            assert_eq!(unsafe { (*bytes)[7] }, byte);
            mapping.unmap()?;
            assert!(is_taken(reservation.address()));
        }
        reservation.free()
    });
}

#[test]
fn vram_returns_while_the_reservation_stays() {
    with_vmem(&["radeon"], |runtime, pool| {
        let reservation = Reservation::new(runtime, 64 * MIB)?;
        let before = vram_used(runtime)?;
        // An import is first, since the library learns the runtime's ways from the first mapping.
        for (import, cpu_access) in [(true, false), (false, false), (false, true), (true, true)] {
            let mut handle = handle(pool, 32 * MIB)?;
            if import {
                handle = Handle::import(runtime, &handle.export()?)?;
            }
            let mut mapping = reservation.map(2 * MIB, &handle)?;
            if cpu_access {
                mapping.allow_cpu_access()?;
            }
            assert_eq!(vram_used(runtime)? - before, 32 * MIB);
            mapping.unmap()?;
            handle.release()?;
            assert_eq!(vram_used(runtime)?, before, "{import} {cpu_access}");
        }
        reservation.free()
    });
}

#[test]
fn pointer_info_tells_reserved_from_mapped() {
    with_vmem(&["radeon"], |runtime, pool| {
        let reservation = Reservation::new(runtime, 4 * MIB)?;
        let _mapping = reservation.map(2 * MIB, &handle(pool, 2 * MIB)?)?;
        let found = [0, 3 * MIB].map(|offset| {
            let info = runtime
                .pointer_info(reservation.address() + offset)
                .unwrap();
            info.map(|info| (info.pointer_type, info.size_bytes, info.registered))
        });
        let (reserved, mapped) = (PointerType::RESERVED_ADDR, PointerType::HSA_VMEM);
        let expected = match library_minor(runtime) {
            ..15 => [None; 2],
            15..18 => [Some((reserved, 4 * MIB, None)); 2],
            _ => [
                Some((reserved, 4 * MIB, Some(true))),
                Some((mapped, 2 * MIB, Some(true))),
            ],
        };
        assert_eq!(found, expected);
        Ok(())
    });
}

#[test]
fn an_unregistered_reservation_is_host_memory_or_is_refused() {
    with_vmem(&["radeon"], |runtime, pool| {
        let reservation = Reservation::with_flags(runtime, 4 * MIB, ReserveFlags::NO_REGISTER);
        if library_minor(runtime) < 18 {
            assert_error!(reservation, Error::UnsupportedFlag { .. });
            return Ok(());
        }
        let (reservation, before) = (reservation?, vram_used(runtime)?);
        let address = reservation.address();
        let info = runtime.pointer_info(address)?.unwrap();
        assert_eq!(
            (info.pointer_type, info.registered),
            (PointerType::RESERVED_ADDR, Some(false))
        );
        // SAFETY: the reservation's own pages are readable and writable, and nothing is mapped.
        let swap = |byte| unsafe { ptr::with_exposed_provenance_mut::<u8>(address).replace(byte) };
        assert_eq!((swap(1), swap(2)), (0, 1));

        let mut mapping = reservation.map(0, &handle(pool, 2 * MIB)?)?;
        mapping.write_at(0, b"vram")?;
        assert!(mapping.to_vec()?.starts_with(b"vram"));
        mapping.unmap()?;
        assert_eq!((vram_used(runtime)?, swap(3)), (before, 0));
        reservation.free()?;
        assert!(!is_taken(address));
        Ok(())
    });
}

#[test]
fn a_small_bar_refuses_cpu_access() {
    with_vmem(&["small-bar"], |runtime, pool| {
        let mut mapping = Reservation::new(runtime, 2 * MIB)?.map(0, &handle(pool, 2 * MIB)?)?;
        assert_error!(mapping.allow_cpu_access(), Error::NoAccess);
        Ok(())
    });
}

#[test]
fn an_import_and_a_retained_handle_are_the_same_memory() {
    with_vmem(&["radeon"], |runtime, pool| {
        let reservation = Reservation::new(runtime, 6 * MIB)?;
        let original = Handle::new(pool, 2 * MIB, MemoryType::PINNED)?;
        assert_eq!(original.properties()?, (pool, MemoryType::PINNED));
        let mut mapping = reservation.map(0, &original)?;
        mapping.write_at(0, b"shared")?;
        let (retained, shared) = (mapping.retain()?, original.export()?);
        drop((mapping, original));

        assert!(
            reservation
                .map(2 * MIB, &retained)?
                .to_vec()?
                .starts_with(b"shared")
        );
        drop(retained);
        let imported = Handle::import(runtime, &shared)?;
        assert!(
            reservation
                .map(4 * MIB, &imported)?
                .to_vec()?
                .starts_with(b"shared")
        );
        Ok(())
    });
}

#[test]
fn threads_retain_and_release_one_handle() {
    with_vmem(&["radeon"], |runtime, pool| {
        let before = vram_used(runtime)?;
        let original = handle(pool, 2 * MIB)?;
        let mapping = Reservation::new(runtime, 2 * MIB)?.map(0, &original)?;
        let churn = || (0..20_000).for_each(|_| mapping.retain().unwrap().release().unwrap());
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(churn)));
        original.release()?;
        mapping.unmap()?;
        assert_eq!(vram_used(runtime)?, before);
        Ok(())
    });
}

#[test]
fn a_buffer_grows_and_shrinks_in_place() {
    with_vmem(&["tiny"], |runtime, pool| {
        let mut buffer = GrowableBuffer::new(pool, 512 * MIB)?;
        let (address, bytes) = (buffer.address(), pattern(7 * MIB, 3));
        bytes
            .chunks(MIB + 77)
            .try_for_each(|chunk| buffer.append(chunk))?;
        assert_eq!(
            (buffer.address(), buffer.mapped_bytes()),
            (address, 8 * MIB)
        );

        assert_error!(buffer.resize(512 * MIB + 1), Error::OutOfBounds { .. });
        assert_status(buffer.resize(260 * MIB), Status::OUT_OF_RESOURCES);
        assert!(buffer.to_vec()? == bytes);

        let before = vram_used(runtime)?;
        buffer.resize(3 * MIB)?;
        assert_eq!(before - vram_used(runtime)?, 4 * MIB);
        assert!(buffer.to_vec()? == bytes[..3 * MIB]);
        buffer.resize(0)?;
        assert_eq!(before - vram_used(runtime)?, 8 * MIB);
        assert_status(
            GrowableBuffer::new(pool, usize::MAX),
            Status::OUT_OF_RESOURCES,
        );
        Ok(())
    });
}
