//! VRAM figures from ROCm SMI, loaded at run time.
//!
//! SMI is optional, and AMD is retiring it. [`sysfs`](crate::sysfs) gives the same figures
//! without it.
//!
//! ```no_run
//! let runtime = hsa_mem::Runtime::new()?;
//! let smi = hsa_mem::smi::Smi::new()?;
//! for gpu in runtime.gpus() {
//!     println!("{gpu:?}: {} bytes free", smi.vram(gpu.pci_address()?)?.free_bytes());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code, reason = "calls ROCm SMI")]

use std::{
    ffi::CStr,
    fmt, mem,
    path::{Path, PathBuf},
    ptr,
    sync::Mutex,
};

use hsa_sys::{LoadError, smi as sys};

use crate::{PciAddress, lock, runtime::installed, sysfs::Usage};

/// The library's file names. Distributions use the first, and AMD's own packages ROCm's major version.
const FILE_NAMES: [&str; 4] = [
    "librocm_smi64.so.1",
    "librocm_smi64.so.7",
    "librocm_smi64.so.6",
    "librocm_smi64.so.5",
];

/// Held around every call, since the library's state is global and not all of it is locked.
static CALLS: Mutex<()> = Mutex::new(());

/// Why SMI gave no figures.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SmiError {
    /// The library could not be opened.
    #[error("cannot load ROCm SMI from {}", path.display())]
    #[non_exhaustive]
    Library {
        /// The path or name that was tried.
        path: PathBuf,
        /// The loader's reason.
        source: LoadError,
    },
    /// The library lacks this function.
    #[error("the ROCm SMI library has no {0}")]
    Symbol(&'static str),
    /// The library did not start, most often because there is no AMD GPU.
    #[error("ROCm SMI did not start: {0}")]
    Start(Failure),
    /// A later call failed.
    #[error("ROCm SMI could not answer: {0}")]
    Query(Failure),
    /// The library lists no GPU at this address.
    #[error("ROCm SMI lists no GPU at {0}")]
    NoSuchGpu(PciAddress),
}

/// A call to SMI that did not succeed.
#[derive(Debug, thiserror::Error)]
#[error("{call} returned {status} ({text})")]
#[non_exhaustive]
pub struct Failure {
    /// The C function.
    pub call: &'static str,
    /// Its `rsmi_status_t`.
    pub status: u32,
    /// The library's own description of the status.
    pub text: String,
}

/// Makes a call under the lock. A failure becomes the given variant of [`SmiError`].
macro_rules! call {
    ($table:expr, $variant:ident, $name:ident($($argument:expr),*)) => {{
        let function = $table.$name.as_ref().map_err(|_| SmiError::Symbol(stringify!($name)))?;
        let _calls = lock(&CALLS);
        check($table, stringify!($name), function($($argument),*)).map_err(SmiError::$variant)
    }};
}

/// A started ROCm SMI, shut down on drop.
pub struct Smi {
    table: sys::Smi,
    running: bool,
}

impl Smi {
    /// Starts the library under `$ROCM_PATH/lib` or `/opt/rocm/lib`, or on the loader's path.
    pub fn new() -> Result<Self, SmiError> {
        // SAFETY: the environment is trusted to name ROCm SMI, as the dynamic loader trusts it.
        let mut attempts = FILE_NAMES
            .iter()
            .map(|name| unsafe { Self::from_path(&installed(name)) });
        let is_missing = |attempt: &Result<_, _>| matches!(attempt, Err(SmiError::Library { .. }));
        let first = attempts.next().expect("there are names");
        match is_missing(&first) {
            true => attempts
                .find(|attempt| !is_missing(attempt))
                .unwrap_or(first),
            false => first,
        }
    }

    /// Starts a chosen library.
    ///
    /// # Safety
    /// Opening a library runs its code, and any `rsmi_*` symbol in it must be ROCm SMI's.
    pub unsafe fn from_path(path: &Path) -> Result<Self, SmiError> {
        // SAFETY: the caller vouches for the library, whose starts are counted.
        unsafe {
            let table = sys::Smi::load(path).map_err(|source| SmiError::Library {
                path: path.to_owned(),
                source,
            })?;
            call!(&table, Start, rsmi_init(0))?;
            Ok(Self {
                table,
                running: true,
            })
        }
    }

    /// The address of every GPU that SMI lists, which includes those hidden from the runtime.
    pub fn gpus(&self) -> Result<Vec<PciAddress>, SmiError> {
        let mut count = 0;
        // SAFETY: the library is started, and the output is a local.
        unsafe { call!(&self.table, Query, rsmi_num_monitor_devices(&mut count)) }?;
        let address = |index| {
            let mut id = 0;
            // SAFETY: as above, and the index is one that it listed.
            unsafe { call!(&self.table, Query, rsmi_dev_pci_id_get(index, &mut id)) }?;
            Ok(PciAddress {
                domain: (id >> 32) as u32,
                bdf: id as u16,
            })
        };
        (0..count).map(address).collect()
    }

    /// The VRAM of the GPU at an [`Agent::pci_address`](crate::Agent::pci_address). SMI's order is
    /// not the runtime's, so there is no way to ask by index. A partition that SMI does not list
    /// gets its card's figures.
    pub fn vram(&self, address: PciAddress) -> Result<Usage, SmiError> {
        let gpus = self.gpus()?;
        let find = |wanted| gpus.iter().position(|&gpu| gpu == wanted);
        let index = find(address)
            .or_else(|| find(address.card()))
            .ok_or(SmiError::NoSuchGpu(address))? as u32;
        let (mut total_bytes, mut used_bytes, vram) = (0, 0, sys::RSMI_MEM_TYPE_VRAM);
        // SAFETY: the library is started, it listed the index, and the outputs are locals.
        unsafe {
            call!(
                &self.table,
                Query,
                rsmi_dev_memory_total_get(index, vram, &mut total_bytes)
            )?;
            call!(
                &self.table,
                Query,
                rsmi_dev_memory_usage_get(index, vram, &mut used_bytes)
            )?;
        }
        Ok(Usage {
            total_bytes,
            used_bytes,
        })
    }

    /// `rsmi_shut_down`: shuts it down now.
    pub fn shut_down(mut self) -> Result<(), SmiError> {
        self.stop()
    }

    fn stop(&mut self) -> Result<(), SmiError> {
        if mem::take(&mut self.running) {
            // SAFETY: this undoes the one start that `self` made.
            unsafe { call!(&self.table, Query, rsmi_shut_down()) }?;
        }
        Ok(())
    }
}

impl Drop for Smi {
    fn drop(&mut self) {
        _ = self.stop();
    }
}

impl fmt::Debug for Smi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Smi").finish_non_exhaustive()
    }
}

fn check(table: &sys::Smi, call: &'static str, status: sys::rsmi_status_t) -> Result<(), Failure> {
    if status == sys::RSMI_STATUS_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the call takes any status, and writes a pointer to a static C string or nothing.
    let text = unsafe {
        _ = table
            .rsmi_status_string
            .as_ref()
            .map(|describe| describe(status, &mut text));
        if text.is_null() {
            c""
        } else {
            CStr::from_ptr(text)
        }
    };
    Err(Failure {
        call,
        status: status.0,
        text: text.to_string_lossy().into_owned(),
    })
}
