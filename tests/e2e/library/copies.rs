use std::panic::{self, AssertUnwindSafe};
use std::{mem, thread};

use hsa_mem::{Error, Locked, Memory, Result, Runtime, copy, copy_scope};

use super::{MIB, THREE_GPUS, assert_error, on, pattern};

/// One block of each kind, with and without the access that a direct copy needs.
fn every_kind(runtime: &Runtime, size_bytes: usize) -> Result<Vec<Box<dyn Memory + '_>>> {
    let (cpu, first, last) = (
        runtime.cpu()?,
        runtime.gpu()?,
        runtime.gpus().last().unwrap(),
    );
    let mut kinds: Vec<Box<dyn Memory>> = Vec::new();
    for owner in [cpu, first, last] {
        let mut shared = owner.default_pool()?.allocate(size_bytes)?;
        shared.allow_all_gpus()?;
        kinds.push(Box::new(shared));
        kinds.push(Box::new(owner.default_pool()?.allocate(size_bytes)?));
    }
    kinds.push(Box::new(
        cpu.regions().next().unwrap().allocate(size_bytes)?,
    ));
    kinds.push(Box::new(Locked::new(vec![0; size_bytes], &[first])?));
    Ok(kinds)
}

#[test]
fn any_memory_copies_to_any_other() {
    on(&["small-bar", THREE_GPUS], |runtime| {
        // More than a staging buffer, and not a whole number of words.
        let size_bytes = 4 * MIB + 4099;
        let mut targets = every_kind(runtime, size_bytes)?;
        for (seed, mut source) in (0..).zip(every_kind(runtime, size_bytes)?) {
            let bytes = pattern(size_bytes, seed);
            source.write_at(0, &bytes)?;
            for (index, target) in targets.iter_mut().enumerate() {
                copy(target.slice_mut(), source.slice())?;
                assert!(
                    target.to_vec()? == bytes,
                    "from kind {seed} to kind {index}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_fill_writes_the_whole_word_and_only_its_range() {
    on(&["radeon"], |runtime| {
        for size_bytes in [16, 4 * MIB + 16] {
            let mut expected = [0x44, 0x33, 0x22, 0x11].repeat(size_bytes / 4);
            expected.rotate_right(1);
            (expected[0], expected[size_bytes - 1]) = (0, 0);
            for mut memory in every_kind(runtime, size_bytes)?.into_iter().take(3) {
                memory.fill(0)?;
                memory
                    .slice_mut()
                    .part(1, size_bytes - 2)?
                    .fill(0x1122_3344)?;
                assert!(memory.to_vec()? == expected);
            }
        }
        Ok(())
    });
}

#[test]
fn bad_ranges_are_refused_and_empty_ones_return() {
    on(&["radeon"], |runtime| {
        let mut vram = runtime.gpu()?.default_pool()?.allocate(100)?;
        assert_error!(vram.write_at(99, &[0; 2]), Error::OutOfBounds { .. });
        assert_error!(
            vram.read_at(usize::MAX, &mut [0; 2]),
            Error::OutOfBounds { .. }
        );
        assert_error!(vram.slice_mut().split_at(101), Error::OutOfBounds { .. });
        let (head, tail) = vram.slice_mut().split_at(40)?;
        assert_error!(copy(head, tail.slice()), Error::SizeMismatch { .. });

        vram.write_at(100, &[])?;
        let (head, tail) = vram.slice_mut().split_at(0)?;
        let empty = tail.slice().part(0, 0)?;
        assert!(copy_scope(|scope| scope.start(head, empty)?.is_done())?);
        Ok(())
    });
}

#[test]
fn chained_copies_run_in_order() {
    on(&[THREE_GPUS], |runtime| {
        let bytes = pattern(2 * MIB, 9);
        let source = Locked::new(bytes.clone(), &[runtime.gpu()?])?;
        let mut chain = every_kind(runtime, bytes.len())?;
        chain.rotate_left(2);
        copy_scope(|scope| {
            let mut links = chain.iter_mut();
            let mut transfer = scope.start(links.next().unwrap().slice_mut(), source.slice())?;
            assert!(transfer.signal().is_some());
            for link in links {
                transfer = transfer.then_copy_to(link.slice_mut())?;
            }
            assert!(transfer.wait()?.bytes() == Some(&bytes));
            Ok(())
        })
    });
}

#[test]
fn a_scope_waits_for_a_forgotten_copy_even_in_a_panic() {
    on(&["radeon"], |runtime| {
        let gpu = runtime.gpu()?;
        let mut vram = gpu.default_pool()?.allocate(16 * MIB)?;
        vram.fill(u32::MAX)?;
        let mut host = Locked::new(vec![0; 16 * MIB], &[gpu])?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            copy_scope::<()>(|scope| {
                mem::forget(scope.start(host.slice_mut(), vram.slice())?);
                panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(outcome.is_err());
        assert_eq!(host.slice().bytes().unwrap().last(), Some(&0xff));
        Ok(())
    });
}

#[test]
fn threads_do_not_share_a_staging_buffer() {
    on(&["radeon"], |runtime| {
        let pool = runtime.gpu()?.default_pool()?;
        let round_trips = |seed| {
            for round in 0..50 {
                let bytes = pattern(5000 + round, seed);
                let mut block = pool.allocate(bytes.len()).unwrap();
                block.write_at(0, &bytes).unwrap();
                assert!(block.to_vec().unwrap() == bytes);
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || round_trips(seed))));
        Ok(())
    });
}
