//! Calls that begin and end an object's life.

use hsa_stress_scenario::{Name, OneOrMore, Op, Size, Status, Step, op};

use super::Translator;
use crate::entry::Ending;
use crate::notes::Note;

/// How a request fails for want of memory: it is above what is free, or above the pool's size.
const NO_ROOM: [Status; 2] = [Status::OUT_OF_RESOURCES, Status::INVALID_ALLOCATION];
const INVALID_ARGUMENT: Status = Status::INVALID_ARGUMENT;

/// The address under which an object is kept that the application never got.
const NOWHERE: u64 = 0;

/// The kinds of object, in an order in which all of them can be given back.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Mapping,
    Handle,
    Reservation,
    /// Ordinary pages, which stand for memory of the application's own that it locked.
    Pages,
    Block,
}

impl Kind {
    pub(super) const ALL: [Self; 5] = [
        Self::Mapping,
        Self::Handle,
        Self::Reservation,
        Self::Pages,
        Self::Block,
    ];

    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::Mapping => "mapping.",
            Self::Handle => "handle.",
            Self::Reservation => "range.",
            Self::Pages => "pages.",
            Self::Block => "block.",
        }
    }

    /// The operation that gives an object back, passing `size` in place of its own.
    fn undo(self, name: &Name, size: Option<Size>) -> Op {
        let (name, order) = (name.all(), None);
        match self {
            Self::Mapping => Op::Unmap(op::Undo { name, order, size }),
            Self::Reservation => Op::Unreserve(op::Undo { name, order, size }),
            Self::Handle => Op::Release(op::Free { name, order }),
            Self::Pages | Self::Block => Op::Free(op::Free { name, order }),
        }
    }
}

impl Translator {
    /// A call that makes an object at `address`.
    pub(super) fn make(
        &mut self,
        kind: Kind,
        address: u64,
        size: u64,
        ending: Ending,
        op: impl FnOnce(Name) -> Op,
    ) {
        let address = if ending == Ending::Succeeded {
            address
        } else {
            NOWHERE
        };
        if address != NOWHERE && self.of(kind).at(address).is_some() {
            self.notes.count(Note::ReusedAddress);
            self.give_back(kind, address);
        }
        let op = op(self.of(kind).add(address, size));
        let mut allowed = match ending {
            Ending::Succeeded | Ending::Never => return self.push(op, ending),
            Ending::Failed(Some(status)) if !NO_ROOM.contains(&status) => {
                self.of(kind).remove(NOWHERE);
                return self.push(op, ending);
            }
            Ending::Failed(Some(status)) => {
                self.notes.count(Note::Refused);
                vec![status]
            }
            Ending::Failed(None) => {
                self.notes.count(Note::FailedSomehow);
                vec![INVALID_ARGUMENT]
            }
        };
        // Another machine may have room. The application went on without the object, so the
        // replay does too.
        let others = NO_ROOM.into_iter().chain([Status::SUCCESS]);
        let recorded = allowed[0];
        allowed.extend(others.filter(|&status| status != recorded));
        self.steps.push(Step {
            expect: Some(OneOrMore(allowed)),
            ..op.into()
        });
        self.give_back(kind, NOWHERE);
    }

    /// A call that gives an object back.
    pub(super) fn undo(
        &mut self,
        kind: Kind,
        address: u64,
        size: Option<u64>,
        ending: Ending,
    ) -> Result<(), Note> {
        let object = self.of(kind).at(address).ok_or(Note::UnknownObject)?;
        let op = kind.undo(
            &object.name,
            size.filter(|&size| size != object.size).map(Size::bytes),
        );
        self.push(op, ending);
        if !matches!(ending, Ending::Failed(_)) {
            self.of(kind).remove(address);
        }
        Ok(())
    }

    pub(super) fn give_back(&mut self, kind: Kind, address: u64) {
        if let Some(object) = self.of(kind).remove(address) {
            for _ in 0..object.locks {
                self.push(
                    Op::Unlock(op::On {
                        name: object.name.all(),
                    }),
                    Ending::Succeeded,
                );
            }
            self.push(kind.undo(&object.name, None), Ending::Succeeded);
        }
    }

    pub(super) fn give_all_back(&mut self) {
        for kind in Kind::ALL {
            while let Some(address) = self.of(kind).first() {
                self.give_back(kind, address);
            }
        }
    }
}
