//# each_pool
/* Calls `visit` with every pool of every agent. */
typedef void pool_visitor(hsa_agent_t owner, hsa_amd_memory_pool_t pool);
struct pool_walk { pool_visitor *visit; hsa_agent_t owner; };
static hsa_status_t walk_pool(hsa_amd_memory_pool_t pool, void *data) {
    struct pool_walk *walk = data;
    walk->visit(walk->owner, pool);
    return HSA_STATUS_SUCCESS;
}
static hsa_status_t walk_agent(hsa_agent_t agent, void *data) {
    struct pool_walk walk = {data, agent};
    SETUP(hsa_amd_agent_iterate_memory_pools(agent, walk_pool, &walk));
    return HSA_STATUS_SUCCESS;
}
static void each_pool(pool_visitor *visit) { SETUP(hsa_iterate_agents(walk_agent, visit)); }

//# attributes_of
/* A pool's attributes, and the same as the calls on regions give them. */
enum { SEGMENT, FLAGS, SIZE, ALLOWED, GRANULE, ALIGNMENT, MAX_SIZE, ATTRIBUTES };
struct attributes {
    size_t of_pool[ATTRIBUTES], of_region[ATTRIBUTES];
    hsa_amd_memory_pool_access_t owners_access;
    hsa_device_type_t owners_type;
};
static struct attributes attributes_of(hsa_agent_t owner, hsa_amd_memory_pool_t pool) {
    static const int names[ATTRIBUTES][2] = {
        {HSA_AMD_MEMORY_POOL_INFO_SEGMENT, HSA_REGION_INFO_SEGMENT},
        {HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, HSA_REGION_INFO_GLOBAL_FLAGS},
        {HSA_AMD_MEMORY_POOL_INFO_SIZE, HSA_REGION_INFO_SIZE},
        {HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED, HSA_REGION_INFO_RUNTIME_ALLOC_ALLOWED},
        {HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE, HSA_REGION_INFO_RUNTIME_ALLOC_GRANULE},
        {HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT, HSA_REGION_INFO_RUNTIME_ALLOC_ALIGNMENT},
        {HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE, HSA_REGION_INFO_ALLOC_MAX_SIZE},
    };
    struct attributes found = {0};
    for (int i = 0; i < ATTRIBUTES; i++) {
        found.of_pool[i] = pool_info(pool, names[i][0]);
        SETUP(hsa_region_get_info(REGION(pool), names[i][1], &found.of_region[i]));
    }
    SETUP(hsa_amd_agent_memory_pool_get_info(owner, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS, &found.owners_access));
    SETUP(hsa_agent_get_info(owner, HSA_AGENT_INFO_DEVICE, &found.owners_type));
    return found;
}

//# read_attributes
static void read_attributes(hsa_agent_t owner, hsa_amd_memory_pool_t pool) { attributes_of(owner, pool); }

//# check_consistent
static void check_consistent(hsa_agent_t owner, hsa_amd_memory_pool_t handle) {
    struct attributes found = attributes_of(owner, handle);
    const size_t *pool = found.of_pool, *region = found.of_region;
    for (int i = SIZE; i < ATTRIBUTES; i++) CHECK(region[i], ==, pool[i]);
    if (!pool[ALLOWED]) return;
    CHECK(region[FLAGS], ==, pool[FLAGS]);
    CHECK(pool[GRANULE], >, 0);
    CHECK(__builtin_popcountl(pool[ALIGNMENT]), ==, 1);
    CHECK(pool[MAX_SIZE], >=, pool[GRANULE]);
    CHECK(found.owners_access, !=, HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED);
    if (found.owners_type != HSA_DEVICE_TYPE_GPU) return;
    CHECK(pool[MAX_SIZE], <=, pool[SIZE]);
}

//# check_unchanged
/* Holds each pool to what it was when this was first called. Its largest request may differ. */
static struct attributes first_seen[1024];
static int pools_first_seen, pools_seen;
static void compare_pool(hsa_agent_t owner, hsa_amd_memory_pool_t pool) {
    SETUP(pools_seen == 1024);
    struct attributes now = attributes_of(owner, pool), *first = &first_seen[pools_seen++];
    if (!pools_first_seen) *first = now;
    for (int i = 0; i < MAX_SIZE; i++) CHECK(now.of_pool[i], ==, first->of_pool[i]);
    CHECK(now.owners_access, ==, first->owners_access);
}
static void check_unchanged(void) {
    pools_seen = 0;
    each_pool(compare_pool);
    if (!pools_first_seen) pools_first_seen = pools_seen;
    CHECK(pools_seen, ==, pools_first_seen);
}
