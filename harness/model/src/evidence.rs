//! Deciding whether a counter that rose is a leak.
//!
//! One rise proves nothing. Caches fill once, and other processes move shared counters. So the
//! steps run again, and a rise counts only if it comes every time and is well above what the
//! counter does by itself.

use hsa_stress_scenario::{Call, Check};

use crate::signature::MemoryKind;

/// Passes in which a rise must show on a counter that only this process moves.
const PRIVATE_PASSES: usize = 3;
/// The same for a counter that others move too. A neighbour would have to grow in all of them,
/// and rest in the equally long pauses between.
const SHARED_PASSES: usize = 6;

/// A call after which a counter stood further above the allowance than before.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rise {
    pub call: Option<Call>,
    pub memory: Option<MemoryKind>,
    /// Whether the step was one that gives things back.
    pub on_return: bool,
    pub arguments: [u64; 2],
    pub line: u32,
    pub iteration: u64,
    pub amount: u64,
}

impl Rise {
    fn is_like(&self, other: &Self) -> bool {
        (self.call, self.memory, self.on_return) == (other.call, other.memory, other.on_return)
    }
}

/// What one counter did over one pass through the steps.
#[derive(Debug, Clone, Default)]
pub struct Pass {
    /// Rises after each kind of call, summed, at the place of the first.
    pub rises: Vec<Rise>,
    /// What was still held once everything had been given back.
    pub residual: i64,
    /// How far it moved in an equally long pause afterwards.
    pub drift: u64,
}

impl Pass {
    pub fn add(&mut self, rise: Rise) {
        match self.rises.iter_mut().find(|earlier| earlier.is_like(&rise)) {
            Some(earlier) => earlier.amount = earlier.amount.saturating_add(rise.amount),
            None => self.rises.push(rise),
        }
    }

    /// The rise most likely to have left the residual.
    pub fn culprit(&self) -> Option<Rise> {
        self.rises
            .iter()
            .max_by_key(|rise| (rise.on_return, rise.amount))
            .copied()
    }
}

/// What the passes so far show.
#[derive(Debug, Clone, PartialEq)]
pub enum Judgement {
    /// Nothing recurs.
    Cleared,
    /// Something may; run the steps again.
    Open,
    /// Every pass leaves more behind: at least this much.
    Grows { least: u64, culprit: Option<Rise> },
    /// Nothing is left at the end, but these calls always hold too much for a time.
    Holds(Vec<(Check, Rise)>),
}

/// Judges one counter. Amounts up to `floor` are nothing.
pub fn judge(passes: &[Pass], is_shared: bool, floor: u64) -> Judgement {
    let (Some(first), Some(last)) = (passes.first(), passes.last()) else {
        return Judgement::Open;
    };
    let noise = passes.iter().map(|pass| pass.drift).max().unwrap_or(0);
    let floor = floor.max(noise.saturating_mul(2));
    let least = passes
        .iter()
        .map(|pass| pass.residual.max(0) as u64)
        .min()
        .unwrap_or(0);
    // The first pass reads counters in batches, so it may blame a later call than the others.
    let recurs = |rise: &&Rise| {
        let shows = |pass: &Pass| {
            pass.rises
                .iter()
                .any(|r| r.is_like(rise) && r.amount > floor)
        };
        first.rises.iter().any(|r| r.amount > floor) && passes[1..].iter().all(shows)
    };
    let recurring: Vec<&Rise> = last.rises.iter().filter(recurs).collect();
    if least <= floor && recurring.is_empty() {
        Judgement::Cleared
    } else if passes.len()
        < if is_shared {
            SHARED_PASSES
        } else {
            PRIVATE_PASSES
        }
    {
        Judgement::Open
    } else if least > floor {
        Judgement::Grows {
            least,
            culprit: last.culprit(),
        }
    } else {
        let check = |rise: &Rise| {
            if rise.on_return {
                Check::Leak
            } else {
                Check::Cost
            }
        };
        Judgement::Holds(
            recurring
                .into_iter()
                .map(|rise| (check(rise), *rise))
                .collect(),
        )
    }
}

/// Whether the pass after `done` others is the one that would confirm a shared counter's rise.
pub fn is_deciding(done: usize) -> bool {
    done + 1 == SHARED_PASSES
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn left(residuals: &[i64]) -> Vec<Pass> {
        residuals
            .iter()
            .map(|&residual| Pass {
                residual,
                ..Pass::default()
            })
            .collect()
    }

    #[test]
    fn a_cache_that_fills_once_is_cleared_and_a_slope_is_not() {
        assert_eq!(judge(&left(&[9]), false, 0), Judgement::Open);
        assert_eq!(judge(&left(&[9, 0]), false, 0), Judgement::Cleared);
        assert_eq!(
            judge(&left(&[9, 4, 5]), false, 0),
            Judgement::Grows {
                least: 4,
                culprit: None
            }
        );
        assert_eq!(judge(&left(&[9, 4, 5]), true, 0), Judgement::Open);
    }

    #[test]
    fn memory_that_always_comes_back_too_late_is_a_leak() {
        let (call, memory) = (Some(Call::Release), Some(MemoryKind::Vmem));
        let rise = Rise {
            call,
            memory,
            on_return: true,
            arguments: [0; 2],
            line: 3,
            iteration: 0,
            amount: 8,
        };
        let passes = vec![
            Pass {
                rises: vec![rise],
                ..Pass::default()
            };
            3
        ];
        assert_eq!(
            judge(&passes, false, 0),
            Judgement::Holds(vec![(Check::Leak, rise)])
        );
    }

    /// Runs passes beside a neighbour that moves the counter by `trend` and up to 100 either way.
    fn beside_a_neighbour(rng: &mut impl rand::Rng, trend: i64, leak: i64) -> Judgement {
        let mut passes = Vec::new();
        while judge(&passes, true, 0) == Judgement::Open {
            let [during, after] = [(); 2].map(|()| trend + rng.random_range(-100..=100_i64));
            passes.push(Pass {
                residual: during + leak,
                drift: after.unsigned_abs(),
                ..Pass::default()
            });
        }
        judge(&passes, true, 0)
    }

    #[test]
    fn a_neighbour_is_no_leak_and_does_not_hide_a_large_one() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for trend in [0, 30, 100, 1000].into_iter().cycle().take(20_000) {
            assert_eq!(beside_a_neighbour(&mut rng, trend, 0), Judgement::Cleared);
            assert!(matches!(
                beside_a_neighbour(&mut rng, 0, 400),
                Judgement::Grows { .. }
            ));
        }
    }
}
