//! Copies and fills, whichever packet or kernel asks for them.

use super::bus::{Bus, Outcome};

/// About how much one turn of a queue moves.
pub(super) const TURN_BYTES: u64 = 1 << 20;
/// A shorter row costs a turn as much as this, so that many of them end it too.
const CHEAPEST_ROW_BYTES: u64 = 1 << 10;

/// Where the rows of a box lie, in bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Rows {
    pub start: u64,
    pub row_pitch: u64,
    pub slice_pitch: u64,
}

impl Rows {
    fn one(start: u64) -> Self {
        Self {
            start,
            row_pitch: 0,
            slice_pitch: 0,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Source {
    Memory(Rows),
    /// Bytes that repeat from the start of each row. There is at least one.
    Pattern(Vec<u8>),
}

/// A box of `depth` slices, each of `height` rows.
#[derive(Debug, PartialEq)]
pub(super) struct Transfer {
    pub to: Rows,
    pub source: Source,
    pub row_bytes: u64,
    pub height: u64,
    pub depth: u64,
}

impl Transfer {
    pub fn copy(to: u64, from: u64, bytes: u64) -> Self {
        Self::linear(to, Source::Memory(Rows::one(from)), bytes)
    }

    pub fn fill(to: u64, pattern: &[u8], bytes: u64) -> Self {
        Self::linear(to, Source::Pattern(pattern.to_vec()), bytes)
    }

    fn linear(to: u64, source: Source, row_bytes: u64) -> Self {
        Self {
            to: Rows::one(to),
            source,
            row_bytes,
            height: 1,
            depth: 1,
        }
    }

    fn bytes(&self) -> u64 {
        (self.row_bytes.saturating_mul(self.height)).saturating_mul(self.depth)
    }

    /// Moves some of the bytes that follow the first `done`, and says how many.
    fn step(&self, bus: &Bus<'_>, done: u64) -> Outcome<u64> {
        let (row, column) = (done / self.row_bytes, done % self.row_bytes);
        let place = |rows: Rows| {
            (rows.start.wrapping_add(column))
                .wrapping_add(rows.row_pitch.wrapping_mul(row % self.height))
                .wrapping_add(rows.slice_pitch.wrapping_mul(row / self.height))
        };
        let bytes = (self.row_bytes - column).min(TURN_BYTES);
        match &self.source {
            &Source::Memory(from) => bus.copy(place(self.to), place(from), bytes)?,
            Source::Pattern(pattern) => {
                let mut pattern = pattern.clone();
                let phase = column % pattern.len() as u64;
                pattern.rotate_left(phase as usize);
                bus.fill(place(self.to), &pattern, bytes)?;
            }
        }
        Ok(bytes)
    }
}

/// Takes a packet's transfers further by about `allowance`, and says whether all are finished.
/// `progress` counts the bytes that they have moved.
pub(super) fn advance(
    bus: &Bus<'_>,
    transfers: &[Transfer],
    progress: &mut u64,
    allowance: &mut u64,
) -> Outcome<bool> {
    let mut start = 0u64;
    for transfer in transfers {
        let end = start.saturating_add(transfer.bytes());
        while *progress < end {
            if *allowance == 0 {
                return Ok(false);
            }
            let moved = transfer.step(bus, *progress - start)?;
            *progress += moved;
            *allowance = allowance.saturating_sub(moved.max(CHEAPEST_ROW_BYTES));
        }
        start = end;
    }
    Ok(true)
}
