//! The plain values that calls take and return, shared by the safe and the raw layer.
//!
//! A C enum is a newtype with constants, and a flag set keeps unknown bits, because a newer
//! runtime may answer with a value that has no name here.

use std::fmt;

use hsa_sys as sys;

macro_rules! c_enums {
    ($(
        $(#[$doc:meta])*
        $type:ident { $($(#[$value_doc:meta])* $name:ident = $value:ident,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(pub u32);

        impl $type {
            $($(#[$value_doc])* pub const $name: Self = Self(sys::$value.0);)*
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.pad(stringify!($name)),)*
                    Self(other) => write!(f, "{}({other})", stringify!($type)),
                }
            }
        }
    )*};
}

c_enums! {
    /// The kind of processor behind an agent.
    DeviceType {
        /// The processors of one NUMA node.
        CPU = HSA_DEVICE_TYPE_CPU,
        /// A GPU, or one partition of it.
        GPU = HSA_DEVICE_TYPE_GPU,
        /// A signal processor.
        DSP = HSA_DEVICE_TYPE_DSP,
        /// An NPU.
        AIE = HSA_DEVICE_TYPE_AIE,
    }

    /// The address space of a pool or region. Only global memory can be allocated.
    Segment {
        /// Visible to all agents that are given access.
        GLOBAL = HSA_REGION_SEGMENT_GLOBAL,
        /// Constant while a kernel runs.
        READ_ONLY = HSA_REGION_SEGMENT_READONLY,
        /// One work-item's scratch memory.
        PRIVATE = HSA_REGION_SEGMENT_PRIVATE,
        /// One work-group's memory (LDS).
        GROUP = HSA_REGION_SEGMENT_GROUP,
        /// Kernel arguments.
        KERNARG = HSA_REGION_SEGMENT_KERNARG,
    }

    /// Whether an agent can reach a pool's memory.
    PoolAccess {
        /// It cannot.
        NEVER = HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED,
        /// It can, without asking.
        BY_DEFAULT = HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT,
        /// It can, once it is given access to an allocation.
        ON_REQUEST = HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT,
    }

    /// Which kind of agent a pool's memory is attached to.
    Location {
        /// System memory.
        CPU = HSA_AMD_MEMORY_POOL_LOCATION_CPU,
        /// A GPU's own memory.
        GPU = HSA_AMD_MEMORY_POOL_LOCATION_GPU,
    }

    /// The bus of one hop between an agent and a pool.
    LinkType {
        /// HyperTransport.
        HYPERTRANSPORT = HSA_AMD_LINK_INFO_TYPE_HYPERTRANSPORT,
        /// QuickPath Interconnect.
        QPI = HSA_AMD_LINK_INFO_TYPE_QPI,
        /// PCI Express.
        PCIE = HSA_AMD_LINK_INFO_TYPE_PCIE,
        /// InfiniBand.
        INFINIBAND = HSA_AMD_LINK_INFO_TYPE_INFINBAND,
        /// Infinity Fabric.
        XGMI = HSA_AMD_LINK_INFO_TYPE_XGMI,
    }

    /// What an agent may do with mapped virtual memory.
    Permission {
        /// Nothing.
        NONE = HSA_ACCESS_PERMISSION_NONE,
        /// Read.
        READ_ONLY = HSA_ACCESS_PERMISSION_RO,
        /// Write.
        WRITE_ONLY = HSA_ACCESS_PERMISSION_WO,
        /// Read and write.
        READ_WRITE = HSA_ACCESS_PERMISSION_RW,
    }

    /// The kind of physical memory behind a vmem handle.
    MemoryType {
        /// The driver may evict it.
        NONE = MEMORY_TYPE_NONE,
        /// It stays resident.
        PINNED = MEMORY_TYPE_PINNED,
    }

    /// How the runtime came to know an address.
    PointerType {
        /// It does not know it.
        UNKNOWN = HSA_EXT_POINTER_TYPE_UNKNOWN,
        /// Allocated from a pool or region.
        HSA = HSA_EXT_POINTER_TYPE_HSA,
        /// Locked host memory.
        LOCKED = HSA_EXT_POINTER_TYPE_LOCKED,
        /// Mapped from a dmabuf.
        GRAPHICS = HSA_EXT_POINTER_TYPE_GRAPHICS,
        /// Attached through an IPC handle.
        IPC = HSA_EXT_POINTER_TYPE_IPC,
        /// In a vmem reservation. Since ROCm 6.4, which also reports mapped addresses so.
        RESERVED_ADDR = HSA_EXT_POINTER_TYPE_RESERVED_ADDR,
        /// In a vmem mapping. Since AMD interface 1.12, which ROCm 7.2 has.
        HSA_VMEM = HSA_EXT_POINTER_TYPE_HSA_VMEM,
    }

    /// How a signal's value is compared with the one that is waited for.
    Condition {
        /// `==`
        EQUAL = HSA_SIGNAL_CONDITION_EQ,
        /// `!=`
        NOT_EQUAL = HSA_SIGNAL_CONDITION_NE,
        /// `<`
        LESS = HSA_SIGNAL_CONDITION_LT,
        /// `>=`
        AT_LEAST = HSA_SIGNAL_CONDITION_GTE,
    }
}

bitflags::bitflags! {
    /// The coherence of a global pool or region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct GlobalFlags: u32 {
        /// Can hold kernel arguments.
        const KERNARG = sys::HSA_REGION_GLOBAL_FLAG_KERNARG.0;
        /// Coherent between agents while kernels run.
        const FINE = sys::HSA_REGION_GLOBAL_FLAG_FINE_GRAINED.0;
        /// Coherent only between kernels and copies.
        const COARSE = sys::HSA_REGION_GLOBAL_FLAG_COARSE_GRAINED.0;
        /// Fine-grained, with atomics at system scope. Since ROCm 6.0.
        const EXTENDED_FINE = sys::HSA_REGION_GLOBAL_FLAG_EXTENDED_SCOPE_FINE_GRAINED.0;
        const _ = !0;
    }

    /// Options for an allocation from a pool.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct AllocFlags: u32 {
        /// Keep PCIe's ordering rules. Since ROCm 6.0.
        const PCIE = sys::HSA_AMD_MEMORY_POOL_PCIE_FLAG.0;
        /// Physically contiguous, where the driver can. Since ROCm 6.3.
        const CONTIGUOUS = sys::HSA_AMD_MEMORY_POOL_CONTIGUOUS_FLAG.0;
        /// May hold GPU code. Since ROCm 6.3.
        const EXECUTABLE = sys::HSA_AMD_MEMORY_POOL_EXECUTABLE_FLAG.0;
        /// Bypasses the GPU's caches. In ROCm 7.2; 6.3 and 6.4 ignore it.
        const UNCACHED = sys::HSA_AMD_MEMORY_POOL_UNCACHED_FLAG.0;
        const _ = !0;
    }

    /// Options for a reservation of addresses.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct ReserveFlags: u64 {
        /// Leave the driver out: the range is ordinary host memory, readable and writable, from
        /// which HIP makes managed memory. Since ROCm 7.0; earlier releases ignore it.
        const NO_REGISTER = sys::HSA_AMD_VMEM_ADDRESS_NO_REGISTER.0 as u64;
        const _ = !0;
    }

    /// Options for an export as a dmabuf. Since ROCm 7.0.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct DmabufFlags: u64 {
        /// Another device will reach the memory over PCIe. A GPU with a small BAR refuses with
        /// [`Status::NOT_SUPPORTED`](crate::Status::NOT_SUPPORTED).
        const PCIE = sys::HSA_AMD_DMABUF_MAPPING_TYPE_PCIE.0 as u64;
        const _ = !0;
    }
}

/// One hop on the way from an agent to a pool. A figure that the driver does not know is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The bus.
    pub link_type: LinkType,
    /// The least latency.
    pub min_latency_ns: u32,
    /// The greatest latency.
    pub max_latency_ns: u32,
    /// The least bandwidth.
    pub min_bandwidth_mb_s: u32,
    /// The greatest bandwidth.
    pub max_bandwidth_mb_s: u32,
    /// Whether 32-bit atomics cross it.
    pub atomics_32: bool,
    /// Whether 64-bit atomics cross it.
    pub atomics_64: bool,
    /// Whether it keeps caches coherent.
    pub coherent: bool,
    /// The NUMA distance.
    pub numa_distance: u32,
}

/// The version of the runtime library, which is not ROCm's: ROCm 5.2, 6.0, 6.1, 6.3, 6.4 and 7.2
/// ship 1.5, 1.12, 1.13, 1.14, 1.15 and 1.18.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The first number.
    pub major: u32,
    /// The second number.
    pub minor: u32,
    /// The third number.
    pub patch: u32,
}

impl Version {
    /// Reads the numbers that a build version such as `1.14.0-rocm-rel-6.3` starts with.
    pub(crate) fn from_build_version(text: &str) -> Option<Self> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        Some(Self {
            major: numbers.next()?.ok()?,
            minor: numbers.next()?.ok()?,
            patch: numbers.next()?.ok()?,
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// Where a GPU sits on the PCI bus. The partitions of one card share an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    /// The PCI domain.
    pub domain: u32,
    /// Bus (bits 15 to 8), device (7 to 3) and function (2 to 0).
    pub bdf: u16,
}

impl PciAddress {
    /// The address of the whole card: a partition has its number in the function's bits.
    pub(crate) fn card(self) -> Self {
        Self {
            bdf: self.bdf & !7,
            ..self
        }
    }
}

/// As in sysfs: `0000:03:00.0`.
impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bus, slot] = self.bdf.to_be_bytes();
        let (device, function) = (slot >> 3, slot & 7);
        write!(f, "{:04x}:{bus:02x}:{device:02x}.{function}", self.domain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_start_of_the_build_version() {
        let version = Version::from_build_version("1.14.0-local-build-7").unwrap();
        assert_eq!(version.to_string(), "1.14.0");
        assert_eq!(Version::from_build_version("unknown"), None);
    }

    #[test]
    fn a_pci_address_prints_as_in_sysfs() {
        let (domain, bdf) = (1, 0xc30a);
        assert_eq!(PciAddress { domain, bdf }.to_string(), "0001:c3:01.2");
    }
}
