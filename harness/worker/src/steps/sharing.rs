//! Objects made from others: `retain`, `export`, `import` and `ipc-attach`, and `close`.

use std::sync::Arc;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::allowance::Cost;
use hsa_stress_model::object::{
    Backing, Block, Descriptor, Extent, Extras, Handle, Import, Mapping, Object,
};
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::MemoryKind::{Shared, Vmem};
use hsa_stress_model::signature::{Circumstance, Flaw};
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::Export;
use hsa_stress_scenario::{Call, Check, ExportFlag, Op, Via};

use super::{chosen, chosen_mut};
use crate::Flow;
use crate::runner::{Runner, Site};

impl Runner<'_> {
    pub(super) fn derive(&mut self, table: &mut Table, step: &Planned) -> Flow {
        let (context, op) = (&step.context, &step.step.op);
        let mut made = Vec::new();
        for object in chosen(table, step, 0) {
            self.note_race(object);
            made.extend(match (op, object) {
                (Op::Retain(_), Object::Mapping(mapping)) => self.retain(context, mapping),
                (Op::Import(_), Object::Descriptor(descriptor)) => self.import(context, descriptor),
                (Op::Export(_), Object::Handle(handle)) => self.export_handle(context, handle),
                (_, &Object::Gone(old, Vmem))
                    if !context.may_succeed() && self.is_stale(op, old) =>
                {
                    let _ = match op {
                        Op::Retain(_) => {
                            self.call(context, Site::on(Call::Retain, Vmem, old), |hsa| {
                                hsa.retain(old.address).map(drop)
                            })
                        }
                        _ => self.call(context, Site::on(Call::ExportHandle, Vmem, old), |hsa| {
                            hsa.export_handle(old.address).map(drop)
                        }),
                    };
                    None
                }
                _ => None,
            });
        }
        if op.changes().is_some() {
            for object in chosen_mut(table, step) {
                made.extend(match (op, object) {
                    (Op::Export(keys), Object::Block(block)) => {
                        self.export_block(context, keys, block)
                    }
                    (_, Object::Block(block)) => self.attach(context, block),
                    _ => None,
                });
            }
        }
        made.into_iter()
            .for_each(|object| table.groups[step.makes].push(object, self.line));
        Ok(())
    }

    /// Notes a call on a vmem handle that ROCr makes without a lock, if others may be running.
    pub(super) fn note_race(&self, object: &Object) {
        let of_handle = matches!(
            object,
            Object::Mapping(_)
                | Object::Handle(_)
                | Object::Descriptor(Descriptor { offset: None, .. })
        );
        if of_handle && !self.is_alone() {
            self.world.board.record(Circumstance::RacingHandles);
        }
    }

    fn retain(&mut self, context: &Context, mapping: &Mapping) -> Option<Object> {
        let site = Site::on(Call::Retain, Vmem, mapping.extent);
        let value = self
            .call_making(context, site, |hsa| hsa.retain(mapping.extent.address))
            .ok()?;
        if value != mapping.handle {
            let [expected, actual] =
                [mapping.handle, value].map(|handle| format!("handle {handle:#x}"));
            self.flag(
                Check::Query,
                site,
                Discrepancy::new(Flaw::WrongHandle, expected, actual),
            );
            return None;
        }
        Some(self.another_reference(value, &mapping.backing))
    }

    fn another_reference(&mut self, value: u64, backing: &Arc<Backing>) -> Object {
        self.world.use_handle(value, |uses| uses.references += 1);
        let handle = Handle {
            value,
            backing: Arc::clone(backing),
            pinned: None,
        };
        self.query_handle(&handle);
        Object::Handle(handle)
    }

    fn export_handle(&mut self, context: &Context, handle: &Handle) -> Option<Object> {
        let site = Site::new(
            Call::ExportHandle,
            Vmem,
            [handle.value, 0],
            handle.backing.bytes,
        );
        let fd = self
            .call(context, site, |hsa| hsa.export_handle(handle.value))
            .ok()?;
        self.descriptor(
            site,
            Descriptor {
                fd,
                backing: Arc::clone(&handle.backing),
                offset: None,
            },
        )
    }

    fn export_block(
        &mut self,
        context: &Context,
        keys: &Export,
        block: &mut Block,
    ) -> Option<Object> {
        let (extent, flags) = (
            block.extent,
            keys.flags.as_ref().map(|_| ExportFlag::bits(&keys.flags)),
        );
        let call = flags.map_or(Call::ExportDmabuf, |_| Call::ExportDmabufV2);
        let site = Site::on(call, block.kind, extent);
        let exported = self.call(context, site, |hsa| match flags {
            Some(flags) => hsa.export_dmabuf_v2(extent, flags),
            None => hsa.export_dmabuf(extent),
        });
        let (fd, offset) = exported.ok()?;
        self.descriptor(
            site,
            Descriptor {
                fd,
                backing: self.share(block),
                offset: Some(offset),
            },
        )
    }

    fn descriptor(&self, site: Site, descriptor: Descriptor) -> Option<Object> {
        // 0 is this worker's own standard input, so it is no answer either.
        if descriptor.fd <= 0 {
            let actual = format!("SUCCESS, and descriptor {}", descriptor.fd);
            self.flag(
                Check::Status,
                site,
                Discrepancy::new(Flaw::NullResult, "an error, or a new descriptor", actual),
            );
            return None;
        }
        self.world
            .account(|allowance| allowance.charge(Cost::DESCRIPTOR));
        Some(Object::Descriptor(descriptor))
    }

    /// A block's memory, which from now on may outlive the block.
    fn share(&self, block: &mut Block) -> Arc<Backing> {
        let (world, memory, bytes, stamp) = (
            self.world,
            block.memory(),
            block.extent.bytes,
            block.stamp(),
        );
        let backing = block.extras_mut().backing.get_or_insert_with(|| {
            let cost = Cost::buffer(world.gpu_of(memory), bytes);
            world.account(|allowance| allowance.charge(cost));
            let backing = Backing::new(memory, bytes, stamp, cost);
            backing.state().aliases = 1;
            backing
        });
        Arc::clone(backing)
    }

    fn import(&mut self, context: &Context, descriptor: &Descriptor) -> Option<Object> {
        let (
            Descriptor {
                fd,
                backing,
                offset,
            },
            world,
        ) = (descriptor, self.world);
        let gpu = world.gpu_of(backing.memory)?;
        let site = |call| Site::new(call, Shared, [*fd as u64, 0], backing.bytes);
        // The driver counts an import against the process as if it were a buffer of its own.
        let charge = || world.charge_backing(backing, Cost::buffer(Some(gpu), backing.bytes));
        let Some(offset) = offset else {
            let value = self
                .call_making(context, site(Call::ImportHandle), |hsa| {
                    hsa.import_handle(*fd)
                })
                .ok()?;
            charge();
            backing.state().imported = true;
            return Some(self.another_reference(value, backing));
        };
        let buffer = self
            .call(context, site(Call::InteropMap), |hsa| {
                hsa.interop_map(gpu, *fd)
            })
            .ok()?;
        charge();
        let extent = Extent {
            address: buffer.address.saturating_add(*offset),
            bytes: backing.bytes,
        };
        let sound = buffer.address != 0 && extent.end() <= buffer.end();
        if !sound {
            let expected = format!(
                "a buffer that holds {} bytes at offset {offset}",
                backing.bytes
            );
            let actual = format!("{} bytes at {:#x}", buffer.bytes, buffer.address);
            self.flag(
                Check::Status,
                site(Call::InteropMap),
                Discrepancy::new(Flaw::UnusableResult, expected, actual),
            );
        }
        Some(self.view(extent, backing, Import::Interop(buffer.address), sound))
    }

    fn attach(&mut self, context: &Context, block: &mut Block) -> Option<Object> {
        let (extent, gpu) = (block.extent, self.world.gpu_of(block.memory()));
        let site = Site::on(Call::IpcCreate, block.kind, extent);
        self.world.state.first_use.set(true);
        let handle = self
            .call(context, site, |hsa| hsa.ipc_create(extent))
            .ok()?;
        let (gpu, site) = (
            gpu?,
            Site {
                call: Call::IpcAttach,
                ..site
            },
        );
        let address = self
            .call_making(context, site, |hsa| {
                hsa.ipc_attach(handle, extent.bytes, gpu)
            })
            .ok()?;
        let backing = self.share(block);
        self.world.charge_backing(
            &backing,
            Cost::buffer(Some(gpu), extent.bytes).plus(Cost::DESCRIPTOR),
        );
        Some(self.view(
            Extent { address, ..extent },
            &backing,
            Import::Ipc(address),
            true,
        ))
    }

    /// An imported block, which must show what the exported one holds.
    fn view(
        &mut self,
        extent: Extent,
        backing: &Arc<Backing>,
        import: Import,
        sound: bool,
    ) -> Object {
        backing.state().aliases += 1;
        let extras = Extras {
            backing: Some(Arc::clone(backing)),
            import: Some(import),
            ..Extras::default()
        };
        let (extras, memory, cover) = (
            Some(Box::new(extras)),
            backing.memory as u16,
            Default::default(),
        );
        let mut view = Object::Block(Block {
            extent,
            identity: 0,
            extras,
            memory,
            via: Via::Pool,
            kind: Shared,
            cover,
            listed: false,
            sound,
        });
        self.refresh(&mut view);
        view
    }

    /// Closes a descriptor. It is gone whatever the call says, as after `close`.
    pub(super) fn close(&mut self, context: &Context, descriptor: Descriptor) -> Option<Object> {
        let site = Site::new(
            Call::CloseDmabuf,
            Shared,
            [descriptor.fd as u64, 0],
            descriptor.backing.bytes,
        );
        let _ = self.call(context, site, |hsa| hsa.close_dmabuf(descriptor.fd));
        self.world
            .account(|allowance| allowance.refund(Cost::DESCRIPTOR));
        self.world.let_go(descriptor.backing);
        None
    }
}
