//! Compute queues. Barriers and cache flushes run; a kernel cannot.

use super::bus::{Bus, Outcome, Stop};
use super::queue::Queue;
use super::unknown_pm4;
use crate::driver::abi::Layout;

const PACKET_BYTES: u64 = 64;
const PACKETS_PER_TURN: usize = 64;

const VENDOR: u8 = 0;
const INVALID: u8 = 1;
const KERNEL_DISPATCH: u8 = 2;
const BARRIER_AND: u8 = 3;
const BARRIER_OR: u8 = 5;
const VENDOR_PM4: u8 = 1;
const VENDOR_BARRIER_VALUE: u8 = 2;
const PM4_ACQUIRE_MEM: u8 = 0x58;

/// Offsets in an `amd_signal_t`.
const SIGNAL_VALUE: u64 = 8;
const SIGNAL_MAILBOX: u64 = 16;
const SIGNAL_EVENT_ID: u64 = 24;

/// Runs packets until one is unwritten or has to wait.
pub(super) fn run(bus: &mut Bus<'_>, queue: &mut Queue) -> Outcome {
    for _ in 0..PACKETS_PER_TURN {
        let slot = queue
            .ring
            .wrapping_add(queue.read_index * PACKET_BYTES % queue.ring_bytes);
        // The program writes the header last, so it has to be read first.
        if bus.load_u32(slot)? as u8 == INVALID {
            break;
        }
        let mut packet = [0; PACKET_BYTES as usize];
        bus.read(slot, &mut packet)?;
        if !is_satisfied(bus, &packet)? {
            break;
        }
        bus.store_u32(slot, INVALID.into())?;
        queue.read_index += 1;
        bus.store(queue.read_pointer, queue.read_index)?;
        complete(bus, u64::decode(&packet[56..]))?;
    }
    Ok(())
}

/// Whether what the packet waits for has happened.
fn is_satisfied(bus: &Bus<'_>, packet: &[u8]) -> Outcome<bool> {
    let field = |index: usize| u64::decode(&packet[8 * index..]);
    let value = |signal: u64| bus.load(signal.wrapping_add(SIGNAL_VALUE));
    match (packet[0], packet[2]) {
        (KERNEL_DISPATCH, _) => Err(Stop::KernelDispatch),
        (kind @ (BARRIER_AND | BARRIER_OR), _) => {
            let signals = (1..=5).map(field).filter(|&signal| signal != 0);
            let values = signals.map(value).collect::<Outcome<Vec<_>>>()?;
            Ok(values.iter().all(|&value| value == 0)
                || (kind == BARRIER_OR && values.contains(&0)))
        }
        (VENDOR, VENDOR_BARRIER_VALUE) if field(1) == 0 => Ok(true),
        (VENDOR, VENDOR_BARRIER_VALUE) => {
            let order = (value(field(1))? & field(3))
                .cast_signed()
                .cmp(&field(2).cast_signed());
            Ok(match field(4) as u32 {
                0 => order.is_eq(),
                1 => order.is_ne(),
                2 => order.is_lt(),
                _ => order.is_ge(),
            })
        }
        (VENDOR, VENDOR_PM4) => {
            let header = bus.load_u32(field(1) & ((1 << 48) - 4))?;
            match header.to_le_bytes()[1] {
                PM4_ACQUIRE_MEM => Ok(true),
                _ => Err(unknown_pm4(header)),
            }
        }
        _ => Err(Stop::Unsupported(format!(
            "the AQL packet {:#010x}",
            u32::decode(packet)
        ))),
    }
}

/// Decrements a completion signal and wakes whoever sleeps on it.
fn complete(bus: &mut Bus<'_>, signal: u64) -> Outcome {
    if signal == 0 {
        return Ok(());
    }
    // Once the value changes, the program may destroy the signal.
    let mailbox = bus.load(signal.wrapping_add(SIGNAL_MAILBOX))?;
    let event = bus.load_u32(signal.wrapping_add(SIGNAL_EVENT_ID))?;
    bus.update(signal.wrapping_add(SIGNAL_VALUE), |value| {
        value.wrapping_sub(1)
    })?;
    if mailbox != 0 {
        bus.store(mailbox, event.into())?;
        bus.kernel.interrupt(event);
    }
    Ok(())
}
