//! The objects of one kind that an application has live, by address, with the names that steps
//! know them by.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use hsa_stress_scenario::{Kind, Name};

use crate::entry::Identity;

/// How objects are named in steps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Naming {
    /// Every object has a name of its own, which is easier to read and to shrink.
    Fresh,
    /// A freed object's name is used again, which bounds a worker's memory.
    Reused,
}

/// How many freed objects of a kind are remembered, for calls that still pass them.
const TOMBSTONES: usize = 256;

#[derive(Debug, Clone)]
pub(crate) struct Object {
    pub name: Name,
    number: u64,
    pub address: u64,
    pub size: u64,
    /// The address of each lock that is held on it, oldest first.
    pub locks: Vec<u64>,
    /// Whether it stands for managed memory.
    pub is_managed: bool,
    /// Of an IPC handle or a descriptor: how importers find it, and what they get.
    pub export: Option<(Identity, Kind)>,
}

impl Object {
    fn contains(&self, address: u64) -> bool {
        address == self.address || (self.address..self.end()).contains(&address)
    }

    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.size)
    }
}

/// A process, an address and a serial number, since a retained handle has its original's value.
type Key = (u32, u64, u64);

#[derive(Debug)]
pub(crate) struct ObjectTable {
    prefix: &'static str,
    naming: Naming,
    /// The process whose objects the methods see. Names are unique among all processes.
    pub process: u32,
    live: BTreeMap<Key, Object>,
    /// The objects freed last, each with its process. Their names are not yet used again.
    tombstones: VecDeque<(u32, Object)>,
    last_serial: u64,
    /// The highest number in a name so far.
    last_number: u64,
    free_numbers: Vec<u64>,
}

impl ObjectTable {
    pub fn new(prefix: &'static str, naming: Naming) -> Self {
        Self {
            prefix,
            naming,
            process: 0,
            live: BTreeMap::new(),
            tombstones: VecDeque::new(),
            last_serial: 0,
            last_number: 0,
            free_numbers: Vec::new(),
        }
    }

    /// How many objects all processes have live.
    pub fn len(&self) -> u64 {
        self.live.len() as u64
    }

    pub fn insert(&mut self, address: u64, size: u64) -> &mut Object {
        let number = self.free_numbers.pop().unwrap_or_else(|| {
            self.last_number += 1;
            self.last_number
        });
        self.last_serial += 1;
        let key = (self.process, address, self.last_serial);
        self.live.entry(key).or_insert(Object {
            name: Name::numbered(self.prefix, number),
            number,
            address,
            size,
            locks: Vec::new(),
            is_managed: false,
            export: None,
        })
    }

    fn keys(&self, addresses: RangeInclusive<u64>) -> RangeInclusive<Key> {
        (self.process, *addresses.start(), 0)..=(self.process, *addresses.end(), u64::MAX)
    }

    /// The objects that start within `addresses`, in order.
    pub fn within(
        &mut self,
        addresses: RangeInclusive<u64>,
    ) -> impl DoubleEndedIterator<Item = &mut Object> {
        let keys = self.keys(addresses);
        self.live.range_mut(keys).map(|(_, object)| object)
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Object> {
        self.within(0..=u64::MAX)
    }

    /// The newest object that starts at `address`.
    pub fn get(&mut self, address: u64) -> Option<&mut Object> {
        self.within(address..=address).next_back()
    }

    /// The object that contains `address`.
    pub fn containing(&mut self, address: u64) -> Option<&mut Object> {
        let nearest = self.within(0..=address).next_back();
        nearest.filter(|object| object.contains(address))
    }

    /// The addresses of the objects that cover a range exactly, end to end.
    pub fn covering(&mut self, address: u64, size: u64) -> Option<Vec<u64>> {
        let last = address.checked_add(size.checked_sub(1)?)?;
        let (mut next, mut starts) = (address, Vec::new());
        for object in self.within(address..=last) {
            starts.push((object.address == next).then_some(next)?);
            next = next.checked_add(object.size)?;
        }
        (next - address == size).then_some(starts)
    }

    /// Forgets the newest object that starts at `address`.
    pub fn remove(&mut self, address: u64) -> Option<Object> {
        let object = self.take(address)?;
        self.release_name(&object);
        Some(object)
    }

    /// As [`Self::remove`], but [`Self::freed`] finds the object for a while.
    pub fn remove_to_tombstone(&mut self, address: u64) -> Option<Object> {
        let object = self.take(address)?;
        self.tombstones.push_front((self.process, object.clone()));
        if self.tombstones.len() > TOMBSTONES
            && let Some((_, oldest)) = self.tombstones.pop_back()
        {
            self.release_name(&oldest);
        }
        Some(object)
    }

    /// The objects that were freed lately, latest first.
    pub fn freed(&self) -> impl Iterator<Item = &Object> {
        let own = self.tombstones.iter().filter(|it| it.0 == self.process);
        own.map(|(_, object)| object)
    }

    /// The latest of them that contained `address`.
    pub fn freed_at(&self, address: u64) -> Option<&Object> {
        self.freed().find(|object| object.contains(address))
    }

    fn take(&mut self, address: u64) -> Option<Object> {
        let (&key, _) = self.live.range(self.keys(address..=address)).next_back()?;
        self.live.remove(&key)
    }

    fn release_name(&mut self, object: &Object) {
        if self.naming == Naming::Reused {
            self.free_numbers.push(object.number);
        }
    }
}
