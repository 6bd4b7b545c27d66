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
use super::objects::{Naming, Objects, Traced};

pub struct Translator {
    /// For each of [`Kind::ALL`].
    objects: Vec<Objects>,
    process: Option<u32>,
    notes: Notes,
    /// The steps of the call in hand.
    steps: Vec<Step>,
}

impl Translator {
    pub fn new(naming: Naming, notes: Notes) -> Self {
        let objects = |kind: &Kind| Objects::new(kind.prefix(), naming);
        Self {
            objects: Kind::ALL.iter().map(objects).collect(),
            process: None,
            notes,
            steps: Vec::new(),
        }
    }

    pub fn live_objects(&self) -> u64 {
        self.objects.iter().map(Objects::len).sum()
    }

    pub fn finish(mut self) -> Notes {
        self.notes.add(Note::StillLive, self.live_objects());
        self.notes
    }

    /// The steps for one call: usually one.
    pub fn translate(&mut self, entry: &Entry) -> Drain<'_, Step> {
        match self.process.replace(entry.process) {
            Some(earlier) if earlier != entry.process => {
                self.notes.count(Note::NextProcess);
                self.give_all_back();
            }
            Some(_) if matches!(entry.call, Request::Start) => {
                self.give_all_back();
                self.push(Op::Reinit(op::Nothing {}), Ending::Succeeded);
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
            Request::Other => return Err(Note::NoStep),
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
                self.make(Kind::Block, entry.result, size, ending, |name| {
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
                self.make(Kind::Handle, entry.result, size, ending, |name| {
                    let handle_type = pinned.then_some(HandleType::Pinned);
                    Op::Create(op::Alloc {
                        handle_type,
                        ..allocation(name, place, size, flags)
                    })
                });
            }
            Request::Reserve { size, align, flags } => {
                self.make(Kind::Reservation, entry.result, size, ending, |name| {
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
            Request::Free { address } => self.undo(Kind::Block, address, None, ending)?,
            Request::Release { handle } => self.undo(Kind::Handle, handle, None, ending)?,
            Request::Unreserve { address, size } => {
                self.undo(Kind::Reservation, address, Some(size), ending)?;
            }
            Request::Unmap { address, size } => match self.of(Kind::Mapping).filling(address, size)
            {
                Some(starts) if ending == Ending::Succeeded => {
                    for start in starts {
                        self.give_back(Kind::Mapping, start);
                    }
                }
                _ => self.undo(Kind::Mapping, address, Some(size), ending)?,
            },
            Request::AllowAccess { ref agents, .. } if agents.is_empty() => {
                return Err(Note::NoStep);
            }
            Request::AllowAccess {
                address,
                ref agents,
            } => {
                let (name, _) = self.around(Kind::Block, address)?;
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
            Request::Map { offset: 1.., .. } => return Err(Note::NoStep),
            Request::Map {
                address,
                size,
                handle,
                ..
            } => self.map(address, size, handle, ending)?,
            Request::SetAccess { ref access, .. } if access.is_empty() => return Err(Note::NoStep),
            Request::SetAccess {
                address,
                size,
                ref access,
            } => {
                let starts = self.of(Kind::Mapping).filling(address, size);
                for start in starts.ok_or(Note::NoStep)? {
                    let keys = op::SetAccess {
                        name: self.at(Kind::Mapping, start)?.name.all(),
                        access: access.iter().copied().collect(),
                        separately: None,
                    };
                    self.push(Op::SetAccess(keys), ending);
                }
            }
            Request::Retain { .. } if matches!(ending, Ending::Failed(_)) => {
                return Err(Note::NoStep);
            }
            Request::Retain { address } => {
                let (from, _) = self.around(Kind::Mapping, address)?;
                // Its size is not known, so a later `map` will state one.
                let name = self.of(Kind::Handle).add(entry.result, 0);
                self.push(Op::Retain(op::Derive { name, from }), ending);
            }
        }
        Ok(())
    }

    fn of(&mut self, kind: Kind) -> &mut Objects {
        &mut self.objects[kind as usize]
    }

    fn at(&mut self, kind: Kind, address: u64) -> Result<&mut Traced, Note> {
        self.of(kind).at(address).ok_or(Note::UnknownObject)
    }

    /// The object that holds `address`, and how far into it that is.
    fn around(&mut self, kind: Kind, address: u64) -> Result<(Ref, u64), Note> {
        let (object, offset) = self.of(kind).around(address).ok_or(Note::UnknownObject)?;
        Ok((object.name.all(), offset))
    }

    fn push(&mut self, op: Op, ending: Ending) {
        let expect = match ending {
            Ending::Failed(status) => status.map(OneOrMore::from),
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
