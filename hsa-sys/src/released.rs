//! Structs as this crate first published them, where the headers have since added a field.
//!
//! A new field would break every struct literal, so the current layout has a name of its own.

#![allow(missing_docs, nonstandard_style, reason = "mirrors the C header")]

use std::{ffi::c_void, mem::offset_of, ptr};

use crate::{hsa_agent_t, hsa_amd_pointer_info_v2_s, hsa_amd_pointer_type_t};

/// The answer of `hsa_amd_pointer_info`. To read `registered` as well, pass a cast pointer to an
/// [`hsa_amd_pointer_info_v2_s`]. That field is padding before AMD interface 1.13, and both
/// structs have the same size, so only the interface's version tells whether it was set.
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct hsa_amd_pointer_info_s {
    pub size: u32,
    pub type_: hsa_amd_pointer_type_t,
    pub agentBaseAddress: *mut c_void,
    pub hostBaseAddress: *mut c_void,
    pub sizeInBytes: usize,
    pub userData: *mut c_void,
    pub agentOwner: hsa_agent_t,
    pub global_flags: u32,
}

pub type hsa_amd_pointer_info_t = hsa_amd_pointer_info_s;

impl Default for hsa_amd_pointer_info_s {
    fn default() -> Self {
        Self {
            size: 0,
            type_: hsa_amd_pointer_type_t(0),
            agentBaseAddress: ptr::null_mut(),
            hostBaseAddress: ptr::null_mut(),
            sizeInBytes: 0,
            userData: ptr::null_mut(),
            agentOwner: hsa_agent_t::default(),
            global_flags: 0,
        }
    }
}

macro_rules! assert_same_offsets {
    ($released:ty, $generated:ty: $($field:ident)*) => {
        $(const _: () = assert!(offset_of!($released, $field) == offset_of!($generated, $field));)*
    };
}

assert_same_offsets! {
    hsa_amd_pointer_info_s, hsa_amd_pointer_info_v2_s:
    size type_ agentBaseAddress hostBaseAddress sizeInBytes userData agentOwner global_flags
}
