//! One transfer by a GPU's copy engine, and the signals and buffers kept between transfers.

use std::{cell::Cell, mem, sync::Mutex, time::Duration};

use super::{Home, Span};
use crate::{
    Agent, Condition, Error, Result, Runtime,
    agent::GpuSet,
    event, lock,
    raw::{self, Api},
    signal::ticks,
};

/// Signals and staging buffers that are not in use. Each takes system calls to make.
#[derive(Default)]
pub(crate) struct Spares {
    signals: Mutex<Vec<raw::Signal>>,
    buffers: Mutex<Vec<(usize, GpuSet)>>,
}

impl Spares {
    /// # Safety
    /// The runtime that they came from must still be running.
    pub(crate) unsafe fn release(&mut self, api: &Api) -> Result<()> {
        let Self { signals, buffers } = mem::take(self);
        // SAFETY: a spare is live, and in no transfer.
        unsafe {
            lock(&signals)
                .iter()
                .try_for_each(|&signal| api.signal_destroy(signal))?;
            lock(&buffers)
                .iter()
                .try_for_each(|&(address, _)| api.pool_free(address))
        }
    }
}

/// A host buffer that the GPUs have mapped, for bytes that cannot go straight to where they should.
pub(super) struct Staging<'rt> {
    runtime: &'rt Runtime,
    pub(super) span: Span<'rt>,
}

impl<'rt> Staging<'rt> {
    pub(super) const SIZE_BYTES: usize = 4 << 20;

    pub(super) fn take(runtime: &'rt Runtime) -> Result<Self> {
        let spare = lock(&runtime.0.spares.buffers).pop();
        let (address, gpus) = match spare {
            Some(spare) => spare,
            None => {
                let mut buffer = runtime.cpu()?.default_pool()?.allocate(Self::SIZE_BYTES)?;
                buffer.allow_all_gpus()?;
                let gpus = buffer.span().gpus;
                (buffer.into_raw(), gpus)
            }
        };
        let span = Span {
            gpus,
            ..Span::plain(address, Self::SIZE_BYTES)
        };
        Ok(Self { runtime, span })
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        lock(&self.runtime.0.spares.buffers).push((self.span.address, self.span.gpus));
    }
}

/// Work that an agent has been given, and the signal that it lowers at the end.
#[derive(Debug)]
pub(crate) struct Completion<'rt> {
    pub(super) agent: Agent<'rt>,
    pub(super) signal: raw::Signal,
    /// Whether the work is known to have ended, so that the signal can be used again.
    idle: Cell<bool>,
}

impl<'rt> Completion<'rt> {
    /// Starts work with a signal whose value is 1.
    pub(crate) fn start(
        agent: Agent<'rt>,
        work: impl FnOnce(raw::Signal) -> Result<()>,
    ) -> Result<Self> {
        let runtime = agent.runtime();
        let spare = lock(&runtime.0.spares.signals).pop();
        // SAFETY: the runtime is running, and a spare signal is live and unused.
        let signal = unsafe {
            match spare {
                Some(signal) => runtime.api().signal_store(signal, 1).map(|()| signal),
                None => runtime.api().signal_create(1),
            }
        }?;
        let completion = Self {
            agent,
            signal,
            idle: Cell::new(true),
        };
        work(signal)?;
        completion.idle.set(false);
        Ok(completion)
    }

    /// Whether the work ends within `timeout`.
    pub(super) fn poll(&self, timeout: Duration) -> Result<bool> {
        let runtime = self.agent.runtime();
        let timeout = ticks(runtime, timeout)?;
        // SAFETY: the signal is destroyed only when the runtime stops.
        match unsafe {
            runtime
                .api()
                .signal_wait(self.signal, Condition::LESS, 1, timeout)
        }? {
            0 => self.idle.set(true),
            // The driver stops a GPU's queues at a fault, so the memory is no longer in use.
            value if value < 0 || event::has_faulted(self.agent) => {
                return Err(Error::TransferFailed);
            }
            _ => {}
        }
        Ok(self.idle.get())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        while !self.poll(Duration::from_millis(100))? {}
        Ok(())
    }
}

impl Drop for Completion<'_> {
    fn drop(&mut self) {
        if self.idle.get() {
            lock(&self.agent.runtime().0.spares.signals).push(self.signal);
        }
    }
}

/// The GPU that can copy straight between two spans, if there is one.
pub(super) fn engine<'a>(to: Span<'a>, from: Span<'a>) -> Option<Agent<'a>> {
    let ((Home::Device(gpu), _) | (_, Home::Device(gpu))) = (from.home, to.home) else {
        return None;
    };
    (to.gpus.contains(gpu) && from.gpus.contains(gpu)).then_some(gpu)
}

/// Has a GPU copy between two spans of one size, which is not 0.
///
/// # Safety
/// Until the completion has been waited for, both spans must stay true, `to` must be the caller's
/// to write and `from` to read, and the signals in `after` must stay live.
pub(super) unsafe fn start<'a>(
    to: Span<'a>,
    from: Span<'a>,
    after: &[raw::Signal],
) -> Result<Completion<'a>> {
    let gpu = engine(to, from).ok_or(Error::NoAccess)?;
    let cpu = gpu.runtime().cpu()?;
    // The agents only choose the engine. Naming one GPU twice would choose a kernel from 1 MiB
    // up, which has to wait for room among the program's own.
    let (to_agent, from_agent) = match (to.home, from.home) {
        (_, Home::Host(_)) => (gpu, cpu),
        (Home::Device(peer), _) if peer != gpu => (peer, gpu),
        _ => (cpu, gpu),
    };
    let (to_agent, from_agent, api) = (to_agent.raw(), from_agent.raw(), gpu.runtime().api());
    // SAFETY: `gpu` has both spans mapped, and the caller keeps them so until the copy ends.
    Completion::start(gpu, |done| unsafe {
        api.async_copy(
            to.address,
            to_agent,
            from.address,
            from_agent,
            to.size_bytes,
            after,
            done,
        )
    })
}
