use hsa_mem::arena::Policy;
use hsa_mem::budget::HostMemory;
use hsa_mem::tracker::Residence;
use hsa_mem::{Arena, Budget, Error, Runtime, Tracker};

use super::{MIB, THREE_GPUS, assert_error, in_emulator, on};

#[test]
fn it_governs_a_gpu_only_where_its_memory_is_host_ram() {
    in_emulator(&["radeon", "apu", "apu-carveout", THREE_GPUS], |profile| {
        let runtime = Runtime::new()?;
        let (cpu, gpu) = (runtime.cpu()?, runtime.gpus().last().unwrap());
        let is_host_ram = profile == "apu";
        assert_eq!(gpu.memory_is_host_ram()?, is_host_ram);

        let (none, all) = (Budget::with_reserve(u64::MAX), Budget::with_reserve(0));
        assert_error!(none.allocate(cpu.default_pool()?, MIB), Error::Budget(_));
        assert_error!(none.allocate_managed(&runtime, MIB), Error::Budget(_));
        let device = none.allocate(gpu.default_pool()?, MIB).map(drop);
        assert_eq!(
            matches!(device, Err(Error::Budget(_))),
            is_host_ram,
            "{device:?}"
        );
        let blocks = (
            all.allocate(cpu.default_pool()?, 2 * MIB)?,
            all.allocate(gpu.default_pool()?, MIB)?,
        );
        assert_eq!(all.gtt_bytes(), if is_host_ram { 1 << 20 } else { 0 });
        drop(blocks);
        assert_eq!(all.gtt_bytes(), 0);

        if is_host_ram {
            assert!(all.free_bytes(gpu)? <= gpu.free_bytes()?.min(HostMemory::read()?.total_bytes));
        } else {
            assert_eq!(all.free_bytes(gpu)?, gpu.free_bytes()?);
        }
        Ok(())
    });
}

#[test]
fn the_allocators_obey_it() {
    on(&["apu"], |runtime| {
        let (gpu, none) = (runtime.gpu()?, Budget::with_reserve(u64::MAX));
        let arena = Arena::with_policy(gpu.default_pool()?, Policy::default()).under(&none);
        assert_error!(arena.allocate(1), Error::Budget(_));
        assert_error!(
            Tracker::new()
                .under(&none)
                .allocate(gpu, 1, Residence::Device),
            Error::Budget(_)
        );
        Ok(())
    });
}
