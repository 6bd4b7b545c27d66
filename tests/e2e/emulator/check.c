/* Programs for `emulate --check`. */
static char *tidy_block(void) {
    start();
    OK(hsa_amd_memory_pool_free(allocate(GPU, 64 * MIB)));
    return allocate(GPU, 4096);
}

static void tidy(void) { OK(hsa_amd_memory_pool_free(tidy_block())); }

__attribute__((noinline)) static void forgetful(void) {
    void *block;
    start();
    for (int i = 0; i < 3; i++) OK(hsa_amd_memory_pool_allocate(pools[GPU], 4 * MIB, 0, &block));
    exit(7);
}

static void *churn(void *unused) {
    for (int i = 0; i < 300; i++) OK(hsa_amd_memory_pool_free(allocate(i % 3 ? GPU : CPU, (size_t)4096 << i % 12)));
    return NULL;
}

static void threads(void) {
    pthread_t all[4];
    start();
    for (int i = 0; i < 4; i++) pthread_create(&all[i], NULL, churn, NULL);
    for (int i = 0; i < 4; i++) pthread_join(all[i], NULL);
}

static void too_large(void) {
    void *block;
    start();
    allocate(GPU, 200 * MIB);
    CHECK(hsa_amd_memory_pool_allocate(pools[GPU], 100 * MIB, 0, &block));
}

static void frees_twice(void) {
    char *block = tidy_block();
    OK(hsa_amd_memory_pool_free(block));
    hsa_amd_memory_pool_free(block);
}

static void dies(void *block, void *unused) { abort(); }
static void crashes(void) {
    char *block = tidy_block();
    OK(hsa_amd_register_deallocation_callback(block, dies, NULL));
    hsa_amd_memory_pool_free(block);
}

static void copies_freed(void) {
    start();
    char *host = allocate(CPU, 4 * MIB), *block = allocate(GPU, 4 * MIB);
    OK(hsa_amd_memory_pool_free(block));
    copy(block, GPU, host, CPU, 4096);
}

int main(int argc, char **argv) {
    alarm(120);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    CASE(tidy); CASE(forgetful); CASE(threads); CASE(too_large); CASE(frees_twice); CASE(crashes); CASE(copies_freed);
    return 2;
}
