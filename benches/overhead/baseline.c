/* The calls that the overhead benchmark's scenarios make, with only their status checked.
 *
 *   baseline                                        starts and stops the runtime
 *   baseline churn cpu|gpu SIZE LIVE THREADS PAIRS  allocates and frees, beside LIVE other blocks
 *   baseline fill SIZE TIMES                        writes and compares a block of host memory
 *
 * The last two print the nanoseconds that the work took, and the most RAM that the process held. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#define MUST(condition) \
    if (!(condition)) fprintf(stderr, "failed: %s\n", #condition), exit(1)
#define CALL(call) MUST((call) == HSA_STATUS_SUCCESS)

enum { MOST_THREADS = 64, CHUNK = 16 << 10 };

static hsa_device_type_t device;
static hsa_amd_memory_pool_t pool;
static size_t size;
static long times;

/* Takes the pool that a scenario gets by default: coarse on a GPU, fine on a CPU. */
static hsa_status_t try_pool(hsa_amd_memory_pool_t candidate, void *unused) {
    uint32_t flags, wanted = device == HSA_DEVICE_TYPE_GPU
                                 ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
                                 : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
    CALL(hsa_amd_memory_pool_get_info(candidate, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags));
    pool = candidate;
    return flags == wanted ? HSA_STATUS_INFO_BREAK : HSA_STATUS_SUCCESS;
}

static hsa_status_t try_agent(hsa_agent_t agent, void *unused) {
    hsa_device_type_t type;
    CALL(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    return type == device ? hsa_amd_agent_iterate_memory_pools(agent, try_pool, NULL)
                          : HSA_STATUS_SUCCESS;
}

static void choose_pool(const char *agent) {
    device = strcmp(agent, "gpu") ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU;
    MUST(hsa_iterate_agents(try_agent, NULL) == HSA_STATUS_INFO_BREAK);
}

static void *pairs(void *unused) {
    for (long left = times; left > 0; left--) {
        void *block;
        CALL(hsa_amd_memory_pool_allocate(pool, size, 0, &block));
        CALL(hsa_amd_memory_pool_free(block));
    }
    return NULL;
}

static void churn(long live, int threads) {
    pthread_t others[MOST_THREADS];
    void **blocks = calloc(live + 1, sizeof *blocks);
    MUST(blocks && threads <= MOST_THREADS);
    for (long i = 0; i < live; i++) CALL(hsa_amd_memory_pool_allocate(pool, size, 0, &blocks[i]));
    if (threads == 1) {
        pairs(NULL);
    } else {
        for (int i = 0; i < threads; i++) MUST(!pthread_create(&others[i], NULL, pairs, NULL));
        for (int i = 0; i < threads; i++) MUST(!pthread_join(others[i], NULL));
    }
    for (long i = 0; i < live; i++) CALL(hsa_amd_memory_pool_free(blocks[i]));
    free(blocks);
}

/* What the block is compared with stays in the cache, so that only the block is read from RAM. */
static void fill(void) {
    static char expected[CHUNK];
    char *block;
    CALL(hsa_amd_memory_pool_allocate(pool, size, 0, (void **)&block));
    for (int turn = 1; turn <= times; turn++) {
        memset(expected, turn, CHUNK);
        memset(block, turn, size);
        for (size_t at = 0; at < size; at += CHUNK) MUST(!memcmp(block + at, expected, CHUNK));
    }
    CALL(hsa_amd_memory_pool_free(block));
}

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* As a worker counts it: the peak, without files and shared memory. */
static long long peak_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    long long total = 0, kib;
    char line[256];
    MUST(status);
    while (fgets(line, sizeof line, status)) {
        if (sscanf(line, "VmHWM: %lld", &kib)) total += kib;
        if (sscanf(line, "RssFile: %lld", &kib) || sscanf(line, "RssShmem: %lld", &kib)) total -= kib;
    }
    fclose(status);
    return total << 10;
}

int main(int argc, char **argv) {
    CALL(hsa_init());
    if (argc > 1) {
        int churns = !strcmp(argv[1], "churn");
        MUST(argc == (churns ? 7 : 4));
        choose_pool(churns ? argv[2] : "cpu");
        size = atol(argv[churns ? 3 : 2]);
        times = atol(argv[argc - 1]);
        long long start = nanoseconds();
        churns ? churn(atol(argv[4]), atoi(argv[5])) : fill();
        long long took = nanoseconds() - start;
        printf("%lld %lld\n", took, peak_bytes());
    }
    CALL(hsa_shut_down());
    return 0;
}
