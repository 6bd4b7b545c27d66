//! Grows a cache in place, a layer at a time, as an inference engine does. Needs ROCm 6.0.

use hsa_mem::{GrowableBuffer, Memory, Result, Runtime, copy_scope};

const LAYER_BYTES: usize = 3 << 20;
const LAYERS: u8 = 8;

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    if !runtime.supports(hsa_mem::raw::attr::system::VMEM_SUPPORTED) {
        println!(
            "skipped: this runtime or driver has no virtual memory API, which came in ROCm 6.0"
        );
        return Ok(());
    }
    let gpu = runtime.gpu()?;
    // No VRAM is taken yet: only addresses for the greatest size.
    let mut cache = GrowableBuffer::new(gpu.default_pool()?, 1 << 30)?;
    let address = cache.address();

    // Host memory that the GPU has access to can be copied in the background.
    let mut upload = runtime.cpu()?.default_pool()?.allocate(LAYER_BYTES)?;
    upload.allow_access(&[gpu])?;

    for layer in 0..LAYERS {
        let end = cache.size_bytes();
        cache.resize(end + LAYER_BYTES)?;
        upload.fill(u32::from_ne_bytes([layer; 4]))?;
        let tail = cache.slice_mut().part(end, LAYER_BYTES)?;
        copy_scope(|scope| {
            scope.start(tail, upload.slice())?;
            println!("uploading layer {layer} to {:#x}", address + end);
            Ok(())
        })?;
    }

    assert_eq!(cache.address(), address);
    for (layer, bytes) in (0..).zip(cache.to_vec()?.chunks(LAYER_BYTES)) {
        assert!(bytes == vec![layer; LAYER_BYTES], "layer {layer} changed");
    }
    println!(
        "{} MiB mapped, and nothing moved",
        cache.mapped_bytes() >> 20
    );

    cache.resize(0)?;
    assert_eq!(cache.mapped_bytes(), 0);
    Ok(())
}
