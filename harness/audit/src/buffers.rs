//! The driver's buffers that one process refers to, and how many of the program's objects use each.

use std::collections::{BTreeMap, HashMap};

use hsa_stress_model::allowance::VRAM_BLOCK_BYTES;
use hsa_stress_protocol::observed::ReferenceChange;
use hsa_stress_protocol::results::Reference;

use crate::Device;
use crate::summary::{During, LeakCause, ObjectKind, Place};

/// The driver's number for a buffer, which it never gives to another.
pub(crate) type BufferId = u64;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Size {
    pub place: Place,
    pub bytes: u64,
}

/// Who must drop a reference.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// The runtime took it in a call on the program's objects.
    Runtime,
    /// The same, as it made a block or gave access to one. A cached block keeps it.
    Allocator,
    /// It is a descriptor that the program was given.
    Program,
    /// It was taken outside such calls, by either.
    Unknown,
}

struct Taken {
    id: (Reference, u64),
    count: i64,
    owner: Owner,
    during: During,
}

#[derive(Default)]
struct Held {
    references: Vec<Taken>,
    users: u32,
    /// The call in which the process first referred to it.
    made_by: During,
    address: Option<u64>,
    /// Whether the runtime has carved blocks from it, and may keep it for more.
    is_cached: bool,
    leak: Option<LeakCause>,
}

impl Held {
    /// The references that must go with its last user.
    fn due(&self) -> impl Iterator<Item = &Taken> {
        let is_due = |it: &&Taken| {
            it.owner == Owner::Runtime || (it.owner == Owner::Allocator && !self.is_cached)
        };
        self.references.iter().filter(is_due)
    }
}

#[derive(Default)]
pub(crate) struct Buffers {
    held: HashMap<BufferId, Held>,
    /// By the address at which GPUs map them.
    addresses: BTreeMap<u64, BufferId>,
}

impl Buffers {
    pub fn place_at(&mut self, id: BufferId, address: u64) {
        self.held.entry(id).or_default().address = Some(address);
        self.addresses.insert(address, id);
    }

    pub fn containing(&self, device: &Device, address: u64) -> Option<BufferId> {
        let (&start, &id) = self.addresses.range(..=address).next_back()?;
        (address - start < device.sizes.get(&id)?.bytes).then_some(id)
    }

    pub fn change(
        &mut self,
        device: &mut Device,
        it: ReferenceChange,
        owner: Owner,
        during: During,
    ) {
        let (held, id) = (self.held.entry(it.buffer).or_default(), (it.kind, it.key));
        if held.references.is_empty() && held.made_by.is_none() {
            held.made_by.clone_from(&during);
        }
        let function = during.as_ref().map(|origin| origin.function.clone());
        match held.references.iter_mut().find(|taken| taken.id == id) {
            Some(taken) => taken.count += it.count,
            None => held.references.push(Taken {
                id,
                count: it.count,
                owner,
                during,
            }),
        }
        held.references.retain(|taken| taken.count > 0);
        if held.due().next().is_none()
            && let Some(cause) = held.leak.take()
        {
            let leak = device.summary.leaks.entry(cause).or_default();
            leak.held_bytes -= device.sizes[&it.buffer].bytes;
            leak.released_by.insert(function);
        }
        self.forget_if_gone(it.buffer);
    }

    pub fn add_user(&mut self, id: BufferId) {
        self.held.entry(id).or_default().users += 1;
    }

    /// `function` has ended an object that used the buffer, or has failed to make one.
    pub fn remove_user(
        &mut self,
        device: &mut Device,
        id: BufferId,
        kind: ObjectKind,
        function: &str,
    ) {
        let held = self.held.entry(id).or_default();
        held.users -= 1;
        if let Some(&Size { place, bytes }) = device.sizes.get(&id) {
            held.is_cached |=
                kind == ObjectKind::Block && place.is_some() && bytes == VRAM_BLOCK_BYTES;
            let holders = (held.due()).flat_map(|it| Some((it.id.0, it.during.clone()?.function)));
            let cause = LeakCause {
                place,
                after: function.to_owned(),
                holders: holders.collect(),
            };
            if held.users == 0 && held.leak.is_none() && !cause.holders.is_empty() {
                let leak = device.summary.leaks.entry(cause.clone()).or_default();
                leak.total.add(bytes);
                leak.held_bytes += bytes;
                leak.most_held_bytes = leak.most_held_bytes.max(leak.held_bytes);
                leak.made_by.insert(held.made_by.clone());
                held.leak = Some(cause);
            }
        }
        self.forget_if_gone(id);
    }

    fn forget_if_gone(&mut self, id: BufferId) {
        let held = &self.held[&id];
        if !held.references.is_empty() {
            return;
        }
        // Another buffer may have the address by now.
        if let Some(address) = held
            .address
            .filter(|it| self.addresses.get(it) == Some(&id))
        {
            self.addresses.remove(&address);
        }
        if held.users == 0 {
            self.held.remove(&id);
        }
    }

    /// Lists what the process held as it ended, apart from the buffers of the program's objects.
    pub fn end(self, device: &mut Device) {
        for (id, held) in self.held {
            let Some(&Size { place, bytes }) = device.sizes.get(&id) else {
                continue;
            };
            let (programs, others): (Vec<_>, Vec<_>) =
                (held.references.into_iter()).partition(|it| it.owner == Owner::Program);
            for descriptor in programs {
                let key = (ObjectKind::Descriptor, Some(place), descriptor.during);
                let tally = device.summary.never_freed.entry(key);
                tally.or_default().add(bytes);
            }
            if held.users == 0 && !others.is_empty() {
                let key = (place, held.made_by, held.is_cached);
                device.summary.kept.entry(key).or_default().add(bytes);
            }
        }
    }
}
