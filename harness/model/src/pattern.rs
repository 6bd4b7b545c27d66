//! What is written into memory, and which parts of a large block are covered.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Blocks up to this size are always covered whole.
pub const SMALL_BYTES: u64 = 128 << 10;
/// The length of each part that is covered in a larger one.
pub const WINDOW_BYTES: u64 = 4096;
/// How many such parts lie between its two ends.
const SAMPLES: u64 = 6;
/// Odd, so that no word comes again within 2^64 of them.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// An endless run of 64-bit words, each one step from the last. A copy from another block or
/// another offset does not match it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// The pattern of the object with this identity.
    Of(u64),
    /// One 32-bit word, over and over.
    Repeating(u32),
}

/// The first byte at which memory differs from a pattern, with the bytes from there on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Difference {
    pub offset: u64,
    pub expected: Vec<u8>,
    pub actual: Vec<u8>,
}

fn scramble(number: u64) -> u64 {
    let mixed = (number ^ number >> 31).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (mixed ^ mixed >> 29).wrapping_mul(STRIDE).rotate_left(32)
}

impl Pattern {
    fn word_at(self, offset: u64) -> u64 {
        match self {
            Self::Of(identity) => {
                scramble(identity).wrapping_add(self.step_over(offset as usize / 8))
            }
            Self::Repeating(word) => u64::from(word) << 32 | u64::from(word),
        }
    }

    /// How much greater a word is than the one `words` before it.
    fn step_over(self, words: usize) -> u64 {
        match self {
            Self::Of(_) => STRIDE.wrapping_mul(words as u64),
            Self::Repeating(_) => 0,
        }
    }

    fn byte_at(self, offset: u64) -> u8 {
        self.word_at(offset).to_le_bytes()[offset as usize % 8]
    }

    /// Writes the part of the pattern that starts at `offset`.
    pub fn write(self, offset: u64, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut(unaligned(offset, bytes.len()));
        let (words, tail) = rest.split_at_mut(paired(rest.len()));
        let words = words.as_chunks_mut::<8>().0;
        let start = offset + head.len() as u64;
        let end = start + words.len() as u64 * 8;
        let (low, high) = words.split_at_mut(words.len() / 2);
        let (mut next, distance) = (self.word_at(start), self.step_over(low.len()));
        let step = self.step_over(1);
        for (low, high) in low.iter_mut().zip(high) {
            (*low, *high) = (
                next.to_le_bytes(),
                next.wrapping_add(distance).to_le_bytes(),
            );
            next = next.wrapping_add(step);
        }
        for (at, byte) in (offset..).zip(head).chain((end..).zip(tail)) {
            *byte = self.byte_at(at);
        }
    }

    /// Compares bytes with the part of the pattern that starts at `offset`.
    pub fn compare(self, offset: u64, bytes: &[u8]) -> Option<Difference> {
        let (head, rest) = bytes.split_at(unaligned(offset, bytes.len()));
        let (words, tail) = rest.split_at(paired(rest.len()));
        let words = words.as_chunks::<8>().0;
        let start = offset + head.len() as u64;
        let end = start + words.len() as u64 * 8;
        // No early exit, so that the compiler can use vector instructions.
        let (mut next, mut differing) = (self.word_at(start), 0);
        let (low, high) = words.split_at(words.len() / 2);
        let (step, distance) = (self.step_over(1), self.step_over(low.len()));
        for (&low, &high) in low.iter().zip(high) {
            differing |= u64::from_le_bytes(low) ^ next;
            differing |= u64::from_le_bytes(high) ^ next.wrapping_add(distance);
            next = next.wrapping_add(step);
        }
        let wrong = |&(at, &byte): &(u64, &u8)| byte != self.byte_at(at);
        if differing == 0
            && !(offset..)
                .zip(head)
                .chain((end..).zip(tail))
                .any(|pair| wrong(&pair))
        {
            return None;
        }
        let (at, _) = (offset..).zip(bytes).find(wrong)?;
        let actual: Vec<u8> = bytes[(at - offset) as usize..]
            .iter()
            .take(8)
            .copied()
            .collect();
        let expected = (at..)
            .take(actual.len())
            .map(|at| self.byte_at(at))
            .collect();
        Some(Difference {
            offset: at,
            expected,
            actual,
        })
    }
}

/// How many of `len` bytes make an even number of words. Their two halves are gone through side by
/// side, which keeps more requests to RAM in flight.
fn paired(len: usize) -> usize {
    len / 16 * 16
}

/// How many of `len` bytes at `offset` come before the first whole word.
fn unaligned(offset: u64, len: usize) -> usize {
    ((offset.wrapping_neg() % 8) as usize).min(len)
}

/// How much of an object holds its pattern.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cover {
    #[default]
    Nothing,
    /// All of a small object; both ends and some samples of a large one.
    Sampled,
    Whole,
}

impl Cover {
    /// The parts covered of an object of `len` bytes, in order.
    pub fn windows(self, len: u64) -> impl Iterator<Item = Range<u64>> {
        let count = match self {
            Self::Nothing => 0,
            Self::Sampled if len > SMALL_BYTES => SAMPLES + 2,
            Self::Sampled | Self::Whole => 1,
        };
        (0..count).map(move |index| {
            let start = match index {
                _ if count == 1 => return 0..len,
                0 => 0,
                _ if index == count - 1 => len - WINDOW_BYTES,
                _ => {
                    let share = (len / WINDOW_BYTES - 2) / SAMPLES;
                    let (first, last) = (1 + (index - 1) * share, index * share);
                    // An offset cut to 32 bits would put the page at 4 GiB onto the first one.
                    let wrap = (1 << 32) / WINDOW_BYTES;
                    let drawn = first + scramble(len ^ index) % share;
                    WINDOW_BYTES
                        * if (first..=last).contains(&wrap) {
                            wrap
                        } else {
                            drawn
                        }
                }
            };
            start..start + WINDOW_BYTES
        })
    }

    /// How many bytes of an object of `len` are covered.
    pub fn bytes(self, len: u64) -> u64 {
        self.windows(len)
            .map(|window| window.end - window.start)
            .sum()
    }
}

/// What was last written to some memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The identity that its pattern comes from.
    pub identity: u64,
    pub cover: Cover,
    /// The length that was written, which for a partial mapping is less than the memory's.
    pub len: u64,
}

impl Stamp {
    pub fn pattern(self) -> Pattern {
        Pattern::Of(self.identity)
    }

    /// The parts that hold the pattern within the first `limit` bytes.
    pub fn windows(self, limit: u64) -> impl Iterator<Item = Range<u64>> {
        self.windows_within(0..limit)
    }

    /// The same within any range.
    pub fn windows_within(self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let clip = move |part: Range<u64>| part.start.max(range.start)..part.end.min(range.end);
        let clipped = self.cover.windows(self.len).map(clip);
        clipped.filter(|part| !part.is_empty())
    }

    /// How many bytes hold it.
    pub fn bytes(self) -> u64 {
        self.cover.bytes(self.len)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_changed_byte_is_found_from_any_window(
            identity: u64, len in 1..200_usize, skip in 0..200_usize, at in 0..200_usize, flip in 1..=255_u8,
        ) {
            let (pattern, skip) = (Pattern::Of(identity), skip % len);
            let mut bytes = vec![0; len];
            let (before, after) = bytes.split_at_mut(at % len);
            pattern.write(0, before);
            pattern.write(before.len() as u64, after);
            prop_assert_eq!(pattern.compare(skip as u64, &bytes[skip..]), None);
            let at = skip + at % (len - skip);
            bytes[at] ^= flip;
            let found = pattern.compare(skip as u64, &bytes[skip..]);
            prop_assert_eq!(found.map(|difference| difference.offset), Some(at as u64));
        }

        #[test]
        fn windows_are_apart_and_reach_both_ends(bits in 0..44_u32, extra: u32) {
            let len = (1 << bits) + u64::from(extra) % (1 << bits);
            let windows: Vec<_> = Cover::Sampled.windows(len).collect();
            prop_assert_eq!((windows[0].start, windows[windows.len() - 1].end), (0, len));
            prop_assert!(windows.windows(2).all(|pair| pair[0].end <= pair[1].start));
            prop_assert!(Cover::Sampled.bytes(len) <= SMALL_BYTES);
        }
    }

    #[test]
    fn another_block_or_offset_does_not_match() {
        let mut bytes = [0; 64];
        Pattern::Of(1).write(0, &mut bytes);
        assert!(Pattern::Of(2).compare(0, &bytes).is_some());
        assert!(Pattern::Of(1).compare(1 << 32, &bytes).is_some());
    }

    #[test]
    fn the_page_at_4_gib_is_sampled() {
        assert!(
            Cover::Sampled
                .windows(5 << 30)
                .any(|window| window.start == 1 << 32)
        );
    }
}
