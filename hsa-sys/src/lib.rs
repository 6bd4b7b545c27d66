//! Bindings to the memory calls of AMD's HSA runtime (ROCr) and of ROCm SMI.
//!
//! Nothing is linked. [`Hsa::load`] and [`smi::Smi::load`] open a library at run time and look up
//! every function, so one program works with old and new releases. Each field of those tables is
//! a `Result`: a function that the release lacks is an `Err`, never a panic.
//!
//! A C enum is an integer newtype with constants, since a runtime may return a value that its
//! headers omit. The bindings are for 64-bit Linux, from the headers of ROCr 7.2.4 and ROCm SMI
//! 5.2.3. For a safe interface, see the `hsa-mem` crate.
//!
//! ```no_run
//! // SAFETY: that file is ROCr.
//! let hsa = unsafe { hsa_sys::Hsa::load("libhsa-runtime64.so.1".as_ref()) }?;
//! println!("has vmem: {}", hsa.hsa_amd_vmem_map.is_ok());
//! # Ok::<(), hsa_sys::LoadError>(())
//! ```

#![allow(unsafe_code, reason = "loads C libraries")]

use std::{ffi::c_int, path::Path};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

pub use generated::hsa::*;
/// Why a library could not be opened, or a symbol not found.
pub use libloading::Error as LoadError;
pub use released::*;

mod released;

/// Bindings to `librocm_smi64`.
pub mod smi {
    pub use crate::generated::smi::*;
}

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated {
    pub mod hsa;
    pub mod smi;
}

/// Opens a library for the rest of the process. Both libraries leave threads and exit handlers
/// behind, which would crash once their code was unmapped.
///
/// # Safety
/// The library's initialisers must be sound to run.
unsafe fn open(path: &Path) -> Result<Library, LoadError> {
    const RTLD_NODELETE: c_int = 0x1000;
    // SAFETY: the caller vouches for the initialisers, and the library is never unloaded.
    unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE) }
}

impl Hsa {
    /// Opens ROCr. A bare file name is searched for on the loader's path. The library stays
    /// mapped until the process ends.
    ///
    /// # Safety
    /// Opening a library runs its code, and any `hsa_*` symbol in it must be ROCr's.
    pub unsafe fn load(path: &Path) -> Result<Self, LoadError> {
        // SAFETY: the caller vouches for the library and for the types of its symbols.
        unsafe { Self::from_library(open(path)?) }
    }

    /// Whether the library exports `symbol`, be it in this table or not.
    pub fn exports(&self, symbol: &str) -> bool {
        // SAFETY: the address is only looked up, never used.
        unsafe { self.__library.get::<*const ()>(symbol) }.is_ok()
    }
}

impl smi::Smi {
    /// Opens ROCm SMI, in the manner of [`Hsa::load`].
    ///
    /// # Safety
    /// Opening a library runs its code, and any `rsmi_*` symbol in it must be ROCm SMI's.
    pub unsafe fn load(path: &Path) -> Result<Self, LoadError> {
        // SAFETY: the caller vouches for the library and for the types of its symbols.
        unsafe { Self::from_library(open(path)?) }
    }
}
