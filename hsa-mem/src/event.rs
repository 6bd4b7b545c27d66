//! GPU faults, and other events that the runtime would abort the process for.
//!
//! [`Runtime::events`](crate::Runtime::events) subscribes to them. Without a subscriber a fault
//! still aborts, but a free that the driver refuses never does: it returns an error.

#![allow(unsafe_code, reason = "ROCr calls back with a C union")]

use std::{
    ffi::c_void,
    ptr,
    sync::{
        Mutex,
        mpsc::{self, Receiver, Sender},
    },
};

use hsa_sys as sys;

use crate::{
    Agent, Result, lock,
    raw::{self, Api},
};

/// Something that went wrong on a GPU. [`Runtime::agent`](crate::Runtime::agent) finds the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A GPU touched memory that it may not. It runs none of this process's work afterwards.
    #[non_exhaustive]
    MemoryFault {
        /// The GPU.
        agent: raw::Agent,
        /// The page that it touched.
        address: usize,
        /// Why it could not.
        reasons: FaultReasons,
    },
    /// A GPU was reset. Since ROCm 6.0.
    #[non_exhaustive]
    HardwareException {
        /// The GPU.
        agent: raw::Agent,
    },
    /// The driver refused to free an allocation. Since ROCm 6.3.
    #[non_exhaustive]
    FreeRefused {
        /// The memory's owner.
        agent: raw::Agent,
        /// The allocation.
        address: usize,
    },
}

bitflags::bitflags! {
    /// The causes of a [`Event::MemoryFault`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct FaultReasons: u32 {
        /// The page is not mapped on that GPU.
        const NOT_PRESENT = sys::HSA_AMD_MEMORY_FAULT_PAGE_NOT_PRESENT.0;
        /// It wrote to a read-only page.
        const READ_ONLY = sys::HSA_AMD_MEMORY_FAULT_READ_ONLY.0;
        /// It ran code from a page that is not executable.
        const NO_EXECUTE = sys::HSA_AMD_MEMORY_FAULT_NX.0;
        /// Only the host may touch the page.
        const HOST_ONLY = sys::HSA_AMD_MEMORY_FAULT_HOST_ONLY.0;
        /// The address may not be exact.
        const IMPRECISE = sys::HSA_AMD_MEMORY_FAULT_IMPRECISE.0;
        const _ = !0;
    }
}

/// Static, because a handler cannot be removed: if other code keeps the runtime running, ours
/// outlives the last `Runtime`.
static LISTENERS: Mutex<Listeners> = Mutex::new(Listeners::new(0));

struct Listeners {
    /// Tells the current handler from those of earlier `Runtime`s.
    generation: usize,
    subscribers: Vec<Sender<Event>>,
    faulted: Vec<raw::Agent>,
}

impl Listeners {
    const fn new(generation: usize) -> Self {
        Self {
            generation,
            subscribers: Vec::new(),
            faulted: Vec::new(),
        }
    }

    fn reset(&mut self) -> usize {
        *self = Self::new(self.generation + 1);
        self.generation
    }

    /// Tells the subscribers, and returns whether the process should go on.
    fn publish(&mut self, event: Event) -> bool {
        self.subscribers
            .retain(|subscriber| subscriber.send(event).is_ok());
        match event {
            Event::MemoryFault { agent, .. } | Event::HardwareException { agent } => {
                self.faulted.push(agent);
                !self.subscribers.is_empty()
            }
            Event::FreeRefused { .. } => true,
        }
    }
}

/// One start of the runtime's claim to its events. Dropping it ends the subscriptions.
pub(crate) struct Registration {
    generation: usize,
}

impl Registration {
    pub(crate) fn new() -> Self {
        Self {
            generation: lock(&LISTENERS).reset(),
        }
    }

    /// # Safety
    /// The runtime must be running.
    pub(crate) unsafe fn register(&self, api: &Api) -> Result<()> {
        let generation = ptr::without_provenance_mut(self.generation);
        // SAFETY: the handler touches only a static, and its data is a plain number.
        unsafe { api.register_system_event_handler(handle, generation) }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut listeners = lock(&LISTENERS);
        if listeners.generation == self.generation {
            listeners.reset();
        }
    }
}

pub(crate) fn subscribe() -> Receiver<Event> {
    let (sender, receiver) = mpsc::channel();
    lock(&LISTENERS).subscribers.push(sender);
    receiver
}

pub(crate) fn has_faulted(agent: Agent<'_>) -> bool {
    lock(&LISTENERS).faulted.contains(&agent.raw())
}

unsafe extern "C" fn handle(
    event: *const sys::hsa_amd_event_t,
    generation: *mut c_void,
) -> sys::hsa_status_t {
    // SAFETY: ROCr passes a valid event, whose type says which member of the union is set.
    let event = unsafe {
        let details = &raw const (*event).__bindgen_anon_1;
        match (*event).event_type {
            sys::HSA_AMD_GPU_MEMORY_FAULT_EVENT => Event::MemoryFault {
                agent: (*details).memory_fault.agent.into(),
                address: (*details).memory_fault.virtual_address as usize,
                reasons: FaultReasons::from_bits_retain((*details).memory_fault.fault_reason_mask),
            },
            sys::HSA_AMD_GPU_HW_EXCEPTION_EVENT => Event::HardwareException {
                agent: (*details).hw_exception.agent.into(),
            },
            sys::HSA_AMD_GPU_MEMORY_ERROR_EVENT => Event::FreeRefused {
                agent: (*details).memory_error.agent.into(),
                address: (*details).memory_error.virtual_address as usize,
            },
            _ => return sys::HSA_STATUS_ERROR,
        }
    };
    let mut listeners = lock(&LISTENERS);
    match listeners.generation == generation.addr() && listeners.publish(event) {
        true => sys::HSA_STATUS_SUCCESS,
        false => sys::HSA_STATUS_ERROR,
    }
}
