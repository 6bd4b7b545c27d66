//! A table from addresses to blocks, with what HCC's `am_memtracker` offered.
//!
//! It suits code that passes bare addresses around, such as an implementation of a C API. Any
//! address inside a block finds it in logarithmic time, from any thread, and a stale address is
//! an error and not a crash.
//!
//! ```no_run
//! use hsa_mem::{Runtime, Tracker, tracker::Residence};
//!
//! let runtime = Runtime::new()?;
//! let tracker = Tracker::new();
//! if let Some(address) = tracker.allocate(runtime.gpu()?, 1000, Residence::Device)? {
//!     tracker.write(address + 10, b"hello")?;
//!     assert_eq!(tracker.get(address + 999).unwrap().size_bytes, 1000);
//!     tracker.free(address)?;
//! }
//! # Ok::<(), hsa_mem::Error>(())
//! ```

#![allow(unsafe_code, reason = "copies to and from memory that others own")]

mod table;
mod transfer;

use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use table::{Row, Table};
use transfer::{Backing, Slot};

use crate::{Agent, Allocation, Budget, Error, Memory, Result, budget, lock, raw::attr};

/// Where a block's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Residence {
    /// In the agent's own memory.
    Device,
    /// In host memory, pinned and mapped for the agent.
    Host,
}

/// What the tracker knows about a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry<'rt> {
    /// Its start for the CPU, if the CPU may touch it.
    pub host_address: Option<usize>,
    /// Its start for the agent.
    pub device_address: usize,
    /// Its size.
    pub size_bytes: usize,
    /// The agent that it was allocated or added for.
    pub agent: Agent<'rt>,
    /// Where its bytes are.
    pub residence: Residence,
    /// Whether the tracker allocated it, and so frees it.
    pub owned: bool,
    /// The application's own number for it: -1 until [`Tracker::update`].
    pub app_id: i32,
    /// The application's own flags: 0 until [`Tracker::update`].
    pub app_flags: u32,
}

impl<'rt> Entry<'rt> {
    /// Describes foreign memory that is in `agent`'s own.
    pub fn device(agent: Agent<'rt>, device_address: usize, size_bytes: usize) -> Self {
        Self {
            host_address: None,
            device_address,
            size_bytes,
            agent,
            residence: Residence::Device,
            owned: false,
            app_id: -1,
            app_flags: 0,
        }
    }

    /// Describes foreign host memory, which `agent` sees at `device_address`.
    pub fn host(
        agent: Agent<'rt>,
        host_address: usize,
        device_address: usize,
        size_bytes: usize,
    ) -> Self {
        Self {
            host_address: Some(host_address),
            residence: Residence::Host,
            ..Self::device(agent, device_address, size_bytes)
        }
    }
}

/// The bytes tracked for one agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Device memory that the tracker owns.
    pub device_bytes: usize,
    /// Host memory that the tracker owns.
    pub host_bytes: usize,
    /// Foreign memory of either kind.
    pub user_bytes: usize,
}

/// A thread-safe table of blocks. Dropping it frees those that it owns.
///
/// Its [`Display`](fmt::Display) form is the table, a line for each block.
#[derive(Debug, Default)]
pub struct Tracker<'rt> {
    table: RwLock<Table<'rt>>,
    budget: Option<&'rt Budget>,
}

impl<'rt> Tracker<'rt> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allocates its blocks under a budget.
    #[must_use]
    pub fn under(self, budget: &'rt Budget) -> Self {
        Self {
            budget: Some(budget),
            ..self
        }
    }

    /// Allocates a block for an agent and returns its address, or `None` for a size of 0.
    pub fn allocate(
        &self,
        agent: Agent<'rt>,
        size_bytes: usize,
        residence: Residence,
    ) -> Result<Option<usize>> {
        if size_bytes == 0 {
            return Ok(None);
        }
        let owner = match residence {
            Residence::Host if !agent.is_cpu() => nearest_cpu(agent)?,
            _ => agent,
        };
        let mut allocation = budget::allocate(self.budget, owner.default_pool()?, size_bytes)?;
        if owner != agent {
            allocation.allow_access(&[agent])?;
        }
        let address = allocation.address();
        let entry = match owner.is_cpu() {
            true => Entry::host(agent, address, address, size_bytes),
            false => Entry::device(agent, address, size_bytes),
        };
        self.insert(
            Entry {
                owned: true,
                ..entry
            },
            Backing::Owned(allocation),
        )?;
        Ok(Some(address))
    }

    /// Frees the block that the tracker allocated at exactly `address`. 0 does nothing.
    pub fn free(&self, address: usize) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let mut table = self.table_mut();
        let (row, offset) = table.get(address)?;
        if offset != 0 || !row.entry.owned {
            return Err(Error::NotOwned(address));
        }
        let row = table.remove(address)?;
        drop(table);
        take(&row).map_or(Ok(()), Allocation::free)
    }

    /// Tracks memory that something else owns. It must not overlap a tracked block.
    ///
    /// # Safety
    /// If the tracker is ever asked to copy to or from the block, the entry must be true at that
    /// time, and nothing else may be using those bytes.
    pub unsafe fn add(&self, entry: Entry<'rt>) -> Result<()> {
        self.insert(
            Entry {
                owned: false,
                ..entry
            },
            Backing::foreign(&entry),
        )
    }

    /// Stops tracking the block that holds `address`, and frees nothing: if the tracker owned the
    /// block, the caller now does.
    pub fn remove(&self, address: usize) -> Result<(Entry<'rt>, Option<Allocation<'rt>>)> {
        let row = self.table_mut().remove(address)?;
        Ok((row.entry, take(&row)))
    }

    /// Drops all of an agent's entries, frees those that the tracker owns, and returns how many
    /// it dropped. A failed free is kept for [`Runtime::take_errors`](crate::Runtime::take_errors).
    pub fn reset(&self, agent: Agent<'rt>) -> usize {
        let mut table = self.table_mut();
        let entries: Vec<_> = table
            .entries()
            .filter(|entry| entry.agent == agent)
            .collect();
        let rows: Vec<_> = entries
            .iter()
            .flat_map(|entry| table.remove(entry.device_address))
            .collect();
        drop(table);
        rows.iter().for_each(|row| drop(take(row)));
        rows.len()
    }

    /// The block that holds `address`, as the host or its agent sees it.
    pub fn get(&self, address: usize) -> Option<Entry<'rt>> {
        self.table().get(address).ok().map(|(row, _)| row.entry)
    }

    /// Sets the application's number and flags of the block that holds `address`.
    pub fn update(&self, address: usize, app_id: i32, app_flags: u32) -> Result<()> {
        let mut table = self.table_mut();
        let entry = &mut table.get_mut(address)?.entry;
        (entry.app_id, entry.app_flags) = (app_id, app_flags);
        Ok(())
    }

    /// Every block, by device address.
    pub fn entries(&self) -> Vec<Entry<'rt>> {
        self.table().entries().collect()
    }

    /// The bytes tracked for an agent.
    pub fn totals(&self, agent: Agent<'rt>) -> Totals {
        let mut totals = Totals::default();
        for entry in self.table().entries().filter(|entry| entry.agent == agent) {
            *match (entry.owned, entry.residence) {
                (true, Residence::Device) => &mut totals.device_bytes,
                (true, Residence::Host) => &mut totals.host_bytes,
                (false, _) => &mut totals.user_bytes,
            } += entry.size_bytes;
        }
        totals
    }

    fn insert(&self, entry: Entry<'rt>, backing: Backing<'rt>) -> Result<()> {
        let slot = Arc::new(Mutex::new(Some(backing)));
        self.table_mut().insert(Row { entry, slot })
    }

    fn table(&self) -> RwLockReadGuard<'_, Table<'rt>> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn table_mut(&self) -> RwLockWriteGuard<'_, Table<'rt>> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Takes a removed row's memory, once no copy is using it.
fn take<'rt>(row: &Row<'rt>) -> Option<Allocation<'rt>> {
    match lock(&row.slot).take()? {
        Backing::Owned(allocation) => Some(allocation),
        Backing::Foreign(_) => None,
    }
}

/// The CPU whose memory is closest to `agent`, or the first on a release that cannot say.
fn nearest_cpu(agent: Agent<'_>) -> Result<Agent<'_>> {
    let runtime = agent.runtime();
    let nearest = agent.get(attr::agent::NEAREST_CPU).ok();
    nearest
        .and_then(|cpu| runtime.agent(cpu))
        .map_or_else(|| runtime.cpu(), Ok)
}

impl fmt::Display for Tracker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |cells: [&str; 8]| {
            let [device, host, size, agent, residence, owned, id, flags] = cells;
            writeln!(
                f,
                "{device:<16} {host:<16} {size:>12} {agent:<6} {residence:<9} {owned:<5} {id:>6} {flags}"
            )
        };
        line([
            "device",
            "host",
            "bytes",
            "agent",
            "residence",
            "owned",
            "id",
            "flags",
        ])?;
        self.entries().iter().try_for_each(|entry| {
            line([
                &format!("{:#x}", entry.device_address),
                &entry
                    .host_address
                    .map_or("-".into(), |host| format!("{host:#x}")),
                &entry.size_bytes.to_string(),
                &format!("{:?}", entry.agent),
                &format!("{:?}", entry.residence),
                if entry.owned { "yes" } else { "no" },
                &entry.app_id.to_string(),
                &format!("{:#x}", entry.app_flags),
            ])
        })
    }
}
