//! Attributes for the `*_info` methods of [`Api`](super::Api), each with its type.
//!
//! A release that predates an attribute answers `INVALID_ARGUMENT`.

use std::marker::PhantomData;

use hsa_sys as sys;

use super::{Agent, Pool, Region};
use crate::{DeviceType, GlobalFlags, Location, PoolAccess, Segment};

/// An attribute of an `Of`, whose value is a `T`.
pub struct Attribute<Of, T> {
    pub(super) id: u32,
    pub(super) decode: fn(&Answer) -> T,
    of: PhantomData<Of>,
}

impl<Of, T> Clone for Attribute<Of, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Of, T> Copy for Attribute<Of, T> {}

/// Stands for the runtime as a whole in an [`Attribute`].
#[derive(Debug)]
pub enum System {}

/// Zeroed room for the largest attribute, so that no query can overrun its output.
#[repr(C, align(8))]
pub(super) struct Answer(pub(super) [u8; 64]);

impl Answer {
    fn bytes<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|index| self.0[index])
    }

    fn bool(&self) -> bool {
        self.0[0] != 0
    }

    fn u16(&self) -> u16 {
        u16::from_ne_bytes(self.bytes())
    }

    fn u32(&self) -> u32 {
        u32::from_ne_bytes(self.bytes())
    }

    fn u64(&self) -> u64 {
        u64::from_ne_bytes(self.bytes())
    }

    fn usize(&self) -> usize {
        usize::from_ne_bytes(self.bytes())
    }

    fn text(&self) -> String {
        let text = self.0.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(text).into_owned()
    }

    fn global_flags(&self) -> GlobalFlags {
        GlobalFlags::from_bits_retain(self.u32())
    }
}

macro_rules! attributes {
    ($(
        $(#[$doc:meta])*
        $module:ident of $of:ty { $($name:ident: $type:ty = $id:ident, $decode:expr;)* }
    )*) => {$(
        $(#[$doc])*
        pub mod $module {
            use super::*;
            $(
                #[doc = concat!("`", stringify!($id), "`")]
                pub const $name: Attribute<$of, $type> =
                    Attribute { id: sys::$id.0, decode: $decode, of: PhantomData };
            )*
        }
    )*};
}

attributes! {
    /// Attributes of the runtime. `VERSION_*` is the HSA specification's version.
    system of System {
        VERSION_MAJOR: u16 = HSA_SYSTEM_INFO_VERSION_MAJOR, Answer::u16;
        VERSION_MINOR: u16 = HSA_SYSTEM_INFO_VERSION_MINOR, Answer::u16;
        TIMESTAMP: u64 = HSA_SYSTEM_INFO_TIMESTAMP, Answer::u64;
        TIMESTAMP_FREQUENCY: u64 = HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY, Answer::u64;
        SVM_SUPPORTED: bool = HSA_AMD_SYSTEM_INFO_SVM_SUPPORTED, Answer::bool;
        SVM_ACCESSIBLE_BY_DEFAULT: bool = HSA_AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT, Answer::bool;
        DMABUF_SUPPORTED: bool = HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED, Answer::bool;
        VMEM_SUPPORTED: bool = HSA_AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED, Answer::bool;
        XNACK_ENABLED: bool = HSA_AMD_SYSTEM_INFO_XNACK_ENABLED, Answer::bool;
        EXT_VERSION_MAJOR: u16 = HSA_AMD_SYSTEM_INFO_EXT_VERSION_MAJOR, Answer::u16;
        EXT_VERSION_MINOR: u16 = HSA_AMD_SYSTEM_INFO_EXT_VERSION_MINOR, Answer::u16;
    }

    /// Attributes of an agent.
    agent of Agent {
        NAME: String = HSA_AGENT_INFO_NAME, Answer::text;
        PRODUCT_NAME: String = HSA_AMD_AGENT_INFO_PRODUCT_NAME, Answer::text;
        UUID: String = HSA_AMD_AGENT_INFO_UUID, Answer::text;
        DEVICE: DeviceType = HSA_AGENT_INFO_DEVICE, |answer| DeviceType(answer.u32());
        PROFILE: u32 = HSA_AGENT_INFO_PROFILE, Answer::u32;
        NODE: u32 = HSA_AGENT_INFO_NODE, Answer::u32;
        CHIP_ID: u32 = HSA_AMD_AGENT_INFO_CHIP_ID, Answer::u32;
        DRIVER_NODE_ID: u32 = HSA_AMD_AGENT_INFO_DRIVER_NODE_ID, Answer::u32;
        DRIVER_UID: u32 = HSA_AMD_AGENT_INFO_DRIVER_UID, Answer::u32;
        BDFID: u32 = HSA_AMD_AGENT_INFO_BDFID, Answer::u32;
        DOMAIN: u32 = HSA_AMD_AGENT_INFO_DOMAIN, Answer::u32;
        SVM_DIRECT_HOST_ACCESS: bool = HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS, Answer::bool;
        MEMORY_AVAIL: u64 = HSA_AMD_AGENT_INFO_MEMORY_AVAIL, Answer::u64;
        NEAREST_CPU: Agent = HSA_AMD_AGENT_INFO_NEAREST_CPU, |answer| Agent(answer.u64());
        MEMORY_PROPERTIES: [u8; 8] = HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES, Answer::bytes;
        SCRATCH_LIMIT_MAX: u64 = HSA_AMD_AGENT_INFO_SCRATCH_LIMIT_MAX, Answer::u64;
        SCRATCH_LIMIT_CURRENT: u64 = HSA_AMD_AGENT_INFO_SCRATCH_LIMIT_CURRENT, Answer::u64;
    }

    /// Attributes of a region.
    region of Region {
        SEGMENT: Segment = HSA_REGION_INFO_SEGMENT, |answer| Segment(answer.u32());
        GLOBAL_FLAGS: GlobalFlags = HSA_REGION_INFO_GLOBAL_FLAGS, Answer::global_flags;
        SIZE: usize = HSA_REGION_INFO_SIZE, Answer::usize;
        ALLOC_MAX_SIZE: usize = HSA_REGION_INFO_ALLOC_MAX_SIZE, Answer::usize;
        ALLOC_ALLOWED: bool = HSA_REGION_INFO_RUNTIME_ALLOC_ALLOWED, Answer::bool;
        ALLOC_GRANULE: usize = HSA_REGION_INFO_RUNTIME_ALLOC_GRANULE, Answer::usize;
        ALLOC_ALIGNMENT: usize = HSA_REGION_INFO_RUNTIME_ALLOC_ALIGNMENT, Answer::usize;
        HOST_ACCESSIBLE: bool = HSA_AMD_REGION_INFO_HOST_ACCESSIBLE, Answer::bool;
    }

    /// Attributes of a pool.
    pool of Pool {
        SEGMENT: Segment = HSA_AMD_MEMORY_POOL_INFO_SEGMENT, |answer| Segment(answer.u32());
        GLOBAL_FLAGS: GlobalFlags = HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, Answer::global_flags;
        SIZE: usize = HSA_AMD_MEMORY_POOL_INFO_SIZE, Answer::usize;
        ALLOC_MAX_SIZE: usize = HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE, Answer::usize;
        ALLOC_ALLOWED: bool = HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED, Answer::bool;
        ALLOC_GRANULE: usize = HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE, Answer::usize;
        ALLOC_REC_GRANULE: usize = HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_REC_GRANULE, Answer::usize;
        ALLOC_ALIGNMENT: usize = HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT, Answer::usize;
        ACCESSIBLE_BY_ALL: bool = HSA_AMD_MEMORY_POOL_INFO_ACCESSIBLE_BY_ALL, Answer::bool;
        LOCATION: Location = HSA_AMD_MEMORY_POOL_INFO_LOCATION, |answer| Location(answer.u32());
    }

    /// Attributes of the way from an agent to a pool.
    agent_pool of (Agent, Pool) {
        ACCESS: PoolAccess = HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS, |answer| PoolAccess(answer.u32());
        NUM_LINK_HOPS: u32 = HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS, Answer::u32;
    }
}
