//! The groups of objects that one thread can name.

use std::borrow::Cow;

use hsa_stress_scenario::Kind;

use crate::object::Object;
use crate::plan::{GroupId, Planned, Selection};

/// The objects under one name, in the order made. Freed ones keep their place, so that indices
/// stay true, until none is live and the name is used again.
#[derive(Debug, Default)]
pub struct Group<'outer> {
    /// Borrowed where threads share a group that they only read.
    pub members: Cow<'outer, [Object]>,
    pub live: usize,
    /// The line that last added to it.
    pub line: u32,
}

impl Group<'_> {
    /// Makes room for a step's objects, with none to spare if there are many.
    #[inline]
    pub fn reserve(&mut self, count: usize) {
        if count > 1 && self.live == 0 {
            self.members.to_mut().clear();
            self.members.to_mut().reserve_exact(count);
        }
    }

    /// Adds a live object.
    #[inline(always)]
    pub fn push(&mut self, object: Object, line: u32) -> &mut Object {
        let members = self.members.to_mut();
        if self.live == 0 {
            members.clear();
        }
        self.live += 1;
        self.line = line;
        members.push_mut(object)
    }

    /// The kind of its members, if it has any.
    pub fn kind(&self) -> Option<Kind> {
        self.members.first().map(Object::kind)
    }

    /// Empties the group, and returns its live members.
    fn drain(&mut self) -> impl Iterator<Item = Object> + use<> {
        self.live = 0;
        let members = std::mem::take(&mut self.members).into_owned();
        members.into_iter().filter(Object::is_live)
    }
}

/// Objects that go to a thread or come back from it, each with its group and its line.
pub type Share = Vec<(GroupId, Object, u32)>;

/// Groups, by [`GroupId`].
#[derive(Debug, Default)]
pub struct Groups<'outer>(pub Vec<Group<'outer>>);

impl Groups<'_> {
    /// Makes sure that the groups of a step exist.
    pub fn admit(&mut self, step: &Planned) {
        let highest = step
            .makes
            .max(step.operands[0].group)
            .max(step.operands[1].group);
        self.0
            .resize_with(self.0.len().max(highest + 1), Group::default);
    }

    /// The live objects of a selection.
    pub fn live(&self, selection: Selection) -> impl Iterator<Item = &Object> + Clone {
        self.all(selection).filter(|object| object.is_live())
    }

    pub fn live_mut(&mut self, selection: Selection) -> impl Iterator<Item = &mut Object> {
        let members = self.0[selection.group].members.to_mut();
        let (range, stride) = selection.part.span(members.len());
        let picked = members[range].iter_mut().step_by(stride);
        picked.filter(|object| object.is_live())
    }

    /// The live objects, or if there are none the tombstones, for a step that tests stale arguments.
    pub fn live_or_stale(&self, selection: Selection) -> impl Iterator<Item = &Object> {
        let any_live = self.live(selection).next().is_some();
        self.all(selection)
            .filter(move |object| object.is_live() == any_live)
    }

    pub fn all(&self, selection: Selection) -> impl Iterator<Item = &Object> + Clone {
        let members = &self.0[selection.group].members;
        selection
            .part
            .indices(members.len())
            .map(|index| &members[index])
    }

    /// Adds what a step has made.
    pub fn extend(&mut self, step: &Planned, made: Vec<Object>) {
        for object in made {
            self.0[step.makes].push(object, step.context.line);
        }
    }

    /// Takes the live members of some groups, and gives each group's to the thread that goes with it, or
    /// else to the threads in turn.
    pub fn partition(
        &mut self,
        divided: impl IntoIterator<Item = (GroupId, Option<u32>)>,
        threads: usize,
    ) -> Vec<Share> {
        let mut shares = vec![Vec::new(); threads];
        for (id, taker) in divided {
            let takers = taker.map_or(0..threads, |it| it as usize..it as usize + 1);
            for (object, thread) in self.0[id].drain().zip(takers.cycle()) {
                shares[thread].push((id, object, self.0[id].line));
            }
        }
        shares
    }

    /// A thread's groups: its own share, and a view of every other group.
    pub fn for_thread(&self, share: Share) -> Groups<'_> {
        let views = self.0.iter().map(|group| Group {
            members: Cow::Borrowed(&group.members),
            ..*group
        });
        let mut groups = Groups(views.collect());
        for (id, object, line) in share {
            groups.0[id].push(object, line);
        }
        groups
    }

    /// What a thread leaves live in the groups in `divided`, each with its place in its group.
    pub fn leftovers(mut self, divided: &[GroupId]) -> Vec<(usize, (GroupId, Object, u32))> {
        let left = divided.iter().flat_map(|&id| {
            let line = self.0[id].line;
            self.0[id]
                .drain()
                .map(move |object| (id, object, line))
                .enumerate()
        });
        left.collect()
    }

    /// Takes back what the threads left, one from each in turn, which undoes [`Self::partition`].
    pub fn merge(&mut self, mut leftovers: Vec<(usize, (GroupId, Object, u32))>) {
        leftovers.sort_by_key(|&(place, _)| place);
        for (_, (id, object, line)) in leftovers {
            self.0[id].push(object, line);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::Extent;

    #[test]
    fn a_group_that_threads_divide_comes_back_in_order() {
        let mut groups = Groups(vec![Group::default(), Group::default()]);
        for address in 0..7 {
            groups.0[0].push(Object::Reservation(Extent::new(address, 1)), 1);
            groups.0[1].push(Object::Reservation(Extent::new(address, 1)), 2);
        }
        let shares = groups.partition([(0, None)], 3).into_iter();
        let threads = Vec::from_iter(shares.map(|share| groups.for_thread(share)));
        let sizes = threads.iter().map(|own| (own.0[0].live, own.0[1].live));
        assert_eq!(Vec::from_iter(sizes), [(3, 7), (2, 7), (2, 7)]);
        let left = threads.into_iter().flat_map(|own| own.leftovers(&[0]));
        groups.merge(left.collect());
        let order = groups.0[0].members.iter().map(|o| o.extent().address);
        assert_eq!(Vec::from_iter(order), [0, 1, 2, 3, 4, 5, 6]);
    }
}
