/* HIP programs with kernels of their own, which HIP compiles as they run. */

/* `spill` needs this many bytes of scratch for each lane. */
#define SOURCE(words) \
    "extern \"C\" __global__ void scale(int *out) { out[threadIdx.x] *= 2; }" \
    "extern \"C\" __global__ void spill(int *out) {" \
    "  volatile int own[" #words "]; own[out[0]] = 1; out[1] = own[out[2]]; }"

static void *kernel(const char *source, const char *name) {
    void *program, *module, *function;
    size_t size;
    HIP(hipSetDevice(0));
    HIP(hiprtcCreateProgram(&program, source, "own.hip", 0, NULL, NULL));
    HIP(hiprtcCompileProgram(program, 0, NULL));
    HIP(hiprtcGetCodeSize(program, &size));
    char *code = malloc(size);
    HIP(hiprtcGetCode(program, code));
    HIP(hipModuleLoadData(&module, code));
    HIP(hipModuleGetFunction(&function, module, name));
    return function;
}

static void launch(void *function, void *memory, unsigned groups) {
    HIP(hipModuleLaunchKernel(function, groups, 1, 1, 64, 1, 1, 0, NULL, (void *[]){&memory}, NULL));
    HIP(hipDeviceSynchronize());
}

/* A cache grows by 8 pages and shrinks again, as a model server's does between requests. */
__attribute__((noinline)) static void growing_cache(void) {
    size_t page = 32 * MIB;
    void *scale = kernel(SOURCE(1), "scale");
    char *cache, *weights = on_device(100 * MIB);
    handle_t pages[8];
    int word;
    HIP(hipMemAddressReserve(&cache, 8 * page, 0, NULL, 0));
    for (int i = 0; i < 8; i++) {
        HIP(hipMemCreate(&pages[i], page, &ON_GPU_0, 0));
        map_at(cache + i * page, page, pages[i]);
        HIP(hipMemsetD32(cache + i * page, 21, 64));
        launch(scale, cache + i * page, 1);
    }
    HIP(hipMemcpy(&word, cache, sizeof word, DEVICE_TO_HOST));
    EQUAL(word, 21);
    for (int i = 0; i < 8; i++) {
        HIP(hipMemUnmap(cache + i * page, page));
        HIP(hipMemRelease(pages[i]));
    }
    HIP(hipMemAddressFree(cache, 8 * page));
    HIP(hipFree(weights));
}

/* Prints how much more VRAM is in use after three launches. */
static void launch_with_scratch(const char *source) {
    void *spill = kernel(source, "spill"), *memory = on_device(4096);
    launch(kernel(source, "scale"), memory, 1);
    long long before = vram_used();
    for (int i = 0; i < 3; i++) launch(spill, memory, 4096);
    printf("%lld\n", (vram_used() - before) / (long long)MIB);
}

static void small_scratch(void) { launch_with_scratch(SOURCE(32)); }
static void large_scratch(void) { launch_with_scratch(SOURCE(4096)); }

/* It has the name and the arguments of one of HIP's. */
static void impostor(void) {
    const char *source = "extern \"C\" __global__ void __amd_rocclr_streamOpsWrite(int *a, long *b, long c) {}";
    void *function = kernel(source, "__amd_rocclr_streamOpsWrite"), *memory = on_device(4096);
    HIP(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&memory, &memory, &memory}, NULL));
    HIP(hipDeviceSynchronize());
}

int main(int argc, char **argv) {
    alarm(120);
    CASE(growing_cache);
    CASE(small_scratch);
    CASE(large_scratch);
    CASE(impostor);
    return 2;
}
