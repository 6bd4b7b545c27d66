//! The objects that processes hold: buffers, and the IPC objects of AMD's own driver.
//!
//! A process counts its own references to an object, and is a holder while it has any. An object
//! goes with its last holder, unless it is a buffer of which a dmabuf is still open somewhere.

use std::time::Duration;

use super::layout::device::{BOOT_NANOS, FIRST_PID, OFFSETS_USED, ORPHANS, RECORDS_USED};
use super::layout::record::{
    BYTES, END, FLAGS, GPU, HAS_HAD_DMABUF, HOLDERS, KIND, OFFSET, TARGET, TOKEN,
};
use super::record::Record;
use super::{Charge, ProcessId, Transaction};
use crate::Errno;
use crate::driver::kernel::GpuIndex;
use crate::driver::{Location, PAGE, Result, Token};

/// Each buffer has offsets of storage that are never used again, so a new buffer reads as zeros
/// and a stale offset names nothing.
const FIRST_BUFFER_OFFSET: u64 = 1 << 32;
/// A process that only allocates reaps this often, so that dead processes' bytes take no RAM.
const REAPING_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::driver) enum Kind {
    Vram,
    Gtt,
    UserPages {
        address: u64,
    },
    /// Doorbells or registers, at this offset of storage.
    Registers {
        offset: u64,
    },
}

/// What never changes about a buffer.
#[derive(Debug, Clone, Copy)]
pub(in crate::driver) struct BufferInfo {
    pub token: Token,
    /// Where a render node maps it. A page for its metadata follows its bytes.
    pub offset: u64,
    pub bytes: u64,
    pub kind: Kind,
    pub gpu: GpuIndex,
    /// The flags with which KFD allocated it.
    pub flags: u32,
}

/// A buffer as the legacy IPC calls publish it. Whoever holds this holds the buffer too.
#[derive(Debug, Clone, Copy)]
pub(in crate::driver) struct IpcObject {
    pub token: Token,
    pub buffer: Token,
    /// What the exporter wants importers to know.
    pub flags: u32,
}

/// The values of a record's `KIND`.
mod tag {
    pub const VRAM: u64 = 0;
    pub const GTT: u64 = 1;
    pub const USER_PAGES: u64 = 2;
    pub const REGISTERS: u64 = 3;
    pub const IPC_OBJECT: u64 = 4;
}

impl Kind {
    pub(super) fn charge(self, gpu: GpuIndex, bytes: u64) -> Charge {
        match self {
            Self::Vram => Charge::Vram(gpu, bytes),
            Self::Gtt => Charge::Gtt(gpu, bytes),
            Self::UserPages { .. } => Charge::UserPages(bytes),
            Self::Registers { .. } => Charge::UserPages(0),
        }
    }
}

impl Transaction<'_> {
    /// Charges for a new buffer, which the process then holds.
    pub fn new_buffer(
        &mut self,
        gpu: GpuIndex,
        kind: Kind,
        bytes: u64,
        flags: u32,
    ) -> Result<BufferInfo> {
        if self.now >= *self.reaped_at + REAPING_PERIOD {
            self.reap();
        }
        let offset = FIRST_BUFFER_OFFSET + self.get(OFFSETS_USED);
        if bytes.saturating_add(PAGE) >= Location::STORAGE_BYTES - offset {
            return Err(Errno::ENOMEM);
        }
        self.make_room(kind.charge(gpu, bytes))?;
        let (record, _) = self.new_record()?;
        self.charge(kind.charge(gpu, bytes));
        // The extra page also stops Linux from merging the CPU mappings of two buffers.
        self.add(OFFSETS_USED, bytes + PAGE);
        let (tag, target) = match kind {
            Kind::Vram => (tag::VRAM, 0),
            Kind::Gtt => (tag::GTT, 0),
            Kind::UserPages { address } => (tag::USER_PAGES, address),
            Kind::Registers { offset } => (tag::REGISTERS, offset),
        };
        self.set(record.field(GPU), gpu.0 as u64);
        self.set(record.field(OFFSET), offset);
        self.set(record.field(BYTES), bytes);
        self.describe(record, tag, target, flags);
        Ok(self.buffer_info(record))
    }

    fn describe(&mut self, record: Record, tag: u64, target: u64, flags: u32) {
        self.set(record.field(KIND), tag);
        self.set(record.field(TARGET), target);
        self.set(record.field(FLAGS), flags.into());
        self.set(record.field(HAS_HAD_DMABUF), 0);
        self.set_holder(record, self.process, true);
    }

    pub(super) fn buffer_info(&self, record: Record) -> BufferInfo {
        let field = |field| self.get(record.field(field));
        let target = field(TARGET);
        BufferInfo {
            token: Token(field(TOKEN)),
            offset: field(OFFSET),
            bytes: field(BYTES),
            kind: match field(KIND) {
                tag::VRAM => Kind::Vram,
                tag::GTT => Kind::Gtt,
                tag::USER_PAGES => Kind::UserPages { address: target },
                _ => Kind::Registers { offset: target },
            },
            gpu: GpuIndex(field(GPU) as usize),
            flags: field(FLAGS) as u32,
        }
    }

    fn is_buffer(&self, record: Record) -> bool {
        self.get(record.field(KIND)) != tag::IPC_OBJECT
    }

    pub fn find_buffer(&self, token: Token) -> Option<BufferInfo> {
        let record = self.find(token).filter(|&record| self.is_buffer(record))?;
        Some(self.buffer_info(record))
    }

    /// Makes the process a holder of a buffer, if that still exists.
    pub fn hold_buffer(&mut self, token: Token) -> Option<BufferInfo> {
        (self.find_buffer(token)).inspect(|_| self.hold(token, self.process))
    }

    /// From now on the buffer's token may be open.
    pub fn note_dmabuf(&mut self, buffer: Token) {
        if let Some(record) = self.find(buffer) {
            self.set(record.field(HAS_HAD_DMABUF), 1);
        }
    }

    /// Makes an IPC object, which the process then holds.
    pub fn new_ipc_object(&mut self, buffer: Token, flags: u32) -> Result<IpcObject> {
        let (record, token) = self.new_record()?;
        self.describe(record, tag::IPC_OBJECT, buffer.0, flags);
        Ok(IpcObject {
            token,
            buffer,
            flags,
        })
    }

    /// Makes the process a holder of an IPC object and of its buffer, if the object still exists.
    pub fn hold_ipc_object(&mut self, token: Token) -> Option<(IpcObject, BufferInfo)> {
        let record = self.find(token).filter(|&record| !self.is_buffer(record))?;
        let object = IpcObject {
            token,
            buffer: Token(self.get(record.field(TARGET))),
            flags: self.get(record.field(FLAGS)) as u32,
        };
        let buffer = self.hold_buffer(object.buffer)?;
        self.hold(token, self.process);
        Some((object, buffer))
    }

    /// A number that tells this device from any other.
    pub fn boot_id(&self) -> u64 {
        self.get(BOOT_NANOS) ^ self.get(FIRST_PID) << 40
    }

    pub(super) fn hold(&mut self, token: Token, process: ProcessId) {
        let Some(record) = self.find(token) else {
            return;
        };
        if !self.is_held(record) {
            self.unlink(ORPHANS, record);
        }
        self.set_holder(record, process, true);
    }

    /// Ends the process's hold on an object, and says whether only a dmabuf now keeps it alive.
    pub fn release(&mut self, token: Token) -> bool {
        (self.find(token)).is_some_and(|record| self.release_for(record, self.process))
    }

    fn release_for(&mut self, record: Record, process: ProcessId) -> bool {
        self.set_holder(record, process, false);
        if self.is_held(record) {
            return false;
        }
        let is_orphan = self.has_dmabuf(record);
        if is_orphan {
            self.append(ORPHANS, record);
        } else if self.is_buffer(record) {
            self.free_buffer(record);
        } else {
            self.free_record(record);
        }
        is_orphan
    }

    pub(super) fn release_all(&mut self, process: ProcessId) {
        for record in (0..self.get(RECORDS_USED) as usize).map(Record) {
            let (word, bit) = process.holder_bit();
            if self.get(record.field(word)) & bit != 0 {
                self.release_for(record, process);
                self.commit();
            }
        }
    }

    fn set_holder(&mut self, record: Record, process: ProcessId, holds: bool) {
        let (word, bit) = process.holder_bit();
        let others = self.get(record.field(word)) & !bit;
        self.set(
            record.field(word),
            if holds { others | bit } else { others },
        );
    }

    fn is_held(&self, record: Record) -> bool {
        (0..END.0 - HOLDERS.0).any(|word| self.get(record.field(HOLDERS.plus(word))) != 0)
    }

    fn has_dmabuf(&self, record: Record) -> bool {
        self.get(record.field(HAS_HAD_DMABUF)) != 0
            && (self.host).is_token_open(Token(self.get(record.field(TOKEN))))
    }

    /// Discarding cannot be undone. It need not be: after an undo the buffer has no live holder.
    fn free_buffer(&mut self, record: Record) {
        let buffer = self.buffer_info(record);
        if !matches!(buffer.kind, Kind::UserPages { .. }) {
            (self.host).discard(buffer.offset..buffer.offset + buffer.bytes + PAGE);
        }
        self.set(record.field(TOKEN), 0);
        self.give_back(record);
    }

    pub(super) fn reap_dmabufs(&mut self) {
        let mut next = self.first(ORPHANS);
        while let Some(record) = next {
            next = self.next(ORPHANS, record);
            self.reap_orphan(record);
        }
    }

    /// Frees a buffer if it has neither a holder nor a dmabuf.
    pub fn reap_buffer(&mut self, token: Token) {
        if let Some(record) = self.find(token).filter(|&record| !self.is_held(record)) {
            self.reap_orphan(record);
        }
    }

    fn reap_orphan(&mut self, record: Record) {
        if !self.has_dmabuf(record) {
            self.unlink(ORPHANS, record);
            self.free_buffer(record);
            self.commit();
        }
    }
}
