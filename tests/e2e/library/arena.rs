use hsa_mem::arena::{ALIGNMENT, Policy};
use hsa_mem::{Arena, Memory, Status};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{MIB, assert_status, on, seeded, vram_used};

#[test]
fn the_default_policy_splits_at_256_mib() {
    on(&["radeon"], |runtime| {
        let before = vram_used(runtime)?;
        let mut arena = Arena::new(runtime.gpu()?.default_pool()?);
        for (size_bytes, held_mib) in [(0, 0), (256 * MIB, 256), (256 * MIB - 1, 2048), (1, 2048)] {
            assert_eq!(arena.allocate(size_bytes)?.size_bytes(), size_bytes);
            assert_eq!(vram_used(runtime)? - before, held_mib * MIB);
        }
        assert_status(arena.allocate(usize::MAX), Status::INVALID_ALLOCATION);
        let stats = arena.stats();
        assert_eq!(
            (stats.driver_allocations, stats.stranded_bytes),
            (2, 1536 * MIB)
        );
        arena.reset()?;
        assert_eq!(
            (vram_used(runtime)?, arena.stats()),
            (before, Default::default())
        );
        Ok(())
    });
}

#[test]
fn it_packs_as_the_model_does_and_buffers_keep_their_bytes() {
    on(&["radeon"], |runtime| {
        let pool = runtime.cpu()?.default_pool()?;
        let inputs = (0..9000usize, 0..20_000usize, vec(0..10_000usize, 0..40));
        let outcome = seeded(100).run(
            &inputs,
            |(dedicated_from_bytes, shared_block_bytes, sizes)| {
                let arena = Arena::with_policy(
                    pool,
                    Policy {
                        dedicated_from_bytes,
                        shared_block_bytes,
                    },
                );
                // The model: each shared block's room, and the dedicated blocks.
                let (mut rooms, mut dedicated) = (Vec::new(), Vec::new());
                let mut buffers = Vec::new();
                for (byte, &size) in (0u8..).zip(&sizes).filter(|(_, size)| **size > 0) {
                    if size >= dedicated_from_bytes || size > shared_block_bytes {
                        dedicated.push(size);
                    } else {
                        if rooms.iter().all(|&room| room < size) {
                            rooms.push(shared_block_bytes);
                        }
                        let room = rooms.iter_mut().find(|room| **room >= size).unwrap();
                        *room = room.saturating_sub(size.next_multiple_of(ALIGNMENT));
                    }
                    let mut buffer = arena.allocate(size)?;
                    prop_assert_eq!(buffer.address() % ALIGNMENT, 0);
                    buffer.write_at(0, &vec![byte; size])?;
                    buffers.push((buffer, vec![byte; size]));
                }
                for (buffer, bytes) in buffers {
                    prop_assert!(buffer.to_vec()? == bytes);
                }
                let (stats, used) = (arena.stats(), sizes.iter().sum::<usize>());
                let held = rooms.len() * shared_block_bytes + dedicated.iter().sum::<usize>();
                prop_assert_eq!(stats.driver_allocations, rooms.len() + dedicated.len());
                prop_assert_eq!(
                    (stats.used_bytes, stats.stranded_bytes),
                    (used, held - used)
                );
                Ok(())
            },
        );
        outcome.unwrap();
        Ok(())
    });
}
