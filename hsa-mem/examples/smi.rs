//! Reads every GPU's VRAM from ROCm SMI and from sysfs, and watches an allocation appear in both.

use std::error::Error;

use hsa_mem::{Runtime, smi::Smi};

const BLOCK_BYTES: u64 = 64 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let runtime = Runtime::new()?;
    let smi = Smi::new()?;

    for gpu in runtime.gpus() {
        let (address, sysfs) = (gpu.pci_address()?, gpu.sysfs()?);
        let before = [smi.vram(address)?, sysfs.vram()?];
        let _block = gpu.default_pool()?.allocate(BLOCK_BYTES as usize)?;
        let after = [smi.vram(address)?, sysfs.vram()?];

        for ((source, before), after) in ["SMI", "sysfs"].iter().zip(before).zip(after) {
            let [total, used, free] =
                [after.total_bytes, after.used_bytes, after.free_bytes()].map(|bytes| bytes >> 20);
            println!("{gpu:?} at {address}, {source}: {total} MiB total, {used} used, {free} free");
            // Other processes move these figures too. An APU may allocate from host RAM instead.
            let grew = after.used_bytes > before.used_bytes + BLOCK_BYTES / 2;
            assert!(
                grew || gpu.memory_is_host_ram()?,
                "{source} missed the allocation"
            );
        }
        assert_eq!(after[0].total_bytes, after[1].total_bytes);
    }
    Ok(smi.shut_down()?)
}
