//! The IPC calls of AMD's own driver: the `kfd_ioctl.h` of libhsakmt.

use super::Layout;

layouts! {
    IpcExport = "struct kfd_ioctl_ipc_export_handle_args" {
        handle: u64, share_low: u64 = "share_handle[0]", share_high: u64 = "share_handle[2]",
        gpu_id: u32, flags: u32,
    }
    IpcImport = "struct kfd_ioctl_ipc_import_handle_args" {
        handle: u64, va: u64 = "va_addr", mmap_offset: u64,
        share_low: u64 = "share_handle[0]", share_high: u64 = "share_handle[2]",
        gpu_id: u32, flags: u32,
    }
}
