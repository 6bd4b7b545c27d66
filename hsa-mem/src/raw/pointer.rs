//! What the runtime knows about an address, and what can be attached to an allocation.

use std::{ffi::c_void, ptr, slice};

use hsa_sys as sys;

use super::{Agent, Api, pointer};
use crate::{GlobalFlags, PointerType, Result};

/// An `hsa_amd_pointer_info_t`. For [`PointerType::UNKNOWN`], the other fields mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// How the runtime knows the address.
    pub pointer_type: PointerType,
    /// The start of the allocation, for agents.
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
        let mut info = blank_info();
        let (count, agents) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `info` states its own size, and the list of agents is optional.
        unsafe {
            call!(
                self,
                hsa_amd_pointer_info(pointer(address), &mut info, None, count, agents)
            )
        }?;
        Ok(convert(info))
    }

    /// `hsa_amd_pointer_info`, with the GPUs that have the memory mapped.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    pub unsafe fn pointer_info_with_agents(
        &self,
        address: usize,
    ) -> Result<(PointerInfo, Vec<Agent>)> {
        let mut info = blank_info();
        let (mut count, mut list) = (0, ptr::null_mut());
        let address = pointer(address);
        // SAFETY: ROCr leaves `list` null, or points it at `count` agents in memory from `malloc`.
        unsafe {
            call!(
                self,
                hsa_amd_pointer_info(
                    address,
                    &mut info,
                    Some(libc::malloc),
                    &mut count,
                    &mut list
                )
            )?;
            let agents = match list.is_null() {
                true => Vec::new(),
                false => slice::from_raw_parts(list.cast(), count as usize).to_vec(),
            };
            libc::free(list.cast());
            Ok((convert(info), agents))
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

#[inline]
fn blank_info() -> sys::hsa_amd_pointer_info_t {
    sys::hsa_amd_pointer_info_t {
        size: size_of::<sys::hsa_amd_pointer_info_t>() as u32,
        ..Default::default()
    }
}

#[inline]
fn convert(info: sys::hsa_amd_pointer_info_t) -> PointerInfo {
    PointerInfo {
        pointer_type: PointerType(info.type_.0),
        agent_base: info.agentBaseAddress as usize,
        host_base: info.hostBaseAddress as usize,
        size_bytes: info.sizeInBytes,
        user_data: info.userData as usize,
        owner: info.agentOwner.into(),
        global_flags: GlobalFlags::from_bits_retain(info.global_flags),
    }
}
