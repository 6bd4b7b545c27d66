//! From an application's calls to steps: addresses become names, and statuses become `expect`.

mod access;
mod lifetimes;

use std::vec::Drain;

use hsa_stress_scenario::op::{self, HandleType};
use hsa_stress_scenario::{
    Flag, Kind, MemoryRef, Name, OneOrMore, Op, Ref, ReserveFlag, Size, Step, Via,
};

use super::entry::{Ending, Entry, PoolName, Request};
use super::notes::{Note, Notes};
use super::objects::{LiveObject, Naming, ObjectTable};

/// Translates the calls of one trace, in order.
pub struct Translator {
    /// For each of [`Kind::ALL`].
    tables: Vec<ObjectTable>,
    process: Option<u32>,
    notes: Notes,
    /// The steps of the current call.
    steps: Vec<Step>,
}

impl Translator {
    pub fn new(naming: Naming, notes: Notes) -> Self {
        let table = |kind: &Kind| ObjectTable::new(kind.prefix(), naming);
        Self {
            tables: Kind::ALL.iter().map(table).collect(),
            process: None,
            notes,
            steps: Vec::new(),
        }
    }

    pub fn live_objects(&self) -> u64 {
        self.tables.iter().map(ObjectTable::len).sum()
    }

    /// The notes that it started with, and those on its calls.
    pub fn finish(mut self) -> Notes {
        self.notes.add(Note::StillLive, self.live_objects());
        self.notes
    }

    /// The steps for one call: usually one.
    pub fn translate(&mut self, entry: &Entry) -> Drain<'_, Step> {
        match self.process.replace(entry.process) {
            Some(earlier) if earlier != entry.process => {
                self.notes.count(Note::NextProcess);
                self.tear_down_all();
            }
            Some(_) if matches!(entry.call, Request::Start) => {
                self.tear_down_all();
                self.push(Op::Reinit(op::Reinit::default()), Ending::Succeeded);
            }
            _ => {}
        }
        match self.call(entry) {
            Ok(()) if entry.ending == Ending::Never => self.notes.count(Note::NeverReturned),
            Ok(()) => {}
            Err(why) => self.notes.count(why),
        }
        for step in &mut self.steps {
            step.at.line = entry.line;
        }
        self.steps.drain(..)
    }

    /// Adds the steps for a call, or says why it has none.
    fn call(&mut self, entry: &Entry) -> Result<(), Note> {
        let ending = entry.ending;
        match entry.call {
            Request::Start => {}
            Request::Other => return Err(Note::UnsupportedArguments),
            Request::Unsupported {
                ref function,
                ref purpose,
            } => self.notes.unsupported(function, purpose),
            Request::Alloc {
                place,
                via,
                size,
                flags,
            } => {
                self.create(Kind::Block, entry.result, size, ending, |name| {
                    let via = (via != Via::Pool).then_some(via);
                    Op::Alloc(op::Alloc {
                        via,
                        ..allocation(name, place, size, flags)
                    })
                });
            }
            Request::Create {
                place,
                size,
                flags,
                pinned,
            } => {
                self.create(Kind::Handle, entry.result, size, ending, |name| {
                    let handle_type = pinned.then_some(HandleType::Pinned);
                    Op::Create(op::Alloc {
                        handle_type,
                        ..allocation(name, place, size, flags)
                    })
                });
            }
            Request::Reserve { size, align, flags } => {
                self.create(Kind::Reservation, entry.result, size, ending, |name| {
                    let align = align.filter(|&align| align != 0).map(Size::bytes);
                    Op::Reserve(op::Reserve {
                        name,
                        size: size.into(),
                        count: None,
                        align,
                        flags: (flags != 0).then(|| ReserveFlag(flags).into()),
                    })
                });
            }
            Request::Free { address: 0 } => return Err(Note::NullFree),
            Request::Free { address } => self.destroy(Kind::Block, address, None, ending)?,
            Request::Release { handle } => self.destroy(Kind::Handle, handle, None, ending)?,
            Request::Unreserve { address, size } => {
                self.destroy(Kind::Reservation, address, Some(size), ending)?;
            }
            Request::Unmap { address, size } => {
                match self.table(Kind::Mapping).covering(address, size) {
                    Some(starts) if ending == Ending::Succeeded => {
                        for start in starts {
                            self.tear_down(Kind::Mapping, start);
                        }
                    }
                    _ => self.destroy(Kind::Mapping, address, Some(size), ending)?,
                }
            }
            Request::AllowAccess { ref agents, .. } if agents.is_empty() => {
                return Err(Note::UnsupportedArguments);
            }
            Request::AllowAccess {
                address,
                ref agents,
            } => {
                let (name, _) = self.containing(Kind::Block, address)?;
                let agents = OneOrMore(agents.clone());
                self.push(Op::AllowAccess(op::AllowAccess { name, agents }), ending);
            }
            Request::Lock {
                address,
                size,
                ref agents,
                place,
            } => {
                self.lock(address, size, agents, place, ending)?;
            }
            Request::Unlock { address } => self.unlock(address, ending)?,
            Request::Map { offset: 1.., .. } => return Err(Note::UnsupportedArguments),
            Request::Map {
                address,
                size,
                handle,
                ..
            } => self.map(address, size, handle, ending)?,
            Request::SetAccess { ref access, .. } if access.is_empty() => {
                return Err(Note::UnsupportedArguments);
            }
            Request::SetAccess {
                address,
                size,
                ref access,
            } => {
                let starts = self.table(Kind::Mapping).covering(address, size);
                for start in starts.ok_or(Note::UnsupportedArguments)? {
                    let keys = op::SetAccess {
                        name: self.get(Kind::Mapping, start)?.name.all(),
                        access: access.iter().copied().collect(),
                        ..Default::default()
                    };
                    self.push(Op::SetAccess(keys), ending);
                }
            }
            Request::Retain { .. } if matches!(ending, Ending::Failed(_)) => {
                return Err(Note::UnsupportedArguments);
            }
            Request::Retain { address } => {
                let (from, _) = self.containing(Kind::Mapping, address)?;
                // Its size is not known, so a later `map` will state one.
                let name = self.table(Kind::Handle).insert(entry.result, 0);
                self.push(
                    Op::Retain(op::Retain {
                        name,
                        from,
                        offset: None,
                    }),
                    ending,
                );
            }
        }
        Ok(())
    }

    fn table(&mut self, kind: Kind) -> &mut ObjectTable {
        &mut self.tables[kind as usize]
    }

    fn get(&mut self, kind: Kind, address: u64) -> Result<&mut LiveObject, Note> {
        self.table(kind).get(address).ok_or(Note::UnknownObject)
    }

    /// The object that contains `address`, and the offset into it.
    fn containing(&mut self, kind: Kind, address: u64) -> Result<(Ref, u64), Note> {
        let (object, offset) = self
            .table(kind)
            .containing(address)
            .ok_or(Note::UnknownObject)?;
        Ok((object.name.all(), offset))
    }

    /// Adds a step that expects the status that the application got.
    fn push(&mut self, op: Op, ending: Ending) {
        let expect = match ending {
            Ending::Failed(status) => status.map(Into::into),
            Ending::Succeeded | Ending::Never => None,
        };
        self.steps.push(Step {
            expect,
            ..op.into()
        });
    }
}

fn allocation(name: Name, place: PoolName, size: u64, flags: u32) -> op::Alloc {
    let bits = (0..u32::BITS)
        .map(|bit| flags & (1 << bit))
        .filter(|&bit| bit != 0);
    op::Alloc {
        name,
        size: size.into(),
        agent: Some(place.agent),
        memory: place.memory.map(MemoryRef::Grain),
        flags: (flags != 0).then(|| OneOrMore(bits.map(Flag).collect())),
        ..op::Alloc::default()
    }
}
