//! Shared virtual memory: ordinary host memory that the driver maps and migrates for GPUs.

use hsa_sys as sys;

use super::{Agent, Api, Signal, list, pointer};
use crate::Result;

/// One of the `HSA_AMD_SVM_ATTRIB_*` numbers in [`hsa_sys`], and its value.
pub type SvmAttribute = sys::hsa_amd_svm_attribute_pair_t;

impl Api {
    /// `hsa_amd_svm_attributes_set`
    ///
    /// # Safety
    /// Every agent among the values must be live, and none that loses access may be using the range.
    #[inline]
    pub unsafe fn svm_attributes_set(
        &self,
        address: usize,
        size: usize,
        attributes: &[SvmAttribute],
    ) -> Result<()> {
        let (list, count) = (attributes.as_ptr().cast_mut(), attributes.len());
        // SAFETY: ROCr only reads the list, whose agents are live.
        unsafe {
            call!(
                self,
                hsa_amd_svm_attributes_set(pointer(address), size, list, count)
            )
        }
    }

    /// `hsa_amd_svm_attributes_get`: fills in each value. For `ACCESS_QUERY` the value names an
    /// agent, and the answer replaces the attribute.
    ///
    /// # Safety
    /// Every agent among the values must be live.
    #[inline]
    pub unsafe fn svm_attributes_get(
        &self,
        address: usize,
        size: usize,
        attributes: &mut [SvmAttribute],
    ) -> Result<()> {
        let (list, count) = (attributes.as_mut_ptr(), attributes.len());
        // SAFETY: the list is writable for `count` pairs, and its agents are live.
        unsafe {
            call!(
                self,
                hsa_amd_svm_attributes_get(pointer(address), size, list, count)
            )
        }
    }

    /// `hsa_amd_svm_prefetch_async`: once every signal in `after` is 0, moves the range to
    /// `agent` and subtracts 1 from `done`.
    ///
    /// # Safety
    /// The agent, the signals and the range must stay valid until then.
    #[inline]
    pub unsafe fn svm_prefetch_async(
        &self,
        address: usize,
        size: usize,
        agent: Agent,
        after: &[Signal],
        done: Signal,
    ) -> Result<()> {
        let (address, count, after) = (pointer(address), after.len() as u32, list(after));
        // SAFETY: the caller keeps the range, agent and signals valid for the whole move.
        unsafe {
            call!(
                self,
                hsa_amd_svm_prefetch_async(address, size, agent.into(), count, after, done.into())
            )
        }
    }
}
