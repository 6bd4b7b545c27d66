//! Moves that make one object from another: references, descriptors, IPC handles and views.

use hsa_stress_scenario::op::{Export, Import, ImportVia, IpcAttach, IpcCreate, Retain};
use hsa_stress_scenario::{Expect, ExportFlag, Kind, Need, OneOrMore, Op, Size};

use super::Generator;
use super::object::{Live, Mark};

/// The largest group that is shared, since each member may cost a descriptor.
const MOST_SHARED: u64 = 8;

impl Generator<'_> {
    /// Writes the step that makes one group from another.
    fn share(&mut self, op: Op, from: &Live, mut made: Live) -> Option<()> {
        // A group that the step is the first to put in doubt is one that it may fail to make.
        let may_fail =
            made.is(Mark::Doubtful) && (!from.is(Mark::Doubtful) || from.is(Mark::Orphaned));
        self.write(op, Some(from), may_fail.then_some(Expect::Any));
        self.mark(from, Mark::Shared, true);
        made.marks.insert(Mark::Shared);
        self.objects.push(made);
        Some(())
    }

    /// The runtime's tables of handles are not safe from these calls while other threads change
    /// them, so threads make them only in [`Self::contend`].
    fn alone(&self) -> Option<()> {
        (!self.setting.threads).then_some(())
    }

    pub(super) fn retain(&mut self) -> Option<()> {
        self.alone()?;
        let mapping = self.obtain(Kind::Mapping, |_| true)?;
        self.retain_from(&mapping)
    }

    pub(super) fn retain_from(&mut self, mapping: &Live) -> Option<()> {
        let mut handles = self.derive(Kind::Handle, mapping);
        // How much of the handle the mapping covers is all that is known of its size.
        handles.marks.insert(Mark::Thinned);
        let inside = Size::bytes(self.offset(mapping.bytes, 1));
        let keys = Retain {
            name: handles.name.clone(),
            from: mapping.all(),
            offset: self.maybe(&[inside]),
        };
        self.share(Op::Retain(keys), mapping, handles)
    }

    /// A few blocks of a GPU's memory.
    fn vram_blocks(&mut self) -> Option<Live> {
        let agents = &self.machine.agents;
        self.obtain(Kind::Block, |block| {
            agents[block.place.agent].is_gpu() && block.count <= MOST_SHARED
        })
    }

    pub(super) fn export(&mut self) -> Option<()> {
        let vmem = self.one_in(2).then(|| self.export_handles());
        vmem.flatten().or_else(|| self.export_blocks())
    }

    pub(super) fn export_handles(&mut self) -> Option<()> {
        self.has(Need::Vmem).and(self.alone())?;
        let handles = self.obtain(Kind::Handle, |handles| handles.count <= MOST_SHARED)?;
        self.export_from(&handles)
    }

    pub(super) fn export_blocks(&mut self) -> Option<()> {
        self.has(Need::Dmabuf)?;
        let blocks = self.vram_blocks()?;
        self.export_from(&blocks)
    }

    pub(super) fn export_from(&mut self, from: &Live) -> Option<()> {
        let mut keys = Export::default();
        let kind = if from.kind == Kind::Handle {
            Kind::HandleDescriptor
        } else {
            let flags = self
                .has(Need::DmabufFlags)
                .and_then(|()| self.maybe(&[ExportFlag(0)]));
            let window = self.window(from.bytes, 1);
            (keys.flags, keys.offset, keys.size) =
                (flags.map(Into::into), window.offset, window.size);
            Kind::BlockDescriptor
        };
        let descriptors = self.derive(kind, from);
        (keys.name, keys.from) = (descriptors.name.clone(), from.all());
        self.share(Op::Export(keys), from, descriptors)
    }

    pub(super) fn import(&mut self) -> Option<()> {
        let is_descriptor = |object: &Live| object.kind.is_descriptor();
        let from = self.find(is_descriptor).or_else(|| {
            self.export()?;
            self.find(is_descriptor)
        })?;
        self.import_from(&from)
    }

    pub(super) fn import_from(&mut self, from: &Live) -> Option<()> {
        let (kind, via) = match from.kind {
            Kind::HandleDescriptor => (Kind::Handle, ImportVia::Vmem),
            _ => (Kind::View, ImportVia::Interop),
        };
        let mut made = self.derive(kind, from);
        made.users
            .extend((kind == Kind::View).then_some(from.place.agent));
        let keys = Import {
            name: made.name.clone(),
            from: from.all(),
            via: self.maybe(&[via]),
        };
        self.share(Op::Import(keys), from, made)
    }

    /// Makes a view, in whichever way the case shares blocks.
    pub(super) fn view(&mut self) -> Option<()> {
        self.attach().or_else(|| {
            let from = self.obtain(Kind::BlockDescriptor, |_| true)?;
            self.import_from(&from)
        })
    }

    pub(super) fn ipc_create(&mut self) -> Option<()> {
        let blocks = self.style.uses_ipc.then(|| self.vram_blocks())??;
        let handles = self.derive(Kind::IpcHandle, &blocks);
        let keys = IpcCreate {
            name: handles.name.clone(),
            from: blocks.all(),
            ..IpcCreate::default()
        };
        self.share(Op::IpcCreate(keys), &blocks, handles)
    }

    pub(super) fn attach(&mut self) -> Option<()> {
        let from = match self.style.uses_ipc.then(|| self.one_in(4))? {
            true => self.vram_blocks()?,
            false => self.obtain(Kind::IpcHandle, |_| true)?,
        };
        self.attach_from(&from)
    }

    pub(super) fn attach_from(&mut self, from: &Live) -> Option<()> {
        let mut views = self.derive(Kind::View, from);
        views.marks.insert(Mark::Attached);
        // The handle of a freed block is valid for as long as a view shows its memory.
        let shows_it =
            |it: &Live| it.is(Mark::Attached) && it.origin == from.origin && it.is_whole();
        if from.is(Mark::Orphaned) && !self.objects.iter().any(shows_it) {
            views.marks.insert(Mark::Doubtful);
        }
        let mut able = self.gpus.to_vec();
        able.retain(|&gpu| self.machine.can_reach(gpu, from.place.memory));
        let listed = self.one_in(3).then(|| self.some_of(&able));
        let agents = listed.as_ref().map(|listed| self.labels(listed));
        views.users = listed.unwrap_or(vec![from.place.agent]);
        let keys = IpcAttach {
            name: views.name.clone(),
            from: from.all(),
            agents: agents.or_else(|| self.one_in(4).then(OneOrMore::default)),
            size: None,
        };
        self.share(Op::IpcAttach(keys), from, views)
    }
}
