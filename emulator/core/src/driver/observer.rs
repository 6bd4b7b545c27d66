//! Tells an observer of each driver call, of each reference to a buffer as it comes and goes, and of
//! what the GPU could not do.
//!
//! A real driver knows all this too, and shows little of it. [`crate::OBSERVE_SYMBOL`] gives the
//! form of the lines.

use std::fmt::Display;

use super::device::{Kind, Transaction};
use super::kernel::{GpuIndex, Kernel};
use super::memory::BufferId;
use super::{Driver, Fd, Result};

/// Is given a line for each event, on the thread that caused it and with the driver locked.
pub type Observer = Box<dyn Fn(&str) + Send>;

/// What keeps a buffer alive, with what tells it from others of its kind.
#[derive(Clone, Copy)]
pub(super) enum Reference {
    KfdHandle(u64),
    GemHandle(u32),
    Dmabuf(Fd),
    /// The difference between its offsets and its addresses, which all pieces of a mapping share.
    CpuMapping(u64),
}

impl Driver {
    /// Has `observer` told of all that happens from now on.
    pub fn observe(&self, observer: Observer) {
        self.lock().observer = Some(observer);
    }
}

impl Kernel {
    fn tell(&self, line: std::fmt::Arguments<'_>) {
        if let Some(observer) = &self.observer {
            observer(&line.to_string());
        }
    }

    pub(super) fn observe_call(&self, call: &str, details: &dyn Display, result: Result) {
        match result {
            Ok(()) => self.tell(format_args!("call\t{call}\t{details}\t")),
            Err(errno) => self.tell(format_args!("call\t{call}\t{details}\t{errno}")),
        }
    }

    /// A KFD handle has been made for a buffer, which GPUs will map at `va`.
    pub(super) fn observe_allocation(&mut self, id: BufferId, va: u64) {
        let (buffer, number) = (&self.buffers[id], id.offset());
        let (bytes, gpu) = (buffer.bytes, buffer.gpu.0);
        match buffer.kind {
            Kind::Vram => self.tell(format_args!("buffer\t{number}\t{bytes}\t{va}\t{gpu}")),
            Kind::Registers { .. } => return,
            _ => self.tell(format_args!("buffer\t{number}\t{bytes}\t{va}\t")),
        }
        self.observe_usage(GpuIndex(gpu));
    }

    /// More has been taken from the budget of the host, or of `gpu`.
    pub(super) fn observe_usage(&mut self, gpu: GpuIndex) {
        if self.observer.is_some() {
            let usage =
                |shared: &mut Transaction<'_>| (shared.host_used().0, shared.vram_used(gpu));
            let (host, vram) = self.device.transaction(usage);
            let (gpu, limit) = (gpu.0, self.device.budgets.vram_limit);
            self.tell(format_args!("usage\t{host}\t{gpu}\t{vram}\t{limit}"));
        }
    }

    pub(super) fn observe_skipped_kernel(&self) {
        self.tell(format_args!("skipped-kernel"));
    }

    pub(super) fn observe_fault(&self, gpu: GpuIndex, va: u64) {
        self.tell(format_args!("fault\t{}\t{va}", gpu.0));
    }

    /// `change` counts bytes for a mapping, and is otherwise 1 or -1. The buffer must be live.
    pub(super) fn observe_reference(&self, reference: Reference, id: BufferId, change: i64) {
        if self.observer.is_none() {
            return;
        }
        let (kind, key) = match reference {
            Reference::KfdHandle(handle) => ("kfd-handle", handle),
            Reference::GemHandle(handle) => ("gem-handle", handle.into()),
            Reference::Dmabuf(fd) => ("dmabuf", fd as u64),
            Reference::CpuMapping(shift) => ("cpu-mapping", shift),
        };
        let (buffer, number) = (&self.buffers[id], id.offset());
        let [vram, gtt] = self.counted_bytes(buffer);
        self.tell(format_args!(
            "reference\t{kind}\t{key}\t{change}\t{number}\t{vram}\t{gtt}"
        ));
    }
}
