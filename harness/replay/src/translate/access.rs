//! Calls that make memory reachable: grants, locks and mappings.

use hsa_stress_scenario::{
    AgentRef, Expect, Kind, MemoryRef, Name, Offset, OneOrMore, Op, Permission, Size, Step, Via,
    Window, op,
};

use super::Translator;
use super::operand::Operand;
use crate::entry::{Ending, Entry, PoolName};
use crate::notes::Note;
use crate::objects::Object;

impl Translator {
    pub(super) fn allow_access(
        &mut self,
        address: u64,
        agents: &[AgentRef],
        ending: Ending,
    ) -> Result<(), Note> {
        if agents.is_empty() {
            return Err(Note::UnsupportedArguments);
        }
        let name = self.operand(Kind::Block, address, ending)?.name;
        let agents = OneOrMore(agents.to_vec());
        self.push(Op::AllowAccess(op::AllowAccess { name, agents }), ending);
        Ok(())
    }

    /// Allocates pages that stand for the application's own.
    pub(super) fn stand_in(&mut self, address: u64, size: u64) -> &mut Object {
        let pages = self.tables[Kind::Pages as usize].insert(address, size);
        let keys = op::Alloc {
            name: pages.name.clone(),
            size: size.into(),
            via: Some(Via::System),
            ..op::Alloc::default()
        };
        self.steps.push(Op::Alloc(keys).into());
        pages
    }

    /// The block or the pages that a lock is of.
    fn lockable(&mut self, address: u64, size: u64) -> &mut Object {
        let is_exact = self.is_exact();
        let holds = |object: &mut Object| match is_exact {
            true => size > 0 && size <= object.end() - address,
            false => object.address == address,
        };
        let mut kinds = [Kind::Block, Kind::Pages].into_iter();
        match kinds.find(|&kind| self.table(kind).containing(address).is_some_and(holds)) {
            Some(kind) => self
                .table(kind)
                .containing(address)
                .expect("it was just found"),
            None => self.stand_in(address, size),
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
        let operand = if ending.is_failure() {
            // On the application's own pages, a lock fails for their state, which a replay lacks.
            let other = self.wrong_operand(Kind::Pages, address, ending);
            other.or(Err(Note::UnsupportedArguments))?
        } else {
            let object = self.lockable(address, size);
            object.locks.push(address);
            Operand::new(object, address, false)
        };
        let Window { offset, size } = match self.is_exact() {
            true => operand.window(size),
            false => Window::default(),
        };
        let keys = op::Lock {
            name: operand.name,
            agents: (!agents.is_empty()).then(|| OneOrMore(agents.to_vec())),
            memory: place.and_then(|place| place.memory).map(MemoryRef::Grain),
            offset,
            size,
        };
        self.push(Op::Lock(keys), ending);
        Ok(())
    }

    pub(super) fn unlock(&mut self, address: u64, ending: Ending) -> Result<(), Note> {
        let is_locked = |object: &&mut Object| object.locks.contains(&address);
        let is_exact = self.is_exact();
        let block = self.table(Kind::Block).containing(address);
        let block = block.filter(|it| is_locked(it) || (!is_exact && it.address == address));
        let (kind, object) = match block {
            Some(block) => (Kind::Block, Some(block).filter(is_locked)),
            // Pages that stand for different locks may overlap.
            None => (
                Kind::Pages,
                self.table(Kind::Pages).within(0..=address).rfind(is_locked),
            ),
        };
        let object = object.ok_or(Note::UnknownObject)?;
        let is_latest = object.locks.last() == Some(&address);
        let lock = object.locks.iter().rposition(|&at| at == address);
        if let Some(lock) = lock.filter(|_| !ending.is_failure()) {
            object.locks.remove(lock);
        }
        let (name, start) = (object.name.clone(), object.address);
        let is_unused = kind == Kind::Pages && object.locks.is_empty() && !object.is_managed;
        self.notes.add(Note::UnlockOrder, (!is_latest).into());
        self.push(Op::Unlock(op::On { name: name.all() }), ending);
        if is_unused && self.get(kind, start)?.name == name {
            self.tear_down(kind, start);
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
        let range = self.table(Kind::Reservation).containing(address);
        let at = Operand::new(range.ok_or(Note::UnknownObject)?, address, false);
        let handle = self.operand(Kind::Handle, handle, ending)?;
        let keys = op::Map {
            name: Name::default(),
            offset: at.window(size).offset.map(Offset::At),
            size: (size != handle.size).then_some(Size::bytes(size)),
            handle: handle.name,
            at: at.name,
        };
        let op = |name| Op::Map(op::Map { name, ..keys });
        match handle.is_wrong {
            true => self.derive(Kind::Mapping, address, size, ending, op),
            false => self.create(Kind::Mapping, address, size, ending, op),
        }
        Ok(())
    }

    pub(super) fn set_access(
        &mut self,
        address: u64,
        size: u64,
        access: &[(AgentRef, Permission)],
        ending: Ending,
    ) -> Result<(), Note> {
        let op = |name, Window { offset, size }| {
            Op::SetAccess(op::SetAccess {
                name,
                access: access.iter().copied().collect(),
                separately: None,
                offset,
                size,
            })
        };
        match self.table(Kind::Mapping).covering(address, size) {
            _ if access.is_empty() => return Err(Note::UnsupportedArguments),
            Some(starts) => {
                for start in starts {
                    let name = self.get(Kind::Mapping, start)?.name.all();
                    self.push(op(name, Window::default()), ending);
                }
            }
            None if !self.is_exact() => return Err(Note::UnsupportedArguments),
            None => {
                let operand = self.operand(Kind::Mapping, address, ending)?;
                let op = op(operand.name.clone(), operand.window(size));
                match ending.is_failure() {
                    true => self.push(op, ending),
                    // No header promises that part of a mapping is accepted.
                    false => self.steps.push(Step {
                        expect: Some(Expect::Any),
                        ..op.into()
                    }),
                }
            }
        }
        Ok(())
    }

    pub(super) fn retain(&mut self, address: u64, entry: &Entry) -> Result<(), Note> {
        if entry.ending.is_failure() && !self.is_exact() {
            return Err(Note::UnsupportedArguments);
        }
        let operand = self.operand(Kind::Mapping, address, entry.ending)?;
        let offset = operand.window(0).offset.filter(|_| self.is_exact());
        let from = operand.name;
        // Its size is not known, so a later `map` will state one.
        self.derive(Kind::Handle, entry.result, 0, entry.ending, |name| {
            Op::Retain(op::Retain { name, from, offset })
        });
        Ok(())
    }
}
