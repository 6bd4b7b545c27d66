//! The DMA engine, for the packets that the runtime builds.

use super::bus::{Bus, Outcome, Stop};
use super::queue::Queue;
use super::transfer::{self, Rows, Source, TURN_BYTES, Transfer};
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
        let mut advance = |work| transfer::advance(bus, &[work], progress, allowance);
        match self.op() {
            (COPY, COPY_RECTANGLE) => return advance(self.rectangle()),
            (COPY, _) => {
                let length = self.bits(1, 0, 30) + 1;
                return advance(Transfer::copy(self.wide(5), self.wide(3), length));
            }
            (FILL, _) => {
                let unit = if self.bits(0, 30, 2) == 2 { 4 } else { 1 };
                let pattern = &self.word(3).to_le_bytes()[..unit as usize];
                let length = (self.bits(4, 0, 22) / unit + 1) * unit;
                return advance(Transfer::fill(self.wide(1), pattern, length));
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

    fn rectangle(&self) -> Transfer {
        let element = self.bits(0, 29, 3);
        // Each side is five words: an address, an origin, and the pitches of a row and a slice.
        let rows = |side: usize| {
            let (x, y) = (self.bits(side + 2, 0, 14), self.bits(side + 2, 16, 14));
            let z = self.bits(side + 3, 0, 11);
            let pitch = self.bits(side + 3, 13, 19) + 1;
            let slice = self.bits(side + 4, 0, 28) + 1;
            Rows {
                start: (self.wide(side)).wrapping_add((x + y * pitch + z * slice) << element),
                row_pitch: pitch << element,
                slice_pitch: slice << element,
            }
        };
        Transfer {
            to: rows(6),
            source: Source::Memory(rows(1)),
            row_bytes: (self.bits(11, 0, 14) + 1) << element,
            height: self.bits(11, 16, 14) + 1,
            depth: self.bits(12, 0, 11) + 1,
        }
    }
}
