/* Planted faults in the vmem calls, for the runtimes that have them. */

#include "planted.h"

#include <unistd.h>

#if HAS_INTERFACE(6)

hsa_status_t hsa_amd_vmem_address_reserve_align(void **start, size_t size, uint64_t hint,
                                                uint64_t alignment, uint64_t flags) {
    /* No more than 2 MiB of alignment is passed on. */
    if (planted[ALIGNMENT_CAPPED] && alignment > 2 * MIB) alignment = 2 * MIB;
    return REAL(hsa_amd_vmem_address_reserve_align)(start, size, hint, alignment, flags);
}

#endif

#if HAS_INTERFACE(4)

typedef hsa_amd_vmem_alloc_handle_t handle_t;

static _Atomic uint64_t newest_handle;

/* A reservation fails while another thread is making one. */
hsa_status_t hsa_amd_vmem_address_reserve(void **start, size_t size, uint64_t hint, uint64_t flags) {
    static atomic_int inside;
    if (planted[RESERVE_RACES]) {
        bool is_alone = inside++ == 0;
        usleep(2000);
        inside--;
        if (!is_alone) return HSA_STATUS_ERROR;
    }
    return REAL(hsa_amd_vmem_address_reserve)(start, size, hint, flags);
}

/* After ROCm/rocm-systems issue 10604: each live handle holds a descriptor, so that about a
 * thousand of them are "out of memory". */
hsa_status_t hsa_amd_vmem_handle_create(hsa_amd_memory_pool_t pool, size_t size,
                                        hsa_amd_memory_type_t type, uint64_t flags, handle_t *handle) {
    hsa_status_t status = REAL(hsa_amd_vmem_handle_create)(pool, size, type, flags, handle);
    if (planted[RELEASE_HITS_BYSTANDER] && status == HSA_STATUS_SUCCESS) newest_handle = handle->handle;
    /* The path for a refusal forgets a descriptor. */
    if (planted[REFUSAL_LEAKS] && status == HSA_STATUS_ERROR_OUT_OF_RESOURCES) dup(STDERR_FILENO);
    if (!planted[HANDLE_HOLDS_DESCRIPTOR] || status != HSA_STATUS_SUCCESS) return status;

    int descriptor;
    if (REAL(hsa_amd_vmem_export_shareable_handle)(&descriptor, *handle, 0) != HSA_STATUS_SUCCESS) {
        REAL(hsa_amd_vmem_handle_release)(*handle);
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    }
    note(handle->handle, descriptor);
    return status;
}

hsa_status_t hsa_amd_vmem_handle_release(handle_t handle) {
    uint64_t descriptor;
    if (planted[HANDLE_HOLDS_DESCRIPTOR] && take_note(handle.handle, 1, &descriptor)) close(descriptor);
    /* One release in 8 does nothing, which leaks VRAM and nothing else. */
    if (planted[RELEASE_DROPPED] && EVERY(8)) return HSA_STATUS_SUCCESS;
    /* A handle is released only when the next one is. */
    static _Atomic uint64_t pending;
    if (planted[RELEASE_DEFERRED] && !(handle.handle = atomic_exchange(&pending, handle.handle)))
        return HSA_STATUS_SUCCESS;
    hsa_status_t status = REAL(hsa_amd_vmem_handle_release)(handle);
    /* A search for what is no handle ends at the newest one, which is released in its place. */
    if (planted[RELEASE_HITS_BYSTANDER] && status != HSA_STATUS_SUCCESS &&
        info_of((void *)handle.handle).type == HSA_EXT_POINTER_TYPE_HSA)
        REAL(hsa_amd_vmem_handle_release)((handle_t){newest_handle});
    return status;
}

hsa_status_t hsa_amd_vmem_retain_alloc_handle(handle_t *handle, void *address) {
    hsa_status_t status = REAL(hsa_amd_vmem_retain_alloc_handle)(handle, address);
    /* The path for a block, which is no mapping, forgets a descriptor. */
    if (planted[REFUSED_RETAIN_LEAKS] && status != HSA_STATUS_SUCCESS &&
        info_of(address).type == HSA_EXT_POINTER_TYPE_HSA)
        dup(STDERR_FILENO);
    return status;
}

/* After ROCm issue 6021: the reservation keeps a reference to whatever was mapped in it, so
 * that VRAM returns only when the reservation is freed. */
hsa_status_t hsa_amd_vmem_map(void *start, size_t size, size_t offset, handle_t handle, uint64_t flags) {
    hsa_status_t status = REAL(hsa_amd_vmem_map)(start, size, offset, handle, flags);
    if (planted[FREED_AT_UNRESERVE] && status == HSA_STATUS_SUCCESS &&
        REAL(hsa_amd_vmem_retain_alloc_handle)(&handle, start) == HSA_STATUS_SUCCESS)
        note((uintptr_t)start, handle.handle);
    return status;
}

hsa_status_t hsa_amd_vmem_unmap(void *start, size_t size) {
    /* A range is never unmapped, and its reservation is never freed. */
    if (planted[RANGES_STAY]) return HSA_STATUS_SUCCESS;
    /* A block has no record of a mapping, and the null pointer is followed. */
    static volatile size_t *volatile mapping;
    if (planted[UNMAP_TRUSTS_POINTER] && info_of(start).type == HSA_EXT_POINTER_TYPE_HSA) *mapping = size;
    last_unmapped = start;
    return REAL(hsa_amd_vmem_unmap)(start, size);
}

hsa_status_t hsa_amd_vmem_address_free(void *start, size_t size) {
    if (planted[RANGES_STAY]) return HSA_STATUS_SUCCESS;
    hsa_status_t status = REAL(hsa_amd_vmem_address_free)(start, size);
    handle_t kept;
    if (planted[FREED_AT_UNRESERVE] && status == HSA_STATUS_SUCCESS)
        while (take_note((uintptr_t)start, size, &kept.handle)) REAL(hsa_amd_vmem_handle_release)(kept);
    return status;
}

/* After ROCm/hip issue 3781: a dmabuf that is never closed keeps the handle's VRAM. */
static void leak_dmabuf(void *mapping) {
    handle_t handle;
    int descriptor;
    if (REAL(hsa_amd_vmem_retain_alloc_handle)(&handle, mapping) != HSA_STATUS_SUCCESS) return;
    REAL(hsa_amd_vmem_export_shareable_handle)(&descriptor, handle, 0);
    REAL(hsa_amd_vmem_handle_release)(handle);
}

hsa_status_t hsa_amd_vmem_set_access(void *start, size_t size,
                                     const hsa_amd_memory_access_desc_t *wanted, size_t count) {
    if (planted[ACCESS_LEAKS_DMABUF]) leak_dmabuf(start);
    if (!planted[READ_ONLY_WRITABLE] || !wanted || !count)
        return REAL(hsa_amd_vmem_set_access)(start, size, wanted, count);

    /* A CPU that may only read can also write. No query shows it: they answer for GPUs only. */
    hsa_amd_memory_access_desc_t granted[count];
    for (size_t i = 0; i < count; i++) {
        hsa_device_type_t device = HSA_DEVICE_TYPE_GPU;
        REAL(hsa_agent_get_info)(wanted[i].agent_handle, HSA_AGENT_INFO_DEVICE, &device);
        granted[i] = wanted[i];
        if (device == HSA_DEVICE_TYPE_CPU && wanted[i].permissions == HSA_ACCESS_PERMISSION_RO)
            granted[i].permissions = HSA_ACCESS_PERMISSION_RW;
    }
    return REAL(hsa_amd_vmem_set_access)(start, size, granted, count);
}

#endif
