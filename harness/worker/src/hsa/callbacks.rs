//! The functions that the runtime calls back: on a free, and on a GPU's page fault.

use std::ffi::c_void;
use std::sync::{Mutex, OnceLock};

use hsa_stress_model::lock;
use hsa_sys as sys;

use super::{Hsa, Reply, reply};

/// The token and the address of each deallocation callback that has run.
static NOTICES: Mutex<Vec<(u64, u64)>> = Mutex::new(Vec::new());
static FAULT_ADDRESS: OnceLock<u64> = OnceLock::new();

pub(super) extern "C" fn on_free(address: *mut c_void, token: *mut c_void) {
    lock(&NOTICES).push((token.addr() as u64, address.addr() as u64));
}

/// # Safety
/// `event` must point at an event, as it does when the runtime calls this.
unsafe extern "C" fn on_event(
    event: *const sys::hsa_amd_event_t,
    _: *mut c_void,
) -> sys::hsa_status_t {
    // SAFETY: the pointer is valid during the call, and the type says which member is set.
    unsafe {
        if (*event).event_type != sys::HSA_AMD_GPU_MEMORY_FAULT_EVENT {
            return sys::HSA_STATUS_ERROR;
        }
        FAULT_ADDRESS.get_or_init(|| (*event).__bindgen_anon_1.memory_fault.virtual_address);
    }
    sys::HSA_STATUS_SUCCESS
}

/// The addresses that the callback with this token has been given since the last time.
pub fn take_notices(token: u64) -> Vec<u64> {
    lock(&NOTICES)
        .extract_if(.., |notice| notice.0 == token)
        .map(|notice| notice.1)
        .collect()
}

/// Where a GPU has faulted, if one has since [`Hsa::accept_faults`].
pub fn fault_address() -> Option<u64> {
    FAULT_ADDRESS.get().copied()
}

impl Hsa {
    /// Has a GPU's page fault be recorded, where it would abort the process.
    pub fn accept_faults(&self) -> Reply {
        // SAFETY: the handler uses no data, and may run on any thread.
        reply(unsafe {
            self.api()
                .register_system_event_handler(on_event, std::ptr::null_mut())
        })
    }
}
