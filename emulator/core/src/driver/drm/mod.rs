//! The render node: device information, and the GEM handles through which vmem maps buffers.

mod gem;
mod info;
mod metadata;
mod syncobj;

use std::collections::BTreeMap;
use std::ops::Range;

use gem::GemHandle;
use syncobj::Syncobjs;

use super::fork::InheritedClient;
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
    /// Set if an ancestor of the process opened it.
    pub inherited: Option<InheritedClient>,
}

impl Client {
    fn new(gpu: GpuIndex) -> Self {
        Self {
            gpu,
            page_table: PageTable::default(),
            references: 0,
            handles: BTreeMap::new(),
            handle_of: BTreeMap::new(),
            handle_numbers: Numbers::starting_at(1),
            syncobjs: Syncobjs::default(),
            inherited: None,
        }
    }

    /// The client as a child of `fork` sees it. The numbers of the parent's handles stay taken.
    pub fn into_inherited(self, inherited: InheritedClient) -> Self {
        Self {
            handle_numbers: self.handle_numbers,
            inherited: Some(inherited),
            ..Self::new(self.gpu)
        }
    }

    pub fn is_acquired_elsewhere(&self) -> bool {
        self.inherited.as_ref().is_some_and(|it| it.is_acquired)
    }

    /// The page table of an inherited client counts for the process that opened it.
    pub fn page_table_bytes(&self) -> u64 {
        self.page_table.bytes() * u64::from(self.inherited.is_none())
    }
}

impl Kernel {
    pub fn new_client(&mut self, gpu: GpuIndex) -> ClientId {
        let id = ClientId(
            self.clients
                .last_key_value()
                .map_or(0, |(last, _)| last.0 + 1),
        );
        self.clients.insert(id, Client::new(gpu));
        self.publish_usage();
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
            self.publish_usage();
        }
    }
}
