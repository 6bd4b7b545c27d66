//! What the runtime knows about an address, and what can be attached to an allocation.

use std::{ffi::c_void, mem::MaybeUninit, ptr, slice};

use hsa_sys as sys;

use super::{Agent, Api, pointer};
use crate::{GlobalFlags, PointerType, Result};

/// An `hsa_amd_pointer_info_t`. For [`PointerType::UNKNOWN`], the other fields mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// How the runtime knows the address.
    pub pointer_type: PointerType,
    /// The start of the allocation, for agents. For vmem, ROCm 7.2 gives the address that was
    /// asked about if it is mapped, and 0 if it is only reserved.
    pub agent_base: usize,
    /// Its start for the CPU, which is filled in even where the CPU cannot reach it.
    pub host_base: usize,
    /// Its size. ROCm 5.2 rounds this up to a page.
    pub size_bytes: usize,
    /// What was last set as its user data.
    pub user_data: usize,
    /// The agent that it belongs to.
    pub owner: Agent,
    /// Its coherence.
    pub global_flags: GlobalFlags,
    /// Whether the driver knows of it, which is false for a reservation made with
    /// [`NO_REGISTER`](crate::ReserveFlags::NO_REGISTER). `None` before AMD interface 1.13,
    /// which ROCm 7.2 has.
    pub registered: Option<bool>,
}

/// Called with an address and the registered data, when the allocation holding it is freed.
pub type DeallocationCallback = unsafe extern "C" fn(address: *mut c_void, data: *mut c_void);

impl Api {
    /// `hsa_amd_pointer_info`
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn pointer_info(&self, address: usize) -> Result<PointerInfo> {
        // SAFETY: the list of agents is optional.
        unsafe { self.query_pointer(address, None, ptr::null_mut(), ptr::null_mut()) }
    }

    /// `hsa_amd_pointer_info`, with the GPUs that have the memory mapped.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    pub unsafe fn pointer_info_with_agents(
        &self,
        address: usize,
    ) -> Result<(PointerInfo, Vec<Agent>)> {
        let (mut count, mut list) = (0, ptr::null_mut());
        // SAFETY: ROCr leaves `list` null, or points it at `count` agents in memory from `malloc`.
        unsafe {
            let info = self.query_pointer(address, Some(libc::malloc), &mut count, &mut list)?;
            let agents = match list.is_null() {
                true => Vec::new(),
                false => slice::from_raw_parts(list.cast(), count as usize).to_vec(),
            };
            libc::free(list.cast());
            Ok((info, agents))
        }
    }

    /// # Safety
    /// `count` and `agents` must be writable, unless there is no `allocate`.
    #[inline]
    unsafe fn query_pointer(
        &self,
        address: usize,
        allocate: Option<unsafe extern "C" fn(usize) -> *mut c_void>,
        count: *mut u32,
        agents: *mut *mut sys::hsa_agent_t,
    ) -> Result<PointerInfo> {
        type Info = sys::hsa_amd_pointer_info_v2_s;
        // Never read whole: an older runtime copies its padding over the `bool` `registered`.
        let mut answer = MaybeUninit::<Info>::zeroed();
        let (address, info) = (pointer(address), answer.as_mut_ptr());
        // SAFETY: `info` states its own size. Every field starts as a valid zero, and
        // `registered` is read as a byte, from a runtime that has the field.
        unsafe {
            (*info).size = size_of::<Info>() as u32;
            call!(
                self,
                hsa_amd_pointer_info(address, info.cast(), allocate, count, agents)
            )?;
            let reports_registered = self
                .reports_registered
                .get_or_init(|| self.interface_version() >= Some((1, 13)));
            let registered = (&raw const (*info).registered).cast::<u8>();
            Ok(PointerInfo {
                pointer_type: PointerType((*info).type_.0),
                agent_base: (*info).agentBaseAddress as usize,
                host_base: (*info).hostBaseAddress as usize,
                size_bytes: (*info).sizeInBytes,
                user_data: (*info).userData as usize,
                owner: (*info).agentOwner.into(),
                global_flags: GlobalFlags::from_bits_retain((*info).global_flags),
                registered: reports_registered.then(|| *registered != 0),
            })
        }
    }

    /// `hsa_amd_pointer_info_set_userdata`
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn set_user_data(&self, address: usize, data: usize) -> Result<()> {
        // SAFETY: ROCr dereferences neither argument.
        unsafe {
            call!(
                self,
                hsa_amd_pointer_info_set_userdata(pointer(address), pointer(data))
            )
        }
    }

    /// `hsa_amd_register_deallocation_callback`
    ///
    /// # Safety
    /// It must be sound to call `callback` with `data` once, on the thread that frees the memory.
    #[inline]
    pub unsafe fn register_deallocation_callback(
        &self,
        address: usize,
        callback: DeallocationCallback,
        data: *mut c_void,
    ) -> Result<()> {
        let address = pointer(address);
        // SAFETY: the caller vouches for the callback and its data.
        unsafe {
            call!(
                self,
                hsa_amd_register_deallocation_callback(address, Some(callback), data)
            )
        }
    }

    /// `hsa_amd_deregister_deallocation_callback`
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn deregister_deallocation_callback(
        &self,
        address: usize,
        callback: DeallocationCallback,
    ) -> Result<()> {
        let address = pointer(address);
        // SAFETY: ROCr only compares the arguments with those that were registered.
        unsafe {
            call!(
                self,
                hsa_amd_deregister_deallocation_callback(address, Some(callback))
            )
        }
    }
}
