//! The structures that cross between a program and the driver, named as in the kernel's headers.
//!
//! None has implicit padding, so each is its fields end to end, little-endian.

use std::fmt::{self, Write};

/// A value with a fixed encoding.
pub(super) trait Layout: Sized {
    const BYTES: usize;
    /// Reads from the start of `bytes`, which holds at least [`BYTES`](Self::BYTES).
    fn decode(bytes: &[u8]) -> Self;
    /// Writes to the start of `bytes`, which holds at least [`BYTES`](Self::BYTES).
    fn encode(&self, bytes: &mut [u8]);

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; Self::BYTES];
        self.encode(&mut bytes);
        bytes
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Layout for $integer {
            const BYTES: usize = size_of::<Self>();

            fn decode(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|index| bytes[index]))
            }

            fn encode(&self, bytes: &mut [u8]) {
                bytes[..Self::BYTES].copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}

integers!(u16, u32, u64);

/// Declares structures that encode themselves, and print as `name=0x…` for the driver log.
macro_rules! layouts {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub(super) struct $name {
            $(pub $field: $type),*
        }

        #[allow(unused_assignments, reason = "the offset past the last field")]
        impl Layout for $name {
            const BYTES: usize = 0 $(+ <$type>::BYTES)*;

            fn decode(bytes: &[u8]) -> Self {
                let mut at = 0;
                $(let $field = <$type>::decode(&bytes[at..]); at += <$type>::BYTES;)*
                Self { $($field),* }
            }

            fn encode(&self, bytes: &mut [u8]) {
                let mut at = 0;
                $(self.$field.encode(&mut bytes[at..]); at += <$type>::BYTES;)*
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write_fields(f, &[$((stringify!($field), self.$field.into())),*])
            }
        }
    )*};
}

fn write_fields(f: &mut fmt::Formatter<'_>, fields: &[(&str, u64)]) -> fmt::Result {
    for (index, (name, value)) in fields.iter().filter(|(name, _)| *name != "pad").enumerate() {
        if index > 0 {
            f.write_char(' ')?;
        }
        write!(f, "{name}={value:#x}")?;
    }
    Ok(())
}

layouts! {
    Version { major: u32, minor: u32 }
    Id { id: u32, pad: u32 }
    Handle { handle: u64 }

    AcquireVm { drm_fd: u32, gpu_id: u32 }
    Apertures { pointer: u64, nodes: u32, pad: u32 }
    Aperture {
        lds_base: u64, lds_limit: u64, scratch_base: u64, scratch_limit: u64,
        gpuvm_base: u64, gpuvm_limit: u64, gpu_id: u32, pad: u32,
    }
    MemoryPolicy {
        alternate_base: u64, alternate_size: u64,
        gpu_id: u32, default_policy: u32, alternate_policy: u32, pad: u32,
    }
    ClockCounters { gpu: u64, cpu: u64, system: u64, system_frequency: u64, gpu_id: u32, pad: u32 }
    ScratchBacking { va: u64, gpu_id: u32, pad: u32 }
    TrapHandler { tba: u64, tma: u64, gpu_id: u32, pad: u32 }
    TileConfig {
        tiles_pointer: u64, macro_tiles_pointer: u64, tiles: u32, macro_tiles: u32,
        gpu_id: u32, gb_addr_config: u32, banks: u32, ranks: u32,
    }
    XnackMode { enabled: u32 }
    RuntimeEnable { r_debug: u64, mode: u32, capabilities: u32 }

    AllocMemory { va: u64, size: u64, handle: u64, mmap_offset: u64, gpu_id: u32, flags: u32 }
    MapMemory { handle: u64, gpu_ids_pointer: u64, devices: u32, done: u32 }
    AvailableMemory { available: u64, gpu_id: u32, pad: u32 }
    ExportDmabuf { handle: u64, flags: u32, fd: u32 }
    ImportDmabuf { va: u64, handle: u64, gpu_id: u32, fd: u32 }
    DmabufInfo { size: u64, metadata_pointer: u64, metadata_size: u32, gpu_id: u32, flags: u32, fd: u32 }
    Svm { start: u64, size: u64, op: u32, attributes: u32 }
    SvmAttribute { kind: u32, value: u32 }
    Mmap { offset: u64, length: u64, address: u64 }

    CreateEvent {
        page: u64, trigger_data: u32, kind: u32, auto_reset: u32, node: u32, id: u32, slot: u32,
    }
    WaitEvents { events_pointer: u64, events: u32, all: u32, timeout_ms: u32, result: u32 }
    MemoryException {
        not_present: u32, read_only: u32, no_execute: u32, imprecise: u32,
        va: u64, gpu_id: u32, error_type: u32,
    }

    CreateQueue {
        ring: u64, write_pointer: u64, read_pointer: u64, doorbell_offset: u64,
        ring_size: u32, gpu_id: u32, kind: u32, percentage: u32, priority: u32, id: u32,
        eop: u64, eop_size: u64, save_area: u64, save_area_size: u32, control_stack_size: u32,
        sdma_engine: u32, pad: u32,
    }
    UpdateQueue { ring: u64, id: u32, ring_size: u32, percentage: u32, priority: u32 }
    CuMask { id: u32, bits: u32, mask_pointer: u64 }

    DrmVersion {
        major: u32, minor: u32, patch: u32, pad: u32, name_length: u64, name: u64,
        date_length: u64, date: u64, description_length: u64, description: u64,
    }
    DrmClient { index: u32, authenticated: u32, pid: u64, uid: u64, magic: u64, ioctls: u64 }
    Prime { handle: u32, flags: u32, fd: u32 }
    GemMmap { handle_then_offset: u64 }
    GemVa { handle: u32, pad: u32, operation: u32, flags: u32, va: u64, offset: u64, size: u64 }
    Info { pointer: u64, size: u32, query: u32, register: u32, count: u32, instance: u32, flags: u32 }
}

/// Flags of [`AllocMemory`].
pub(super) mod alloc_flags {
    pub const VRAM: u32 = 1 << 0;
    pub const GTT: u32 = 1 << 1;
    pub const USERPTR: u32 = 1 << 2;
    pub const DOORBELL: u32 = 1 << 3;
    pub const MMIO_REMAP: u32 = 1 << 4;
    pub const AQL_QUEUE_MEM: u32 = 1 << 27;
    pub const PUBLIC: u32 = 1 << 29;
    pub const WRITABLE: u32 = 1 << 31;
}

/// What the top two bits of an offset into `/dev/kfd` select. The GPU's id lies below them.
pub(super) mod kfd_offset {
    pub const KIND: u64 = 3 << 62;
    pub const MMIO: u64 = 0;
    pub const EVENTS: u64 = 2 << 62;
    pub const DOORBELL: u64 = 3 << 62;
    pub const GPU_ID_SHIFT: u32 = 46;
}

/// `O_CLOEXEC`, as the calls that export a dmabuf take it.
pub(super) const CLOSE_ON_EXEC: u32 = 0o2_000_000;
