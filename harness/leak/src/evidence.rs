//! Decides from one counter's history whether its rise is a leak.
//!
//! One rise proves nothing. Caches fill once, and other processes move shared counters. So the
//! steps run again, and a rise counts only if it comes every time and is well above what the
//! counter does by itself.

use crate::Blame;

/// Passes in which a rise must show on a counter that only this process moves.
const PRIVATE_PASSES: usize = 3;
/// The same for a counter that others move too. Another process would have to grow in all of
/// them, and rest in the equally long pauses between.
const SHARED_PASSES: usize = 6;

/// A step after which a counter stood further above the allowance than before.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rise<B> {
    pub step: B,
    pub amount: u64,
}

/// What one counter did over one pass through the steps.
pub struct Pass<B> {
    /// Rises after each kind of step, summed, at the place of the first.
    pub rises: Vec<Rise<B>>,
    /// The furthest that it stood above the allowance.
    pub peak: u64,
    /// What was still held once everything had been released.
    pub residual: i64,
    /// How far it moved in an equally long pause afterwards.
    pub drift: u64,
}

impl<B> Pass<B> {
    pub fn left(residual: i64) -> Self {
        Self {
            rises: Vec::new(),
            peak: 0,
            residual,
            drift: 0,
        }
    }
}

impl<B: Blame> Pass<B> {
    /// Notes a rise, which has brought the counter `excess` above the allowance.
    pub fn add(&mut self, rise: Rise<B>, excess: u64) {
        self.peak = self.peak.max(excess);
        match self.rises.iter_mut().find(|r| r.step.is_like(&rise.step)) {
            Some(earlier) => earlier.amount = earlier.amount.saturating_add(rise.amount),
            None => self.rises.push(rise),
        }
    }

    /// The step most likely to have left the residual.
    pub fn culprit(&self) -> Option<B> {
        let rank = |rise: &&Rise<B>| (rise.step.releases(), rise.amount);
        self.rises.iter().max_by_key(rank).map(|rise| rise.step)
    }
}

/// What the passes so far show.
#[derive(Debug, PartialEq)]
pub enum Judgement<B> {
    /// Nothing recurs.
    Cleared,
    /// Something may; run the steps again.
    Open,
    /// Every pass leaves more behind: at least this much.
    Grows { least: u64, culprit: Option<B> },
    /// Nothing is left at the end, but these steps always hold too much for a time.
    Holds(Vec<Rise<B>>),
}

/// Judges one counter. Amounts up to `floor` are ignored.
pub fn judge<B: Blame>(passes: &[Pass<B>], is_shared: bool, floor: u64) -> Judgement<B> {
    let (Some(first), Some(last)) = (passes.first(), passes.last()) else {
        return Judgement::Open;
    };
    let noise = passes.iter().map(|pass| pass.drift).max().unwrap_or(0);
    let floor = floor.max(noise.saturating_mul(2));
    let residuals = passes.iter().map(|pass| pass.residual.max(0) as u64);
    let least = residuals.min().unwrap_or(0);
    // The first pass reads counters in batches, so it may blame a later step than the others.
    let recurs = |rise: &Rise<B>| {
        let repeats = |r: &Rise<B>| r.step.is_like(&rise.step) && r.amount > floor;
        let shows = |pass: &Pass<B>| pass.rises.iter().any(repeats);
        first.rises.iter().any(|r| r.amount > floor) && passes[1..].iter().all(shows)
    };
    let recurring: Vec<_> = last.rises.iter().copied().filter(recurs).collect();
    let needed = match is_shared {
        true => SHARED_PASSES,
        false => PRIVATE_PASSES,
    };
    if least <= floor && recurring.is_empty() {
        Judgement::Cleared
    } else if passes.len() < needed {
        Judgement::Open
    } else if least > floor {
        let culprit = last.culprit();
        Judgement::Grows { least, culprit }
    } else {
        // In a loop the same excess may come and go many times.
        let at_once = |Rise { step, amount }| Rise {
            step,
            amount: last.peak.min(amount),
        };
        Judgement::Holds(recurring.into_iter().map(at_once).collect())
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
    use crate::tests::Step;

    fn left(residuals: &[i64]) -> Vec<Pass<Step>> {
        residuals.iter().copied().map(Pass::left).collect()
    }

    #[test]
    fn a_cache_that_fills_once_is_cleared_and_a_slope_is_not() {
        assert_eq!(judge(&left(&[9]), false, 0), Judgement::Open);
        assert_eq!(judge(&left(&[9, 0]), false, 0), Judgement::Cleared);
        let (least, culprit) = (4, None);
        let grows = Judgement::Grows { least, culprit };
        assert_eq!(judge(&left(&[9, 4, 5]), false, 0), grows);
        assert_eq!(judge(&left(&[9, 4, 5]), true, 0), Judgement::Open);
    }

    #[test]
    fn memory_that_is_always_released_too_late_is_a_leak() {
        let (step, amount) = ("free", 8);
        let rise = Rise { step, amount };
        let mut passes = left(&[0; 3]);
        for _ in 0..2 {
            passes.iter_mut().for_each(|pass| pass.add(rise, amount));
        }
        assert_eq!(judge(&passes, false, 0), Judgement::Holds(vec![rise]));
    }

    /// Runs passes beside a neighbour that moves the counter by `trend` and up to 100 either way.
    fn beside_a_neighbour(rng: &mut impl rand::Rng, trend: i64, leak: i64) -> Judgement<Step> {
        let mut passes = Vec::new();
        while judge(&passes, true, 0) == Judgement::Open {
            let [during, after] = [(); 2].map(|()| trend + rng.random_range(-100..=100_i64));
            let mut pass = Pass::left(during + leak);
            pass.drift = after.unsigned_abs();
            passes.push(pass);
        }
        judge(&passes, true, 0)
    }

    #[test]
    fn a_neighbour_is_no_leak_and_does_not_hide_a_large_one() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for trend in [0, 30, 100, 1000].into_iter().cycle().take(20_000) {
            assert_eq!(beside_a_neighbour(&mut rng, trend, 0), Judgement::Cleared);
            let large = beside_a_neighbour(&mut rng, 0, 400);
            assert!(matches!(large, Judgement::Grows { .. }));
        }
    }
}
