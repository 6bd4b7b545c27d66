//! Finds the object that a call was given. One that failed may have been given any kind of object,
//! or one that is gone.

use hsa_stress_scenario::{Kind, Ref, Size, Window};

use super::Translator;
use crate::entry::Ending;
use crate::notes::Note;
use crate::objects::Object;

/// The kinds that a pointer can point into. A mapping lies in a reservation, and so comes first.
const ADDRESSED: &[Kind] = &[
    Kind::Block,
    Kind::View,
    Kind::Mapping,
    Kind::Pages,
    Kind::Reservation,
];

/// An address within an object.
pub(super) struct Operand {
    pub name: Ref,
    pub offset: u64,
    /// The whole object's.
    pub size: u64,
    /// Whether the object is gone, or not of the kind that the call is meant for.
    pub is_wrong: bool,
}

impl Operand {
    pub fn new(object: &Object, address: u64, is_wrong: bool) -> Self {
        Self {
            name: object.name.all(),
            offset: address - object.address,
            size: object.size,
            is_wrong,
        }
    }

    /// How much of the object follows the address.
    pub fn rest(&self) -> u64 {
        self.size - self.offset
    }

    /// The keys that pass `size` bytes from the address, without those that have their default.
    pub fn window(&self, size: u64) -> Window {
        Window {
            offset: (self.offset != 0).then_some(Size::bytes(self.offset)),
            size: (size != self.rest()).then_some(Size::bytes(size)),
        }
    }
}

impl Translator {
    /// The object at `address`, for a call that is meant for a `kind`.
    pub(super) fn operand(
        &mut self,
        kind: Kind,
        address: u64,
        ending: Ending,
    ) -> Result<Operand, Note> {
        let object = match ADDRESSED.contains(&kind) {
            true => self.table(kind).containing(address),
            false => self.table(kind).get(address),
        };
        match object {
            Some(object) => Ok(Operand::new(object, address, false)),
            None => self.wrong_operand(kind, address, ending),
        }
    }

    /// As [`Self::operand`], where no live object of that `kind` is at `address`.
    pub(super) fn wrong_operand(
        &mut self,
        kind: Kind,
        address: u64,
        ending: Ending,
    ) -> Result<Operand, Note> {
        if !self.is_exact() {
            return Err(Note::UnknownObject);
        }
        let found = |object: &Object| Operand::new(object, address, true);
        if !ADDRESSED.contains(&kind) {
            let gone = self.table(kind).freed().find(|it| it.address == address);
            let gone = gone.filter(|_| ending.is_failure());
            return gone.map(found).ok_or(Note::UnknownObject);
        }
        let mut others = ADDRESSED.iter().filter(|&&other| other != kind);
        let live = others.find_map(|&it| self.table(it).containing(address).map(|it| found(it)));
        if !ending.is_failure() {
            return Err(live.map_or(Note::UnknownObject, |_| Note::WrongKind));
        }
        let mut kinds = [kind].into_iter().chain(ADDRESSED.iter().copied());
        live.or_else(|| kinds.find_map(|it| self.table(it).freed_at(address).map(found)))
            .ok_or(Note::UnknownObject)
    }
}
