//! Calls that make memory reachable: locks and mappings.

use hsa_stress_scenario::{AgentRef, Kind, MemoryRef, Name, Offset, OneOrMore, Op, Size, Via, op};

use super::Translator;
use crate::entry::{Ending, PoolName};
use crate::notes::Note;

impl Translator {
    /// A block if the runtime allocated one at `address`, or else the application's own pages.
    fn kind_to_lock(&mut self, address: u64) -> Kind {
        match self.table(Kind::Block).get(address) {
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
            return Err(Note::UnsupportedArguments);
        }
        let kind = self.kind_to_lock(address);
        if self.table(kind).get(address).is_none() {
            let name = self.table(kind).insert(address, size);
            let keys = op::Alloc {
                name,
                size: size.into(),
                via: Some(Via::System),
                ..op::Alloc::default()
            };
            self.push(Op::Alloc(keys), Ending::Succeeded);
        }
        let object = self.get(kind, address)?;
        object.locks += 1;
        let keys = op::Lock {
            name: object.name.all(),
            agents: (!agents.is_empty()).then(|| OneOrMore(agents.to_vec())),
            memory: place.and_then(|place| place.memory).map(MemoryRef::Grain),
            ..Default::default()
        };
        self.push(Op::Lock(keys), ending);
        Ok(())
    }

    pub(super) fn unlock(&mut self, address: u64, ending: Ending) -> Result<(), Note> {
        let kind = self.kind_to_lock(address);
        let object = self
            .table(kind)
            .get(address)
            .filter(|object| object.locks > 0);
        let object = object.ok_or(Note::UnknownObject)?;
        object.locks -= u64::from(!matches!(ending, Ending::Failed(_)));
        let (name, unused) = (object.name.all(), object.locks == 0);
        self.push(Op::Unlock(op::On { name }), ending);
        if kind == Kind::Pages && unused {
            self.tear_down(kind, address);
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
        let (at, offset) = self.containing(Kind::Reservation, address)?;
        let handle = self.get(Kind::Handle, handle)?;
        let keys = op::Map {
            name: Name::default(),
            handle: handle.name.all(),
            at,
            offset: (offset != 0).then_some(Offset::At(Size::bytes(offset))),
            size: (size != handle.size).then_some(Size::bytes(size)),
        };
        self.create(Kind::Mapping, address, size, ending, |name| {
            Op::Map(op::Map { name, ..keys })
        });
        Ok(())
    }
}
