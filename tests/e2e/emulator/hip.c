/* HIP's allocation calls. They are declared here so that no HIP compiler or header is needed. */
int hipMalloc(void **memory, size_t size);
int hipMallocManaged(void **memory, size_t size, unsigned flags);
int hipFree(void *memory);
int hipHostMalloc(void **memory, size_t size, unsigned flags);
int hipHostFree(void *memory);
int hipMemGetInfo(size_t *free, size_t *total);

int main(void) {
    size_t before, during, after, total;
    void *device, *host, *managed;
    alarm(60);
    EQUAL(hipMemGetInfo(&before, &total), 0);
    EQUAL(total, 16384 * MIB);
    EQUAL(hipMalloc(&device, 64 * MIB), 0);
    EQUAL(hipMemGetInfo(&during, &total), 0);
    EQUAL(before - during, 64 * MIB);
    EQUAL(hipHostMalloc(&host, MIB, 0), 0);
    memset(host, 1, MIB);
    EQUAL(hipHostFree(host), 0);
    EQUAL(hipFree(device), 0);
    EQUAL(hipMemGetInfo(&after, &total), 0);
    EQUAL(after, before);
    EQUAL(hipMallocManaged(&managed, 3 * MIB, 1), 0);
    EQUAL(hipFree(managed), 0);
    return 0;
}
