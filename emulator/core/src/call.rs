//! The calls that the driver answers.

use std::fmt;

use crate::{Errno, Profile};

/// The device that takes a request, and the request's number there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Number {
    Kfd(u8),
    Drm(u8),
    NotAnIoctl,
}

macro_rules! calls {
    ($($variant:ident $name:literal $number:expr, $errno:ident;)*) => {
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

            pub(crate) fn number(self) -> Number {
                use Number::*;
                match self { $(Self::$variant => $number),* }
            }
        }
    };
}

calls! {
    GetVersion "get-version" Kfd(0x01), EINVAL;
    CreateQueue "create-queue" Kfd(0x02), ENOMEM;
    DestroyQueue "destroy-queue" Kfd(0x03), ETIME;
    SetMemoryPolicy "set-memory-policy" Kfd(0x04), EINVAL;
    GetClockCounters "get-clock-counters" Kfd(0x05), EINVAL;
    UpdateQueue "update-queue" Kfd(0x07), EINVAL;
    CreateEvent "create-event" Kfd(0x08), ENOMEM;
    DestroyEvent "destroy-event" Kfd(0x09), EINVAL;
    SetEvent "set-event" Kfd(0x0a), EINVAL;
    ResetEvent "reset-event" Kfd(0x0b), EINVAL;
    WaitEvents "wait-events" Kfd(0x0c), ENOMEM;
    SetScratchBackingVa "set-scratch-backing-va" Kfd(0x11), EINVAL;
    GetTileConfig "get-tile-config" Kfd(0x12), EINVAL;
    SetTrapHandler "set-trap-handler" Kfd(0x13), EINVAL;
    GetProcessAperturesNew "get-process-apertures-new" Kfd(0x14), ENOMEM;
    AcquireVm "acquire-vm" Kfd(0x15), ENOMEM;
    AllocMemoryOfGpu "alloc-memory-of-gpu" Kfd(0x16), ENOMEM;
    FreeMemoryOfGpu "free-memory-of-gpu" Kfd(0x17), EBUSY;
    MapMemoryToGpu "map-memory-to-gpu" Kfd(0x18), ENOMEM;
    UnmapMemoryFromGpu "unmap-memory-from-gpu" Kfd(0x19), ENOMEM;
    SetCuMask "set-cu-mask" Kfd(0x1a), ENOMEM;
    GetDmabufInfo "get-dmabuf-info" Kfd(0x1c), EINVAL;
    ImportDmabuf "import-dmabuf" Kfd(0x1d), ENOMEM;
    Svm "svm" Kfd(0x20), ENOMEM;
    SetXnackMode "set-xnack-mode" Kfd(0x21), EPERM;
    AvailableMemory "available-memory" Kfd(0x23), EINVAL;
    ExportDmabuf "export-dmabuf" Kfd(0x24), EMFILE;
    RuntimeEnable "runtime-enable" Kfd(0x25), EBUSY;
    Profiler "profiler" Kfd(0x28), EINVAL;
    IpcImportHandle "ipc-import-handle" Kfd(0x80), ENOMEM;
    IpcExportHandle "ipc-export-handle" Kfd(0x81), ENOMEM;
    DrmVersion "drm-version" Drm(0x00), EINVAL;
    DrmGetClient "drm-get-client" Drm(0x05), EINVAL;
    GemClose "gem-close" Drm(0x09), EINVAL;
    PrimeHandleToFd "prime-handle-to-fd" Drm(0x2d), EMFILE;
    PrimeFdToHandle "prime-fd-to-handle" Drm(0x2e), ENOMEM;
    AmdgpuGemMmap "amdgpu-gem-mmap" Drm(0x41), ENOENT;
    AmdgpuInfo "amdgpu-info" Drm(0x45), EINVAL;
    AmdgpuGemMetadata "amdgpu-gem-metadata" Drm(0x46), ENOMEM;
    AmdgpuGemVa "amdgpu-gem-va" Drm(0x48), ENOMEM;
    AmdgpuGemOp "amdgpu-gem-op" Drm(0x50), ENOENT;
    SyncobjCreate "syncobj-create" Drm(0xbf), ENOMEM;
    SyncobjDestroy "syncobj-destroy" Drm(0xc0), EINVAL;
    SyncobjTimelineWait "syncobj-timeline-wait" Drm(0xca), ENOMEM;
    Mmap "mmap" NotAnIoctl, ENOMEM;
}

impl Call {
    /// The call's name, as fault specs and the driver log spell it.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// Whether it can change the process's VRAM or page tables.
    pub(crate) fn changes_usage(self) -> bool {
        matches!(
            self,
            Self::AllocMemoryOfGpu
                | Self::FreeMemoryOfGpu
                | Self::MapMemoryToGpu
                | Self::UnmapMemoryFromGpu
                | Self::Svm
                | Self::GemClose
                | Self::AmdgpuGemVa
        )
    }

    /// Whether a machine's driver has the call.
    pub(crate) fn exists_on(self, profile: &Profile) -> bool {
        let since_kfd_minor = match self {
            Self::IpcImportHandle | Self::IpcExportHandle => return profile.legacy_ipc,
            Self::Svm | Self::SetXnackMode => 5,
            Self::AvailableMemory => 9,
            Self::ExportDmabuf => 12,
            Self::RuntimeEnable => 13,
            Self::Profiler => 23,
            _ => 1,
        };
        since_kfd_minor <= profile.kfd_minor
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
