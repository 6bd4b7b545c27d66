use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use hsa_mem::{Memory, Runtime, Signal, Status, ordered};

use super::{MIB, assert_status, in_emulator, on};

fn queue_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.flat_map(|task| fs::read_to_string(task.unwrap().path().join("comm")));
    names.filter(|name| name == "hsa-mem-free\n").count()
}

#[test]
fn an_allocation_gets_the_memory_of_earlier_frees() {
    on(&["radeon"], |runtime| {
        let pool = runtime.gpu()?.default_pool()?;
        ordered::free(None);
        assert_eq!(queue_threads(), 0);
        // No two of these fit at once.
        for _ in 0..20 {
            ordered::free(ordered::allocate(pool, 10 << 30)?);
        }
        ordered::flush(&Runtime::new()?)?;
        assert_eq!(queue_threads(), 1);
        let host = ordered::allocate(runtime.cpu()?.default_pool()?, 4096)?;
        assert_eq!(host.info()?.1, [runtime.gpu()?.raw()]);
        Ok(())
    });
}

#[test]
fn a_free_returns_before_it_takes_effect_and_keeps_its_order() {
    on(&["radeon"], |runtime| {
        let pool = runtime.gpu()?.default_pool()?;
        let ((open, gate), (sender, freed)) = (mpsc::channel(), mpsc::channel());
        let blocks = [(); 5].map(|()| pool.allocate(4096).unwrap());
        let addresses = blocks.each_ref().map(Memory::address);
        // SAFETY: the callback waits for this thread, which does not wait for the queue first.
        unsafe { blocks[0].on_free(move |_| gate.recv().unwrap()) }?;
        for block in blocks {
            block.notify_on_free(sender.clone())?;
            ordered::free(block);
        }
        assert!(freed.try_recv().is_err());
        open.send(()).unwrap();
        ordered::flush(runtime)?;
        assert_eq!(Vec::from_iter(freed.try_iter()), addresses);
        Ok(())
    });
}

#[test]
fn work_that_never_ends_holds_up_only_its_own_free() {
    on(&["radeon"], |runtime| {
        let (gpu, cpu) = (runtime.gpu()?, runtime.cpu()?);
        let pool = gpu.default_pool()?;
        let (start, done) = (Signal::new(runtime, 1)?, Signal::new(runtime, 1)?);
        let (sender, freed) = mpsc::channel();
        let (busy, host) = (
            ordered::allocate(pool, MIB)?,
            ordered::allocate(cpu.default_pool()?, MIB)?,
        );
        let (to, from) = (busy.address(), host.address());
        // SAFETY: both blocks and both signals outlast the copy.
        unsafe {
            runtime.api().async_copy(
                to,
                gpu.raw(),
                from,
                cpu.raw(),
                MIB,
                &[start.raw()],
                done.raw(),
            )
        }?;
        busy.notify_on_free(sender)?;
        ordered::free_after(busy, &done);

        ordered::free(ordered::allocate(pool, 4 * MIB)?);
        ordered::flush(runtime)?;
        assert!(freed.try_recv().is_err());
        start.store(0)?;
        assert_eq!(freed.recv_timeout(Duration::from_secs(30)), Ok(to));
        Ok(())
    });
}

#[test]
fn the_error_of_a_deferred_free_is_not_lost() {
    in_emulator(&["radeon"], |_| {
        let runtime = Runtime::new()?;
        let pool = runtime.gpu()?.default_pool()?;
        ordered::free_after(pool.allocate(4096)?, &Signal::new(&runtime, 1)?);
        for block in [pool.allocate(4096)?, pool.allocate(4096)?] {
            // SAFETY: nothing is allocated before the second free, so the runtime only refuses it.
            unsafe { runtime.api().pool_free(block.address()) }?;
            ordered::free(block);
        }
        assert_status(ordered::flush(&runtime), Status::INVALID_ALLOCATION);
        assert_status(runtime.shut_down(), Status::INVALID_ALLOCATION);
        Ok(())
    });
}
