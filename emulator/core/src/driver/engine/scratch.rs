//! How a compute queue asks ROCr for a kernel's scratch memory, and gives it back.
//!
//! The queue puts a code in its `queue_inactive_signal` and stalls. `AqlQueue`'s handler, on a thread
//! of the runtime's own, allocates or frees the memory and clears the signal.

use super::bus::{Bus, Outcome};
use super::queue::{Queue, field, property};
use super::signal::Signal;

const LACKS_SCRATCH_WAVE64: u64 = 0x1;
const LACKS_SCRATCH_WAVE32: u64 = 0x400;
const RECLAIM_SCRATCH: u64 = 0x200;

fn inactive_signal(bus: &Bus<'_>, queue: &Queue) -> Outcome<Signal> {
    bus.load(queue.field(field::INACTIVE_SIGNAL)).map(Signal)
}

/// Whether the queue has `lane_bytes` for each lane of a kernel. If not, it asks for them.
pub(super) fn acquire(
    bus: &mut Bus<'_>,
    queue: &Queue,
    lane_bytes: u32,
    is_wave32: bool,
) -> Outcome<bool> {
    let signal = inactive_signal(bus, queue)?;
    if signal.value(bus)? != 0 {
        return Ok(false);
    }
    let (code, wave64_lane_bytes) = match is_wave32 {
        true => (LACKS_SCRATCH_WAVE32, lane_bytes.div_ceil(2)),
        false => (LACKS_SCRATCH_WAVE64, lane_bytes),
    };
    let is_enough = bus.load_u32(queue.field(field::WAVE64_LANE_BYTES))? >= wave64_lane_bytes;
    if !is_enough {
        signal.update(bus, |_| code)?;
    }
    Ok(is_enough)
}

/// After a kernel has run: whether the queue may go on. ROCr lends a large scratch for one kernel only.
pub(super) fn release(bus: &mut Bus<'_>, queue: &mut Queue) -> Outcome<bool> {
    let is_lent = queue.has(bus, property::USE_SCRATCH_ONCE)?;
    if is_lent && !queue.is_returning_scratch {
        inactive_signal(bus, queue)?.update(bus, |_| RECLAIM_SCRATCH)?;
    }
    queue.is_returning_scratch = is_lent;
    Ok(!is_lent)
}
