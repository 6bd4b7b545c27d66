//! The render node: device information, and the GEM handles through which vmem maps buffers.

mod gem;
mod info;
mod syncobj;

use std::collections::BTreeMap;
use std::ops::Range;

use gem::GemHandle;
pub(super) use gem::Metadata;
use syncobj::Syncobjs;

use super::kernel::{GpuIndex, Kernel};
use super::memory::{BufferId, PageTable};
use super::numbers::Numbers;
use super::observer::Reference;

/// The addresses between the two halves of a GPU's address space.
const VA_HOLE: Range<u64> = 1 << 47..0xffff_8000_0000_0000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClientId(u64);

/// One opening of a render node, which has an address space and handles of its own.
pub(super) struct Client {
    pub gpu: GpuIndex,
    pub page_table: PageTable,
    /// Descriptors, and KFD once it has acquired the address space.
    pub references: u64,
    handles: BTreeMap<u32, GemHandle>,
    handle_of: BTreeMap<BufferId, u32>,
    /// libdrm indexes an array by handle, so handles must stay small.
    handle_numbers: Numbers,
    syncobjs: Syncobjs,
}

impl Kernel {
    pub fn new_client(&mut self, gpu: GpuIndex) -> ClientId {
        let id = ClientId(
            self.clients
                .last_key_value()
                .map_or(0, |(last, _)| last.0 + 1),
        );
        let client = Client {
            gpu,
            page_table: PageTable::default(),
            references: 0,
            handles: BTreeMap::new(),
            handle_of: BTreeMap::new(),
            handle_numbers: Numbers::starting_at(1),
            syncobjs: Syncobjs::default(),
        };
        self.clients.insert(id, client);
        id
    }

    pub fn client_mut(&mut self, id: ClientId) -> &mut Client {
        self.clients
            .get_mut(&id)
            .expect("a client outlives what refers to it")
    }

    pub fn release_client(&mut self, id: ClientId) {
        let client = self.client_mut(id);
        client.references -= 1;
        if client.references == 0 {
            for (number, handle) in std::mem::take(&mut client.handles) {
                self.observe_reference(Reference::GemHandle(number), handle.buffer, -1);
                self.revoke_buffer(handle.buffer, id);
            }
            self.clients.remove(&id);
        }
    }
}
