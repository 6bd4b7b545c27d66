//! The DMA engine, for the packets that the runtime builds.

use super::bus::{Bus, Outcome, Stop};
use super::queue::Queue;
use crate::driver::abi::Layout;

const NOP: u8 = 0;
const COPY: u8 = 1;
const FENCE: u8 = 5;
const TRAP: u8 = 6;
const POLL: u8 = 8;
const ATOMIC: u8 = 10;
const FILL: u8 = 11;
const TIMESTAMP: u8 = 13;
const CACHE_CONTROL: u8 = 17;

const COPY_LINEAR: u8 = 0;
const COPY_RECTANGLE: u8 = 4;
const ATOMIC_ADD_64: u32 = 47;

/// How much of the ring one turn reads.
const FETCH_BYTES: usize = 2048;
/// About how much one turn copies.
const TURN_BYTES: u64 = 1 << 20;

/// Runs some of the packets between the queue's read index and `write_index`.
pub(super) fn run(bus: &mut Bus<'_>, queue: &mut Queue, write_index: u64) -> Outcome {
    let pending = write_index
        .saturating_sub(queue.read_index)
        .min(queue.ring_bytes);
    if pending == 0 {
        return Ok(());
    }
    let mut fetched = [0; FETCH_BYTES];
    let fetched = &mut fetched[..pending.min(FETCH_BYTES as u64) as usize];
    let start = queue.read_index % queue.ring_bytes;
    let before_wrap = (queue.ring_bytes - start).min(fetched.len() as u64);
    let (head, tail) = fetched.split_at_mut(before_wrap as usize);
    bus.read(queue.ring.wrapping_add(start), head)?;
    bus.read(queue.ring, tail)?;

    let (mut done, mut allowance) = (0, TURN_BYTES);
    while allowance > 0 && done + 4 <= fetched.len() {
        let packet = Packet(&fetched[done..]);
        let length = 4 * packet.words()?;
        // A NOP's padding need not have been fetched, only written.
        let present = if packet.op().0 == NOP {
            pending as usize - done
        } else {
            packet.0.len()
        };
        if length > present || !packet.execute(bus, &mut queue.packet_progress, &mut allowance)? {
            break;
        }
        queue.packet_progress = 0;
        done += length;
    }
    if done > 0 {
        queue.read_index += done as u64;
        bus.store(queue.read_pointer, queue.read_index)?;
    }
    Ok(())
}

/// The bytes of the ring from the start of a packet.
struct Packet<'a>(&'a [u8]);

impl Packet<'_> {
    fn op(&self) -> (u8, u8) {
        (self.0[0], self.0[1])
    }

    fn word(&self, index: usize) -> u32 {
        u32::decode(&self.0[4 * index..])
    }

    /// Two words, the low one first.
    fn wide(&self, index: usize) -> u64 {
        u64::decode(&self.0[4 * index..])
    }

    fn bits(&self, index: usize, lowest: u32, count: u32) -> u64 {
        u64::from(self.word(index)) >> lowest & ((1 << count) - 1)
    }

    fn words(&self) -> Outcome<usize> {
        Ok(match self.op() {
            (NOP, _) => 1 + self.bits(0, 16, 14) as usize,
            (COPY, COPY_LINEAR) => 7,
            (COPY, COPY_RECTANGLE) => 13,
            (FENCE, _) => 4,
            (TRAP, _) => 2,
            (POLL, 0) => 6,
            (ATOMIC, _) if self.word(0) >> 25 == ATOMIC_ADD_64 => 8,
            (FILL | CACHE_CONTROL, _) => 5,
            (TIMESTAMP, 1 | 2) => 3,
            _ => {
                return Err(Stop::Unsupported(format!(
                    "the DMA packet {:#010x}",
                    self.word(0)
                )));
            }
        })
    }

    /// Takes the packet further, and says whether it is finished.
    fn execute(&self, bus: &mut Bus<'_>, progress: &mut u64, allowance: &mut u64) -> Outcome<bool> {
        match self.op() {
            (COPY, COPY_RECTANGLE) => return self.copy_rectangle(bus, progress, allowance),
            (COPY, _) => {
                let length = self.bits(1, 0, 30) + 1;
                let (from, to) = (self.wide(3), self.wide(5));
                let step = (length.saturating_sub(*progress)).min(TURN_BYTES);
                bus.copy(
                    to.wrapping_add(*progress),
                    from.wrapping_add(*progress),
                    step,
                )?;
                (*progress, *allowance) = (*progress + step, allowance.saturating_sub(step));
                return Ok(*progress >= length);
            }
            (FILL, _) => {
                let unit = if self.bits(0, 30, 2) == 2 { 4 } else { 1 };
                let units = self.bits(4, 0, 22) as usize / unit + 1;
                bus.write(
                    self.wide(1),
                    &self.word(3).to_le_bytes()[..unit].repeat(units),
                )?;
                *allowance = allowance.saturating_sub((unit * units) as u64);
            }
            (POLL, _) => return self.poll(bus),
            (FENCE, _) => bus.store_u32(self.wide(1), self.word(3))?,
            (ATOMIC, _) => bus.update(self.wide(1), |word| word.wrapping_add(self.wide(3)))?,
            (TIMESTAMP, _) => bus.store(self.wide(1), bus.timestamp())?,
            (TRAP, _) => bus.kernel.interrupt(self.bits(1, 0, 28) as u32),
            // There are no caches to flush.
            _ => {}
        }
        Ok(true)
    }

    fn poll(&self, bus: &Bus<'_>) -> Outcome<bool> {
        // The only register that the runtime polls is the one that flushes a cache.
        if self.bits(0, 31, 1) == 0 {
            return Ok(true);
        }
        let order = (bus.load_u32(self.wide(1))? & self.word(4)).cmp(&self.word(3));
        Ok(match self.bits(0, 28, 3) {
            1 => order.is_lt(),
            2 => order.is_le(),
            3 => order.is_eq(),
            4 => order.is_ne(),
            5 => order.is_ge(),
            6 => order.is_gt(),
            _ => true,
        })
    }

    /// Copies a box row by row. `progress` counts rows.
    fn copy_rectangle(
        &self,
        bus: &Bus<'_>,
        progress: &mut u64,
        allowance: &mut u64,
    ) -> Outcome<bool> {
        let element = self.bits(0, 29, 3);
        let row_bytes = (self.bits(11, 0, 14) + 1) << element;
        let (height, depth) = (self.bits(11, 16, 14) + 1, self.bits(12, 0, 11) + 1);
        // Each side is five words: an address, an origin, and the pitches of a row and a slice.
        let row_start = |side: usize, row: u64| {
            let x = self.bits(side + 2, 0, 14);
            let y = self.bits(side + 2, 16, 14) + row % height;
            let z = self.bits(side + 3, 0, 11) + row / height;
            let pitch = self.bits(side + 3, 13, 19) + 1;
            let slice = self.bits(side + 4, 0, 28) + 1;
            self.wide(side)
                .wrapping_add((x + y * pitch + z * slice) << element)
        };
        while *allowance > 0 && *progress < height * depth {
            bus.copy(row_start(6, *progress), row_start(1, *progress), row_bytes)?;
            (*progress, *allowance) = (*progress + 1, allowance.saturating_sub(row_bytes));
        }
        Ok(*progress >= height * depth)
    }
}
