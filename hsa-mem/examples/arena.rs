//! Loads a model's tensors into an arena, which needs few allocations from the driver.

use hsa_mem::{Arena, Memory, Result, Runtime};

const MIB: usize = 1 << 20;

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    let arena = Arena::new(runtime.gpu()?.default_pool()?);

    // One table of embeddings, and many tensors that would each be rounded up to 4 MiB.
    let sizes = [300 * MIB].into_iter().chain([2 * MIB + 1000; 500]);
    let mut tensors = sizes
        .map(|size| arena.allocate(size))
        .collect::<Result<Vec<_>>>()?;

    for (number, tensor) in (0u32..).zip(&mut tensors) {
        tensor.write_at(tensor.size_bytes() - 4, &number.to_ne_bytes())?;
    }
    for (number, tensor) in (0u32..).zip(&tensors) {
        let mut last = [0; 4];
        tensor.read_at(tensor.size_bytes() - 4, &mut last)?;
        assert_eq!(last, number.to_ne_bytes());
    }

    let stats = arena.stats();
    println!(
        "{} tensors in {} driver allocations: {} MiB used, {} MiB stranded",
        tensors.len(),
        stats.driver_allocations,
        stats.used_bytes / MIB,
        stats.stranded_bytes / MIB,
    );
    assert_eq!(stats.driver_allocations, 2);
    assert_eq!(stats.used_bytes + stats.stranded_bytes, (300 + 1792) * MIB);
    Ok(())
}
