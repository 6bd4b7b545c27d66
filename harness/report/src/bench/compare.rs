//! Which calls have become slower or faster, beyond the noise.

use std::collections::{BTreeMap, BTreeSet};

use super::{TimingRow, Timings};

/// With fewer rounds than this, the noise is unknown.
const MIN_ROUNDS: usize = 3;
/// By what factor the rounds of two sides must lie apart. Rounds that follow each other within
/// seconds agree better than runs do.
const MARGIN: f64 = 1.5;
/// Smaller differences are ignored, since reading the clock costs nearly as much.
const RESOLUTION_NS: f64 = 50.0;

/// The differences from side A to side B.
pub struct TimingComparison<'a> {
    /// Where each side came from, and its timings.
    pub(super) sides: [(String, &'a Timings); 2],
    /// The rows that are slower in B, with the greatest change first.
    pub(super) slower: Vec<[&'a TimingRow; 2]>,
    pub(super) faster: Vec<[&'a TimingRow; 2]>,
    pub(super) same: usize,
    /// Rows that a side lacks, or has too few rounds of.
    pub(super) uncompared: usize,
    /// Whether B failed to measure something that A did.
    pub(super) missing_from_b: bool,
}

/// Whether even the best round of `row` is much slower than the worst of `other`, after allowing
/// for a CPU that was `cpu_ratio` times slower.
fn is_slower(row: &TimingRow, other: &TimingRow, cpu_ratio: f64) -> bool {
    let ([best, _], [_, worst]) = (row.spread_ns(), other.spread_ns());
    best as f64 > worst as f64 * MARGIN * cpu_ratio.max(1.0) + RESOLUTION_NS
}

/// How many times longer B's CPU took than A's over the calibration loop.
fn calibration_ratio(a: &Timings, b: &Timings) -> f64 {
    b.calibration_ns.max(1) as f64 / a.calibration_ns.max(1) as f64
}

/// B's median over A's.
pub(super) fn ratio([a, b]: [&TimingRow; 2]) -> f64 {
    b.overall().median_ns as f64 / a.overall().median_ns.max(1) as f64
}

impl<'a> TimingComparison<'a> {
    /// Compares B with A, which is the earlier or the trusted one. Each comes with its name.
    pub fn new(sides: [(String, &'a Timings); 2]) -> Self {
        let (a, b) = (sides[0].1, sides[1].1);
        let cpu_ratio = calibration_ratio(a, b);
        let [before, after] = [a, b].map(|side| {
            let enough_rounds = (side.rows.iter()).filter(|row| row.rounds.len() >= MIN_ROUNDS);
            BTreeMap::from_iter(enough_rounds.map(|row| (&row.benchmark, row)))
        });
        let pairs = before.iter();
        let pairs = pairs.filter_map(|(benchmark, &row)| Some([row, *after.get(benchmark)?]));
        let mut pairs: Vec<_> = pairs.collect();
        pairs.sort_by(|&x, &y| ratio(y).total_cmp(&ratio(x)));

        let is_slowdown = |[a, b]: &[&TimingRow; 2]| is_slower(b, a, cpu_ratio);
        let is_speedup = |[a, b]: &[&TimingRow; 2]| is_slower(a, b, cpu_ratio.recip());
        let slower: Vec<_> = pairs.iter().copied().filter(is_slowdown).collect();
        let faster: Vec<_> = pairs.iter().copied().rev().filter(is_speedup).collect();
        let rows = a.rows.iter().chain(&b.rows);
        let benchmarks = BTreeSet::from_iter(rows.map(|row| &row.benchmark));
        let newly_unmeasured = |what| !a.unmeasured.contains_key(what);
        Self {
            same: pairs.len() - slower.len() - faster.len(),
            uncompared: benchmarks.len() - pairs.len(),
            missing_from_b: pairs.len() < before.len() && b.unmeasured.keys().any(newly_unmeasured),
            sides,
            slower,
            faster,
        }
    }

    /// What the reader must know before trusting it.
    pub(super) fn caveats(&self) -> Vec<String> {
        let (a, b) = (self.sides[0].1, self.sides[1].1);
        let mut caveats = Vec::new();
        let device = |side: &'a Timings| {
            let facts = side.stack.facts.iter();
            let facts = facts.filter(|(name, _)| match name.split_once('.') {
                // Which pools an agent has depends on the runtime.
                Some(("agent", rest)) => !rest.contains('.'),
                Some(("emulator", _)) => true,
                _ => false,
            });
            (side.stack.emulated, Vec::from_iter(facts))
        };
        if device(a) != device(b) {
            caveats.push("The devices differ, so a change need not be the runtime's.".to_owned());
        }
        let ratio = calibration_ratio(a, b);
        if !(MARGIN.recip()..=MARGIN).contains(&ratio) {
            caveats.push(format!(
                "B's CPU took {ratio:.2} times as long as A's over fixed work, which is allowed for."
            ));
        }
        if self.uncompared > 0 {
            caveats.push(format!(
                "A row is compared only if both sides have {MIN_ROUNDS} rounds of it or more."
            ));
        }
        for (letter, side) in [("A", a), ("B", b)] {
            let unmeasured = side.unmeasured.iter();
            caveats.extend(unmeasured.map(|(what, why)| format!("In {letter}, {what}: {why}")));
        }
        caveats
    }
}
