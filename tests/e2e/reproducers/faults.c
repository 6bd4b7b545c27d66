/* Wraps a real runtime, and plants the fault that FAULT names. These are in the calls that a
 * worker makes for its checks, which the faults of tests/planted leave alone. */
#include <dlfcn.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <stdlib.h>
#include <string.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static int starts;
static void *locked_pages;

static int is(const char *fault) { return strcmp(getenv("FAULT") ?: "", fault) == 0; }

hsa_status_t hsa_init(void) {
    if (is("start-aborts") && getenv("HSA_DISABLE_FRAGMENT_ALLOCATOR")) abort();
    starts++;
    return REAL(hsa_init)();
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
    return is("signal-stays") ? HSA_STATUS_ERROR : REAL(hsa_signal_destroy)(signal);
}

hsa_status_t hsa_region_get_info(hsa_region_t region, hsa_region_info_t attribute, void *value) {
    if (is("regions-go") && starts > 1) return HSA_STATUS_ERROR;
    hsa_status_t status = REAL(hsa_region_get_info)(region, attribute, value);
    if (is("region-differs") && attribute == HSA_REGION_INFO_SIZE) *(size_t *)value += 4096;
    return status;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute,
                                          void *value) {
    hsa_status_t status = REAL(hsa_amd_memory_pool_get_info)(pool, attribute, value);
    if (is("granule-grows") && attribute == HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE)
        *(size_t *)value *= starts;
    return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
    hsa_status_t status = REAL(hsa_agent_get_info)(agent, attribute, value);
    if (status || attribute != (hsa_agent_info_t)HSA_AMD_AGENT_INFO_MEMORY_AVAIL) return status;
    uint64_t *bytes = value;
    if (is("free-has-a-floor") && *bytes < 512 << 20) *bytes = 512 << 20;
    if (is("free-ends-early") && *bytes < 512 << 20) *bytes = 0;
    return status;
}

hsa_status_t hsa_amd_memory_lock(void *pages, size_t size, hsa_agent_t *agents, int count, void **alias) {
    locked_pages = pages;
    return REAL(hsa_amd_memory_lock)(pages, size, agents, count, alias);
}

hsa_status_t hsa_amd_pointer_info(const void *address, hsa_amd_pointer_info_t *info, void *(*allocate)(size_t),
                                  uint32_t *count, hsa_agent_t **agents) {
    hsa_status_t status = REAL(hsa_amd_pointer_info)(address, info, allocate, count, agents);
    if (is("lock-is-a-block") && address == locked_pages) info->type = HSA_EXT_POINTER_TYPE_HSA;
    return is("no-agent-list") && agents ? HSA_STATUS_ERROR : status;
}

hsa_status_t hsa_amd_svm_attributes_get(void *pages, size_t size, hsa_amd_svm_attribute_pair_t *pairs,
                                        size_t count) {
    if (is("svm-is-silent")) return HSA_STATUS_ERROR;
    hsa_status_t status = REAL(hsa_amd_svm_attributes_get)(pages, size, pairs, count);
    for (size_t i = 0; i < count && is("svm-forgets"); i++)
        if (pairs[i].attribute == HSA_AMD_SVM_ATTRIB_READ_MOSTLY) pairs[i].value = 0;
    return status;
}

hsa_status_t hsa_amd_interop_map_buffer(uint32_t count, hsa_agent_t *agents, int descriptor, uint32_t flags,
                                        size_t *size, void **start, size_t *metadata_size, const void **metadata) {
    hsa_status_t status =
        REAL(hsa_amd_interop_map_buffer)(count, agents, descriptor, flags, size, start, metadata_size, metadata);
    if (is("import-is-short")) *size /= 2;
    if (is("import-is-shifted")) *start = (char *)*start + 4096;
    return status;
}

hsa_status_t hsa_amd_interop_unmap_buffer(void *start) {
    return REAL(hsa_amd_interop_unmap_buffer)((char *)start - (is("import-is-shifted") ? 4096 : 0));
}

hsa_status_t hsa_amd_register_system_event_handler(hsa_amd_system_event_callback_t handler, void *data) {
    return is("no-handlers") ? HSA_STATUS_ERROR : REAL(hsa_amd_register_system_event_handler)(handler, data);
}

hsa_status_t hsa_amd_memory_pool_free(void *block) {
    if (is("free-exits")) exit(0);
    if (is("uses-freed-record")) {
        int *volatile *volatile record = calloc(8, sizeof *record);
        record[4] = &starts;
        free((void *)record);
        *(volatile int *)record[4];
    }
    return REAL(hsa_amd_memory_pool_free)(block);
}
