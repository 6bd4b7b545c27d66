//! Code written against the first release, at the places where newer headers could break it.

use std::{ffi::c_int, ffi::c_void, ptr};

use hsa_mem::{AllocFlags, PointerType, Result, Status, raw::Api, sys};

#[test]
fn pointer_info_is_built_and_taken_apart_with_eight_fields() {
    let info = sys::hsa_amd_pointer_info_t {
        size: size_of::<sys::hsa_amd_pointer_info_s>() as u32,
        type_: sys::HSA_EXT_POINTER_TYPE_UNKNOWN,
        agentBaseAddress: ptr::null_mut(),
        hostBaseAddress: ptr::null_mut(),
        sizeInBytes: 0,
        userData: ptr::null_mut(),
        agentOwner: sys::hsa_agent_t { handle: 0 },
        global_flags: 0,
    };
    let default = sys::hsa_amd_pointer_info_t {
        size: 56,
        ..Default::default()
    };
    assert_eq!(format!("{info:?}"), format!("{default:?}"));
}

#[test]
fn values_keep_their_numbers() {
    assert_eq!(Status::RESOURCE_BUSY, Status(46));
    assert_eq!(Status::ALL[41], Status::RESOURCE_BUSY);
    assert_eq!(PointerType::IPC, PointerType(4));
    assert_eq!(AllocFlags::EXECUTABLE.bits(), 4);
    assert_eq!(AllocFlags::all().bits(), u32::MAX);
}

type Function<F> = Result<F, sys::LoadError>;
type PointerInfo = unsafe extern "C" fn(
    *const c_void,
    *mut sys::hsa_amd_pointer_info_t,
    Option<unsafe extern "C" fn(usize) -> *mut c_void>,
    *mut u32,
    *mut *mut sys::hsa_agent_t,
) -> sys::hsa_status_t;
type InteropMap = unsafe extern "C" fn(
    u32,
    *mut sys::hsa_agent_t,
    c_int,
    u32,
    *mut usize,
    *mut *mut c_void,
    *mut usize,
    *mut *const c_void,
) -> sys::hsa_status_t;

// Signatures, which the compiler checks.
const _: fn(&sys::Hsa) -> &Function<PointerInfo> = |table| &table.hsa_amd_pointer_info;
const _: fn(&sys::Hsa) -> &Function<InteropMap> = |table| &table.hsa_amd_interop_map_buffer;
const _: unsafe fn(&Api, usize, usize, u64) -> Result<usize> = Api::vmem_address_reserve;
const _: unsafe fn(&Api, usize, usize) -> Result<(c_int, u64)> = Api::export_dmabuf;
