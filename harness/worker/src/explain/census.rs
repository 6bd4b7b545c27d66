//! Follows the references to leaked resources through the steps, call by call.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use hsa_stress_model::signature::Resource;

use super::driver::{self, Buffers};
use super::heap::HeapGrowth;
use super::proc::{Listed, Listing, Mappings, MemoryMap, Scope};
use super::{Holdings, Invocation};

/// One resource's references, and where they are learnt from.
#[derive(Default)]
pub struct Account {
    pub holdings: Holdings,
    /// From the driver itself.
    pub buffers: Option<Buffers>,
    mappings: Option<Mappings>,
    listing: Option<Listing>,
    /// The resource's counter when the steps began.
    pub baseline: Option<u64>,
}

pub struct Census {
    pub accounts: BTreeMap<Resource, Account>,
    pub heap: Option<HeapGrowth>,
    memory_map: Option<MemoryMap>,
    /// The size of the address space when the memory map was last read.
    address_bytes: Option<u64>,
}

impl Census {
    /// A GPU's memory is followed through `/proc`, unless the driver tells of its references.
    pub fn new(resources: &BTreeSet<Resource>, driver_tells: bool) -> io::Result<Self> {
        let mut accounts = BTreeMap::new();
        for &resource in resources {
            let is_gpus = resource.is_gpu_memory();
            let (scope, listed) = match resource {
                Resource::Heap => continue,
                Resource::Vram | Resource::Gtt if driver_tells => (None, None),
                Resource::Vram | Resource::Gtt => {
                    (Some(Scope::DeviceMappings), Some(Listed::Dmabufs))
                }
                Resource::AddressSpace => (Some(Scope::Addresses), None),
                Resource::Mappings => (Some(Scope::Mappings), None),
                Resource::Descriptors => (None, Some(Listed::Descriptors)),
                Resource::Threads => (None, Some(Listed::Threads)),
            };
            let account = Account {
                buffers: (is_gpus && driver_tells).then(Buffers::default),
                mappings: scope.map(Mappings::new),
                listing: listed.map(Listing::open).transpose()?,
                ..Account::default()
            };
            accounts.insert(resource, account);
        }
        let reads_map = accounts.values().any(|it| it.mappings.is_some());
        Ok(Self {
            accounts,
            heap: resources
                .contains(&Resource::Heap)
                .then(HeapGrowth::default),
            memory_map: reads_map.then(MemoryMap::open).transpose()?,
            address_bytes: None,
        })
    }

    /// Whether a change can be put down to a call only if no other is made meanwhile.
    pub fn needs_turns(&self) -> bool {
        self.heap.is_some() || self.accounts.values().any(|it| it.buffers.is_none())
    }

    /// Puts all that has changed since the last look down to a call, or to none. A long memory map is
    /// slow to read, so that is done only if the address space has another size, or if `may_remap`.
    pub fn look(
        &mut self,
        during: Option<Invocation>,
        address_bytes: Option<u64>,
        may_remap: bool,
    ) {
        let has_changed =
            std::mem::replace(&mut self.address_bytes, address_bytes) != address_bytes;
        let memory_map = self.memory_map.as_mut();
        let remapped = memory_map.filter(|_| has_changed || may_remap);
        let remapped = remapped.and_then(MemoryMap::look);
        let changes = driver::take_changes();
        for (&resource, account) in &mut self.accounts {
            let holdings = &mut account.holdings;
            if let Some(buffers) = &mut account.buffers {
                for &change in &changes {
                    buffers.apply(change, resource, holdings);
                }
            }
            if let Some((mappings, remapped)) = account.mappings.as_mut().zip(remapped.as_ref()) {
                mappings.apply(remapped, during, holdings);
            }
            if let Some(listing) = &mut account.listing {
                listing.look(during, holdings);
            }
        }
    }

    /// Ends a pass through the steps, and returns whether another is needed.
    pub fn end_pass(&mut self) -> bool {
        let accounts = self.accounts.values_mut();
        accounts
            .filter_map(|it| it.holdings.end_pass().then_some(()))
            .count()
            > 0
    }
}
