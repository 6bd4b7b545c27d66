//! What allocating and freeing 2 KiB of VRAM costs through the safe API, against the C calls.

#![allow(unsafe_code, reason = "the baseline calls C")]

use std::{env, hint::black_box, ptr, time::Instant};

use hsa_mem::{Result, Runtime, sys};

const SIZE_BYTES: usize = 2048;
const PAIRS: u32 = 2000;
const ROUNDS: usize = 501;

fn nanoseconds_each(mut pair: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..PAIRS).for_each(|_| pair());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(PAIRS)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, on machines with no GPU.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let runtime = Runtime::new()?;
    let pool = runtime.gpu()?.default_pool()?;
    let table = runtime.api().table();
    let (Ok(allocate), Ok(free)) = (
        &table.hsa_amd_memory_pool_allocate,
        &table.hsa_amd_memory_pool_free,
    ) else {
        panic!("every release has pools");
    };
    let (allocate, free, handle) = (*allocate, *free, pool.raw().into());

    let direct = || {
        let mut block = ptr::null_mut();
        // SAFETY: the pool is live, and the block is freed once.
        unsafe {
            assert_eq!(
                allocate(handle, SIZE_BYTES, 0, &mut block),
                sys::HSA_STATUS_SUCCESS
            );
            assert_eq!(free(black_box(block)), sys::HSA_STATUS_SUCCESS);
        }
    };
    let safe = || _ = black_box(&pool.allocate(SIZE_BYTES).expect("2 KiB is free"));

    // The two take turns, so that a change in the machine's load reaches both.
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| (nanoseconds_each(direct), nanoseconds_each(safe)))
        .collect();
    println!(
        "C: {:.0} ns, hsa-mem: {:.0} ns, ratio: {:.3}",
        median(rounds.iter().map(|(direct, _)| *direct)),
        median(rounds.iter().map(|(_, safe)| *safe)),
        median(rounds.iter().map(|(direct, safe)| safe / direct)),
    );
    Ok(())
}
