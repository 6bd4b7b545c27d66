/* Planted faults in locking, sharing, copying, filling and asking about blocks. */

#include "planted.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Older headers lack its name. */
#define AGENT_INFO_MEMORY_AVAIL ((hsa_agent_info_t)0xA015)

static atomic_long live_locks;
void *_Atomic last_unmapped;

hsa_status_t hsa_amd_memory_lock(void *pages, size_t size, hsa_agent_t *agents, int agent_count,
                                 void **for_agents) {
    /* Each lock makes a record that is never freed. */
    static void *volatile record;
    if (planted[LOCK_LEAKS_HEAP] && !(record = malloc(KIB))) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    /* Each lock opens a descriptor that is never closed. */
    if (planted[LOCK_LEAKS_DESCRIPTOR]) dup(STDERR_FILENO);

    hsa_status_t status = REAL(hsa_amd_memory_lock)(pages, size, agents, agent_count, for_agents);
    if (status != HSA_STATUS_SUCCESS) return status;
    live_locks++;
    /* The address for agents is that of the first page, wherever in it the range starts. */
    if (planted[LOCK_GIVES_PAGE]) *for_agents = (char *)*for_agents - (uintptr_t)pages % PAGE;
    /* Locked pages are kept from a forked child, to spare them a copy on write. */
    if (planted[LOCK_HIDES_PAGES]) madvise(pages, size, MADV_DONTFORK);
    return status;
}

hsa_status_t hsa_amd_memory_unlock(void *pages) {
    /* An assertion fails when more than four locks are held. */
    if (live_locks-- > 4 && planted[ABORT]) abort();
    return REAL(hsa_amd_memory_unlock)(pages);
}

static size_t size_of_block(const void *block) {
    hsa_amd_pointer_info_t info = info_of(block);
    return info.type == HSA_EXT_POINTER_TYPE_HSA ? info.sizeInBytes : 0;
}

/* A grant adds to the agents that have access, where it should replace them. */
static hsa_status_t grant_also(uint32_t count, const hsa_agent_t *agents, const void *block) {
    hsa_amd_pointer_info_t info = {.size = sizeof info};
    uint32_t all_count = 0;
    hsa_agent_t *all = NULL;
    REAL(hsa_amd_pointer_info)((void *)block, &info, malloc, &all_count, &all);
    all = realloc(all, (all_count + count) * sizeof *all);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t place = 0;
        while (place < all_count && all[place].handle != agents[i].handle) place++;
        if (place == all_count) all[all_count++] = agents[i];
    }
    hsa_status_t status = REAL(hsa_amd_agents_allow_access)(all_count, all, NULL, block);
    free(all);
    return status;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t agent_count, const hsa_agent_t *agents,
                                         const uint32_t *flags, const void *block) {
    /* The 500th grant waits for a lock that nobody will release. */
    if (planted[HANG] && EVERY(500))
        for (;;) pause();
    /* A grant of less than a page rounds down to nothing. */
    if (planted[GRANT_DROPPED] && agent_count && agents && !flags && size_of_block(block) - 1 < PAGE - 1)
        return HSA_STATUS_SUCCESS;
    if (planted[NEVER_REVOKES] && agent_count && agents && !flags) return grant_also(agent_count, agents, block);
    return REAL(hsa_amd_agents_allow_access)(agent_count, agents, flags, block);
}

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t to_agent, const void *from,
                                       hsa_agent_t from_agent, size_t size, uint32_t wait_count,
                                       const hsa_signal_t *waits, hsa_signal_t done) {
    /* A copy of over 2 MiB moves whole words only. */
    if (planted[SHORT_COPY] && size > 2 * MIB) size -= size % 4;
    /* The source's address loses its two low bits. */
    if (planted[COPY_DROPS_OFFSET]) from = (const char *)from - (uintptr_t)from % 4;
    /* A copy begins at once, whatever it depends on. */
    if (planted[COPY_NEVER_WAITS] && wait_count && waits) wait_count = 0, waits = NULL;
    /* A kernel's writes to an address that was mapped before do not reach the new pages. DMA's do. */
    bool is_by_kernel = to_agent.handle == from_agent.handle && size >= MIB;
    if (planted[KERNEL_MISSES_REMAP] && is_by_kernel && to == last_unmapped) size = 1;
    return REAL(hsa_amd_memory_async_copy)(to, to_agent, from, from_agent, size, wait_count, waits, done);
}

hsa_status_t hsa_amd_memory_fill(void *start, uint32_t value, size_t words) {
    /* A long fill goes on to the next multiple of 16 bytes, where the block has room. */
    size_t rounded = (words + 3) / 4 * 4;
    if (planted[FILL_OVERRUN] && words > 64 && 4 * rounded <= size_of_block(start)) words = rounded;
    /* A fill begins at the multiple of 16 bytes before its start. */
    size_t lead = planted[FILL_UNDERRUN] && words ? (uintptr_t)start % 16 / 4 : 0;
    start = (uint32_t *)start - lead, words += lead;
    return REAL(hsa_amd_memory_fill)(start, value, words);
}

hsa_status_t hsa_amd_pointer_info(const void *pointer, hsa_amd_pointer_info_t *info,
                                  void *(*allocate)(size_t), uint32_t *agent_count,
                                  hsa_agent_t **agents) {
    hsa_status_t status = REAL(hsa_amd_pointer_info)(pointer, info, allocate, agent_count, agents);
    /* Past a block's first 2 MiB, the base is that of the 2 MiB which hold the pointer. */
    if (planted[INTERIOR_BASE] && status == HSA_STATUS_SUCCESS && info->type == HSA_EXT_POINTER_TYPE_HSA) {
        char *base = info->agentBaseAddress;
        info->agentBaseAddress = base + ((const char *)pointer - base) / (2 * MIB) * (2 * MIB);
    }
    return status;
}

hsa_status_t hsa_amd_deregister_deallocation_callback(void *block, hsa_amd_deallocation_callback_t callback) {
    /* One removal in 7 does nothing. */
    if (planted[CALLBACK_STAYS] && EVERY(7)) return HSA_STATUS_SUCCESS;
    return REAL(hsa_amd_deregister_deallocation_callback)(block, callback);
}

/* After ROCm/rocm-systems issue 7994 and ROCm issue 5444: the free memory that is reported is
 * not what can be allocated. */
hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
    hsa_status_t status = REAL(hsa_agent_get_info)(agent, attribute, value);
    if (status != HSA_STATUS_SUCCESS || attribute != AGENT_INFO_MEMORY_AVAIL) return status;

    uint64_t *free_bytes = value;
    if (planted[FREE_OVERSTATED]) { /* The first answer is given for ever. */
        take_note(agent.handle, 1, free_bytes);
        note(agent.handle, *free_bytes);
    }
    if (planted[FREE_UNDERSTATED]) *free_bytes /= 2;
    return status;
}
