/* Choosing the planted faults, and the notes that faults keep. */

#include "planted.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

bool planted[FAULT_COUNT];

static void plant(const char *wanted) {
#define NAME(symbol, name) [symbol] = name,
    static const char *const names[] = {FAULTS(NAME)};
    for (size_t i = 0; i < FAULT_COUNT; i++) {
        if (strcmp(wanted, names[i]) != 0) continue;
        planted[i] = true;
        return;
    }
    fprintf(stderr, "there is no planted fault `%s`; choose from:", wanted);
    for (size_t i = 0; i < FAULT_COUNT; i++) fprintf(stderr, " %s", names[i]);
    fputc('\n', stderr);
    _exit(2);
}

/* Each load maps a table, which no destructor unmaps. It also opens the real runtime and never
 * closes it, which spares that its own defects in being unloaded. */
static void leak_at_unload(void) {
    Dl_info real;
    if (dladdr(REAL(hsa_init), &real)) dlopen(real.dli_fname, RTLD_NOW);
    mmap(NULL, MIB, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

#ifndef PLANTED
#define PLANTED (getenv("HSA_STRESS_PLANTED") ?: "")
#endif

__attribute__((constructor)) static void choose_faults(void) {
    char *list = strdupa(PLANTED), *rest;
    for (char *name = strtok_r(list, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) plant(name);
    if (planted[UNLOAD_LEAKS]) leak_at_unload();
}

/* Not on the heap, so that keeping notes is no second fault. */
static struct note { uint64_t key, value; } notes[1 << 16];
static size_t note_count;
static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;

void note(uint64_t key, uint64_t value) {
    pthread_mutex_lock(&notes_lock);
    if (note_count < sizeof notes / sizeof *notes) notes[note_count++] = (struct note){key, value};
    pthread_mutex_unlock(&notes_lock);
}

bool take_note(uint64_t first, uint64_t count, uint64_t *value) {
    bool found = false;
    pthread_mutex_lock(&notes_lock);
    for (size_t i = 0; i < note_count && !found; i++) {
        found = notes[i].key - first < count;
        if (found) {
            *value = notes[i].value;
            notes[i] = notes[--note_count];
        }
    }
    pthread_mutex_unlock(&notes_lock);
    return found;
}

static hsa_status_t keep_coarse_pool(hsa_amd_memory_pool_t pool, void *found) {
    uint32_t flags = 0;
    REAL(hsa_amd_memory_pool_get_info)(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
    *(hsa_amd_memory_pool_t *)found = pool;
    return flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED ? HSA_STATUS_INFO_BREAK : HSA_STATUS_SUCCESS;
}

hsa_status_t allocate_vram(hsa_agent_t gpu, size_t size, void **block) {
    hsa_amd_memory_pool_t pool;
    REAL(hsa_amd_agent_iterate_memory_pools)(gpu, keep_coarse_pool, &pool);
    return REAL(hsa_amd_memory_pool_allocate)(pool, size, 0, block);
}

hsa_amd_pointer_info_t info_of(const void *address) {
    hsa_amd_pointer_info_t info = {.size = sizeof info};
    REAL(hsa_amd_pointer_info)((void *)address, &info, NULL, NULL, NULL);
    return info;
}
