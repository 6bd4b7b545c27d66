//! Moves that the runtime must refuse, or may: documented misuse, exhaustion and failing drivers.

use hsa_stress_scenario::op::{Inject, Misuse, Nothing, Undo, Until};
use hsa_stress_scenario::{Amount, Kind, Mistake, Need, Op, Part, Size, Sizes, Status as S, Whole};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use super::style::{MIB, PAGE};
use super::vmem::map_keys;

const MAY_RUN_OUT: &[S] = &[S::SUCCESS, S::OUT_OF_RESOURCES];
/// Releases differ in which of these they give for a range that is not a mapping.
const NOT_MAPPED: &[S] = &[S::INVALID_ARGUMENT, S::INVALID_ALLOCATION];

impl Generator<'_> {
    pub(super) fn misuse(&mut self) -> Option<()> {
        let case = self.any(Mistake::ALL)?;
        if let Some(need) = case.need() {
            self.has(need)
                .filter(|()| need != Need::Vmem || !self.setting.threads)?;
        }
        self.step(Op::Misuse(Misuse { case }), None);
        Some(())
    }

    /// Asks for nothing, or for more than there can be.
    pub(super) fn refused_allocation(&mut self) -> Option<()> {
        let source = self.any(&self.style.sources)?;
        let over = Size {
            amount: Amount::Max,
            adjust_bytes: self.any(&[1, PAGE as i64, 2 * MIB as i64])?,
        };
        let huge = self.any(&[1 << 63, u64::MAX - PAGE + 2, u64::MAX])?;
        let (size, status) = self.any(&[
            (Size::bytes(0), S::INVALID_ARGUMENT),
            (Size::bytes(huge), S::INVALID_ALLOCATION),
            (over, S::INVALID_ALLOCATION),
        ])?;
        // Were it granted, a host's maximum would be twice its RAM.
        if size == over && self.machine.agents[source.0.agent].uses_host_ram {
            return None;
        }
        let none = self.describe(Kind::Block, source.0, 0, 1);
        let mut keys = self.keys(&none, source);
        keys.size = Sizes::One(size);
        self.expecting(Op::Alloc(keys), Some(&none), &[status]);
        Some(())
    }

    /// Makes a vmem call at the wrong time, in the wrong place or with the wrong size.
    pub(super) fn refused_vmem(&mut self) -> Option<()> {
        let mapping = self.obtain(Kind::Mapping, Live::is_whole)?;
        let (at, range) = mapping.site.clone()?;
        let reservation = self.find(|object| object.name == at)?;
        let sized = |object: &Live| Undo {
            name: object.all(),
            order: None,
            size: Some(Size::bytes(object.bytes + PAGE)),
        };
        match self.rng.random_range(0..6) {
            0 => {
                let early = self.undoing(&reservation, Part::All);
                self.expecting(early, Some(&reservation), &[S::RESOURCE_FREE]);
            }
            1 => {
                let either = [S::INVALID_ARGUMENT, S::RESOURCE_FREE];
                self.expecting(
                    Op::Unreserve(sized(&reservation)),
                    Some(&reservation),
                    &either,
                );
            }
            // A newer runtime lets one call unmap neighbours, so ask for less than a mapping.
            2 if mapping.bytes > PAGE => {
                let size = Some(Size::bytes(mapping.bytes - PAGE));
                self.expecting(
                    Op::Unmap(Undo {
                        size,
                        ..sized(&mapping)
                    }),
                    Some(&mapping),
                    NOT_MAPPED,
                );
            }
            3 => {
                let handle = self.obtain(Kind::Handle, |h| h.count == 1 && h.is_whole())?;
                // Making the handle may have taken the mapping's room.
                self.find(|object| object.name == mapping.name)?;
                let past_end = (reservation.bytes + PAGE).saturating_sub(handle.bytes);
                let offset = self.any(&[range.start, range.end - PAGE, past_end])?;
                let none = self.derive(Kind::Mapping, &handle);
                let keys = map_keys(&none, &handle, &reservation, offset);
                self.expecting(Op::Map(keys), Some(&handle), &[S::INVALID_ARGUMENT]);
            }
            4 => {
                let source = self.handle_source()?;
                let ragged = self.any(&[0, 1, mapping.bytes + 1, mapping.bytes - 1])?;
                let none = self.describe(Kind::Handle, source.0, ragged, 1);
                let keys = self.keys(&none, source);
                self.expecting(Op::Create(keys), Some(&none), &[S::INVALID_ARGUMENT]);
            }
            _ => self.undo_twice()?,
        }
        Some(())
    }

    /// Nothing can have taken the object's place in between, unless there are other threads.
    fn undo_twice(&mut self) -> Option<()> {
        let alone = !self.setting.threads;
        let shared = self.objects.iter().filter(|object| object.is(Mark::Shared));
        let shared: Vec<_> = shared.map(|object| object.origin.clone()).collect();
        let object = self.find(|object| {
            let is_vmem = matches!(
                object.kind,
                Kind::Reservation | Kind::Handle | Kind::Mapping
            );
            alone && is_vmem && object.is_whole() && !shared.contains(&object.origin)
        })?;
        self.destroy(&object);
        let again = self.undoing(&object, Part::All);
        self.expecting(again, Some(&object), &[S::INVALID_ALLOCATION]);
        Some(())
    }

    /// Asks a GPU for about as much as it has, or more, and gives that back.
    pub(super) fn exhaust(&mut self) -> Option<()> {
        self.has(Need::Disruptive)
            .filter(|()| self.setting.is_top() && !self.setting.racing)?;
        let first = self.objects.len();
        for _ in 0..self.rng.random_range(1..=2) {
            self.demand_much();
        }
        while let Some(object) = self.objects.get(first).cloned() {
            self.destroy(&object);
        }
        Some(())
    }

    fn demand_much(&mut self) -> Option<()> {
        let vmem = self.handle_source().filter(|_| self.one_in(2));
        let source @ (place, _) = vmem.or_else(|| self.any(&self.style.sources))?;
        if self.machine.agents[place.agent].uses_host_ram {
            return None;
        }
        let percent = self.rng.random_range(5..=95);
        let bytes = self.machine.memories[place.memory].size_bytes / 100 * u64::from(percent);
        let kind = if vmem.is_some() {
            Kind::Handle
        } else {
            Kind::Block
        };
        let count = self.rng.random_range(1..=2 + 100 / u64::from(percent));
        let mut object = self.describe(kind, place, bytes, count);
        object.marks.insert(Mark::Doubtful);
        let mut keys = self.keys(&object, source);
        keys.size = Sizes::One(Size::of(Amount::Share(percent * 100, Whole::Pool)));
        let mut statuses = MAY_RUN_OUT;
        if self.one_in(3) {
            (keys.count, keys.until, statuses) = (None, Some(Until::Refused), &[]);
        }
        let op = if vmem.is_some() {
            Op::Create
        } else {
            Op::Alloc
        };
        self.expecting(op(keys), Some(&object), statuses);
        self.objects.push(object);
        Some(())
    }

    /// Has the driver refuse something that a new object needs. Such an object may not be there.
    pub(super) fn driver_fault(&mut self) -> Option<()> {
        self.has(Need::FaultInjection)
            .filter(|()| self.setting.is_top())?;
        let call = self.any(&["alloc-memory-of-gpu", "map-memory-to-gpu", "mmap"])?;
        let fault = Inject {
            call: call.to_owned(),
            nth: self.maybe(&[2, 3]),
            persistent: self.maybe(&[true]),
            ..Default::default()
        };
        let outer = std::mem::take(&mut self.objects);
        self.step(Op::Inject(fault), None);
        self.setting.faulty = true;
        let kind = self.any(&[Kind::Block, Kind::Block, Kind::Handle]);
        kind.and_then(|kind| self.obtain(kind, |_| true));
        self.setting.faulty = false;
        self.step(Op::Recover(Nothing {}), None);
        self.destroy_all();
        self.objects = outer;
        Some(())
    }
}
