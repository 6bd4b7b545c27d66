//! The runtime's calls, one method each, returning `Result`.
//!
//! This layer adds no lock, check or workaround: a call reaches ROCr with the arguments given,
//! and its defects come back unchanged. It is for testing the runtime, and for what the owning
//! types forbid. Addresses are plain `usize`s, since most are not the CPU's to dereference.
//!
//! # Safety
//!
//! Beyond the duties listed on each method, every call requires that:
//!
//! - each [`Agent`], [`Region`], [`Pool`] and [`Signal`] is 0 or came from this runtime since it
//!   was last started, and has not been destroyed: ROCr dereferences them;
//! - no other thread is making the last [`Api::shut_down`];
//! - the process has not forked since [`Api::init`].
//!
//! ```no_run
//! use hsa_mem::raw::{Api, attr};
//!
//! // SAFETY: the library is ROCr, and the handles are used between `init` and `shut_down`.
//! unsafe {
//!     let api = Api::load("libhsa-runtime64.so.1".as_ref())?;
//!     api.init()?;
//!     for agent in api.agents()? {
//!         println!("{}", api.agent_info(agent, attr::agent::NAME)?);
//!     }
//!     api.shut_down()?;
//! }
//! # Ok::<(), hsa_mem::Error>(())
//! ```

#![allow(unsafe_code, reason = "this is the layer that calls C")]

/// Looks a function up in the table, or returns [`Error::Unsupported`] from the caller.
macro_rules! function {
    ($api:expr, $name:ident) => {
        match $api.table.$name {
            Ok(function) => function,
            Err(_) => {
                return Err($crate::Error::Unsupported {
                    call: stringify!($name),
                });
            }
        }
    };
}

/// Makes a call, and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), function!($api, $name)($($argument),*))
    };
}

pub mod attr;
mod memory;
mod pointer;
mod query;
mod sharing;
mod signal;
mod svm;
mod vmem;

use std::{
    ffi::{CStr, c_void},
    fmt,
    path::{Path, PathBuf},
    ptr,
    sync::OnceLock,
};

use hsa_sys as sys;
pub use pointer::{DeallocationCallback, PointerInfo};
pub use sharing::{InteropBuffer, IpcHandle};
pub use signal::{EventHandler, SignalHandler};
pub use svm::SvmAttribute;

use crate::{Error, Result, Status};

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident = $c_type:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u64);

        // Slices of handles are passed to C as they are.
        const _: () = assert!(size_of::<$name>() == size_of::<sys::$c_type>());

        impl From<$name> for sys::$c_type {
            #[inline]
            fn from($name(handle): $name) -> Self {
                Self { handle }
            }
        }

        impl From<sys::$c_type> for $name {
            #[inline]
            fn from(c: sys::$c_type) -> Self {
                Self(c.handle)
            }
        }
    )*};
}

handles! {
    /// An `hsa_agent_t`.
    Agent = hsa_agent_t;
    /// An `hsa_region_t`.
    Region = hsa_region_t;
    /// An `hsa_amd_memory_pool_t`.
    Pool = hsa_amd_memory_pool_t;
    /// An `hsa_signal_t`.
    Signal = hsa_signal_t;
    /// An `hsa_amd_vmem_alloc_handle_t`.
    VmemHandle = hsa_amd_vmem_alloc_handle_t;
}

/// A loaded runtime library. Loading it does not start it: see [`Api::init`].
pub struct Api {
    table: sys::Hsa,
    path: PathBuf,
    /// Whether `hsa_amd_pointer_info` sets `registered`. Asked once, when first needed.
    reports_registered: OnceLock<bool>,
}

impl Api {
    /// Opens the library at `path`. A bare file name is searched for on the loader's path.
    ///
    /// # Safety
    /// Opening a library runs its code, and any `hsa_*` symbol in it must be ROCr's.
    pub unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: the caller vouches for the library.
        match unsafe { sys::Hsa::load(path) } {
            // SAFETY: likewise, and it stays loaded until the process ends.
            Ok(table) => Ok(unsafe { Self::from_table(table, path) }),
            Err(source) => Err(Error::Load {
                path: path.to_owned(),
                source,
            }),
        }
    }

    /// Takes over a library that the caller has opened at `path`. Unlike one that [`Api::load`] opens,
    /// it may be unloaded when this is dropped.
    ///
    /// # Safety
    /// - Any `hsa_*` symbol in the library must be ROCr's.
    /// - If dropping this unloads the library, none of its code may run from then on.
    pub unsafe fn from_table(table: sys::Hsa, path: &Path) -> Self {
        Self {
            table,
            path: path.to_owned(),
            reports_registered: OnceLock::new(),
        }
    }

    /// The path that was given to [`Api::load`].
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The C functions themselves, for arguments that the methods cannot express, such as null
    /// outputs. [`Api::check`] converts what they return.
    #[inline]
    pub fn table(&self) -> &sys::Hsa {
        &self.table
    }

    /// Whether the library exports a function, such as `hsa_amd_vmem_map`.
    pub fn has(&self, symbol: &str) -> bool {
        self.table.exports(symbol)
    }

    /// Turns the status that `call` returned into a `Result`.
    #[inline]
    pub fn check(&self, call: &'static str, status: sys::hsa_status_t) -> Result<()> {
        match status {
            sys::HSA_STATUS_SUCCESS => Ok(()),
            _ => Err(self.error(call, status.into())),
        }
    }

    #[cold]
    pub(crate) fn error(&self, call: &'static str, status: Status) -> Error {
        let text = self.status_string(status).unwrap_or_default();
        // Most of the runtime's texts open with the status's name.
        let text = match text.split_once(": ") {
            Some((name, rest)) if Some(name) == status.name() => rest.into(),
            _ => text.into(),
        };
        Error::Call { call, status, text }
    }

    /// `hsa_status_string`: the runtime's description of a status. Needs no [`Api::init`].
    pub fn status_string(&self, status: Status) -> Option<String> {
        let function = self.table.hsa_status_string.as_ref().ok()?;
        let mut text = ptr::null();
        // SAFETY: the call takes any number, and writes a pointer to a static C string or nothing.
        unsafe {
            function(sys::hsa_status_t(status.0), &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }

    /// `hsa_init`: starts the runtime, or adds one to its count of users.
    #[inline]
    pub fn init(&self) -> Result<()> {
        // SAFETY: it takes no arguments, and locks against itself and `hsa_shut_down`.
        unsafe { call!(self, hsa_init()) }
    }

    /// `hsa_shut_down`: takes one from the count, and stops the runtime at 0.
    ///
    /// # Safety
    /// If this is the last user, nothing that came from the runtime may be in use or used again.
    #[inline]
    pub unsafe fn shut_down(&self) -> Result<()> {
        // SAFETY: the caller has finished with every handle that this may invalidate.
        unsafe { call!(self, hsa_shut_down()) }
    }
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Api").field(&self.path).finish()
    }
}

#[inline]
fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// A list of handles for C. ROCr rejects a count of 0 beside a pointer that is not null.
#[inline]
fn list<Handle: Into<C>, C>(handles: &[Handle]) -> *mut C {
    match handles {
        [] => ptr::null_mut(),
        _ => handles.as_ptr().cast_mut().cast(),
    }
}
