//! Compute queues: barriers, cache flushes, and the dispatch of kernels.

use super::bus::{Bus, Outcome, Stop};
use super::queue::{Queue, property};
use super::signal::Signal;
use super::transfer::TURN_BYTES;
use super::{kernels, unknown_pm4};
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

/// Runs packets until one is unwritten or has to wait.
pub(super) fn run(bus: &mut Bus<'_>, queue: &mut Queue) -> Outcome {
    let mut allowance = TURN_BYTES;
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
        let is_finished = match packet[0] {
            KERNEL_DISPATCH => kernels::dispatch(bus, queue, &packet, &mut allowance)?,
            _ => is_satisfied(bus, &packet)?,
        };
        if !is_finished {
            break;
        }
        bus.store_u32(slot, INVALID.into())?;
        (queue.read_index, queue.packet_progress) = (queue.read_index + 1, 0);
        let signal = Some(Signal(u64::decode(&packet[56..]))).filter(|it| it.0 != 0);
        if let Some(signal) = signal
            && queue.has(bus, property::PROFILING)?
        {
            signal.stamp(bus)?;
        }
        bus.store(queue.read_pointer, queue.read_index)?;
        if let Some(signal) = signal {
            signal.update(bus, |value| value.wrapping_sub(1))?;
        }
    }
    Ok(())
}

/// Whether what the packet waits for has happened.
fn is_satisfied(bus: &Bus<'_>, packet: &[u8]) -> Outcome<bool> {
    let field = |index: usize| u64::decode(&packet[8 * index..]);
    let value = |signal: u64| Signal(signal).value(bus);
    match (packet[0], packet[2]) {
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
