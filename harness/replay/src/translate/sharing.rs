//! IPC handles and dmabufs. An attach or an import finds its export by [`Identity`].

use std::collections::BTreeSet;

use hsa_stress_scenario::op::{FreeVia, ImportVia};
use hsa_stress_scenario::{
    AgentRef, Expect, ExportFlag, Kind, Name, OneOrMore, Op, Size, Step, Window, op,
};

use super::Translator;
use super::lifetimes::NULL;
use crate::entry::{Ending, Entry, Identity};
use crate::notes::Note;
use crate::objects::Object;

/// The table of both kinds of descriptor, which share their numbers and their names.
const DESCRIPTORS: Kind = Kind::BlockDescriptor;

/// The latest IPC handle or descriptor with an identity.
#[derive(Clone)]
pub(super) struct Export {
    process: u32,
    name: Name,
    kind: Kind,
    /// The size of its block or handle.
    size: u64,
    /// Whether its own process can no longer use it.
    is_gone: bool,
    /// The other processes that have imported it.
    importers: BTreeSet<u32>,
}

impl Translator {
    pub(super) fn ipc_create(
        &mut self,
        address: u64,
        size: u64,
        entry: &Entry,
    ) -> Result<(), Note> {
        let block = self.operand(Kind::Block, address, entry.ending)?;
        let (start, whole) = (address - block.offset, block.size);
        // A handle is of a whole block, whichever rounding of its size the runtime accepted.
        let Window { offset, size } = match entry.ending.is_failure() {
            true => block.window(size),
            false => Window::default(),
        };
        let from = block.name;
        self.derive(Kind::IpcHandle, start, whole, entry.ending, |name| {
            Op::IpcCreate(op::IpcCreate {
                name,
                from,
                offset,
                size,
            })
        });
        self.publish(Kind::IpcHandle, start, entry);
        Ok(())
    }

    pub(super) fn export_block(
        &mut self,
        address: u64,
        size: u64,
        flags: Option<u32>,
        entry: &Entry,
    ) -> Result<(), Note> {
        let block = self.operand(Kind::Block, address, entry.ending)?;
        // The runtime also accepts a range that ends in the padding of the block's last page.
        let Window { offset, size } = match entry.ending.is_failure() {
            true => block.window(size),
            false => block.window(size.min(block.rest())),
        };
        let keys = op::Export {
            name: Name::default(),
            from: block.name,
            flags: flags.map(|flags| ExportFlag(flags).into()),
            offset,
            size,
        };
        self.export(Kind::BlockDescriptor, keys, block.size, entry);
        Ok(())
    }

    pub(super) fn export_handle(&mut self, handle: u64, entry: &Entry) -> Result<(), Note> {
        let handle = self.operand(Kind::Handle, handle, entry.ending)?;
        let keys = op::Export {
            from: handle.name,
            ..Default::default()
        };
        self.export(Kind::HandleDescriptor, keys, handle.size, entry);
        Ok(())
    }

    fn export(&mut self, kind: Kind, keys: op::Export, size: u64, entry: &Entry) {
        let descriptor = entry.result;
        if entry.ending == Ending::Succeeded && self.table(DESCRIPTORS).get(descriptor).is_some() {
            self.notes.count(Note::ReusedDescriptor);
            self.tear_down(DESCRIPTORS, descriptor);
        }
        self.derive(DESCRIPTORS, descriptor, size, entry.ending, |name| {
            Op::Export(op::Export { name, ..keys })
        });
        self.publish(kind, descriptor, entry);
    }

    /// Lets later calls find the IPC handle or the descriptor that `entry` has made at `address`.
    fn publish(&mut self, kind: Kind, address: u64, entry: &Entry) {
        let table = if kind.is_descriptor() {
            DESCRIPTORS
        } else {
            kind
        };
        let identity = entry
            .identity
            .as_ref()
            .filter(|_| entry.ending == Ending::Succeeded);
        let Some((identity, object)) = identity.zip(self.table(table).get(address)) else {
            return;
        };
        object.export = Some((identity.clone(), kind));
        let export = Export {
            process: entry.process,
            name: object.name.clone(),
            kind,
            size: object.size,
            is_gone: false,
            importers: BTreeSet::new(),
        };
        // An importer that exports the buffer again gets the same dmabuf.
        let earlier = self.exports.get(identity);
        if earlier.is_none_or(|it| !it.importers.contains(&entry.process)) {
            self.exports.insert(identity.clone(), export);
        }
    }

    /// Notes that an object has ended. Another process may still hold a copy of a descriptor.
    pub(super) fn withdraw(&mut self, object: &Object) {
        let Some((identity, _)) = &object.export else {
            return;
        };
        let mut descriptors = self.tables[DESCRIPTORS as usize].all();
        let twin = descriptors.find(|it| it.export == object.export);
        match (self.exports.get_mut(identity), twin) {
            (Some(export), _) if export.name != object.name => {}
            (Some(export), Some(twin)) => export.name = twin.name.clone(),
            (Some(export), None) if self.is_concurrent => export.is_gone = true,
            _ => _ = self.exports.remove(identity),
        }
    }

    /// The export that `entry` passes. Only a call that failed can pass an IPC handle that is gone.
    fn find_export(&mut self, identity: &Identity, entry: &Entry) -> Result<Export, Note> {
        let known = self.exports.get_mut(identity).map(|export| {
            export
                .importers
                .extend((export.process != entry.process).then_some(entry.process));
            export.clone()
        });
        let known = known.filter(|it| !it.is_gone || it.process != entry.process);
        let mut stale = self.table(Kind::IpcHandle).freed();
        let stale = || {
            let handle =
                stale.find(|it| it.export.as_ref().is_some_and(|(own, _)| own == identity))?;
            entry.ending.is_failure().then(|| Export {
                process: entry.process,
                name: handle.name.clone(),
                kind: Kind::IpcHandle,
                size: handle.size,
                is_gone: true,
                importers: BTreeSet::new(),
            })
        };
        known.or_else(stale).ok_or(Note::UnknownExport)
    }

    pub(super) fn ipc_attach(
        &mut self,
        identity: &Identity,
        size: u64,
        agents: &[AgentRef],
        entry: &Entry,
    ) -> Result<(), Note> {
        let export = self.find_export(identity, entry)?;
        if export.kind != Kind::IpcHandle {
            return Err(Note::UnknownExport);
        }
        let is_resized = size != export.size && entry.ending.is_failure();
        self.add_import(Kind::View, &export, entry, |name| {
            Op::IpcAttach(op::IpcAttach {
                name,
                from: export.name.all(),
                agents: Some(OneOrMore(agents.to_vec())),
                size: is_resized.then_some(Size::bytes(size)),
            })
        });
        Ok(())
    }

    pub(super) fn import(
        &mut self,
        identity: &Identity,
        via: ImportVia,
        agents: &[AgentRef],
        entry: &Entry,
    ) -> Result<(), Note> {
        let export = self.find_export(identity, entry)?;
        let (takes, makes) = match via {
            ImportVia::Interop => (Kind::BlockDescriptor, Kind::View),
            ImportVia::Vmem => (Kind::HandleDescriptor, Kind::Handle),
        };
        if export.kind != takes && !entry.ending.is_failure() {
            return Err(Note::WrongKind);
        }
        self.notes
            .add(Note::ImportAgents, (agents.len() > 1).into());
        self.add_import(makes, &export, entry, |name| {
            Op::Import(op::Import {
                name,
                from: export.name.all(),
                via: (export.kind != takes).then_some(via),
            })
        });
        Ok(())
    }

    fn add_import(
        &mut self,
        kind: Kind,
        export: &Export,
        entry: &Entry,
        op: impl FnOnce(Name) -> Op,
    ) {
        if export.process == entry.process || !entry.ending.is_failure() {
            return self.derive(kind, entry.result, export.size, entry.ending, op);
        }
        // The exporter may have been gone by then, and in a replay it never is.
        self.notes.count(Note::RefusedImport);
        let op = op(self.table(kind).insert(NULL, export.size).name.clone());
        self.steps.push(Step {
            expect: Some(Expect::Any),
            ..op.into()
        });
        self.tear_down(kind, NULL);
    }

    pub(super) fn detach(
        &mut self,
        address: u64,
        via: FreeVia,
        ending: Ending,
    ) -> Result<(), Note> {
        if !matches!(via, FreeVia::Ipc | FreeVia::Interop) {
            return Err(Note::UnsupportedArguments);
        } else if !ending.is_failure() {
            return self.destroy(Kind::View, address, None, ending);
        }
        let keys = op::Free {
            name: self.whole_operand(Kind::View, address, ending)?.name,
            order: None,
            via: Some(via),
        };
        self.push(Op::Free(keys), ending);
        Ok(())
    }

    pub(super) fn close(&mut self, descriptor: u64, ending: Ending) -> Result<(), Note> {
        let closed = self.destroy(DESCRIPTORS, descriptor, None, ending);
        closed.or(Err(Note::UnknownDescriptor))
    }
}
