//! Where the documented contract differs between releases. This is the only place in which a
//! check may depend on the runtime's version.

/// What one release's headers promise.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Contract {
    /// Whether `set_access` takes access away from the agents that it does not list.
    pub unlisted_agents_lose_access: bool,
    /// Whether a reservation can be made without registering it with the driver.
    pub reserves_unregistered: bool,
    /// Whether `pointer_info` describes reservations and their mappings.
    pub describes_vmem: bool,
    /// Whether IPC can go by dmabufs, which a mainline kernel has.
    pub has_dmabuf_ipc: bool,
    /// Whether managed memory has the attribute `GPU_EXEC`.
    pub has_gpu_exec: bool,
    /// Whether pages are locked through SVM, where the driver has that.
    pub locks_through_svm: bool,
    /// The flags that a pool's allocation acts on. From ROCm 6.3 it ignores the others.
    pub pool_flags: u32,
}

impl Contract {
    /// The contract of a runtime with these versions of its library and of AMD's extensions.
    /// The second tells apart the releases from 7.0 on, which share the first.
    pub fn of(library: (u64, u64), interface: Option<(u16, u16)>) -> Self {
        let since = |minor| interface >= Some((1, minor));
        Self {
            unlisted_agents_lose_access: library < (1, 14),
            reserves_unregistered: since(10),
            describes_vmem: since(12),
            has_dmabuf_ipc: library >= (1, 14),
            has_gpu_exec: library > (1, 7),
            locks_through_svm: library > (1, 5),
            pool_flags: if since(12) { 0b1111 } else { 0b111 },
        }
    }
}
