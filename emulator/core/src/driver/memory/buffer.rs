//! Buffers: memory that lives, and stays charged, until its last reference goes.
//!
//! This module also lays out storage. Fixed pages come first. After them each buffer has offsets
//! that are never used again, so a new buffer reads as zeros and a stale offset names nothing.

use std::collections::BTreeMap;
use std::ops::Index;

use super::budget::Charge;
use super::tables::Contiguity;
use crate::Errno;
use crate::driver::drm::{ClientId, Metadata};
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::{Location, PAGE, Result};

pub(in crate::driver) const EVENT_PAGE_OFFSET: u64 = 0;
pub(in crate::driver) const EVENT_PAGE_BYTES: u64 = 8 * PAGE;
pub(super) const DOORBELL_BYTES: u64 = 2 * PAGE;
const FIRST_BUFFER_OFFSET: u64 = 1 << 32;

pub(in crate::driver) fn doorbell_offset(gpu: GpuIndex) -> u64 {
    (1 + gpu.0 as u64) << 16
}

/// The page of remapped registers. Writing to it flushes a cache that we do not have.
pub(super) fn mmio_offset(gpu: GpuIndex) -> u64 {
    doorbell_offset(gpu) + 2 * DOORBELL_BYTES
}

/// A buffer, by the offset at which a render node maps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::driver) struct BufferId(u64);

impl BufferId {
    pub fn offset(self) -> u64 {
        self.0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Vram,
    Gtt,
    UserPages { address: u64 },
    Doorbells,
    Mmio,
}

pub(in crate::driver) struct Buffer {
    pub bytes: u64,
    pub location: Location,
    pub contiguity: Contiguity,
    pub(super) kind: Kind,
    pub gpu: GpuIndex,
    /// The flags with which KFD allocated it.
    pub flags: u32,
    pub metadata: Metadata,
    /// One for each handle and descriptor, and one for each byte that the CPU has mapped, so that
    /// a mapping can be cut into pieces without any recounting.
    references: u64,
    /// The clients that may map it, once for each handle that says so.
    granted: Vec<ClientId>,
}

impl Buffer {
    fn charge(&self) -> Charge {
        match self.kind {
            Kind::Vram => Charge::Vram(self.gpu, self.bytes),
            Kind::Gtt => Charge::Gtt(self.gpu, self.bytes),
            Kind::UserPages { .. } => Charge::UserPages(self.bytes),
            Kind::Doorbells | Kind::Mmio => Charge::UserPages(0),
        }
    }

    pub(super) fn is_granted(&self, client: ClientId) -> bool {
        self.granted.contains(&client)
    }
}

#[derive(Default)]
pub(in crate::driver) struct Buffers {
    live: BTreeMap<BufferId, Buffer>,
    offsets_used: u64,
}

impl Index<BufferId> for Buffers {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.live[&id]
    }
}

impl Buffers {
    pub(super) fn at_offset(&self, offset: u64) -> Option<BufferId> {
        self.live
            .contains_key(&BufferId(offset))
            .then_some(BufferId(offset))
    }

    pub fn get_mut(&mut self, id: BufferId) -> &mut Buffer {
        self.live
            .get_mut(&id)
            .expect("a buffer outlives what refers to it")
    }

    pub fn retain(&mut self, id: BufferId, references: u64) {
        self.get_mut(id).references += references;
    }

    /// Takes the reference of a handle that belongs to `client`.
    pub fn grant(&mut self, id: BufferId, client: ClientId) {
        let buffer = self.get_mut(id);
        buffer.references += 1;
        buffer.granted.push(client);
    }
}

impl Kernel {
    /// Makes a buffer that nothing refers to yet.
    pub(super) fn new_buffer(
        &mut self,
        gpu: GpuIndex,
        kind: Kind,
        bytes: u64,
        flags: u32,
    ) -> Result<BufferId> {
        let offset = FIRST_BUFFER_OFFSET + self.buffers.offsets_used;
        if bytes >= Location::STORAGE_BYTES - offset {
            return Err(Errno::ENOMEM);
        }
        let location = match kind {
            Kind::Vram | Kind::Gtt => Location::Storage(offset),
            Kind::UserPages { address } => Location::Process(address),
            Kind::Doorbells => Location::Storage(doorbell_offset(gpu)),
            Kind::Mmio => Location::Storage(mmio_offset(gpu)),
        };
        let contiguity = match kind {
            Kind::Vram if !self.profile.vram_in_host_ram => Contiguity::Whole,
            Kind::Vram | Kind::Gtt => Contiguity::HugePage,
            Kind::UserPages { .. } | Kind::Doorbells | Kind::Mmio => Contiguity::Page,
        };
        let buffer = Buffer {
            bytes,
            location,
            contiguity,
            kind,
            gpu,
            flags,
            metadata: Metadata::default(),
            references: 0,
            granted: Vec::new(),
        };
        self.reserve(buffer.charge())?;
        // The gap stops Linux from merging the CPU mappings of two buffers, as it never does.
        self.buffers.offsets_used += bytes + PAGE;
        self.buffers.live.insert(BufferId(offset), buffer);
        Ok(BufferId(offset))
    }

    /// Whether a buffer lies in a GPU's own memory. An APU may serve VRAM from GTT instead.
    pub fn is_in_vram(&self, buffer: &Buffer) -> bool {
        buffer.kind == Kind::Vram && !self.profile.vram_in_host_ram
    }

    /// How much of a buffer counts as VRAM, and as GTT. On an APU it may be both.
    pub fn counted_bytes(&self, buffer: &Buffer) -> [u64; 2] {
        let is_vram = buffer.kind == Kind::Vram;
        let is_gtt = buffer.kind == Kind::Gtt || (is_vram && !self.is_in_vram(buffer));
        [is_vram, is_gtt].map(|counts| buffer.bytes * u64::from(counts))
    }

    pub fn reserve(&mut self, charge: Charge) -> Result {
        let now = self.host.now();
        self.budgets.reserve(charge, now).or_else(|_| {
            self.drop_vanished_svm();
            self.budgets.reserve(charge, now)
        })
    }

    /// Drops the reference that [`Buffers::grant`] took.
    pub fn revoke_buffer(&mut self, id: BufferId, client: ClientId) {
        let granted = &mut self.buffers.get_mut(id).granted;
        if let Some(index) = granted.iter().position(|&other| other == client) {
            granted.swap_remove(index);
        }
        self.release_buffer(id, 1);
    }

    pub fn release_buffer(&mut self, id: BufferId, references: u64) {
        let buffer = self.buffers.get_mut(id);
        buffer.references -= references;
        if buffer.references == 0 {
            if matches!(buffer.kind, Kind::Vram | Kind::Gtt) {
                self.host.discard(id.0..id.0 + buffer.bytes);
            }
            self.budgets.release(buffer.charge(), self.host.now());
            self.buffers.live.remove(&id);
        }
    }
}
