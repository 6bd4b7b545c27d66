//! What a child of `fork` has of its parent's state.
//!
//! It is a process of its own, with no handle, queue or event. It has its parent's descriptors,
//! and each mapping of a buffer that the parent did not mark with `MADV_DONTFORK`.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, MutexGuard};

use super::device::{Device, ProcessId};
use super::files::File;
use super::kernel::Kernel;
use super::memory::{BufferId, CpuMapping};
use super::{Driver, Fd, Result, Token};

/// What an open render node had when the process was forked.
pub(super) struct InheritedClient {
    /// Whether KFD uses its address space for another process.
    pub is_acquired: bool,
    /// The buffers that it may map, by offset. They stay the other process's to free.
    buffers: BTreeMap<u64, Token>,
}

/// A `fork` in progress. No other thread enters the driver until it ends.
pub struct Fork<'a> {
    kernel: MutexGuard<'a, Kernel>,
    /// The child, which holds its buffers from before it exists, and what keeps it alive till then.
    child: Result<(ProcessId, Fd)>,
}

impl Driver {
    /// Precedes a `fork`.
    pub fn fork(&self) -> Fork<'_> {
        let mut kernel = self.lock();
        let buffers = kernel.inherited_mappings().map(|(_, _, id)| id);
        let tokens: Vec<_> = buffers.map(|id| kernel.buffers[id].token).collect();
        let child = kernel.device.add_child(tokens.into_iter());
        Fork { kernel, child }
    }
}

impl Fork<'_> {
    /// Ends it in the parent, whether or not there is a child.
    pub fn in_parent(self) {
        if let Ok((_, fd)) = self.child {
            self.kernel.host.close(fd);
        }
    }

    /// Ends it in the child. After an error the child must not use the driver.
    pub fn in_child(mut self) -> Result {
        let (process, fd) = self.child?;
        self.kernel.host.keep_for_life(fd)?;
        self.kernel.become_child(process);
        Ok(())
    }
}

impl Kernel {
    fn inherited_mappings(&self) -> impl Iterator<Item = (Range<u64>, CpuMapping, BufferId)> {
        let all = self.cpu_mappings.overlapping(0..u64::MAX);
        all.filter(|(_, mapping)| mapping.is_inherited)
            .filter_map(|(range, mapping)| Some((range, *mapping, mapping.buffer?)))
    }

    fn become_child(&mut self, process: ProcessId) {
        let mut device: Device = self.device.clone();
        device.process = process;
        let child = Self {
            logging: self.logging,
            kernels: self.kernels,
            ..Self::empty(
                Arc::clone(&self.host),
                self.profile.clone(),
                mem::take(&mut self.faults),
                mem::take(&mut self.tree),
                device,
            )
        };
        let mut parent = mem::replace(self, child);
        for (range, mapping, id) in parent.inherited_mappings() {
            self.add_buffer(parent.buffers[id].info);
            self.buffers.retain(id, range.end - range.start);
            self.cpu_mappings.insert(range, mapping);
        }
        for (id, mut client) in mem::take(&mut parent.clients) {
            let is_acquired =
                client.is_acquired_elsewhere() || parent.gpus[client.gpu.0].vm == Some(id);
            let mut buffers = (client.inherited.take()).map_or_else(BTreeMap::new, |it| it.buffers);
            buffers.extend(
                parent
                    .buffers
                    .granted_to(id)
                    .map(|it| (it.offset, it.token)),
            );
            let inherited = InheritedClient {
                is_acquired,
                buffers,
            };
            self.clients.insert(id, client.into_inherited(inherited));
        }
        for (fd, mut descriptor) in parent.descriptors {
            match descriptor.file {
                // It keeps its buffer alive by itself, and is recognised when it is next used.
                File::Dmabuf(_) => {
                    self.host.watch(fd, false);
                    continue;
                }
                File::Kfd => descriptor.file = File::InheritedKfd,
                File::Render(client) => self.client_mut(client).references += 1,
                _ => {}
            }
            self.descriptors.insert(fd, descriptor);
        }
        self.clients.retain(|_, client| client.references > 0);
    }

    /// Holds the buffer at `offset`, if `file` was inherited with the right to map it.
    pub(super) fn hold_inherited_buffer(&mut self, file: &File, offset: u64) -> Option<BufferId> {
        let File::Render(client) = file else {
            return None;
        };
        let inherited = self.clients[client].inherited.as_ref()?;
        self.hold_buffer(*inherited.buffers.get(&offset)?)
    }
}
