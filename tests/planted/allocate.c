/* Planted faults in allocating and freeing blocks. */

#include "planted.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

/* How far MISALIGNED_KERNARG moves a block. */
#define HEADER 16

static atomic_long live_blocks;

/* The newest small block, while it lives. Some faults make it their victim. */
static struct {
    pthread_mutex_t lock;
    char *start;
    size_t size;
    pthread_t thread;
} newest = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool is_host(hsa_amd_memory_pool_t pool) {
    bool for_all = false;
    REAL(hsa_amd_memory_pool_get_info)(pool, HSA_AMD_MEMORY_POOL_INFO_ACCESSIBLE_BY_ALL, &for_all);
    return for_all;
}

static bool is_kernarg(hsa_amd_memory_pool_t pool) {
    uint32_t flags = 0;
    REAL(hsa_amd_memory_pool_get_info)(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
    return flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT;
}

static void become_newest(void *block, size_t size) {
    pthread_mutex_lock(&newest.lock);
    newest.start = block;
    newest.size = size;
    newest.thread = pthread_self();
    pthread_mutex_unlock(&newest.lock);
}

/* Now and then, swaps `*block` for the one that another thread was just given. */
static void give_twice(void **block, size_t size) {
    pthread_mutex_lock(&newest.lock);
    bool racing = newest.start && newest.size >= size && !pthread_equal(newest.thread, pthread_self());
    bool swapped = racing && EVERY(3);
    if (swapped) {
        note((uintptr_t)newest.start, (uintptr_t)*block);
        *block = newest.start;
        newest.start = NULL;
    }
    pthread_mutex_unlock(&newest.lock);
    if (!swapped) become_newest(*block, size);
}

/* The faults that spoil a request. */
static size_t before_allocating(size_t size) {
    misbehave(size);
    /* Rounding a huge size up overflows, and a page is granted. */
    if (planted[SIZE_WRAPS] && size > SIZE_MAX - PAGE + 1) return PAGE;
    /* The size passes through a 32-bit variable. */
    if (planted[SIZE_TRUNCATED] && size >> 32 == 1 && (uint32_t)size) return (uint32_t)size;
    /* After tinygrad issue 3601: allocation stalls now and then. */
    if (planted[STALL] && EVERY(1500)) usleep(400 * 1000);
    /* A size just over 2 MiB finds no size class. */
    if (planted[CRASH] && size > 2 * MIB && size < 2 * MIB + PAGE) {
        static volatile size_t *volatile size_class;
        *size_class = size;
    }
    return size;
}

/* The faults that spoil a block which the runtime has granted. */
static void after_allocating(hsa_amd_memory_pool_t pool, size_t size, void **block) {
    static atomic_flag has_table = ATOMIC_FLAG_INIT;
    void *hidden;
    /* One allocation in 700 reports success and gives nothing. */
    if (planted[NULL_RESULT] && EVERY(700)) {
        REAL(hsa_amd_memory_pool_free)(*block);
        *block = NULL;
        return;
    }
    retire_exports(*block);
    export_again(*block, size);
    /* Small blocks of one pool start after a header. */
    if (planted[MISALIGNED_KERNARG] && size <= 256 && is_kernarg(pool)) *block = (char *)*block + HEADER;
    /* Two threads get the same block. */
    if (planted[GIVEN_TWICE] && size <= 64 * KIB) give_twice(block, size);
    if (planted[STRAY_WORD] && size >= 64 && size <= PAGE && is_host(pool)) become_newest(*block, size);
    /* One large VRAM allocation in 32 leaves 2 MiB behind. */
    if (planted[RARE_VRAM_LEAK] && size > 2 * MIB && !is_host(pool) && EVERY(32))
        REAL(hsa_amd_memory_pool_allocate)(pool, 2 * MIB, 0, &hidden);
    /* The first host block of over 2 MiB brings a table of 64 MiB, for good. */
    if (planted[LEAKS_ONCE] && size > 2 * MIB && is_host(pool) && !atomic_flag_test_and_set(&has_table))
        mmap(NULL, 64 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* Each host block gets a guard page that is never unmapped. */
    if (planted[GUARD_PAGE_LEAK] && is_host(pool)) mmap(NULL, PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    /* A large VRAM block takes twice its size while it lives. */
    if (planted[DOUBLE_CHARGE] && size >= 32 * MIB && !is_host(pool) &&
        REAL(hsa_amd_memory_pool_allocate)(pool, size, 0, &hidden) == HSA_STATUS_SUCCESS)
        note((uintptr_t)*block, (uintptr_t)hidden);
}

/* The faults of a free. Returns the block that the runtime is to free. */
static void *before_freeing(void *block) {
    uint64_t other;
    if (planted[GIVEN_TWICE] || planted[STRAY_WORD]) {
        pthread_mutex_lock(&newest.lock);
        if (newest.start == block) newest.start = NULL;
        /* One free in 20 changes one word in the middle of another host block. */
        if (planted[STRAY_WORD] && newest.start && EVERY(20))
            ((uint32_t *)newest.start)[newest.size / 8] += 1;
        pthread_mutex_unlock(&newest.lock);
    }
    if (planted[MISALIGNED_KERNARG] && (uintptr_t)block % PAGE == HEADER) return (char *)block - HEADER;
    if (planted[GIVEN_TWICE] && take_note((uintptr_t)block, 1, &other)) return (void *)other;
    if (planted[DOUBLE_CHARGE] && take_note((uintptr_t)block, 1, &other))
        REAL(hsa_amd_memory_pool_free)((void *)other);
    /* A free searches through every live block. */
    if (planted[SLOW_FREE])
        for (volatile long left = 16 * live_blocks; left > 0; left--) continue;
    return block;
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags,
                                          void **block) {
    size = before_allocating(size);
    hsa_status_t status = REAL(hsa_amd_memory_pool_allocate)(pool, size, flags, block);
    if (status == HSA_STATUS_SUCCESS) {
        live_blocks++;
        after_allocating(pool, size, block);
    }
    return status;
}

hsa_status_t hsa_memory_allocate(hsa_region_t region, size_t size, void **block) {
    /* Regions keep their blocks in a table of a fixed size. */
    if (planted[TABLE_FULL] && live_blocks >= 2048) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    hsa_status_t status = REAL(hsa_memory_allocate)(region, size, block);
    live_blocks += status == HSA_STATUS_SUCCESS;
    return status;
}

hsa_status_t hsa_amd_memory_pool_free(void *block) {
    live_blocks -= block != NULL;
    if (end_export(block)) return HSA_STATUS_SUCCESS;
    return REAL(hsa_amd_memory_pool_free)(before_freeing(block));
}

hsa_status_t hsa_memory_free(void *block) {
    live_blocks -= block != NULL;
    return REAL(hsa_memory_free)(before_freeing(block));
}
