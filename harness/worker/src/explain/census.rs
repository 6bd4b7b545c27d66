//! Follows the references to leaked resources through the steps, call by call.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use hsa_stress_leak::{Held, Overdue, RETAINED_BYTES};
use hsa_stress_model::signature::{MemoryKind, Mismatch, Resource, Signature};
use hsa_stress_protocol::results::{Cause, Finding, Holder, Origin, Reference};
use hsa_stress_scenario::{Call, Check};

use super::driver::{self, Buffers};
use super::heap::HeapGrowth;
use super::proc::{Listed, Listing, Mappings, MemoryMap, Scope};
use super::{Holdings, Invocation};

/// How many holders a finding names.
const MOST_HOLDERS: usize = 4;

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
            let is_gpus = matches!(resource, Resource::Vram | Resource::Gtt);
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

    /// What holds a resource, and the further leaks of it that its counter could not tell from that one.
    /// If the steps were not run `whole`, they may have ended before they leaked.
    pub fn causes(&self, resource: Resource, whole: bool) -> (Cause, Vec<Finding>) {
        let Some(Account {
            holdings, buffers, ..
        }) = self.accounts.get(&resource)
        else {
            let heap = self.heap.as_ref().map(HeapGrowth::cause);
            return (
                heap.unwrap_or_else(|| HeapGrowth::default().cause()),
                Vec::new(),
            );
        };
        // As much as the detector would report, unless it may be the cached blocks of several pools.
        let is_large = |((_, made_by), held): &Culprit| match (resource, made_by.memory) {
            (Resource::Descriptors | Resource::Threads, _) => true,
            (Resource::Mappings, _) => false,
            (_, Some(MemoryKind::VramFragment)) => held.amount / held.calls >= RETAINED_BYTES,
            _ => held.amount >= RETAINED_BYTES,
        };
        let mut kept = holdings.kept();
        kept.retain(|it| whole && is_large(it));
        let (growing, mut hidden) = (holdings.growing(), Vec::new());
        let overdue = holdings.overdue.clone().filter(|_| !growing.is_empty());
        if let Some(Overdue {
            since,
            amount,
            holders,
        }) = overdue.filter(|it| it.holders.iter().any(is_large))
        {
            let (check, expected) = match since.call.gives_back() {
                true => (Check::Leak, "this call releases what its objects held"),
                false => (Check::Cost, "no more than the step's allowance"),
            };
            let cause = self::holders(holders, resource);
            hidden.push(beside(resource, check, since, (expected, amount), cause));
        }
        let recurring = if growing.is_empty() {
            holdings.late()
        } else {
            growing
        };
        if !recurring.is_empty() {
            if let Some(&((_, made_by), ref held)) = kept.iter().max_by_key(|it| it.1.amount) {
                let too_much = ("nothing stays from the first run of the steps", held.amount);
                hidden.push(beside(
                    resource,
                    Check::Leak,
                    made_by,
                    too_much,
                    holders(kept, resource),
                ));
            }
            return (holders(recurring, resource), hidden);
        }
        let why = match resource {
            _ if !kept.is_empty() => return (holders(kept, resource), hidden),
            _ if !whole => "there was no time to follow each call to the end of the steps",
            Resource::Vram | Resource::Gtt if buffers.is_none() => {
                "no mapping or dmabuf in /proc holds it, and the driver does not show its handles"
            }
            _ => "in a run that followed each call, no reference was seen to hold it",
        };
        (Cause::Unknown(why.into()), hidden)
    }
}

/// The finding for a leak or a cost that another leak has hidden.
fn beside(
    resource: Resource,
    check: Check,
    at: Origin,
    (expected, amount): (&str, u64),
    cause: Cause,
) -> Finding {
    let signature = Signature {
        check,
        call: Some(at.call),
        memory: at.memory,
        mismatch: Mismatch::Holds(resource),
    };
    let actual = format!("{} too many, beside another leak", resource.amount(amount));
    let call = at.call.with_arguments(Call::UNUSUAL_ARGUMENTS);
    Finding {
        line: at.line,
        amount: Some(amount),
        cause: Some(cause),
        ..Finding::new(signature, call, expected.to_owned(), actual)
    }
}

type Culprit = ((Reference, Origin), Held<Origin>);

fn holders(culprits: Vec<Culprit>, resource: Resource) -> Cause {
    let holder = |((reference, made_by), held): Culprit| Holder {
        reference,
        made_by,
        calls: held.calls,
        amount: held.amount,
        released_by: held.released_by.into_iter().collect(),
    };
    let mut holders = Vec::from_iter(culprits.into_iter().map(holder));
    holders.sort_by_key(|it| match resource {
        Resource::Mappings => Reverse((it.calls, it.amount)),
        _ => Reverse((it.amount, it.calls)),
    });
    holders.truncate(MOST_HOLDERS);
    Cause::Holders(holders)
}
