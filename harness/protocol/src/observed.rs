//! What an emulated driver tells an observer, read from the lines that its `OBSERVE_SYMBOL` describes.

use crate::results::Reference;

/// An event of the driver, other than a call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Observed {
    Reference(ReferenceChange),
    /// A KFD handle has been made for a buffer.
    Buffer {
        buffer: u64,
        bytes: u64,
        /// Where GPUs map it; 0 for a vmem handle.
        address: u64,
        /// None for the host's memory.
        gpu: Option<u32>,
    },
    /// What all processes have taken of the host's memory, and of one GPU's.
    Usage {
        host_bytes: u64,
        gpu: u32,
        vram_bytes: u64,
        vram_limit_bytes: u64,
    },
    Fault {
        gpu: u32,
        address: u64,
    },
    SkippedKernel,
}

/// A reference to a buffer has been taken or dropped.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ReferenceChange {
    pub kind: Reference,
    /// Tells it from others of its kind.
    pub key: u64,
    pub buffer: u64,
    /// Bytes for a mapping, and otherwise 1 or -1.
    pub count: i64,
    pub vram_bytes: u64,
    pub gtt_bytes: u64,
}

impl Observed {
    pub fn parse(line: &str) -> Option<Self> {
        Some(match Vec::from_iter(line.split('\t'))[..] {
            ["reference", kind, key, count, buffer, vram, gtt] => {
                Self::Reference(ReferenceChange {
                    kind: kind.parse().ok()?,
                    key: key.parse().ok()?,
                    buffer: buffer.parse().ok()?,
                    count: count.parse().ok()?,
                    vram_bytes: vram.parse().ok()?,
                    gtt_bytes: gtt.parse().ok()?,
                })
            }
            ["buffer", buffer, bytes, address, gpu] => Self::Buffer {
                buffer: buffer.parse().ok()?,
                bytes: bytes.parse().ok()?,
                address: address.parse().ok()?,
                gpu: gpu.parse().ok(),
            },
            ["usage", host, gpu, vram, limit] => Self::Usage {
                host_bytes: host.parse().ok()?,
                gpu: gpu.parse().ok()?,
                vram_bytes: vram.parse().ok()?,
                vram_limit_bytes: limit.parse().ok()?,
            },
            ["fault", gpu, address] => Self::Fault {
                gpu: gpu.parse().ok()?,
                address: address.parse().ok()?,
            },
            ["skipped-kernel"] => Self::SkippedKernel,
            _ => return None,
        })
    }
}
