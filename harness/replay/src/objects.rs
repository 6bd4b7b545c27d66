//! The objects of one kind that an application has live, by address, with the names that steps
//! know them by.

use std::collections::BTreeMap;

use hsa_stress_scenario::Name;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Naming {
    /// Every object has a name of its own, which is easier to read and to shrink.
    Fresh,
    /// A freed object's name is used again, which bounds a worker's memory.
    Reused,
}

#[derive(Debug, Clone)]
pub(crate) struct Traced {
    pub name: Name,
    number: u64,
    pub size: u64,
    /// How many locks are held on it.
    pub locks: u64,
}

#[derive(Debug)]
pub(crate) struct Objects {
    prefix: &'static str,
    naming: Naming,
    /// By address and then by age, since a retained handle has its original's value.
    live: BTreeMap<(u64, u64), Traced>,
    made: u64,
    numbers: u64,
    spare: Vec<u64>,
}

impl Objects {
    pub fn new(prefix: &'static str, naming: Naming) -> Self {
        Self {
            prefix,
            naming,
            live: BTreeMap::new(),
            made: 0,
            numbers: 0,
            spare: Vec::new(),
        }
    }

    pub fn len(&self) -> u64 {
        self.live.len() as u64
    }

    pub fn add(&mut self, address: u64, size: u64) -> Name {
        let number = self.spare.pop().unwrap_or_else(|| {
            self.numbers += 1;
            self.numbers
        });
        let name = Name::numbered(self.prefix, number);
        self.made += 1;
        let object = Traced {
            name: name.clone(),
            number,
            size,
            locks: 0,
        };
        self.live.insert((address, self.made), object);
        name
    }

    /// The newest object that starts at `address`.
    pub fn at(&mut self, address: u64) -> Option<&mut Traced> {
        let (_, object) = self
            .live
            .range_mut((address, 0)..=(address, u64::MAX))
            .next_back()?;
        Some(object)
    }

    /// The object that holds `address`, and how far into it that is.
    pub fn around(&self, address: u64) -> Option<(&Traced, u64)> {
        let (&(start, _), object) = self.live.range(..=(address, u64::MAX)).next_back()?;
        (address - start < object.size).then_some((object, address - start))
    }

    /// The addresses of the objects that fill a range exactly, end to end.
    pub fn filling(&self, address: u64, size: u64) -> Option<Vec<u64>> {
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
    pub fn remove(&mut self, address: u64) -> Option<Traced> {
        let (&key, _) = self
            .live
            .range((address, 0)..=(address, u64::MAX))
            .next_back()?;
        let object = self.live.remove(&key)?;
        if self.naming == Naming::Reused {
            self.spare.push(object.number);
        }
        Some(object)
    }
}
