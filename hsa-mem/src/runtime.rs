//! Finding, starting and stopping the runtime.

#![allow(unsafe_code, reason = "loads, starts and stops ROCr")]

use std::{
    env, fmt,
    io::{self, Write},
    mem,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, Weak, atomic::AtomicUsize, mpsc::Receiver},
};

use crate::{
    Agent, DeviceType, Error, PointerType, Result, Version,
    agent::Description,
    event::{self, Event},
    lock,
    memory::Spares,
    ordered,
    raw::{Api, PointerInfo, attr},
};

/// The one library of this process, so that a handle can never reach another copy of ROCr.
static API: OnceLock<Api> = OnceLock::new();
static RUNNING: Mutex<Weak<Shared>> = Mutex::new(Weak::new());

/// A counted reference to the running runtime, which stops when the last is dropped.
///
/// All `Runtime`s of a process are the same one, so what came from one works with any other.
/// None survives a `fork`.
#[derive(Clone)]
pub struct Runtime(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    api: &'static Api,
    /// `None` once the runtime has been stopped.
    events: Option<event::Registration>,
    agents: Vec<Description>,
    pub(crate) errors: Arc<Mutex<Vec<Error>>>,
    pub(crate) spares: Spares,
    pub(crate) queue: Mutex<Option<ordered::Queue>>,
    /// The vmem mappings that have been made and not unmapped, and the IPC handles that were made.
    pub(crate) hazards_to_stopping: AtomicUsize,
}

impl Runtime {
    /// Starts the runtime, or joins the running one.
    ///
    /// The library is the file named by `HSA_RUNTIME_LIBRARY`; or else `libhsa-runtime64.so.1`
    /// under `$ROCM_PATH/lib` or `/opt/rocm/lib`, or on the loader's path.
    pub fn new() -> Result<Self> {
        if let Some(api) = API.get() {
            return Self::join(api);
        }
        let chosen = env::var_os("HSA_RUNTIME_LIBRARY").filter(|path| !path.is_empty());
        let path = chosen.map_or_else(|| installed("libhsa-runtime64.so.1"), PathBuf::from);
        // SAFETY: the environment is trusted to name ROCr, as the dynamic loader trusts it.
        unsafe { Self::from_path(&path) }
    }

    /// Like [`Runtime::new`], with a chosen library. A process can only ever use one.
    ///
    /// # Safety
    /// Opening a library runs its code, and any `hsa_*` symbol in it must be ROCr's.
    pub unsafe fn from_path(path: &Path) -> Result<Self> {
        let identity = |api: &Api| {
            api.table()
                .hsa_init
                .as_ref()
                .ok()
                .map(|&init| init as usize)
        };
        // SAFETY: the caller vouches for the library.
        let loaded = unsafe { Api::load(path) }?;
        let wanted = identity(&loaded).ok_or(Error::Unsupported { call: "hsa_init" })?;
        let api = API.get_or_init(|| loaded);
        if identity(api) != Some(wanted) {
            return Err(Error::AlreadyLoaded {
                path: api.path().to_owned(),
            });
        }
        Self::join(api)
    }

    fn join(api: &'static Api) -> Result<Self> {
        let mut running = lock(&RUNNING);
        if let Some(shared) = running.upgrade() {
            return Ok(Self(shared));
        }
        let shared = Arc::new(Shared::start(api)?);
        *running = Arc::downgrade(&shared);
        Ok(Self(shared))
    }

    /// Drops this reference. If it is the last, stops the runtime and returns the first failure
    /// that [`Runtime::take_errors`] has not. A plain drop prints those to standard error.
    ///
    /// A [`Mapping`](crate::vmem::Mapping) that was forgotten, or that failed to unmap, keeps ROCr
    /// itself running until the process ends. So does an IPC export.
    pub fn shut_down(self) -> Result<()> {
        let Some(mut shared) = Arc::into_inner(self.0) else {
            return Ok(());
        };
        shared.stop();
        shared.oldest_error()
    }

    /// The unchecked calls of the same library.
    #[inline]
    pub fn api(&self) -> &Api {
        self.0.api
    }

    #[inline]
    pub(crate) fn static_api(&self) -> &'static Api {
        self.0.api
    }

    /// The library's version, if its build version starts with one.
    pub fn version(&self) -> Result<Option<Version>> {
        // SAFETY: `self` keeps the runtime running.
        unsafe { self.api().version() }
    }

    /// Reads one of [`attr::system`].
    pub fn get<T>(&self, attribute: attr::Attribute<attr::System, T>) -> Result<T> {
        // SAFETY: `self` keeps the runtime running.
        unsafe { self.api().system_info(attribute) }
    }

    /// Whether the release and the driver both have a feature, such as
    /// [`VMEM_SUPPORTED`](attr::system::VMEM_SUPPORTED).
    pub fn supports(&self, feature: attr::Attribute<attr::System, bool>) -> bool {
        self.get(feature).unwrap_or(false)
    }

    pub(crate) fn require(
        &self,
        feature: attr::Attribute<attr::System, bool>,
        call: &'static str,
    ) -> Result<()> {
        self.supports(feature)
            .then_some(())
            .ok_or(Error::Unsupported { call })
    }

    /// Checks that the runtime has at least version `since` of AMD's interface, and so `flag`.
    pub(crate) fn require_flag(
        &self,
        since: (u16, u16),
        call: &'static str,
        flag: &'static str,
    ) -> Result<()> {
        // SAFETY: `self` keeps the runtime running.
        (unsafe { self.api().interface_version() } >= Some(since))
            .then_some(())
            .ok_or(Error::UnsupportedFlag { call, flag })
    }

    /// Every agent: CPUs, then GPUs, then any others.
    pub fn agents(&self) -> impl Iterator<Item = Agent<'_>> {
        self.0
            .agents
            .iter()
            .map(|description| Agent::new(self, description))
    }

    /// Every GPU.
    pub fn gpus(&self) -> impl Iterator<Item = Agent<'_>> {
        self.agents().filter(|agent| agent.is_gpu())
    }

    /// The first CPU.
    pub fn cpu(&self) -> Result<Agent<'_>> {
        self.agents()
            .find(|agent| agent.is_cpu())
            .ok_or(Error::NeedsAgent(DeviceType::CPU))
    }

    /// The first GPU.
    pub fn gpu(&self) -> Result<Agent<'_>> {
        self.gpus().next().ok_or(Error::NeedsAgent(DeviceType::GPU))
    }

    /// The agent with a raw handle, such as one in a [`PointerInfo`] or an [`Event`].
    pub fn agent(&self, handle: crate::raw::Agent) -> Option<Agent<'_>> {
        self.agents().find(|agent| agent.raw() == handle)
    }

    /// `hsa_amd_pointer_info`: what the runtime knows about any address, if anything.
    ///
    /// It does not know vmem before ROCm 6.4, nor most locked memory. ROCm 5.2 still reports
    /// freed VRAM that it has cached.
    pub fn pointer_info(&self, address: usize) -> Result<Option<PointerInfo>> {
        if address == 0 {
            return Ok(None);
        }
        // SAFETY: `self` keeps the runtime running, and the address is only looked up.
        let info = unsafe { self.api().pointer_info(address) }?;
        Ok((info.pointer_type != PointerType::UNKNOWN).then_some(info))
    }

    /// Subscribes to GPU faults. While a receiver lives, a fault does not abort the process.
    pub fn events(&self) -> Receiver<Event> {
        event::subscribe()
    }

    /// The failures of drops and deferred frees since this was last called, oldest first.
    pub fn take_errors(&self) -> Vec<Error> {
        mem::take(&mut lock(&self.0.errors))
    }

    /// Keeps the failure of a call that has nobody to return it to.
    #[inline]
    pub(crate) fn defer(&self, result: Result<()>) {
        if let Err(error) = result {
            self.0.keep(error);
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runtime").field(&self.api().path()).finish()
    }
}

impl Shared {
    fn start(api: &'static Api) -> Result<Self> {
        api.init()?;
        // From here on, an early return drops `shared`, which undoes the `init`.
        let mut shared = Self {
            api,
            events: None,
            agents: Vec::new(),
            errors: Arc::default(),
            spares: Spares::default(),
            queue: Mutex::default(),
            hazards_to_stopping: AtomicUsize::new(0),
        };
        // SAFETY: the runtime is running.
        unsafe {
            shared
                .events
                .insert(event::Registration::new())
                .register(api)?;
            shared.agents = Description::list(api)?;
        }
        Ok(shared)
    }

    #[cold]
    fn keep(&self, error: Error) {
        lock(&self.errors).push(error);
    }

    pub(crate) fn oldest_error(&self) -> Result<()> {
        let mut errors = lock(&self.errors);
        match errors.is_empty() {
            true => Ok(()),
            false => Err(errors.remove(0)),
        }
    }

    fn stop(&mut self) {
        let Some(_events) = self.events.take() else {
            return;
        };
        drop(lock(&self.queue).take());
        // SAFETY: no `Runtime` is left to be borrowed, and the queue's thread has ended.
        let released = unsafe { self.spares.release(self.api) };
        // ROCr 6.4 crashes if it stops while vmem is mapped, so a leaked mapping leaks ROCr too.
        // From 6.3, the thread that serves IPC handles may go on to use the freed runtime.
        let stopped = match self.hazards_to_stopping.get_mut() {
            // SAFETY: as above.
            0 => unsafe { self.api.shut_down() },
            _ => Ok(()),
        };
        let results = [released, stopped];
        lock(&self.errors).extend(results.into_iter().filter_map(Result::err));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stop();
        for error in lock(&self.errors).drain(..) {
            _ = writeln!(io::stderr(), "hsa-mem: {error}");
        }
    }
}

/// Where one of ROCm's libraries is installed, or its bare name for the loader to search.
pub(crate) fn installed(file_name: &str) -> PathBuf {
    let chosen = env::var_os("ROCM_PATH").filter(|path| !path.is_empty());
    let prefixes = chosen.into_iter().chain(["/opt/rocm".into()]);
    let mut paths = prefixes.map(|prefix| Path::new(&prefix).join("lib").join(file_name));
    paths
        .find(|path| path.exists())
        .unwrap_or_else(|| file_name.into())
}
