//! What the generator remembers of a group, and how it gives one back.

use std::collections::BTreeSet;
use std::ops::Range;

use hsa_stress_model::machine::{AgentId, Place};
use hsa_stress_scenario::op::{FreeVia, On, Query};
use hsa_stress_scenario::{Kind, Name, Op, Order, Part, Ref};
use rand::RngExt;

use super::Generator;
use crate::fuzz::coverage::Condition;

/// Something that has been done to an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// Its step was allowed to fail, so it may not be there.
    Doubtful,
    /// Some of its members are gone.
    Thinned,
    /// A GPU has had it mapped.
    OnGpu,
    Locked,
    LockedTwice,
    Registered,
    Watched,
    Tagged,
    Managed,
    /// It has been exported or retained, or was made from something that has.
    Shared,
    /// It is vmem, or a descriptor of that.
    Vmem,
    /// It is a view that an IPC handle gave.
    Attached,
    /// The block that it was made from has been freed.
    Orphaned,
    /// GPUs may have been left unable to write some of its pages.
    ReadOnly,
    /// Another process made it.
    Inherited,
    /// It has been given back.
    Gone,
}

/// A live group.
#[derive(Debug, Clone)]
pub struct Live {
    pub name: Name,
    pub kind: Kind,
    pub place: Place,
    /// The size of each member.
    pub bytes: u64,
    pub count: u64,
    pub marks: BTreeSet<Mark>,
    /// The agents that are sure to be able to read and write it.
    pub users: Vec<AgentId>,
    /// The group whose memory it shows. That is itself, unless it was made from another.
    pub origin: Name,
    /// A mapping's reservation, and the part of it that the mapping covers.
    pub site: Option<(Name, Range<u64>)>,
}

impl Live {
    pub fn is(&self, mark: Mark) -> bool {
        self.marks.contains(&mark)
    }

    /// Whether all its members are certain to be there.
    pub fn is_whole(&self) -> bool {
        !self.is(Mark::Doubtful) && !self.is(Mark::Thinned)
    }

    /// Whether it has bytes that somebody can touch.
    pub fn is_memory(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn all(&self) -> Ref {
        self.name.all()
    }

    pub fn on(&self) -> On {
        On { name: self.all() }
    }

    pub fn state(&self) -> Condition {
        Condition {
            kind: self.kind,
            memory: self.place.memory,
            via: self.place.via,
            magnitude: self.bytes.max(1).ilog2() / 7,
            marks: self.marks.iter().map(|&mark| 1 << mark as u32).sum(),
        }
    }
}

impl Generator<'_> {
    fn fresh_name(&mut self, kind: Kind) -> Name {
        self.names += 1;
        Name::numbered(kind.prefix(), self.names)
    }

    /// Describes a group that is about to be made.
    pub(super) fn describe(&mut self, kind: Kind, place: Place, bytes: u64, count: u64) -> Live {
        let name = self.fresh_name(kind);
        Live {
            origin: name.clone(),
            name,
            kind,
            place,
            bytes,
            count,
            marks: BTreeSet::new(),
            users: Vec::new(),
            site: None,
        }
    }

    /// Describes a group that is about to be made from another, member for member.
    pub(super) fn derive(&mut self, kind: Kind, from: &Live) -> Live {
        let inherited = [
            Mark::Doubtful,
            Mark::Thinned,
            Mark::Vmem,
            Mark::Shared,
            Mark::Orphaned,
        ];
        Live {
            marks: &from.marks & &inherited.into(),
            origin: from.origin.clone(),
            ..self.describe(kind, from.place, from.bytes, from.count)
        }
    }

    /// Changes what is remembered of an object, if it is this loop's or thread's own.
    pub(super) fn update(&mut self, object: &Live, change: impl FnOnce(&mut Live)) {
        let own = self.objects.iter_mut().find(|own| own.name == object.name);
        own.map(change);
    }

    pub(super) fn mark(&mut self, object: &Live, mark: Mark, set: bool) {
        self.update(object, |object| {
            object.marks.remove(&mark);
            object.marks.extend(set.then_some(mark));
        });
    }

    /// Some of an object's members, or now and then all.
    pub(super) fn part(&mut self, object: &Live) -> Part {
        if object.count < 2 || !object.is_whole() {
            return Part::All;
        }
        let some = self.rng.random_range(1..object.count) as u32;
        let parts = [Part::Even, Part::Odd, Part::One(some), Part::Span(0, some)];
        self.any(&parts).unwrap_or_default()
    }

    /// The step that ends the life of part of an object.
    pub(super) fn undoing(&mut self, object: &Live, part: Part) -> Op {
        let order = self.maybe(Order::ALL).filter(|_| object.count > 1);
        let mut undo = object.kind.undo(object.name.part(part), order, None);
        if let Op::Free(keys) = &mut undo {
            keys.via = self.maybe(match object.kind {
                Kind::Block => &[FreeVia::Pool, FreeVia::Region],
                Kind::View if object.is(Mark::Attached) => &[FreeVia::Ipc],
                Kind::View => &[FreeVia::Interop],
                _ => &[],
            });
        }
        undo
    }

    /// Gives an object back, after whatever must go first.
    pub(super) fn destroy(&mut self, object: &Live) {
        let shows_it = |other: &Live| {
            object.kind == Kind::Block && other.origin == object.name && other.name != object.name
        };
        let frees_early = self.style.frees_shared_blocks;
        let rests_on_it = |other: &Live| match &other.site {
            Some((reservation, _)) => *reservation == object.name,
            None => shows_it(other) && !frees_early,
        };
        while let Some(other) = self.find(rests_on_it) {
            self.destroy(&other);
        }
        for lock in [Mark::LockedTwice, Mark::Locked] {
            if object.is(lock) {
                self.step(Op::Unlock(object.on()), Some(object));
            }
        }
        if object.is(Mark::Registered) {
            self.step(Op::Deregister(object.on()), Some(object));
        }
        let undo = self.undoing(object, Part::All);
        self.step(undo, Some(object));
        for other in self.objects.iter_mut().filter(|other| shows_it(other)) {
            other.marks.insert(Mark::Orphaned);
        }
        self.forget(|other| other.name == object.name);
    }

    /// Notes that objects are gone.
    pub(super) fn forget(&mut self, is_gone: impl Fn(&Live) -> bool) {
        for mut object in self.objects.extract_if(.., |object| is_gone(object)) {
            object.marks.insert(Mark::Gone);
            self.gone.push(object);
        }
    }

    /// Gives everything back.
    pub(super) fn destroy_all(&mut self) {
        while let Some(object) = self.find(|_| true) {
            self.destroy(&object);
        }
    }

    /// Gives something back, and perhaps asks after it.
    pub(super) fn give_back(&mut self) -> Option<()> {
        let object = self.find(|_| true)?;
        self.destroy(&object);
        if object.kind == Kind::Block && !self.setting.threads && self.one_in(4) {
            let name = Some(object.all());
            self.step(Op::Query(Query { name }), Some(&object));
        }
        Some(())
    }

    /// Gives back part of a group, which leaves gaps.
    pub(super) fn thin_out(&mut self) -> Option<()> {
        let object = self.find(|o| {
            let kind = matches!(o.kind, Kind::Block | Kind::Handle | Kind::Mapping);
            kind && o.count > 1 && o.is_whole() && !o.is(Mark::Shared)
        })?;
        let part = self.part(&object);
        let undo = self.undoing(&object, part);
        self.step(undo, Some(&object));
        self.mark(&object, Mark::Thinned, true);
        Some(())
    }

    /// How many objects of a size to make, after making room for them.
    pub(super) fn make_room(&mut self, bytes: u64) -> Option<u64> {
        let owns = |o: &Live| o.origin == o.name && o.kind != Kind::Reservation;
        let cost = |bytes: u64| bytes.next_multiple_of(4096);
        let most = self.room_bytes / cost(bytes);
        let count = self.count().min(Some(most).filter(|&most| most > 0)?);
        loop {
            // A mapping, a view or a descriptor keeps memory after its origin is given back.
            let keeps = |o: &Live| o.is(Mark::Vmem) || o.is(Mark::Orphaned);
            let held = self.objects.iter().filter(|o| owns(o) || keeps(o));
            let held: u64 = held.map(|o| cost(o.bytes) * o.count).sum();
            if held + cost(bytes) * count <= self.room_bytes {
                return Some(count);
            }
            let victim = self.find(|_| true)?;
            self.destroy(&victim);
        }
    }
}
