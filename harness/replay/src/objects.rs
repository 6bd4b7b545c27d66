//! The objects of one kind that an application has live, by address, with the names that steps
//! know them by.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use hsa_stress_scenario::Name;

/// How objects are named in steps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Naming {
    /// Every object has a name of its own, which is easier to read and to shrink.
    Fresh,
    /// A freed object's name is used again, which bounds a worker's memory.
    Reused,
}

#[derive(Debug)]
pub(crate) struct LiveObject {
    pub name: Name,
    number: u64,
    pub size: u64,
    /// How many locks are held on it.
    pub locks: u64,
}

#[derive(Debug)]
pub(crate) struct ObjectTable {
    prefix: &'static str,
    naming: Naming,
    /// By address and then by serial number, since a retained handle has its original's value.
    live: BTreeMap<(u64, u64), LiveObject>,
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
            live: BTreeMap::new(),
            last_serial: 0,
            last_number: 0,
            free_numbers: Vec::new(),
        }
    }

    pub fn len(&self) -> u64 {
        self.live.len() as u64
    }

    pub fn insert(&mut self, address: u64, size: u64) -> Name {
        let number = self.free_numbers.pop().unwrap_or_else(|| {
            self.last_number += 1;
            self.last_number
        });
        let name = Name::numbered(self.prefix, number);
        self.last_serial += 1;
        let object = LiveObject {
            name: name.clone(),
            number,
            size,
            locks: 0,
        };
        self.live.insert((address, self.last_serial), object);
        name
    }

    /// The newest object that starts at `address`.
    pub fn get(&mut self, address: u64) -> Option<&mut LiveObject> {
        let (_, object) = self.live.range_mut(keys_at(address)).next_back()?;
        Some(object)
    }

    /// The object that contains `address`, and the offset into it.
    pub fn containing(&self, address: u64) -> Option<(&LiveObject, u64)> {
        let (&(start, _), object) = self.live.range(..=(address, u64::MAX)).next_back()?;
        (address - start < object.size).then_some((object, address - start))
    }

    /// The addresses of the objects that cover a range exactly, end to end.
    pub fn covering(&self, address: u64, size: u64) -> Option<Vec<u64>> {
        let (end, mut next, mut starts) = (address.checked_add(size)?, address, Vec::new());
        for (&(start, _), object) in self.live.range((address, 0)..(end, 0)) {
            starts.push((start == next).then_some(start)?);
            next = start.checked_add(object.size)?;
        }
        (next == end && size > 0).then_some(starts)
    }

    /// The lowest address in use.
    pub fn first(&self) -> Option<u64> {
        self.live.keys().next().map(|&(address, _)| address)
    }

    /// Forgets the newest object that starts at `address`.
    pub fn remove(&mut self, address: u64) -> Option<LiveObject> {
        let (&key, _) = self.live.range(keys_at(address)).next_back()?;
        let object = self.live.remove(&key)?;
        if self.naming == Naming::Reused {
            self.free_numbers.push(object.number);
        }
        Some(object)
    }
}

fn keys_at(address: u64) -> RangeInclusive<(u64, u64)> {
    (address, 0)..=(address, u64::MAX)
}
