//! The calls that the driver answers.

use std::fmt;

use crate::Errno;

/// The device that takes a request, and the request's number there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Number {
    Kfd(u8),
    Drm(u8),
    NotAnIoctl,
}

macro_rules! calls {
    ($($variant:ident $name:literal $number:expr, $size:literal, $errno:ident;)*) => {
        /// A kind of driver call: an ioctl on `/dev/kfd` or a render node, or a mapping of either.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
        }

        impl Call {
            /// Every call.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            /// The name of every call, as fault specs and the driver log spell it.
            pub const NAMES: &[&str] = &[$($name),*];

            /// The error that an injected fault gives when its spec names none.
            pub fn usual_errno(self) -> Errno {
                match self { $(Self::$variant => Errno::$errno),* }
            }

            #[allow(dead_code)]
            pub(crate) fn number(self) -> Number {
                use Number::*;
                match self { $(Self::$variant => $number),* }
            }

            /// The size of the kernel's own argument structure.
            #[allow(dead_code)]
            pub(crate) fn argument_bytes(self) -> usize {
                match self { $(Self::$variant => $size),* }
            }
        }
    };
}

calls! {
    GetVersion "get-version" Kfd(0x01), 8, EINVAL;
    CreateQueue "create-queue" Kfd(0x02), 96, ENOMEM;
    DestroyQueue "destroy-queue" Kfd(0x03), 8, ETIME;
    SetMemoryPolicy "set-memory-policy" Kfd(0x04), 32, EINVAL;
    GetClockCounters "get-clock-counters" Kfd(0x05), 40, EINVAL;
    UpdateQueue "update-queue" Kfd(0x07), 24, EINVAL;
    CreateEvent "create-event" Kfd(0x08), 32, ENOMEM;
    DestroyEvent "destroy-event" Kfd(0x09), 8, EINVAL;
    SetEvent "set-event" Kfd(0x0a), 8, EINVAL;
    ResetEvent "reset-event" Kfd(0x0b), 8, EINVAL;
    WaitEvents "wait-events" Kfd(0x0c), 24, ENOMEM;
    SetScratchBackingVa "set-scratch-backing-va" Kfd(0x11), 16, EINVAL;
    GetTileConfig "get-tile-config" Kfd(0x12), 40, EINVAL;
    SetTrapHandler "set-trap-handler" Kfd(0x13), 24, EINVAL;
    GetProcessAperturesNew "get-process-apertures-new" Kfd(0x14), 16, ENOMEM;
    AcquireVm "acquire-vm" Kfd(0x15), 8, ENOMEM;
    AllocMemoryOfGpu "alloc-memory-of-gpu" Kfd(0x16), 40, ENOMEM;
    FreeMemoryOfGpu "free-memory-of-gpu" Kfd(0x17), 8, EBUSY;
    MapMemoryToGpu "map-memory-to-gpu" Kfd(0x18), 24, ENOMEM;
    UnmapMemoryFromGpu "unmap-memory-from-gpu" Kfd(0x19), 24, ENOMEM;
    SetCuMask "set-cu-mask" Kfd(0x1a), 16, ENOMEM;
    GetDmabufInfo "get-dmabuf-info" Kfd(0x1c), 32, EINVAL;
    ImportDmabuf "import-dmabuf" Kfd(0x1d), 24, ENOMEM;
    Svm "svm" Kfd(0x20), 24, ENOMEM;
    SetXnackMode "set-xnack-mode" Kfd(0x21), 4, EPERM;
    AvailableMemory "available-memory" Kfd(0x23), 16, EINVAL;
    ExportDmabuf "export-dmabuf" Kfd(0x24), 16, EMFILE;
    RuntimeEnable "runtime-enable" Kfd(0x25), 16, EBUSY;
    DrmVersion "drm-version" Drm(0x00), 64, EINVAL;
    DrmGetClient "drm-get-client" Drm(0x05), 40, EINVAL;
    GemClose "gem-close" Drm(0x09), 8, EINVAL;
    PrimeHandleToFd "prime-handle-to-fd" Drm(0x2d), 12, EMFILE;
    PrimeFdToHandle "prime-fd-to-handle" Drm(0x2e), 12, ENOMEM;
    AmdgpuGemMmap "amdgpu-gem-mmap" Drm(0x41), 8, ENOENT;
    AmdgpuInfo "amdgpu-info" Drm(0x45), 32, EINVAL;
    AmdgpuGemVa "amdgpu-gem-va" Drm(0x48), 40, ENOMEM;
    Mmap "mmap" NotAnIoctl, 0, ENOMEM;
}

impl Call {
    /// The call's name, as fault specs and the driver log spell it.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
