//! From an application's calls to steps: addresses become names, and statuses become `expect`.

mod access;
mod lifetimes;
mod managed;
mod operand;
mod sharing;

use std::collections::{HashMap, HashSet};
use std::vec::Drain;

use hsa_stress_scenario::op::{self, HandleType};
use hsa_stress_scenario::{
    Flag, Kind, MemoryRef, Name, OneOrMore, Op, ReserveFlag, Size, Step, Via,
};

use self::sharing::Export;
use super::entry::{Ending, Entry, Identity, PoolName, Request};
use super::notes::{Note, Notes};
use super::objects::{Naming, Object, ObjectTable};

/// Translates the calls of one trace, in order.
pub struct Translator {
    /// For each of [`Kind::ALL`].
    tables: Vec<ObjectTable>,
    exports: HashMap<Identity, Export>,
    process: Option<u32>,
    /// Whether processes keep their objects while others make calls. Otherwise each replaces the last.
    is_concurrent: bool,
    /// The processes that have started the runtime, in a recording of version 2 or later.
    started: HashSet<u32>,
    notes: Notes,
    /// The steps of the current call.
    steps: Vec<Step>,
}

impl Translator {
    /// For a trace whose processes come one after another, to be replayed in one.
    pub fn new(naming: Naming, notes: Notes) -> Self {
        let table = |kind: &Kind| ObjectTable::new(kind.prefix(), naming);
        Self {
            tables: Kind::ALL.iter().map(table).collect(),
            exports: HashMap::new(),
            process: None,
            is_concurrent: false,
            started: HashSet::new(),
            notes,
            steps: Vec::new(),
        }
    }

    /// For the calls of several processes in order of time. A step may then name an IPC handle or a
    /// descriptor of another process.
    pub(crate) fn concurrent(notes: Notes) -> Self {
        Self {
            is_concurrent: true,
            ..Self::new(Naming::Fresh, notes)
        }
    }

    pub fn live_objects(&self) -> u64 {
        self.tables.iter().map(ObjectTable::len).sum()
    }

    /// How many objects a process has yet to give back. No call gives back an IPC handle.
    pub(crate) fn held_by(&mut self, process: u32) -> u64 {
        self.switch_to(process);
        let kinds = Kind::ALL.iter().filter(|&&kind| kind != Kind::IpcHandle);
        kinds
            .map(|&kind| self.table(kind).all().count() as u64)
            .sum()
    }

    pub(crate) fn into_notes(self) -> Notes {
        self.notes
    }

    /// The notes that it started with, and those on its calls.
    pub fn finish(mut self) -> Notes {
        let held = self.process.map_or(0, |last| self.held_by(last));
        self.notes.add(Note::StillLive, held);
        self.notes
    }

    fn switch_to(&mut self, process: u32) {
        if self.process.replace(process) != Some(process) {
            self.tables.iter_mut().for_each(|it| it.process = process);
        }
    }

    /// Whether steps keep ranges and wrong objects. A recording of version 1 gives the steps that
    /// it always gave, which have neither.
    fn is_exact(&self) -> bool {
        !self.started.is_empty()
    }

    /// The steps for one call: usually one.
    pub fn translate(&mut self, entry: &Entry) -> Drain<'_, Step> {
        match self.process {
            Some(earlier) if earlier != entry.process && !self.is_concurrent => {
                self.notes.count(Note::NextProcess);
                self.tear_down_all();
            }
            Some(_) if matches!(entry.call, Request::Start) => {
                self.tear_down_all();
                self.push(Op::Reinit(op::Reinit::default()), Ending::Succeeded);
            }
            _ => {}
        }
        self.switch_to(entry.process);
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
            Request::Start | Request::ShutDown => {}
            Request::Init { .. } => {
                if !self.started.insert(entry.process) {
                    self.restart(entry.process);
                }
            }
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
            Request::AllowAccess {
                address,
                ref agents,
            } => self.allow_access(address, agents, ending)?,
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
            Request::SetAccess {
                address,
                size,
                ref access,
            } => self.set_access(address, size, access, ending)?,
            Request::Retain { address } => self.retain(address, entry)?,
            Request::SvmSet {
                address,
                size,
                ref attributes,
            } => self.svm_set(address, size, attributes, ending)?,
            Request::Prefetch {
                address,
                size,
                agent,
            } => self.prefetch(address, size, agent, ending)?,
            Request::IpcCreate { address, size } => self.ipc_create(address, size, entry)?,
            Request::IpcAttach {
                ref identity,
                size,
                ref agents,
            } => self.ipc_attach(identity, size, agents, entry)?,
            Request::Export {
                address,
                size,
                flags,
            } => self.export_block(address, size, flags, entry)?,
            Request::ExportHandle { handle } => self.export_handle(handle, entry)?,
            Request::Import {
                ref identity,
                via,
                ref agents,
            } => self.import(identity, via, agents, entry)?,
            Request::Detach { address, via } => self.detach(address, via, ending)?,
            Request::Close { descriptor } => self.close(descriptor.into(), ending)?,
        }
        Ok(())
    }

    fn table(&mut self, kind: Kind) -> &mut ObjectTable {
        &mut self.tables[kind as usize]
    }

    fn get(&mut self, kind: Kind, address: u64) -> Result<&mut Object, Note> {
        self.table(kind).get(address).ok_or(Note::UnknownObject)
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
