//! Copying to, from and between tracked blocks.

use std::sync::{Arc, Mutex};

use super::{Entry, Residence, Tracker};
use crate::{
    Allocation, Error, Memory, Result, SliceMut,
    agent::GpuSet,
    copy, lock,
    memory::{Home, Span},
};

/// A block's memory, until it leaves the table. Each copy holds the lock, so copies of one block
/// take turns, and a free waits for them without holding up the table.
pub(super) type Slot<'rt> = Mutex<Option<Backing<'rt>>>;

#[derive(Debug)]
pub(super) enum Backing<'rt> {
    Owned(Allocation<'rt>),
    Foreign(Span<'rt>),
}

impl<'rt> Backing<'rt> {
    pub(super) fn foreign(entry: &Entry<'rt>) -> Self {
        let (address, size_bytes) = (entry.device_address, entry.size_bytes);
        Self::Foreign(match (entry.residence, entry.host_address) {
            (Residence::Host, Some(host)) => Span::plain(host, size_bytes),
            _ => {
                let gpus = GpuSet::of([entry.agent]);
                Span {
                    address,
                    size_bytes,
                    home: Home::Device(entry.agent),
                    gpus,
                }
            }
        })
    }
}

/// A tracked address, resolved.
struct Place<'rt> {
    slot: Arc<Slot<'rt>>,
    address: usize,
    offset: usize,
}

impl Place<'_> {
    /// `size_bytes` from here. `backing` is what the slot's lock guards.
    fn slice<'a>(
        &self,
        backing: &'a mut Option<Backing<'_>>,
        size_bytes: usize,
    ) -> Result<SliceMut<'a>> {
        let whole = match backing {
            Some(Backing::Owned(allocation)) => allocation.slice_mut(),
            // SAFETY: whoever added the block lent it to the tracker, and its lock is held.
            Some(Backing::Foreign(span)) => unsafe { SliceMut::new(*span) },
            None => return Err(Error::NotTracked(self.address)),
        };
        whole.part(self.offset, size_bytes)
    }
}

impl<'rt> Tracker<'rt> {
    fn place(&self, address: usize) -> Result<Place<'rt>> {
        let table = self.table();
        let (row, offset) = table.get(address)?;
        Ok(Place {
            slot: Arc::clone(&row.slot),
            address,
            offset,
        })
    }

    /// Copies plain host memory to a tracked address.
    pub fn write(&self, to: usize, bytes: &[u8]) -> Result<()> {
        let to = self.place(to)?;
        copy(to.slice(&mut lock(&to.slot), bytes.len())?, bytes.into())
    }

    /// Copies from a tracked address to plain host memory.
    pub fn read(&self, from: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.place(from)?;
        from.slice(&mut lock(&from.slot), bytes.len())?
            .read_at(0, bytes)
    }

    /// Copies between two tracked addresses. Each range must lie in one block; they may overlap.
    pub fn copy(&self, to: usize, from: usize, size_bytes: usize) -> Result<()> {
        let (to, from) = (self.place(to)?, self.place(from)?);
        if Arc::ptr_eq(&to.slot, &from.slot) {
            let mut backing = lock(&to.slot);
            let bytes = from.slice(&mut backing, size_bytes)?.to_vec()?;
            return to.slice(&mut backing, size_bytes)?.write_at(0, &bytes);
        }
        // Every thread locks in the same order, so that opposite copies cannot deadlock.
        let (mut target, mut source);
        if Arc::as_ptr(&to.slot) < Arc::as_ptr(&from.slot) {
            (target, source) = (lock(&to.slot), lock(&from.slot));
        } else {
            (source, target) = (lock(&from.slot), lock(&to.slot));
        }
        copy(
            to.slice(&mut target, size_bytes)?,
            from.slice(&mut source, size_bytes)?.slice(),
        )
    }
}
