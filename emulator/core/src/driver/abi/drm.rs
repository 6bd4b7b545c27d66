//! The render nodes: `drm/drm.h` and `drm/amdgpu_drm.h`.

use super::Layout;

layouts! {
    DrmVersion = "struct drm_version" {
        major: u32 = "version_major", minor: u32 = "version_minor",
        patch: u32 = "version_patchlevel", pad: u32, name_length: u64 = "name_len", name: u64,
        date_length: u64 = "date_len", date: u64,
        description_length: u64 = "desc_len", description: u64 = "desc",
    }
    DrmClient = "struct drm_client" {
        index: u32 = "idx", authenticated: u32 = "auth", pid: u64, uid: u64, magic: u64,
        ioctls: u64 = "iocs",
    }
    Info = "struct drm_amdgpu_info" {
        pointer: u64 = "return_pointer", size: u32 = "return_size", query: u32,
        // For a query about engines, the first two are their kind and an instance.
        register: u32 = "read_mmr_reg.dword_offset", count: u32 = "read_mmr_reg.count",
        instance: u32 = "read_mmr_reg.instance", flags: u32 = "read_mmr_reg.flags",
    }
    DeviceInfo = "struct drm_amdgpu_info_device" {
        device_id: u32, pad_revisions: [u8; 8], pci_rev: u32, family: u32,
        num_shader_engines: u32, num_shader_arrays_per_engine: u32, gpu_counter_freq: u32,
        max_engine_clock: u64, max_memory_clock: u64, cu_active_number: u32, pad_masks: [u8; 84],
        ids_flags: u64, virtual_address_offset: u64, virtual_address_max: u64,
        virtual_address_alignment: u32, pte_fragment_size: u32, gart_page_size: u32,
        pad_memory: [u8; 8], vram_bit_width: u32, pad_graphics: [u8; 56],
        wave_front_size: u32, pad_shaders: [u8; 92], high_va_offset: u64, high_va_max: u64,
        pad_caches: [u8; 88],
    }
    EngineInfo = "struct drm_amdgpu_info_hw_ip" {
        hw_ip_version_major: u32, hw_ip_version_minor: u32, capabilities_flags: u64,
        ib_start_alignment: u32, ib_size_alignment: u32, available_rings: u32,
        ip_discovery_version: u32, userq_num_slots: u32, pad: u32,
    }

    Prime = "struct drm_prime_handle" { handle: u32, flags: u32, fd: u32 }
    GemMmap = "union drm_amdgpu_gem_mmap" { handle_then_offset: u64 = "out.addr_ptr" }
    GemVa = "struct drm_amdgpu_gem_va" {
        handle: u32, pad: u32, operation: u32, flags: u32, va: u64 = "va_address",
        offset: u64 = "offset_in_bo", size: u64 = "map_size",
        timeline_point: u64 = "vm_timeline_point", timeline_syncobj: u32 = "vm_timeline_syncobj_out",
        input_syncobjs: u32 = "num_syncobj_handles",
        input_syncobjs_pointer: u64 = "input_fence_syncobj_handles",
    }
    GemMetadata = "struct drm_amdgpu_gem_metadata" {
        handle: u32, op: u32, flags: u64 = "data.flags", tiling: u64 = "data.tiling_info",
        size: u32 = "data.data_size_bytes", data: [u8; 256] = "data.data", pad: u32,
    }
    GemOp = "struct drm_amdgpu_gem_op" {
        handle: u32, op: u32, value: u64, entries: u32 = "num_entries", must_be_zero: u32 = "padding",
    }
    GemCreateInfo = "struct drm_amdgpu_gem_create_in" {
        bo_size: u64, alignment: u64, domains: u64, domain_flags: u64,
    }

    SyncobjCreate = "struct drm_syncobj_create" { handle: u32, flags: u32 }
    TimelineWait = "struct drm_syncobj_timeline_wait" {
        handles_pointer: u64 = "handles", points_pointer: u64 = "points",
        timeout_nanos: u64 = "timeout_nsec", count: u32 = "count_handles", flags: u32,
        first_signaled: u32, pad: u32, pad_deadline: u64,
    }
}

constants! {
    info_query = "AMDGPU_INFO_" {
        ACCEL_WORKING: u32 = 0x00, HW_IP_INFO: u32 = 0x02, HW_IP_COUNT: u32 = 0x03,
        VRAM_USAGE: u32 = 0x10, GTT_USAGE: u32 = 0x11, READ_MMR_REG: u32 = 0x15,
        DEV_INFO: u32 = 0x16, VIS_VRAM_USAGE: u32 = 0x17,
    }
    hw_ip = "AMDGPU_HW_IP_" { GFX: u32 = 0, COMPUTE: u32 = 1, DMA: u32 = 2 }
    ids_flags = "AMDGPU_IDS_FLAGS_" { FUSION: u64 = 1 }

    va_op = "AMDGPU_VA_OP_" { MAP: u32 = 1, UNMAP: u32 = 2 }
    va_flags = "AMDGPU_VM_" {
        DELAY_UPDATE: u32 = 1 << 0, PAGE_READABLE: u32 = 1 << 1, PAGE_WRITEABLE: u32 = 1 << 2,
        PAGE_EXECUTABLE: u32 = 1 << 3, MTYPE_MASK: u32 = 0xf << 5, PAGE_NOALLOC: u32 = 1 << 9,
    }
    metadata_op = "AMDGPU_GEM_METADATA_OP_" { SET_METADATA: u32 = 1, GET_METADATA: u32 = 2 }
    gem_op = "AMDGPU_GEM_OP_" { GET_GEM_CREATE_INFO: u32 = 0 }
    gem_domain = "AMDGPU_GEM_DOMAIN_" { GTT: u64 = 2, VRAM: u64 = 4 }
    gem_flags = "AMDGPU_GEM_CREATE_" {
        CPU_ACCESS_REQUIRED: u64 = 1 << 0, VRAM_CLEARED: u64 = 1 << 3, VRAM_CONTIGUOUS: u64 = 1 << 5,
        VRAM_WIPE_ON_RELEASE: u64 = 1 << 9, COHERENT: u64 = 1 << 13, UNCACHED: u64 = 1 << 14,
        EXT_COHERENT: u64 = 1 << 15,
    }

    syncobj_flags = "DRM_SYNCOBJ_CREATE_" { SIGNALED: u32 = 1 }
    wait_flags = "DRM_SYNCOBJ_WAIT_FLAGS_" {
        WAIT_ALL: u32 = 1, WAIT_FOR_SUBMIT: u32 = 2, WAIT_AVAILABLE: u32 = 4, WAIT_DEADLINE: u32 = 8,
    }
}
