//! Physical memory that several objects, and several processes, can refer to.

use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use crate::allowance::Cost;
use crate::machine::MemoryId;
use crate::pattern::Stamp;

/// What is true of some memory, whichever object shows it.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct MemoryState {
    pub stamp: Stamp,
    /// Whether it may now belong to something else, so that it must not be touched.
    pub forfeit: bool,
    /// Whether other processes use it at the same time, so that it must not be written.
    pub contended: bool,
    /// Whether the block that it was allocated as has been freed, and whether that was a fragment.
    pub is_freed: bool,
    pub freed_fragment: bool,
    /// Whether a descriptor has been made of it, and whether one has been imported as a handle.
    pub exported: bool,
    pub imported: bool,
    /// Whether it has been mapped into a reservation.
    pub was_mapped: bool,
    /// How many blocks and mappings show it.
    pub aliases: u32,
}

/// The memory itself. Knowing of it, as an IPC handle does, does not keep it allocated.
#[derive(Debug)]
pub struct Physical {
    pub memory: MemoryId,
    pub bytes: u64,
    state: Mutex<MemoryState>,
}

impl Physical {
    pub fn new(memory: MemoryId, bytes: u64, state: MemoryState) -> Arc<Self> {
        let state = Mutex::new(state);
        Arc::new(Self {
            memory,
            bytes,
            state,
        })
    }

    pub fn state(&self) -> MutexGuard<'_, MemoryState> {
        crate::lock(&self.state)
    }
}

/// A buffer that keeps memory allocated. Its cost is due back when its last user has gone.
#[derive(Debug)]
pub struct Backing {
    pub physical: Arc<Physical>,
    pub cost: Cost,
    /// For an import: the buffer that was exported.
    pub exporter: Option<Arc<Backing>>,
}

impl Backing {
    pub fn new(physical: Arc<Physical>, cost: Cost) -> Arc<Self> {
        Arc::new(Self {
            physical,
            cost,
            exporter: None,
        })
    }

    /// An import of it, at a cost of its own.
    pub fn import(self: Arc<Self>, cost: Cost) -> Arc<Self> {
        let physical = Arc::clone(&self.physical);
        Arc::new(Self {
            physical,
            cost,
            exporter: Some(self),
        })
    }
}

impl std::ops::Deref for Backing {
    type Target = Physical;

    fn deref(&self) -> &Physical {
        &self.physical
    }
}
