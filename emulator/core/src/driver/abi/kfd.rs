//! `/dev/kfd` and its topology: `linux/kfd_ioctl.h` and `linux/kfd_sysfs.h`.

use super::Layout;

layouts! {
    Version = "struct kfd_ioctl_get_version_args" {
        major: u32 = "major_version", minor: u32 = "minor_version",
    }
    AcquireVm = "struct kfd_ioctl_acquire_vm_args" { drm_fd: u32, gpu_id: u32 }
    Apertures = "struct kfd_ioctl_get_process_apertures_new_args" {
        pointer: u64 = "kfd_process_device_apertures_ptr", nodes: u32 = "num_of_nodes", pad: u32,
    }
    Aperture = "struct kfd_process_device_apertures" {
        lds_base: u64, lds_limit: u64, scratch_base: u64, scratch_limit: u64,
        gpuvm_base: u64, gpuvm_limit: u64, gpu_id: u32, pad: u32,
    }
    MemoryPolicy = "struct kfd_ioctl_set_memory_policy_args" {
        alternate_base: u64 = "alternate_aperture_base",
        alternate_size: u64 = "alternate_aperture_size",
        gpu_id: u32, default_policy: u32, alternate_policy: u32, misc_process_flag: u32,
    }
    ClockCounters = "struct kfd_ioctl_get_clock_counters_args" {
        gpu: u64 = "gpu_clock_counter", cpu: u64 = "cpu_clock_counter",
        system: u64 = "system_clock_counter", system_frequency: u64 = "system_clock_freq",
        gpu_id: u32, pad: u32,
    }
    ScratchBacking = "struct kfd_ioctl_set_scratch_backing_va_args" {
        va: u64 = "va_addr", gpu_id: u32, pad: u32,
    }
    TrapHandler = "struct kfd_ioctl_set_trap_handler_args" {
        tba: u64 = "tba_addr", tma: u64 = "tma_addr", gpu_id: u32, pad: u32,
    }
    TileConfig = "struct kfd_ioctl_get_tile_config_args" {
        tiles_pointer: u64 = "tile_config_ptr", macro_tiles_pointer: u64 = "macro_tile_config_ptr",
        tiles: u32 = "num_tile_configs", macro_tiles: u32 = "num_macro_tile_configs",
        gpu_id: u32, gb_addr_config: u32, banks: u32 = "num_banks", ranks: u32 = "num_ranks",
    }
    XnackMode = "struct kfd_ioctl_set_xnack_mode_args" { enabled: u32 = "xnack_enabled" }
    RuntimeEnable = "struct kfd_ioctl_runtime_enable_args" {
        r_debug: u64, mode: u32 = "mode_mask", capabilities: u32 = "capabilities_mask",
    }
    Profiler = "struct kfd_ioctl_profiler_args" {
        op: u32, gpu_id_or_version: u32 = "version", enable: u32 = "ptl.enable", pad: u32,
    }

    AllocMemory = "struct kfd_ioctl_alloc_memory_of_gpu_args" {
        va: u64 = "va_addr", size: u64, handle: u64, mmap_offset: u64, gpu_id: u32, flags: u32,
    }
    Handle = "struct kfd_ioctl_free_memory_of_gpu_args" { handle: u64 }
    MapMemory = "struct kfd_ioctl_map_memory_to_gpu_args" {
        handle: u64, gpu_ids_pointer: u64 = "device_ids_array_ptr",
        devices: u32 = "n_devices", done: u32 = "n_success",
    }
    AvailableMemory = "struct kfd_ioctl_get_available_memory_args" {
        available: u64, gpu_id: u32, pad: u32,
    }
    ExportDmabuf = "struct kfd_ioctl_export_dmabuf_args" {
        handle: u64, flags: u32, fd: u32 = "dmabuf_fd",
    }
    ImportDmabuf = "struct kfd_ioctl_import_dmabuf_args" {
        va: u64 = "va_addr", handle: u64, gpu_id: u32, fd: u32 = "dmabuf_fd",
    }
    DmabufInfo = "struct kfd_ioctl_get_dmabuf_info_args" {
        size: u64, metadata_pointer: u64 = "metadata_ptr", metadata_size: u32,
        gpu_id: u32, flags: u32, fd: u32 = "dmabuf_fd",
    }
    Svm = "struct kfd_ioctl_svm_args" {
        start: u64 = "start_addr", size: u64, op: u32, attributes: u32 = "nattr",
    }
    SvmAttribute = "struct kfd_ioctl_svm_attribute" { kind: u32 = "type", value: u32 }

    CreateEvent = "struct kfd_ioctl_create_event_args" {
        page: u64 = "event_page_offset", trigger_data: u32 = "event_trigger_data",
        kind: u32 = "event_type", auto_reset: u32, node: u32 = "node_id",
        id: u32 = "event_id", slot: u32 = "event_slot_index",
    }
    // Every call that takes only an id or a handle has this layout.
    Id = "struct kfd_ioctl_destroy_event_args" { id: u32 = "event_id", pad: u32 }
    WaitEvents = "struct kfd_ioctl_wait_events_args" {
        events_pointer: u64 = "events_ptr", events: u32 = "num_events", all: u32 = "wait_for_all",
        timeout_ms: u32 = "timeout", result: u32 = "wait_result",
    }
    EventData = "struct kfd_event_data" {
        last_age: u64 = "signal_event_data.last_event_age", pad_details: [u8; 32],
        id: u32 = "event_id", pad: u32,
    }
    MemoryException = "struct kfd_hsa_memory_exception_data" {
        not_present: u32 = "failure.NotPresent", read_only: u32 = "failure.ReadOnly",
        no_execute: u32 = "failure.NoExecute", imprecise: u32 = "failure.imprecise",
        va: u64, gpu_id: u32, error_type: u32 = "ErrorType",
    }

    CreateQueue = "struct kfd_ioctl_create_queue_args" {
        ring: u64 = "ring_base_address", write_pointer: u64 = "write_pointer_address",
        read_pointer: u64 = "read_pointer_address", doorbell_offset: u64,
        ring_size: u32, gpu_id: u32, kind: u32 = "queue_type", percentage: u32 = "queue_percentage",
        priority: u32 = "queue_priority", id: u32 = "queue_id",
        eop: u64 = "eop_buffer_address", eop_size: u64 = "eop_buffer_size",
        save_area: u64 = "ctx_save_restore_address", save_area_size: u32 = "ctx_save_restore_size",
        control_stack_size: u32 = "ctl_stack_size", sdma_engine: u32 = "sdma_engine_id",
        metadata_ring_size: u32,
    }
    UpdateQueue = "struct kfd_ioctl_update_queue_args" {
        ring: u64 = "ring_base_address", id: u32 = "queue_id", ring_size: u32,
        percentage: u32 = "queue_percentage", priority: u32 = "queue_priority",
    }
    CuMask = "struct kfd_ioctl_set_cu_mask_args" {
        id: u32 = "queue_id", bits: u32 = "num_cu_mask", mask_pointer: u64 = "cu_mask_ptr",
    }
}

constants! {
    alloc_flags = "KFD_IOC_ALLOC_MEM_FLAGS_" {
        VRAM: u32 = 1 << 0, GTT: u32 = 1 << 1, USERPTR: u32 = 1 << 2, DOORBELL: u32 = 1 << 3,
        MMIO_REMAP: u32 = 1 << 4, CONTIGUOUS: u32 = 1 << 23, EXT_COHERENT: u32 = 1 << 24,
        UNCACHED: u32 = 1 << 25, COHERENT: u32 = 1 << 26, AQL_QUEUE_MEM: u32 = 1 << 27,
        PUBLIC: u32 = 1 << 29, WRITABLE: u32 = 1 << 31,
    }
    svm_op = "KFD_IOCTL_SVM_OP_" { SET_ATTR: u32 = 0, GET_ATTR: u32 = 1 }
    svm_attribute = "KFD_IOCTL_SVM_ATTR_" {
        PREFERRED_LOC: u32 = 0, PREFETCH_LOC: u32 = 1, ACCESS: u32 = 2, ACCESS_IN_PLACE: u32 = 3,
        NO_ACCESS: u32 = 4, SET_FLAGS: u32 = 5, CLR_FLAGS: u32 = 6, GRANULARITY: u32 = 7,
    }
    svm_location = "KFD_IOCTL_SVM_LOCATION_" { SYSMEM: u32 = 0, UNDEFINED: u32 = u32::MAX }
    svm_flags = "KFD_IOCTL_SVM_FLAG_" { HOST_ACCESS: u32 = 1, COHERENT: u32 = 2, GPU_RO: u32 = 8 }

    event_type = "KFD_IOC_EVENT_" { SIGNAL: u32 = 0, DEBUG_EVENT: u32 = 5, MEMORY: u32 = 8 }
    wait_result = "KFD_IOC_WAIT_RESULT_" { COMPLETE: u32 = 0, TIMEOUT: u32 = 1, FAIL: u32 = 2 }
    queue_type = "KFD_IOC_QUEUE_TYPE_" {
        COMPUTE: u32 = 0, SDMA: u32 = 1, COMPUTE_AQL: u32 = 2, SDMA_XGMI: u32 = 3,
        SDMA_BY_ENG_ID: u32 = 4,
    }
    limits = "KFD_" {
        SIGNAL_EVENT_LIMIT: u32 = 4096, MIN_QUEUE_RING_SIZE: u32 = 1024,
        MAX_QUEUE_PERCENTAGE: u32 = 100, MAX_QUEUE_PRIORITY: u32 = 15,
    }
    cache_policy = "KFD_IOC_CACHE_POLICY_" { NONCOHERENT: u32 = 1 }
    runtime_mode = "KFD_RUNTIME_ENABLE_MODE_" { ENABLE_MASK: u32 = 1 }
    profiler = "KFD_IOC_PROFILER_" {
        PMC: u32 = 0, VERSION: u32 = 2, PTL_CONTROL: u32 = 3, VERSION_NUM: u32 = 1,
    }

    capability = "HSA_CAP_" {
        WATCH_POINTS_SUPPORTED: u32 = 1 << 7, WATCH_POINTS_TOTALBITS_SHIFT: u32 = 8,
        DOORBELL_TYPE_2_0: u32 = 2, DOORBELL_TYPE_TOTALBITS_SHIFT: u32 = 12,
        SVMAPI_SUPPORTED: u32 = 1 << 27, FLAGS_COHERENTHOSTACCESS: u32 = 1 << 28,
        TRAP_DEBUG_FIRMWARE_SUPPORTED: u32 = 1 << 29,
    }
    heap_type = "HSA_MEM_HEAP_TYPE_" { SYSTEM: u64 = 0, FB_PUBLIC: u64 = 1, FB_PRIVATE: u64 = 2 }
    cache_type = "HSA_CACHE_TYPE_" { DATA: u64 = 1, CPU: u64 = 4, HSACU: u64 = 8 }
    link_type = "HSA_IOLINK_TYPE_" { HYPERTRANSPORT: u32 = 1, PCIEXPRESS: u32 = 2, XGMI: u32 = 11 }
    link_flags = "HSA_IOLINK_FLAGS_" { ENABLED: u32 = 1, NON_COHERENT: u32 = 2 }
}

/// What the top two bits of an offset into `/dev/kfd` select. The GPU's id lies below them.
/// These are private to the kernel, which hands the offsets out.
pub(in crate::driver) mod kfd_offset {
    pub const KIND: u64 = 3 << 62;
    pub const MMIO: u64 = 0;
    pub const EVENTS: u64 = 2 << 62;
    pub const DOORBELL: u64 = 3 << 62;
    pub const GPU_ID_SHIFT: u32 = 46;
}
