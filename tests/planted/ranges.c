/* Planted faults in exporting part of a block, and in managed memory. */

#include "planted.h"

hsa_status_t hsa_amd_svm_attributes_set(void *start, size_t size, hsa_amd_svm_attribute_pair_t *wanted,
                                        size_t count) {
    if (!wanted || !count) return REAL(hsa_amd_svm_attributes_set)(start, size, wanted, count);
    hsa_amd_svm_attribute_pair_t passed[count];
    size_t passed_count = 0;
    /* One attribute has no case in a switch. */
    for (size_t i = 0; i < count; i++)
        if (!planted[SVM_DROPS_ATTRIBUTE] || wanted[i].attribute != HSA_AMD_SVM_ATTRIB_HIVE_LOCAL)
            passed[passed_count++] = wanted[i];
    /* A range that starts inside a page gets a page more, and is then rounded up as well. */
    if (planted[SVM_SPILLS] && (uintptr_t)start % PAGE) size += PAGE;
    return REAL(hsa_amd_svm_attributes_set)(start, size, passed, passed_count);
}

hsa_status_t hsa_amd_svm_prefetch_async(void *start, size_t size, hsa_agent_t agent, uint32_t wait_count,
                                        const hsa_signal_t *waits, hsa_signal_t done) {
    /* A prefetch of under 2 MiB is not thought worth making. */
    if (planted[PREFETCH_DOES_NOTHING] && size < 2 * MIB && !wait_count && done.handle) {
        REAL(hsa_signal_subtract_screlease)(done, 1);
        return HSA_STATUS_SUCCESS;
    }
    /* As with attributes, a range that starts inside a page gets a page more. */
    if (planted[PREFETCH_SPILLS] && (uintptr_t)start % PAGE) size += PAGE;
    return REAL(hsa_amd_svm_prefetch_async)(start, size, agent, wait_count, waits, done);
}

#if HAS_INTERFACE(4)

hsa_status_t hsa_amd_portable_export_dmabuf(const void *start, size_t size, int *descriptor, uint64_t *offset) {
    hsa_status_t status = REAL(hsa_amd_portable_export_dmabuf)(start, size, descriptor, offset);
    /* The offset is that of the part in its block, and not in the buffer that holds the block. */
    if (planted[EXPORT_OFFSET_IN_BLOCK] && status == HSA_STATUS_SUCCESS)
        *offset = (const char *)start - (char *)info_of(start).agentBaseAddress;
    /* A large export takes as much VRAM again, until its descriptor is closed. */
    void *shadow;
    if (planted[EXPORT_DOUBLES] && status == HSA_STATUS_SUCCESS && size > 2 * MIB &&
        allocate_vram(info_of(start).agentOwner, size, &shadow) == HSA_STATUS_SUCCESS)
        note(*descriptor, (uintptr_t)shadow);
    return status;
}

hsa_status_t hsa_amd_portable_close_dmabuf(int descriptor) {
    uint64_t shadow;
    if (planted[EXPORT_DOUBLES] && take_note(descriptor, 1, &shadow)) REAL(hsa_amd_memory_pool_free)((void *)shadow);
    /* A descriptor is closed only when the next one is. */
    static atomic_int pending = -1;
    if (planted[CLOSE_DEFERRED] && descriptor >= 0 && (descriptor = atomic_exchange(&pending, descriptor)) < 0)
        return HSA_STATUS_SUCCESS;
    return REAL(hsa_amd_portable_close_dmabuf)(descriptor);
}

#endif
