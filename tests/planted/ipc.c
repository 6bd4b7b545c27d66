/* Planted faults in sharing blocks by IPC handle. */

#include "planted.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Where ROCr's handle says on which page of its buffer a fragment starts. */
#define FRAGMENT_WORD 6
#define FRAGMENT_PAGE 0x1FFu

/* The blocks that this process has exported. The oldest make way for new ones. */
static struct export {
    void *block;
    size_t size;
    hsa_amd_ipc_memory_t handle;
    uint32_t fragment_page;
    pthread_t thread;
    atomic_bool is_freed;
} exports[64];
static atomic_size_t export_count;

/* The first export for which `condition` holds of `it`, or null. */
#define FIND_EXPORT(condition)                                                      \
    ({                                                                              \
        struct export *it = exports, *end = it + sizeof exports / sizeof *it;       \
        while (it < end && !(it->block && (condition))) it++;                       \
        it < end ? it : NULL;                                                       \
    })

/* What a process and its descendants share. */
static struct {
    atomic_long attachments;
    /* A handle whose slot another block has taken, and that block's own. */
    hsa_amd_ipc_memory_t stale, successor;
} *shared;

void before_starting(void) {
    if (shared || !(planted[DEAD_IMPORTER_COUNTS] || planted[STALE_HANDLE_WORKS])) return;
    if (!getenv("PLANTED_SHARED")) {
        char number[16];
        sprintf(number, "%d", memfd_create("planted", 0));
        setenv("PLANTED_SHARED", number, 1);
    }
    int file = atoi(getenv("PLANTED_SHARED"));
    if (ftruncate(file, PAGE) != 0) abort();
    shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

hsa_status_t hsa_amd_ipc_memory_create(void *block, size_t size, hsa_amd_ipc_memory_t *handle) {
    hsa_status_t status = REAL(hsa_amd_ipc_memory_create)(block, size, handle);
    if (status != HSA_STATUS_SUCCESS) return status;

    /* A cache of handles compares only their sizes. */
    struct export *cached = planted[HANDLES_COLLIDE] ? FIND_EXPORT(!it->is_freed && it->size == size) : NULL;
    if (cached) *handle = cached->handle;
    /* A fragment's offset is kept in the exporter's table, and not in the handle. */
    uint32_t page = handle->handle[FRAGMENT_WORD] & FRAGMENT_PAGE;
    if (planted[OFFSET_STAYS_IN_EXPORTER]) handle->handle[FRAGMENT_WORD] -= page;
    exports[export_count++ % (sizeof exports / sizeof *exports)] =
        (struct export){block, size, *handle, page, pthread_self(), false};
    return status;
}

static hsa_status_t keep_first_agent(hsa_agent_t agent, void *found) {
    *(hsa_agent_t *)found = agent;
    return HSA_STATUS_INFO_BREAK;
}

/* Swaps an attached block for a copy of it, which is attached too. */
static hsa_status_t attach_copy(hsa_agent_t gpu, size_t size, void **view) {
    hsa_amd_ipc_memory_t handle;
    hsa_signal_t done;
    hsa_agent_t cpu;
    void *copy;
    REAL(hsa_iterate_agents)(keep_first_agent, &cpu);
    if (allocate_vram(gpu, size, &copy) || REAL(hsa_signal_create)(1, 0, NULL, &done))
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    /* With two different agents, the runtime takes the DMA engine and needs no kernel. */
    if (REAL(hsa_amd_memory_async_copy)(copy, gpu, *view, cpu, size, 0, NULL, done) == HSA_STATUS_SUCCESS)
        while (REAL(hsa_signal_load_scacquire)(done) > 0) usleep(100);
    REAL(hsa_signal_destroy)(done);
    REAL(hsa_amd_ipc_memory_detach)(*view);
    hsa_status_t status = REAL(hsa_amd_ipc_memory_create)(copy, size, &handle)
                              ?: REAL(hsa_amd_ipc_memory_attach)(&handle, size, 1, &gpu, view);
    note((uintptr_t)*view, (uintptr_t)copy);
    return status;
}

/* Waits for an answer that the exporter never sends. */
__attribute__((noinline)) static void await_exporter(void) {
    for (;;) pause();
}

hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t *given, size_t size, uint32_t agent_count,
                                       const hsa_agent_t *agents, void **view) {
    if (!given) return REAL(hsa_amd_ipc_memory_attach)(given, size, agent_count, agents, view);
    hsa_amd_ipc_memory_t handle = *given;
    struct export *volatile own = FIND_EXPORT(!it->is_freed && memcmp(&it->handle, given, sizeof handle) == 0);
    /* The handle is taken to be in this process's own table. */
    if (planted[IMPORTER_CRASHES] && own->size != size) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    if (planted[IMPORTER_HANGS] && !own) await_exporter();
    if (planted[OFFSET_STAYS_IN_EXPORTER] && own) handle.handle[FRAGMENT_WORD] |= own->fragment_page;
    if (planted[STALE_HANDLE_WORKS] && memcmp(given, &shared->stale, sizeof handle) == 0) handle = shared->successor;
    /* A fragment is attached at the start of its buffer. */
    if (planted[ATTACH_DROPS_OFFSET]) handle.handle[FRAGMENT_WORD] &= ~FRAGMENT_PAGE;
    /* The list of agents is ignored, so every GPU gets access. */
    if (planted[ATTACH_MAPS_EVERYWHERE]) agent_count = 0;

    hsa_status_t status = REAL(hsa_amd_ipc_memory_attach)(&handle, size, agent_count, agents, view);
    if (status != HSA_STATUS_SUCCESS) return status;
    if (planted[DEAD_IMPORTER_COUNTS]) shared->attachments++;
    /* Another process's block gets a bounce buffer, which no detach frees. */
    if (planted[IMPORTER_LEAKS_VRAM] && !own && agent_count) allocate_vram(agents[0], 4 * MIB, &(void *){NULL});
    /* The connection to another process is never closed. */
    if (planted[IMPORTER_LEAKS_DESCRIPTOR] && !own) dup(STDERR_FILENO);
    return planted[ATTACH_COPIES] && agent_count ? attach_copy(agents[0], size, view) : status;
}

hsa_status_t hsa_amd_ipc_memory_detach(void *view) {
    /* The import stays, for an attach that may come. */
    if (planted[DETACH_DOES_NOTHING] && info_of(view).type >= HSA_EXT_POINTER_TYPE_GRAPHICS) return HSA_STATUS_SUCCESS;
    /* What is not an import is freed as an ordinary block. */
    if (planted[DETACH_FREES_BLOCK] && info_of(view).type == HSA_EXT_POINTER_TYPE_HSA) {
        REAL(hsa_amd_memory_pool_free)(view);
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
    hsa_status_t status = REAL(hsa_amd_ipc_memory_detach)(view);
    uint64_t copy;
    if (planted[ATTACH_COPIES] && take_note((uintptr_t)view, 1, &copy)) REAL(hsa_amd_memory_pool_free)((void *)copy);
    if (planted[DEAD_IMPORTER_COUNTS] && status == HSA_STATUS_SUCCESS) shared->attachments--;
    return status;
}

void retire_exports(void *block) {
    /* Some releases give a freed block a handle. That was no export of the new block at its address. */
    for (struct export *stale; export_count && (stale = FIND_EXPORT(!it->is_freed && it->block == block));)
        stale->is_freed = true;
}

void export_again(void *block, size_t size) {
    /* A handle names a slot, which the next block of the same size takes. */
    struct export *old = planted[STALE_HANDLE_WORKS] ? FIND_EXPORT(it->is_freed && it->size == size) : NULL;
    if (!old || REAL(hsa_amd_ipc_memory_create)(block, size, &shared->successor) != HSA_STATUS_SUCCESS) return;
    shared->stale = old->handle;
    old->block = NULL;
}

bool end_export(void *block) {
    struct export *export = export_count ? FIND_EXPORT(!it->is_freed && it->block == block) : NULL;
    if (!export) return false;
    export->is_freed = true;
    /* The free is left to the last importer, which may have been killed. */
    if (planted[DEAD_IMPORTER_COUNTS] && shared->attachments > 0) return true;
    /* It is left to the thread that exported the block, which never looks. */
    return planted[FREE_AWAITS_EXPORTER] && !pthread_equal(export->thread, pthread_self());
}
