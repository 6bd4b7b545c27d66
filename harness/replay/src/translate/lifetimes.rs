//! Calls that begin and end an object's life.

use hsa_stress_scenario::{Kind, Name, OneOrMore, Op, Size, Status, Step, op};

use super::Translator;
use crate::entry::Ending;
use crate::notes::Note;

/// How a request fails for want of memory: it is above what is free, or above the pool's size.
const NO_ROOM: [Status; 2] = [Status::OUT_OF_RESOURCES, Status::INVALID_ALLOCATION];

/// The address under which an object is kept that the application never got.
const NOWHERE: u64 = 0;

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
                vec![Status::INVALID_ARGUMENT]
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
        let object = self.at(kind, address)?;
        let size = size.filter(|&size| size != object.size).map(Size::bytes);
        let op = kind.undo(object.name.all(), None, size);
        self.push(op, ending);
        if !matches!(ending, Ending::Failed(_)) {
            self.of(kind).remove(address);
        }
        Ok(())
    }

    pub(super) fn give_back(&mut self, kind: Kind, address: u64) {
        if let Some(object) = self.of(kind).remove(address) {
            let name = object.name.all();
            for _ in 0..object.locks {
                self.push(Op::Unlock(op::On { name: name.clone() }), Ending::Succeeded);
            }
            self.push(kind.undo(name, None, None), Ending::Succeeded);
        }
    }

    pub(super) fn give_all_back(&mut self) {
        let mut kinds = Kind::ALL.to_vec();
        kinds.sort_by_key(|kind| kind.teardown_rank());
        for kind in kinds {
            while let Some(address) = self.of(kind).first() {
                self.give_back(kind, address);
            }
        }
    }
}
