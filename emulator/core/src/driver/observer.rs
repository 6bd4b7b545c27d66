//! Tells an observer of each driver call, and of each reference to a buffer as it comes and goes.
//!
//! A real driver knows all this too, and shows little of it. [`crate::OBSERVE_SYMBOL`] gives the
//! form of the lines.

use std::fmt::Display;

use super::kernel::Kernel;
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
    pub(super) fn observe_call(&self, call: &str, details: &dyn Display, result: Result) {
        if let Some(observer) = &self.observer {
            let error = result.err().map(|errno| errno.to_string());
            let error = error.unwrap_or_default();
            observer(&format!("call\t{call}\t{details}\t{error}"));
        }
    }

    /// `change` counts bytes for a mapping, and is otherwise 1 or -1. The buffer must be live.
    pub(super) fn observe_reference(&self, reference: Reference, id: BufferId, change: i64) {
        let Some(observer) = &self.observer else {
            return;
        };
        let (kind, key) = match reference {
            Reference::KfdHandle(handle) => ("kfd-handle", handle),
            Reference::GemHandle(handle) => ("gem-handle", handle.into()),
            Reference::Dmabuf(fd) => ("dmabuf", fd as u64),
            Reference::CpuMapping(shift) => ("cpu-mapping", shift),
        };
        let (buffer, number) = (&self.buffers[id], id.offset());
        let [vram, gtt] = self.counted_bytes(buffer);
        observer(&format!(
            "reference\t{kind}\t{key}\t{change}\t{number}\t{vram}\t{gtt}"
        ));
    }
}
