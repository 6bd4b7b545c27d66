//! The JSON for arguments and results that are more than a number.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use hsa_sys::*;

use crate::topology::Topology;

/// An array that a program passed. It is empty if null, as the runtime takes it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Array<T>(*const T);

impl<T> Array<T> {
    pub(crate) fn first(&self, count: impl TryInto<usize>) -> &[T] {
        match count.try_into() {
            // SAFETY: an `Array` only ever arrives as an argument of an HSA call, which promises
            // that it holds as many items as the call's count says.
            Ok(count) if !self.0.is_null() => unsafe { std::slice::from_raw_parts(self.0, count) },
            _ => &[],
        }
    }
}

/// The arguments of a call whose `flags` a recording has no place for. If any is set there are
/// none, so that the call is reported as left out and not replayed as a different one.
pub(crate) fn without(flags: u64, arguments: String) -> Option<String> {
    (flags == 0).then_some(arguments)
}

/// A JSON array, if every item can be written.
pub(crate) fn list<T>(items: &[T], write: impl Fn(&T) -> Option<String>) -> Option<String> {
    let items: Option<Vec<_>> = items.iter().map(write).collect();
    Some(format!("[{}]", items?.join(",")))
}

pub(crate) fn access(names: &Topology, grants: &[hsa_amd_memory_access_desc_t]) -> Option<String> {
    list(grants, |grant| {
        let permission = ["none", "ro", "wo", "rw"].get(grant.permissions.0 as usize)?;
        let agent = names.agent(grant.agent_handle)?;
        Some(format!(r#"[{agent},"{permission}"]"#))
    })
}

pub(crate) fn svm_attributes(
    names: &Topology,
    pairs: &[hsa_amd_svm_attribute_pair_t],
) -> Option<String> {
    list(pairs, |pair| {
        let agent = || Some(names.agent(hsa_agent_t { handle: pair.value })?.to_owned());
        let is_on = (pair.value != 0).to_string();
        let (key, value) = match hsa_amd_svm_attribute_s(pair.attribute.try_into().ok()?) {
            HSA_AMD_SVM_ATTRIB_GLOBAL_FLAG => {
                match hsa_amd_svm_model_s(pair.value.try_into().ok()?) {
                    HSA_AMD_SVM_GLOBAL_FLAG_FINE_GRAINED => ("coarse", false.to_string()),
                    HSA_AMD_SVM_GLOBAL_FLAG_COARSE_GRAINED => ("coarse", true.to_string()),
                    _ => return None,
                }
            }
            HSA_AMD_SVM_ATTRIB_READ_ONLY => ("read-only", is_on),
            HSA_AMD_SVM_ATTRIB_HIVE_LOCAL => ("hive-local", is_on),
            HSA_AMD_SVM_ATTRIB_READ_MOSTLY => ("read-mostly", is_on),
            HSA_AMD_SVM_ATTRIB_GPU_EXEC => ("gpu-exec", is_on),
            HSA_AMD_SVM_ATTRIB_MIGRATION_GRANULARITY => ("granularity", pair.value.to_string()),
            HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION => ("preferred", agent()?),
            HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE => ("accessible", agent()?),
            HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE_IN_PLACE => ("in-place", agent()?),
            HSA_AMD_SVM_ATTRIB_AGENT_NO_ACCESS => ("no-access", agent()?),
            _ => return None,
        };
        Some(format!(r#"{{"{key}":{value}}}"#))
    })
}

/// The identity of an IPC handle: its bytes.
pub(crate) fn ipc_handle(handle: &hsa_amd_ipc_memory_t) -> String {
    let words = handle.handle.map(|word| format!("{word:08x}"));
    format!(r#""{}""#, words.concat())
}

/// The identity of an open dmabuf: its device and inode, which are the same in every process.
pub(crate) fn file(descriptor: c_int) -> Option<String> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `fstat` takes any number for a descriptor, and has filled `status` if it returns 0.
    let status = unsafe {
        (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())
    }?;
    Some(format!(r#""{}:{}""#, status.st_dev, status.st_ino))
}

/// What a call makes.
pub(crate) trait Made {
    /// The members that it adds to the line of the call's return.
    fn members(self) -> String;
}

/// An address or a vmem handle.
impl Made for u64 {
    fn members(self) -> String {
        format!(r#""result":{self}"#)
    }
}

/// A descriptor.
impl Made for c_int {
    fn members(self) -> String {
        let identity = file(self).unwrap_or_else(|| "null".to_owned());
        format!(r#""result":{},"identity":{identity}"#, self.cast_unsigned())
    }
}

impl Made for hsa_amd_ipc_memory_t {
    fn members(self) -> String {
        format!(r#""identity":{}"#, ipc_handle(&self))
    }
}
