//! A process's references to buffers. It holds a buffer on the device for as long as it has any.

use std::collections::BTreeMap;
use std::ops::{Deref, Index};

use super::tables::Contiguity;
use crate::driver::device::{BufferInfo, Kind};
use crate::driver::drm::ClientId;
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::{Location, Result, Token};

/// A buffer, by the offset at which a render node maps it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::driver) struct BufferId(u64);

impl BufferId {
    pub fn offset(self) -> u64 {
        self.0
    }
}

pub(in crate::driver) struct Buffer {
    pub info: BufferInfo,
    pub location: Location,
    pub contiguity: Contiguity,
    /// One for each handle and descriptor, and one for each byte that the CPU has mapped, so that
    /// a mapping can be cut into pieces without any recounting.
    references: u64,
    /// The clients that may map it, once for each handle that says so.
    granted: Vec<ClientId>,
}

impl Deref for Buffer {
    type Target = BufferInfo;

    fn deref(&self) -> &BufferInfo {
        &self.info
    }
}

impl Buffer {
    pub(super) fn is_granted(&self, client: ClientId) -> bool {
        self.granted.contains(&client)
    }
}

#[derive(Default)]
pub(in crate::driver) struct Buffers {
    live: BTreeMap<BufferId, Buffer>,
    /// The last that the process let go of while a dmabuf of it was open.
    orphan: Option<Token>,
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

    /// The buffers that `client` may map.
    pub fn granted_to(&self, client: ClientId) -> impl Iterator<Item = &Buffer> {
        self.live.values().filter(move |it| it.is_granted(client))
    }

    fn get_mut(&mut self, id: BufferId) -> &mut Buffer {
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
        let create = |kernel: &mut Self| {
            (kernel.device).transaction(|shared| shared.new_buffer(gpu, kind, bytes, flags))
        };
        let info = self.retrying_without_vanished_svm(create)?;
        Ok(self.add_buffer(info))
    }

    /// Finds a buffer that may be another process's. Nothing here need refer to it yet.
    pub fn hold_buffer(&mut self, token: Token) -> Option<BufferId> {
        let info = (self.device).transaction(|shared| shared.hold_buffer(token))?;
        Some(self.add_buffer(info))
    }

    /// Starts counting references to a buffer that the process holds, unless it does already.
    pub fn add_buffer(&mut self, info: BufferInfo) -> BufferId {
        let location = match info.kind {
            Kind::Vram | Kind::Gtt => Location::Storage(info.offset),
            Kind::UserPages { address } => Location::Process(address),
            Kind::Registers { offset } => Location::Storage(offset),
        };
        let contiguity = match info.kind {
            Kind::Vram if !self.profile.vram_in_host_ram => Contiguity::Whole,
            Kind::Vram | Kind::Gtt => Contiguity::HugePage,
            Kind::UserPages { .. } | Kind::Registers { .. } => Contiguity::Page,
        };
        let id = BufferId(info.offset);
        self.buffers.live.entry(id).or_insert(Buffer {
            info,
            location,
            contiguity,
            references: 0,
            granted: Vec::new(),
        });
        id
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
            let token = buffer.token;
            self.buffers.live.remove(&id);
            if self.device.transaction(|shared| shared.release(token)) {
                self.buffers.orphan = Some(token);
            }
        }
    }

    /// We hear of a `close` beforehand, when the dmabuf is still open. This looks again afterwards.
    pub fn reap_orphan(&mut self) {
        if let Some(token) = self.buffers.orphan.take() {
            self.device.transaction(|shared| shared.reap_buffer(token));
        }
    }
}
