//! Blocks by address. A block may be at two addresses: one for the host and one for devices.

use std::{collections::BTreeMap, sync::Arc};

use super::{Entry, Slot};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Row<'rt> {
    pub(super) entry: Entry<'rt>,
    pub(super) slot: Arc<Slot<'rt>>,
}

#[derive(Debug, Default)]
pub(super) struct Table<'rt> {
    /// By device address.
    rows: BTreeMap<usize, Row<'rt>>,
    /// The start of every range, host or device, with its size and its row's key.
    ranges: BTreeMap<usize, (usize, usize)>,
}

impl<'rt> Table<'rt> {
    pub(super) fn insert(&mut self, row: Row<'rt>) -> Result<()> {
        let Entry {
            device_address,
            host_address,
            size_bytes,
            ..
        } = row.entry;
        let apart = host_address.is_none_or(|host| {
            host == device_address || host.abs_diff(device_address) >= size_bytes
        });
        if !apart || !starts(&row.entry).all(|start| self.is_vacant(start, size_bytes)) {
            return Err(Error::Untrackable(device_address));
        }
        self.ranges
            .extend(starts(&row.entry).map(|start| (start, (size_bytes, device_address))));
        self.rows.insert(device_address, row);
        Ok(())
    }

    fn is_vacant(&self, start: usize, size_bytes: usize) -> bool {
        start.checked_add(size_bytes).is_some_and(|end| {
            let before_end = self.ranges.range(..end).next_back();
            size_bytes > 0 && before_end.is_none_or(|(other, (size, _))| other + size <= start)
        })
    }

    /// The key of the row that holds `address`, and the address's offset in its block.
    fn locate(&self, address: usize) -> Option<(usize, usize)> {
        let (start, &(size_bytes, key)) = self.ranges.range(..=address).next_back()?;
        (address - start < size_bytes).then_some((key, address - start))
    }

    /// The row that holds `address`, and the address's offset in its block.
    pub(super) fn get(&self, address: usize) -> Result<(&Row<'rt>, usize)> {
        let (key, offset) = self.locate(address).ok_or(Error::NotTracked(address))?;
        Ok((&self.rows[&key], offset))
    }

    pub(super) fn get_mut(&mut self, address: usize) -> Result<&mut Row<'rt>> {
        let row = self
            .locate(address)
            .and_then(|(key, _)| self.rows.get_mut(&key));
        row.ok_or(Error::NotTracked(address))
    }

    pub(super) fn remove(&mut self, address: usize) -> Result<Row<'rt>> {
        let row = self
            .locate(address)
            .and_then(|(key, _)| self.rows.remove(&key));
        let row = row.ok_or(Error::NotTracked(address))?;
        starts(&row.entry).for_each(|start| _ = self.ranges.remove(&start));
        Ok(row)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<'rt>> {
        self.rows.values().map(|row| row.entry)
    }
}

fn starts(entry: &Entry<'_>) -> impl Iterator<Item = usize> {
    entry.host_address.into_iter().chain([entry.device_address])
}
