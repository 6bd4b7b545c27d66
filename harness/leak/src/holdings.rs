//! Finds out which references hold a leaked resource.
//!
//! The caller reports each reference as a call takes it and as another drops it. The culprits are
//! found as the detector finds a leak: those that pile up from pass to pass; or else those whose
//! going ends an excess. The detector reports one of those for each resource, and may so hide the other,
//! or what the first pass left for good.

use std::collections::{BTreeMap, BTreeSet};

/// Where a reference came from: its group `G`, and the number of the call that took it.
pub type Source<G> = (G, u64);

/// The references of one group that hold a resource for too long.
#[derive(Debug, Clone, PartialEq)]
pub struct Held<C> {
    /// How many calls took them.
    pub calls: u64,
    pub amount: u64,
    /// The calls that drop them in the end.
    pub released_by: BTreeSet<C>,
}

impl<C> Default for Held<C> {
    fn default() -> Self {
        Self {
            calls: 0,
            amount: 0,
            released_by: BTreeSet::new(),
        }
    }
}

/// An excess that one call began, and that a later one ended by dropping references.
#[derive(Debug, Clone, PartialEq)]
pub struct Overdue<G, C> {
    pub since: C,
    pub amount: u64,
    pub holders: Vec<(G, Held<C>)>,
}

/// How far one call has raised the excess.
#[derive(Default)]
struct Raised {
    /// The latest time that it did.
    latest: u64,
    /// In all, since a fall last ended that or a pass began.
    total: u64,
    /// The number of the latest call that had taken anything by then.
    then: u64,
}

/// The references to one resource, in groups `G`. Calls are named by a `C`.
pub struct Holdings<G, C> {
    live: BTreeMap<Source<G>, u64>,
    /// What has been dropped during this step, of what earlier steps took.
    dropped: BTreeMap<Source<G>, (u64, Option<C>)>,
    /// The number of the latest call that took anything, now and when the step began.
    latest_call: u64,
    latest_before_step: u64,
    /// What each group has taken during this step.
    taken: BTreeMap<G, u64>,
    /// The use less the allowance, after the latest step.
    over: i64,
    overdrawn: BTreeSet<G>,
    late: BTreeMap<G, Held<C>>,
    rises: BTreeMap<C, Raised>,
    /// The largest.
    pub overdue: Option<Overdue<G, C>>,
    /// What each pass has left.
    passes: Vec<BTreeMap<G, Held<C>>>,
}

impl<G, C> Default for Holdings<G, C> {
    fn default() -> Self {
        Self {
            live: BTreeMap::new(),
            dropped: BTreeMap::new(),
            latest_call: 0,
            latest_before_step: 0,
            taken: BTreeMap::new(),
            over: 0,
            overdrawn: BTreeSet::new(),
            late: BTreeMap::new(),
            rises: BTreeMap::new(),
            overdue: None,
            passes: Vec::new(),
        }
    }
}

fn by_group<G: Ord, C: Ord>(
    references: impl IntoIterator<Item = (Source<G>, (u64, Option<C>))>,
) -> BTreeMap<G, Held<C>> {
    let mut groups = BTreeMap::<G, Held<C>>::new();
    for ((group, _), (amount, released_by)) in references {
        let held = groups.entry(group).or_default();
        held.calls += 1;
        held.amount += amount;
        held.released_by.extend(released_by);
    }
    groups
}

impl<G: Ord + Copy, C: Ord + Copy> Holdings<G, C> {
    pub fn take(&mut self, source: Source<G>, amount: u64) {
        *self.live.entry(source).or_default() += amount;
        *self.taken.entry(source.0).or_default() += amount;
        self.latest_call = self.latest_call.max(source.1);
    }

    /// Drops some of what was taken.
    pub fn release(&mut self, source: Source<G>, amount: u64, by: Option<C>) {
        let left = self
            .live
            .remove(&source)
            .unwrap_or(0)
            .saturating_sub(amount);
        self.live.extend((left > 0).then_some((source, left)));
        let has_been_over = self.over > 0 || !self.rises.is_empty();
        if has_been_over && source.1 <= self.latest_before_step {
            self.dropped.entry(source).or_insert((0, by)).0 += amount;
        }
    }

    /// Ends a step whose last call was `call`, after which `over` more of the resource is in use than
    /// may be, or less if that is negative. `releases` is whether the step only gives back.
    pub fn end_step(&mut self, over: i64, call: Option<C>, releases: bool) {
        let oldest = self.dropped.keys().map(|source| source.1).min();
        let mut dropped = by_group(std::mem::take(&mut self.dropped));
        let [before, after] = [self.over, over].map(|it| it.max(0) as u64);
        let [rise, fall] = [
            over.saturating_sub(self.over),
            self.over.saturating_sub(over),
        ]
        .map(|it| it.max(0) as u64);
        if let Some(call) = call.filter(|_| after > before) {
            let raised = self.rises.entry(call).or_default();
            (raised.latest, raised.then) = (after - before, self.latest_call);
            raised.total += raised.latest;
        }
        let taken = std::mem::take(&mut self.taken).into_iter();
        let overdrawn = taken.filter(|&(_, amount)| !releases && rise >= amount.div_ceil(4));
        self.overdrawn.extend(overdrawn.map(|it| it.0));

        // The step's own objects go too. Where some groups are just what was over, the others are those.
        let is_fall = |held: &Held<C>| held.amount.abs_diff(fall) <= fall / 16;
        if releases && dropped.values().any(is_fall) {
            dropped.retain(|_, held| is_fall(held));
        }
        // Such a step should lower the allowance by all that it gives back. So a fall ends a rise of its
        // size, if what has gone was there by then.
        let raised = (self.rises.iter())
            .filter(|(_, raised)| releases && oldest.is_some_and(|it| it <= raised.then));
        let ended = (raised.clone()).filter(|(_, it)| it.latest.abs_diff(fall) <= fall / 2);
        let since = ended.min_by_key(|(_, it)| it.latest.abs_diff(fall));
        let since = since.map(|it| *it.0);
        // Rises may add up, as in a loop. Sums agree by chance more often, so that takes a closer fit.
        let is_batch = dropped.values().any(|it| it.calls > 1 && is_fall(it));
        let summed = raised.filter(|(_, it)| is_batch && it.total.abs_diff(fall) <= fall / 4);
        let summed = summed.min_by_key(|(_, it)| it.total.abs_diff(fall));
        let begun_by = since.or(summed.map(|it| *it.0));
        if let Some(raised) = begun_by.and_then(|call| self.rises.get_mut(&call)) {
            raised.total = 0;
        }
        if let Some(since) = begun_by
            && fall > self.overdue.as_ref().map_or(0, |it| it.amount)
        {
            self.overdue = Some(Overdue {
                since,
                amount: fall,
                holders: dropped.clone().into_iter().collect(),
            });
        }
        // The allowance has some slack, which moves a large excess a little at any step.
        if since.is_some() || (before > 0 && after <= before / 2) {
            for (group, mut now) in dropped {
                let most = self.late.entry(group).or_default();
                most.released_by.append(&mut now.released_by);
                (most.amount, most.calls) = (most.amount, most.calls).max((now.amount, now.calls));
            }
        }
        (self.over, self.latest_before_step) = (over, self.latest_call);
    }

    /// Whether a good part of what a group took in some step was beyond that step's own allowance. What
    /// other objects leave of theirs can hide that, until one of them is released.
    pub fn is_overdrawn(&self, group: G) -> bool {
        self.overdrawn.contains(&group)
    }

    /// The furthest that any of some calls has raised the excess, the latest time that it did.
    pub fn rise_at(&self, is_meant: impl Fn(C) -> bool) -> u64 {
        let rises = self.rises.iter().filter(|it| is_meant(*it.0));
        rises.map(|it| it.1.latest).max().unwrap_or(0)
    }

    /// Ends a pass, once everything has been given back. Returns whether another is needed, to tell
    /// a cache from a leak.
    pub fn end_pass(&mut self) -> bool {
        let live = self.live.iter().map(|(&it, &amount)| (it, (amount, None)));
        self.passes.push(by_group(live));
        self.rises.values_mut().for_each(|it| it.total = 0);
        self.passes.len() == 1 && !self.live.is_empty()
    }

    /// The groups whose going has ended most of an excess, or all that one call had added to it.
    pub fn late(&self) -> Vec<(G, Held<C>)> {
        self.late.clone().into_iter().collect()
    }

    /// The groups that pile up from pass to pass, by how much they do.
    pub fn growing(&self) -> Vec<(G, Held<C>)> {
        let (Some(first), Some(last)) = (self.passes.first(), self.passes.last()) else {
            return Vec::new();
        };
        let growth = last.iter().filter_map(|(&group, now)| {
            let before = first.get(&group).cloned().unwrap_or_default();
            let grown = Held {
                calls: now.calls.saturating_sub(before.calls),
                amount: now.amount.checked_sub(before.amount).filter(|&it| it > 0)?,
                released_by: BTreeSet::new(),
            };
            Some((group, grown))
        });
        let total = |pass: &BTreeMap<G, Held<C>>| pass.values().map(|it| it.amount).sum::<u64>();
        let has_grown = total(last) > total(first);
        growth.filter(|_| has_grown).collect()
    }

    /// Whether the groups that `belong` together were left by the first pass, and piled up in the second.
    pub fn piles_up(&self, belong: impl Fn(G) -> bool) -> bool {
        let left = |pass: &BTreeMap<G, Held<C>>| -> u64 {
            let own = pass.iter().filter(|it| belong(*it.0));
            own.map(|it| it.1.amount).sum()
        };
        matches!(&self.passes[..], [first, second] if (1..left(second)).contains(&left(first)))
    }

    /// The groups that the first pass left, and that the second neither added to nor took from. A cache
    /// is among them.
    pub fn kept(&self) -> Vec<(G, Held<C>)> {
        let [first, second] = &self.passes[..] else {
            return Vec::new();
        };
        let kept = first.clone().into_iter();
        kept.filter(|(group, held)| second.get(group) == Some(held))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Named = Holdings<&'static str, &'static str>;

    fn held(calls: u64, amount: u64, released_by: &[&'static str]) -> Held<&'static str> {
        let released_by = released_by.iter().copied().collect();
        Held {
            calls,
            amount,
            released_by,
        }
    }

    #[test]
    fn what_piles_up_is_blamed_and_a_cache_beside_it_is_not() {
        let mut holdings = Named::default();
        holdings.take(("cache", 1), 100);
        holdings.take(("leak", 2), 4);
        assert!(holdings.end_pass());
        holdings.release(("cache", 1), 100, Some("free"));
        holdings.take(("cache", 3), 100);
        holdings.take(("leak", 4), 4);
        assert!(!holdings.end_pass());
        assert_eq!(holdings.growing(), [("leak", held(1, 4, &[]))]);
        assert!(holdings.piles_up(|it| it == "leak") && !holdings.piles_up(|it| it == "cache"));
    }

    #[test]
    fn what_is_released_late_is_blamed_and_names_the_call_that_releases_it() {
        let mut holdings = Named::default();
        for (call, group, amount) in [(1, "block", 500), (2, "cache", 2), (3, "map", 64)] {
            holdings.take((group, call), amount);
        }
        holdings.end_step(66, None, false);
        holdings.release(("block", 1), 500, Some("free"));
        holdings.end_step(66, None, false);
        holdings.release(("cache", 2), 2, Some("trim"));
        holdings.end_step(64, None, false);
        holdings.take(("scratch", 4), 8);
        holdings.release(("scratch", 4), 8, Some("unreserve"));
        holdings.release(("map", 3), 64, Some("unreserve"));
        holdings.end_step(0, None, false);
        assert!(!holdings.end_pass());
        assert_eq!(holdings.late(), [("map", held(1, 64, &["unreserve"]))]);
    }

    #[test]
    fn a_small_late_release_is_seen_beside_a_large_leak() {
        let mut holdings = Named::default();
        holdings.take(("leak", 1), 900);
        holdings.take(("handle", 2), 64);
        holdings.end_step(900, Some("allocate"), false);
        holdings.end_step(964, Some("release"), true);
        holdings.release(("handle", 2), 64, Some("unreserve"));
        holdings.end_step(900, Some("unreserve"), true);
        let overdue = Overdue {
            since: "release",
            amount: 64,
            holders: vec![("handle", held(1, 64, &["unreserve"]))],
        };
        assert_eq!(holdings.late(), overdue.holders);
        assert_eq!(holdings.overdue, Some(overdue));
    }

    #[test]
    fn late_releases_that_add_up_in_a_loop_are_seen_beside_a_leak() {
        let mut holdings = Named::default();
        for round in 1..=8 {
            holdings.take(("handle", round), 64);
            holdings.end_step(64 * round as i64, Some("release"), true);
        }
        for round in 1..8 {
            holdings.release(("handle", round), 64, Some("unreserve"));
        }
        holdings.end_step(64, Some("unreserve"), true);
        let overdue = holdings.overdue.unwrap();
        assert_eq!((overdue.since, overdue.amount), ("release", 448));
    }

    #[test]
    fn an_object_that_goes_on_time_is_not_blamed_with_what_goes_late() {
        let mut holdings = Named::default();
        holdings.take(("punctual", 1), 512);
        holdings.take(("late", 2), 64);
        holdings.end_step(64, Some("first free"), true);
        holdings.release(("punctual", 1), 512, Some("last free"));
        holdings.release(("late", 2), 64, Some("last free"));
        holdings.end_step(0, Some("last free"), true);
        assert_eq!(holdings.late(), [("late", held(1, 64, &["last free"]))]);
    }

    #[test]
    fn what_goes_before_its_allowance_does_is_not_overdue() {
        let mut holdings = Named::default();
        holdings.take(("leak", 1), 900);
        holdings.end_step(900, None, false);
        for round in [2, 3] {
            holdings.take(("view", round), 8);
            holdings.end_step(900, Some("import"), false);
            holdings.release(("view", round), 8, Some("unmap"));
            holdings.end_step(892, Some("unmap"), true);
            holdings.end_step(900, Some("free"), true);
        }
        assert_eq!(holdings.overdue, None);
    }

    #[test]
    fn a_step_that_overdraws_is_known_though_the_slack_of_another_hides_it() {
        let mut holdings = Named::default();
        holdings.take(("frugal", 1), 10);
        holdings.end_step(-64, Some("create"), false);
        holdings.take(("greedy", 2), 128);
        holdings.end_step(0, Some("allocate"), false);
        assert!(holdings.is_overdrawn("greedy") && !holdings.is_overdrawn("frugal"));
    }

    #[test]
    fn what_stays_from_the_first_pass_is_told_from_what_piles_up() {
        let mut holdings = Named::default();
        holdings.take(("table", 1), 64);
        for pass in [2, 3] {
            holdings.take(("leak", pass), 4);
            holdings.end_pass();
        }
        assert_eq!(holdings.kept(), [("table", held(1, 64, &[]))]);
        assert_eq!(holdings.growing(), [("leak", held(1, 4, &[]))]);
    }
}
