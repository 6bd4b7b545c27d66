//! Calls that make memory reachable: locks and mappings.

use hsa_stress_scenario::{AgentRef, Kind, MemoryRef, Name, Offset, OneOrMore, Op, Size, Via, op};

use super::Translator;
use crate::entry::{Ending, PoolName};
use crate::notes::Note;

impl Translator {
    /// Whether memory that is locked is a block, or else the application's own.
    fn lockable(&mut self, address: u64) -> Kind {
        match self.of(Kind::Block).at(address) {
            Some(_) => Kind::Block,
            None => Kind::Pages,
        }
    }

    pub(super) fn lock(
        &mut self,
        address: u64,
        size: u64,
        agents: &[AgentRef],
        place: Option<PoolName>,
        ending: Ending,
    ) -> Result<(), Note> {
        // A lock fails for the state of the application's own pages, which a replay lacks.
        if matches!(ending, Ending::Failed(_)) {
            return Err(Note::NoStep);
        }
        let kind = self.lockable(address);
        if self.of(kind).at(address).is_none() {
            let name = self.of(kind).add(address, size);
            let keys = op::Alloc {
                name,
                size: size.into(),
                via: Some(Via::System),
                ..op::Alloc::default()
            };
            self.push(Op::Alloc(keys), Ending::Succeeded);
        }
        let object = self.at(kind, address)?;
        object.locks += 1;
        let keys = op::Lock {
            name: object.name.all(),
            agents: (!agents.is_empty()).then(|| OneOrMore(agents.to_vec())),
            memory: place.and_then(|place| place.memory).map(MemoryRef::Grain),
        };
        self.push(Op::Lock(keys), ending);
        Ok(())
    }

    pub(super) fn unlock(&mut self, address: u64, ending: Ending) -> Result<(), Note> {
        let kind = self.lockable(address);
        let object = self.of(kind).at(address).filter(|object| object.locks > 0);
        let object = object.ok_or(Note::UnknownObject)?;
        object.locks -= u64::from(!matches!(ending, Ending::Failed(_)));
        let (name, unused) = (object.name.all(), object.locks == 0);
        self.push(Op::Unlock(op::On { name }), ending);
        if kind == Kind::Pages && unused {
            self.give_back(kind, address);
        }
        Ok(())
    }

    pub(super) fn map(
        &mut self,
        address: u64,
        size: u64,
        handle: u64,
        ending: Ending,
    ) -> Result<(), Note> {
        let (at, offset) = self.around(Kind::Reservation, address)?;
        let handle = self.at(Kind::Handle, handle)?;
        let keys = op::Map {
            name: Name::default(),
            handle: handle.name.all(),
            at,
            offset: (offset != 0).then_some(Offset::At(Size::bytes(offset))),
            size: (size != handle.size).then_some(Size::bytes(size)),
        };
        self.make(Kind::Mapping, address, size, ending, |name| {
            Op::Map(op::Map { name, ..keys })
        });
        Ok(())
    }
}
