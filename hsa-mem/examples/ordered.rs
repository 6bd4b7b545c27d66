//! Frees without blocking, while one block waits for work that has not ended.

use std::sync::mpsc;

use hsa_mem::{Memory, Result, Runtime, Signal, ordered};

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    let pool = runtime.gpu()?.default_pool()?;
    let (sender, freed) = mpsc::channel();
    let allocate = || {
        let block = ordered::allocate(pool, 4 << 20)?;
        block.notify_on_free(sender.clone())?;
        Result::<_>::Ok((block.address(), block))
    };

    // A kernel would lower this signal when it ended.
    let kernel_done = Signal::new(&runtime, 1)?;
    let (busy_address, busy) = allocate()?;
    ordered::free_after(busy, &kernel_done);

    // That holds up nothing else, and each allocation comes after the frees before it.
    let blocks = (0..4).map(|_| allocate()).collect::<Result<Vec<_>>>()?;
    let (addresses, blocks): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
    blocks.into_iter().for_each(ordered::free);
    ordered::free(None);
    let _next = ordered::allocate(pool, 4096)?;
    assert_eq!(freed.try_iter().collect::<Vec<_>>(), addresses);
    println!("freed in order: {addresses:#x?}");

    kernel_done.store(0)?;
    ordered::flush(&runtime)?;
    assert_eq!(freed.try_recv(), Ok(busy_address));
    println!("freed after its signal: {busy_address:#x}");
    Ok(())
}
