//! Keeps a table of blocks, and works on them by bare address.

use hsa_mem::{Result, Runtime, Tracker, tracker::Residence};

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    let gpu = runtime.gpu()?;
    let tracker = Tracker::new();

    let device = tracker
        .allocate(gpu, 10_000, Residence::Device)?
        .expect("not empty");
    let pinned = tracker
        .allocate(gpu, 4096, Residence::Host)?
        .expect("not empty");

    tracker.write(device + 5000, b"round trip")?;
    tracker.copy(pinned, device + 5000, 10)?;
    let mut text = [0; 10];
    tracker.read(pinned, &mut text)?;
    assert_eq!(&text, b"round trip");

    // Any address inside a block names it.
    tracker.update(device + 9999, 42, 0b101)?;
    assert_eq!(tracker.get(device).map(|entry| entry.app_id), Some(42));
    print!("{tracker}");

    let totals = tracker.totals(gpu);
    assert_eq!((totals.device_bytes, totals.host_bytes), (10_000, 4096));
    assert_eq!(tracker.reset(gpu), 2);
    assert_eq!(tracker.get(device), None);
    Ok(())
}
