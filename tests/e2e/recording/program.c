/* An application to record. Its argument says what it does. */
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ul << 20)
#define OK(call) ((call) == HSA_STATUS_SUCCESS ? (void)0 : (puts(#call), exit(9)))

static struct device {
    hsa_agent_t agent;
    hsa_amd_memory_pool_t pool; /* Its first: fine-grained on a CPU, coarse on a GPU. */
} cpu, gpu;

static hsa_status_t first_pool(hsa_amd_memory_pool_t pool, void *found) {
    *(hsa_amd_memory_pool_t *)found = pool;
    return HSA_STATUS_INFO_BREAK;
}

static hsa_status_t first_region(hsa_region_t region, void *found) {
    *(hsa_region_t *)found = region;
    return HSA_STATUS_INFO_BREAK;
}

static hsa_status_t each_agent(hsa_agent_t agent, void *unused) {
    hsa_device_type_t type;
    OK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    struct device *device = type == HSA_DEVICE_TYPE_GPU ? &gpu : &cpu;
    device->agent = agent;
    hsa_amd_agent_iterate_memory_pools(agent, first_pool, &device->pool);
    return HSA_STATUS_SUCCESS;
}

static void start(void) {
    OK(hsa_init());
    OK(hsa_iterate_agents(each_agent, NULL));
}

static void blocks(void) {
    void *host, *vram, *none, *alias, *own = aligned_alloc(4096, 8192);
    hsa_region_t region;
    hsa_agent_iterate_regions(cpu.agent, first_region, &region);
    OK(hsa_memory_allocate(region, 100, &host));
    OK(hsa_memory_free(host));
    OK(hsa_amd_memory_pool_allocate(cpu.pool, 4096, 0, &host));
    OK(hsa_amd_agents_allow_access(1, &gpu.agent, NULL, host));
    OK(hsa_amd_memory_pool_allocate(gpu.pool, 3 * MIB, 0, &vram));
    hsa_amd_memory_pool_allocate(gpu.pool, 0, 0, &none);
    OK(hsa_amd_memory_lock(own, 8192, &gpu.agent, 1, &alias));
    OK(hsa_amd_memory_unlock(own));
    OK(hsa_amd_memory_lock_to_pool(own, 4096, NULL, 0, cpu.pool, 0, &alias));
    OK(hsa_amd_memory_unlock(own));
    OK(hsa_amd_memory_pool_free(NULL));
    OK(hsa_amd_memory_pool_free(vram));
    OK(hsa_amd_memory_pool_free(host));
}

static void *churn(void *unused) {
    for (int round = 0; round < 100; round++) {
        void *block;
        OK(hsa_amd_memory_pool_allocate(gpu.pool, 2048, 0, &block));
        OK(hsa_amd_memory_pool_free(block));
    }
    return NULL;
}

static void threads(void) {
    pthread_t threads[4];
    for (int n = 0; n < 4; n++) pthread_create(&threads[n], NULL, churn, NULL);
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
}

/* Dies inside a free, as a program does when the runtime crashes. */
static void die(void *block, void *unused) { raise(SIGKILL); }

static void crash(void) {
    void *block;
    OK(hsa_amd_memory_pool_allocate(gpu.pool, MIB, 0, &block));
    OK(hsa_amd_register_deallocation_callback(block, die, NULL));
    hsa_amd_memory_pool_free(block);
}

#ifdef VMEM
static void *call(void *function) { return ((void (*)(void))function)(), NULL; }
static void on_thread(void (*function)(void)) {
    pthread_t thread;
    pthread_create(&thread, NULL, call, function);
    pthread_join(thread, NULL);
}

static void vmem(void) {
    char *range;
    void *block;
    hsa_amd_vmem_alloc_handle_t first, second, again;
    hsa_amd_memory_access_desc_t access = {HSA_ACCESS_PERMISSION_RW, gpu.agent};
    OK(hsa_amd_memory_pool_allocate(gpu.pool, 4096, HSA_AMD_MEMORY_POOL_PCIE_FLAG, &block));
    OK(hsa_amd_vmem_address_reserve_align((void **)&range, 8 * MIB, 0, 2 * MIB, 0));
    OK(hsa_amd_vmem_handle_create(gpu.pool, 2 * MIB, MEMORY_TYPE_NONE, 0, &first));
    OK(hsa_amd_vmem_handle_create(gpu.pool, 2 * MIB, MEMORY_TYPE_PINNED, 0, &second));
    OK(hsa_amd_vmem_map(range, 2 * MIB, 0, first, 0));
    OK(hsa_amd_vmem_map(range + 2 * MIB, 2 * MIB, 0, second, 0));
    OK(hsa_amd_vmem_set_access(range, 4 * MIB, &access, 1));
    OK(hsa_amd_vmem_retain_alloc_handle(&again, range));
    OK(hsa_amd_vmem_handle_release(again));
    hsa_amd_vmem_address_free(range, 8 * MIB);
    OK(hsa_amd_vmem_unmap(range, 2 * MIB));
    OK(hsa_amd_vmem_unmap(range + 2 * MIB, 2 * MIB));
    OK(hsa_amd_vmem_handle_release(first));
    OK(hsa_amd_vmem_handle_release(second));
    OK(hsa_amd_vmem_address_free(range, 8 * MIB));
    OK(hsa_amd_vmem_address_reserve((void **)&range, 2 * MIB, 0, 0));
}
#endif

int main(int count, char **words) {
    alarm(60);
    start();
    for (char **word = words + 1; *word; word++) {
        if (!strcmp(*word, "blocks")) blocks();
        if (!strcmp(*word, "threads")) threads();
        if (!strcmp(*word, "crash")) crash();
        if (!strcmp(*word, "restart")) OK(hsa_shut_down()), start();
        if (!strcmp(*word, "wait")) puts("waiting"), fflush(stdout), pause();
#ifdef VMEM
        if (!strcmp(*word, "vmem")) vmem();
        if (!strcmp(*word, "vmem-on-thread")) on_thread(vmem);
#endif
    }
    return 0;
}
