//! Signals: 64-bit values that the CPU and GPUs can change and wait on.

#![allow(unsafe_code, reason = "owns a handle of ROCr's")]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Condition, Result, Runtime,
    raw::{self, Api, attr},
};

/// A signal. By convention, work subtracts 1 when it ends. Clones are the same signal.
#[derive(Clone, Debug)]
pub struct Signal<'rt> {
    runtime: &'rt Runtime,
    pub(crate) owned: Arc<OwnedSignal>,
}

/// Destroys a signal on drop. Whoever holds one must drop it before the runtime stops.
#[derive(Debug)]
pub(crate) struct OwnedSignal {
    api: &'static Api,
    handle: raw::Signal,
}

impl OwnedSignal {
    pub(crate) fn load(&self) -> Result<i64> {
        // SAFETY: `self` keeps the signal live.
        unsafe { self.api.signal_load(self.handle) }
    }
}

impl Drop for OwnedSignal {
    fn drop(&mut self) {
        // SAFETY: this is the last owner. Only an invalid handle could make the call fail.
        _ = unsafe { self.api.signal_destroy(self.handle) };
    }
}

impl<'rt> Signal<'rt> {
    /// `hsa_signal_create`
    pub fn new(runtime: &'rt Runtime, value: i64) -> Result<Self> {
        let api = runtime.static_api();
        // SAFETY: the borrow keeps the runtime running.
        let handle = unsafe { api.signal_create(value) }?;
        Ok(Self {
            runtime,
            owned: Arc::new(OwnedSignal { api, handle }),
        })
    }

    /// Its handle, to give to a kernel or to the [`raw`] layer.
    pub fn raw(&self) -> raw::Signal {
        self.owned.handle
    }

    /// Its value.
    pub fn load(&self) -> Result<i64> {
        self.owned.load()
    }

    /// Sets its value, and wakes whatever waits for that.
    pub fn store(&self, value: i64) -> Result<()> {
        // SAFETY: `self` keeps the signal live.
        unsafe { self.runtime.api().signal_store(self.raw(), value) }
    }

    /// Waits until its value is 0 or less, and returns that; or `None` after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<i64>> {
        let started = Instant::now();
        loop {
            // The runtime may return early, and overflows on a very long time-out.
            let left = timeout.saturating_sub(started.elapsed());
            let ticks = ticks(self.runtime, left.min(Duration::from_secs(1)))?;
            // SAFETY: `self` keeps the signal live.
            let value = unsafe {
                self.runtime
                    .api()
                    .signal_wait(self.raw(), Condition::LESS, 1, ticks)
            }?;
            if value <= 0 || left.is_zero() {
                return Ok((value <= 0).then_some(value));
            }
        }
    }
}

/// Does nothing, but makes the compiler keep the runtime borrowed until the drop, which may
/// destroy the signal. Without it, the borrow would end at the signal's last use.
impl Drop for Signal<'_> {
    fn drop(&mut self) {}
}

/// A duration in ticks of the runtime's clock.
pub(crate) fn ticks(runtime: &Runtime, duration: Duration) -> Result<u64> {
    let hertz = runtime.get(attr::system::TIMESTAMP_FREQUENCY)?;
    Ok((duration.as_secs_f64() * hertz as f64) as u64)
}
