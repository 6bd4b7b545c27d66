//! Managed memory: host pages that the driver maps on GPUs and moves between them (SVM).

#![allow(unsafe_code, reason = "owns a mapping, and lends it to ROCr")]

use std::{io, ptr};

use hsa_sys as sys;

use crate::{
    Agent, Error, Memory, Result, Runtime, Slice, SliceMut,
    memory::{Completion, Span},
    raw::{self, SvmAttribute, attr},
};

/// How a GPU reaches managed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It may, and the pages may move to it.
    Migrating,
    /// It may, where the pages are.
    InPlace,
    /// It may not.
    None,
}

impl Access {
    fn attribute(self) -> sys::hsa_amd_svm_attribute_t {
        match self {
            Self::Migrating => sys::HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE,
            Self::InPlace => sys::HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE_IN_PLACE,
            Self::None => sys::HSA_AMD_SVM_ATTRIB_AGENT_NO_ACCESS,
        }
    }
}

/// A property of managed memory that is on or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flag {
    /// Coherent only between kernels, which is faster.
    CoarseGrained,
    /// GPUs may only read it.
    ReadOnly,
    /// It is mostly read, so it may be duplicated.
    ReadMostly,
    /// It should stay within one group of directly linked GPUs.
    HiveLocal,
}

impl Flag {
    fn attribute(self) -> sys::hsa_amd_svm_attribute_t {
        match self {
            Self::CoarseGrained => sys::HSA_AMD_SVM_ATTRIB_GLOBAL_FLAG,
            Self::ReadOnly => sys::HSA_AMD_SVM_ATTRIB_READ_ONLY,
            Self::ReadMostly => sys::HSA_AMD_SVM_ATTRIB_READ_MOSTLY,
            Self::HiveLocal => sys::HSA_AMD_SVM_ATTRIB_HIVE_LOCAL,
        }
    }
}

/// Zeroed memory at one address for the CPU and every GPU, as from `hipMallocManaged`.
#[derive(Debug)]
pub struct Managed<'rt> {
    runtime: &'rt Runtime,
    span: Span<'rt>,
}

impl<'rt> Managed<'rt> {
    /// Maps memory, and gives every GPU [`Access::Migrating`]. Needs a kernel with SVM.
    pub fn new(runtime: &'rt Runtime, size_bytes: usize) -> Result<Self> {
        runtime.require(attr::system::SVM_SUPPORTED, "hsa_amd_svm_attributes_set")?;
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: the kernel chooses an unused address.
        let start = unsafe { libc::mmap(ptr::null_mut(), size_bytes, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::os("mmap")(io::Error::last_os_error()));
        }
        let span = Span::plain(start.expose_provenance(), size_bytes);
        let mut managed = Self { runtime, span };
        for gpu in runtime.gpus() {
            managed.set_access(gpu, Access::Migrating)?;
        }
        Ok(managed)
    }

    /// Sets how a GPU reaches it.
    pub fn set_access(&mut self, gpu: Agent<'_>, access: Access) -> Result<()> {
        self.set(access.attribute(), gpu.require_gpu()?.0)
    }

    /// How a GPU reaches it.
    pub fn access(&self, gpu: Agent<'_>) -> Result<Access> {
        let answer = self.get(sys::HSA_AMD_SVM_ATTRIB_ACCESS_QUERY, gpu.require_gpu()?.0)?;
        let is_answer = |access: &Access| u64::from(access.attribute().0) == answer.attribute;
        Ok([Access::Migrating, Access::InPlace]
            .into_iter()
            .find(is_answer)
            .unwrap_or(Access::None))
    }

    /// Turns a property on or off.
    pub fn set_flag(&mut self, flag: Flag, on: bool) -> Result<()> {
        self.set(flag.attribute(), on.into())
    }

    /// Whether a property is on.
    pub fn flag(&self, flag: Flag) -> Result<bool> {
        Ok(self.get(flag.attribute(), 0)?.value != 0)
    }

    /// Sets where the driver should keep it, if anywhere.
    pub fn set_preferred_location(&mut self, agent: Option<Agent<'_>>) -> Result<()> {
        self.set(
            sys::HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION,
            agent.map_or(0, |agent| agent.raw().0),
        )
    }

    /// Where the driver should keep it.
    pub fn preferred_location(&self) -> Result<Option<Agent<'rt>>> {
        self.location(sys::HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION)
    }

    /// `hsa_amd_svm_prefetch_async`: moves it to a CPU or a GPU, and waits for that.
    pub fn prefetch(&mut self, agent: Agent<'_>) -> Result<()> {
        let target = if agent.is_cpu() {
            agent.raw()
        } else {
            agent.require_gpu()?
        };
        let (
            api,
            Span {
                address,
                size_bytes,
                ..
            },
        ) = (self.runtime.api(), self.span);
        // The runtime's own thread does the work, so a GPU's fault does not end the wait.
        // SAFETY: the mapping and the agent outlast the wait.
        Completion::start(self.runtime.cpu()?, |done| unsafe {
            api.svm_prefetch_async(address, size_bytes, target, &[], done)
        })?
        .wait()
    }

    /// Where it was last prefetched to.
    pub fn prefetch_location(&self) -> Result<Option<Agent<'rt>>> {
        self.location(sys::HSA_AMD_SVM_ATTRIB_PREFETCH_LOCATION)
    }

    fn location(&self, attribute: sys::hsa_amd_svm_attribute_t) -> Result<Option<Agent<'rt>>> {
        Ok(self
            .runtime
            .agent(raw::Agent(self.get(attribute, 0)?.value)))
    }

    fn set(&mut self, attribute: sys::hsa_amd_svm_attribute_t, value: u64) -> Result<()> {
        let list = [SvmAttribute {
            attribute: attribute.0.into(),
            value,
        }];
        // SAFETY: any agent in `value` is live, and no copy borrows the memory.
        unsafe {
            self.runtime
                .api()
                .svm_attributes_set(self.span.address, self.span.size_bytes, &list)
        }
    }

    fn get(&self, attribute: sys::hsa_amd_svm_attribute_t, value: u64) -> Result<SvmAttribute> {
        let mut list = [SvmAttribute {
            attribute: attribute.0.into(),
            value,
        }];
        // SAFETY: any agent in `value` is live.
        unsafe {
            self.runtime.api().svm_attributes_get(
                self.span.address,
                self.span.size_bytes,
                &mut list,
            )
        }?;
        Ok(list[0])
    }
}

impl Memory for Managed<'_> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: the CPU can always touch the pages, and nothing writes while `self` is borrowed.
        unsafe { Slice::new(self.span) }
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: the pages are reached only through `self`, which is borrowed exclusively.
        unsafe { SliceMut::new(self.span) }
    }
}

impl Drop for Managed<'_> {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.span.address);
        // SAFETY: `self` owns the mapping. The driver forgets a range when it is unmapped.
        if unsafe { libc::munmap(start, self.span.size_bytes) } != 0 {
            self.runtime
                .defer(Err(Error::os("munmap")(io::Error::last_os_error())));
        }
    }
}
