//! Allocation and freeing in order, where a free does not block: hipThreads' `malloc` and `free`.
//!
//! All threads share one queue, made at the first free. It runs on the host and never waits for
//! the GPU, so nothing here can deadlock behind a kernel that does not end.
//!
//! ```no_run
//! use hsa_mem::{Runtime, Signal, ordered};
//!
//! let runtime = Runtime::new()?;
//! let scratch = ordered::allocate(runtime.gpu()?.default_pool()?, 1 << 20)?;
//! let kernel_done = Signal::new(&runtime, 1)?;
//! ordered::free_after(scratch, &kernel_done);
//! kernel_done.store(0)?;
//! ordered::flush(&runtime)?;
//! # Ok::<(), hsa_mem::Error>(())
//! ```

#![allow(unsafe_code, reason = "frees on another thread")]

use std::{
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{
    Allocation, Error, Pool, Result, Runtime, Signal, allocation::Via, lock, raw::Api,
    signal::OwnedSignal,
};

/// Allocates once every earlier free has taken effect, except those whose signal has not come.
/// Host memory is mapped on every GPU, so that it is usable on return.
pub fn allocate(pool: Pool<'_>, size_bytes: usize) -> Result<Allocation<'_>> {
    drain(pool.owner().runtime());
    let mut allocation = pool.allocate(size_bytes)?;
    if pool.owner().is_cpu() {
        allocation.allow_all_gpus()?;
    }
    Ok(allocation)
}

/// Queues a free and returns. `None` does nothing. A failure is kept for [`flush`].
pub fn free<'rt>(allocation: impl Into<Option<Allocation<'rt>>>) {
    if let Some(allocation) = allocation.into() {
        submit(allocation, None);
    }
}

/// Queues a free for when `signal` is 0 or less, which holds up nothing else.
///
/// If that has not happened when the runtime stops, the memory is left allocated, since the GPU
/// may still be using it.
pub fn free_after(allocation: Allocation<'_>, signal: &Signal<'_>) {
    submit(allocation, Some(Arc::clone(&signal.owned)));
}

/// Waits as [`allocate`] does, and returns the oldest failure of a deferred free or a drop. Any
/// others stay for the next call, or for [`Runtime::take_errors`].
pub fn flush(runtime: &Runtime) -> Result<()> {
    drain(runtime);
    runtime.0.oldest_error()
}

fn submit(allocation: Allocation<'_>, signal: Option<Arc<OwnedSignal>>) {
    let runtime = allocation.runtime();
    let (via, address) = allocation.into_parts();
    let mut queue = lock(&runtime.0.queue);
    if queue.is_none() {
        match Queue::start(runtime) {
            Ok(started) => *queue = Some(started),
            Err(error) => runtime.defer(Err(error)),
        }
    }
    if let Some(queue) = &*queue {
        _ = queue.jobs.send(Job::Free(Free {
            via,
            address,
            signal,
        }));
    }
}

fn drain(runtime: &Runtime) {
    let (reached, barrier) = mpsc::channel();
    match &*lock(&runtime.0.queue) {
        Some(queue) => _ = queue.jobs.send(Job::Barrier(reached)),
        None => return,
    }
    _ = barrier.recv();
}

enum Job {
    Free(Free),
    Barrier(Sender<()>),
    Stop,
}

struct Free {
    via: Via,
    address: usize,
    signal: Option<Arc<OwnedSignal>>,
}

impl Free {
    fn is_due(&self) -> bool {
        self.signal
            .as_ref()
            .is_none_or(|signal| signal.load().is_ok_and(|value| value <= 0))
    }
}

/// The queue's thread. Dropping this makes the frees that are due, and waits for it to end.
pub(crate) struct Queue {
    jobs: Sender<Job>,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    fn start(runtime: &Runtime) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let errors = Arc::clone(&runtime.0.errors);
        let worker = Worker {
            api: runtime.static_api(),
            errors,
            waiting: Vec::new(),
        };
        let thread = thread::Builder::new()
            .name("hsa-mem-free".into())
            .spawn(move || worker.run(&inbox));
        Ok(Self {
            jobs,
            thread: Some(thread.map_err(Error::os("pthread_create"))?),
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        _ = self.jobs.send(Job::Stop);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    api: &'static Api,
    errors: Arc<Mutex<Vec<Error>>>,
    /// Frees whose signal has not come, oldest first.
    waiting: Vec<Free>,
}

impl Worker {
    /// Signals are polled, since a handler that is registered with the runtime cannot be removed.
    const POLL: Duration = Duration::from_millis(2);

    fn run(mut self, inbox: &Receiver<Job>) {
        let mut polled = Instant::now();
        loop {
            let timeout = if self.waiting.is_empty() {
                Duration::MAX
            } else {
                Self::POLL
            };
            match inbox.recv_timeout(timeout) {
                Ok(Job::Free(free)) if free.is_due() => self.free(&free),
                Ok(Job::Free(free)) => self.waiting.push(free),
                Ok(Job::Barrier(reached)) => {
                    self.free_due();
                    _ = reached.send(());
                }
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return self.free_due(),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if polled.elapsed() >= Self::POLL {
                self.free_due();
                polled = Instant::now();
            }
        }
    }

    fn free_due(&mut self) {
        let due: Vec<_> = self.waiting.extract_if(.., |free| free.is_due()).collect();
        due.iter().for_each(|free| self.free(free));
    }

    fn free(&self, free: &Free) {
        // SAFETY: the queue took the allocation over, and the runtime stops only after this thread.
        if let Err(error) = unsafe { free.via.free(self.api, free.address) } {
            lock(&self.errors).push(error);
        }
    }
}
