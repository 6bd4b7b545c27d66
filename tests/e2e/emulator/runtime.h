/* Starting the real runtime, and allocating and copying through it. */
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#define OK(call) EQUAL(call, HSA_STATUS_SUCCESS)

static hsa_agent_t agents[32];
static hsa_amd_memory_pool_t pools[32];
static int agent_count, first_gpu;
#define CPU 0
#define GPU first_gpu

static inline hsa_status_t keep_first_pool(hsa_amd_memory_pool_t pool, void *out) {
    *(hsa_amd_memory_pool_t *)out = pool;
    return HSA_STATUS_INFO_BREAK;
}

static inline hsa_status_t keep_agent(hsa_agent_t agent, void *unused) {
    hsa_device_type_t type;
    OK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    first_gpu += type == HSA_DEVICE_TYPE_CPU;
    hsa_amd_agent_iterate_memory_pools(agent, keep_first_pool, &pools[agent_count]);
    agents[agent_count++] = agent;
    return HSA_STATUS_SUCCESS;
}

static inline void start(void) {
    agent_count = first_gpu = 0;
    OK(hsa_init());
    OK(hsa_iterate_agents(keep_agent, NULL));
    CHECK(first_gpu < agent_count);
}

/* Memory of `owner` that every GPU can reach. */
static inline char *allocate(int owner, size_t size) {
    void *memory;
    OK(hsa_amd_memory_pool_allocate(pools[owner], size, 0, &memory));
    OK(hsa_amd_agents_allow_access(agent_count - GPU, agents + GPU, NULL, memory));
    return memory;
}

static inline hsa_signal_t new_signal(int value) {
    hsa_signal_t signal;
    OK(hsa_signal_create(value, 0, NULL, &signal));
    return signal;
}

static inline void finish(hsa_signal_t signal) {
    while (hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_EQ, 0, UINT64_MAX, HSA_WAIT_STATE_BLOCKED)) {}
    OK(hsa_signal_destroy(signal));
}

static inline void copy(void *to, int to_agent, const void *from, int from_agent, size_t size) {
    hsa_signal_t done = new_signal(1);
    OK(hsa_amd_memory_async_copy(to, agents[to_agent], from, agents[from_agent], size, 0, NULL, done));
    finish(done);
}
