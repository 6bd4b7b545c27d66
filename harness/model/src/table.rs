//! The groups of objects that one thread can name.

use std::borrow::Cow;

use super::object::Object;
use crate::plan::GroupId;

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
    pub fn push(&mut self, object: Object, line: u32) {
        if self.live == 0 {
            self.members.to_mut().clear();
        }
        self.members.to_mut().push(object);
        self.live += 1;
        self.line = line;
    }
}

/// Groups by number.
#[derive(Debug, Default)]
pub struct Table<'outer> {
    pub groups: Vec<Group<'outer>>,
}

impl Table<'_> {
    /// Makes room for groups up to number `count`.
    pub fn grow(&mut self, count: usize) {
        self.groups
            .resize_with(count.max(self.groups.len()), Group::default);
    }

    /// Takes the live members of the groups in `divided`, and deals them out to `threads` hands.
    pub fn deal(&mut self, divided: &[GroupId], threads: usize) -> Vec<Vec<(GroupId, Object)>> {
        let mut hands = vec![Vec::new(); threads];
        for &id in divided {
            let group = &mut self.groups[id];
            group.live = 0;
            let live = std::mem::take(&mut group.members)
                .into_owned()
                .into_iter()
                .filter(Object::is_live);
            live.zip((0..threads).cycle())
                .for_each(|(object, hand)| hands[hand].push((id, object)));
        }
        hands
    }

    /// A thread's table: its own hand, and a view of every other group.
    pub fn for_thread(&self, hand: Vec<(GroupId, Object)>) -> Table<'_> {
        fn view<'a>(group: &'a Group) -> Group<'a> {
            Group {
                members: Cow::Borrowed(&group.members),
                live: group.live,
                line: group.line,
            }
        }
        let mut table = Table {
            groups: self.groups.iter().map(view).collect(),
        };
        for (id, object) in hand {
            table.groups[id].push(object, self.groups[id].line);
        }
        table
    }

    /// What a thread leaves live in the groups in `divided`, with the line that made each.
    pub fn leftovers(mut self, divided: &[GroupId]) -> Vec<(GroupId, Vec<Object>, u32)> {
        let left = |&id: &GroupId| {
            let group = std::mem::take(&mut self.groups[id]);
            let mut members = group.members.into_owned();
            members.retain(Object::is_live);
            (id, members, group.line)
        };
        divided.iter().map(left).collect()
    }

    /// Takes back what the threads left, one from each in turn, which undoes [`Self::deal`].
    pub fn gather(&mut self, leftovers: Vec<Vec<(GroupId, Vec<Object>, u32)>>) {
        let mut all = Vec::new();
        for (id, members, line) in leftovers.into_iter().flatten() {
            all.extend(
                members
                    .into_iter()
                    .enumerate()
                    .map(|(turn, object)| (turn, id, object, line)),
            );
        }
        all.sort_by_key(|&(turn, ..)| turn);
        all.into_iter()
            .for_each(|(_, id, object, line)| self.groups[id].push(object, line));
    }
}

#[cfg(test)]
mod tests {
    use super::super::object::Extent;
    use super::*;

    #[test]
    fn a_group_dealt_to_threads_comes_back_in_order() {
        let mut table = Table::default();
        table.grow(2);
        for address in 0..7 {
            table.groups[0].push(Object::Reservation(Extent { address, bytes: 1 }), 1);
            table.groups[1].push(Object::Reservation(Extent { address, bytes: 1 }), 2);
        }
        let hands = table.deal(&[0], 3);
        let tables: Vec<Table> = hands
            .into_iter()
            .map(|hand| table.for_thread(hand))
            .collect();
        let sizes: Vec<_> = tables
            .iter()
            .map(|own| (own.groups[0].live, own.groups[1].live))
            .collect();
        assert_eq!(sizes, [(3, 7), (2, 7), (2, 7)]);
        let left = tables.into_iter().map(|own| own.leftovers(&[0])).collect();
        table.gather(left);
        let order: Vec<u64> = table.groups[0]
            .members
            .iter()
            .map(|o| o.extent().address)
            .collect();
        assert_eq!(order, [0, 1, 2, 3, 4, 5, 6]);
    }
}
