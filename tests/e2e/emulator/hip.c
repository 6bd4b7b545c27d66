/* Ordinary uses of HIP's memory calls. Each compares the bytes with what the CPU makes of the same steps. */
#define SIZE (5 * MIB)

static char *noise(size_t size, unsigned seed) {
    char *bytes = malloc(size);
    scribble(bytes, size, seed);
    return bytes;
}

#define HOLDS(memory, expected, size) EQUAL(holds(memory, expected, size), 1)
static int holds(const void *memory, const void *expected, size_t size) {
    char *found = calloc(size, 1);
    HIP(hipMemcpy(found, memory, size, ANY_DIRECTION));
    int is_same = !memcmp(found, expected, size);
    free(found);
    return is_same;
}

static char *uploaded(const char *bytes, size_t size) {
    char *memory = on_device(size);
    HIP(hipMemcpy(memory, bytes, size, HOST_TO_DEVICE));
    return memory;
}

static void allocation(void) {
    size_t before, during, after, total;
    void *host;
    HIP(hipMemGetInfo(&before, &total));
    EQUAL(total, 16384 * MIB);
    char *device = on_device(64 * MIB);
    HIP(hipMemGetInfo(&during, &total));
    EQUAL(before - during, 64 * MIB);
    HIP(hipHostMalloc(&host, MIB, 0));
    memset(host, 1, MIB);
    HIP(hipHostFree(host));
    HIP(hipFree(device));
    HIP(hipMemGetInfo(&after, &total));
    EQUAL(after, before);
}

/* Between ordinary pages, pinned pages and VRAM, with each end at each alignment. */
static void copies(void) {
    static const size_t sizes[] = {1, 3, 17, 4095, 65537, MIB + 13, 4 * MIB + 1}, offsets[] = {0, 1, 4, 16, 19};
    char *source = noise(SIZE, 1), *blank = noise(SIZE, 2), *expected = malloc(SIZE);
    char *from[3] = {source, NULL, uploaded(source, SIZE)}, *to[3] = {malloc(SIZE), NULL, on_device(SIZE)};
    HIP(hipHostMalloc(&from[1], SIZE, 0));
    HIP(hipHostMalloc(&to[1], SIZE, 0));
    memcpy(from[1], source, SIZE);
    for (int ends = 0, turn = 0; ends < 9; ends++) {
        int direction = (ends / 3 == 2) * DEVICE_TO_HOST + (ends % 3 == 2) * HOST_TO_DEVICE;
        for (int i = 0; i < 7 * 3; i++, turn++) {
            size_t size = sizes[i % 7], at = offsets[turn % 5], start = offsets[turn / 5 % 5], span = size + 64;
            HIP(hipMemcpy(to[ends % 3], memcpy(expected, blank, span), span, ANY_DIRECTION));
            HIP(hipMemcpy(to[ends % 3] + at, from[ends / 3] + start, size, direction));
            memcpy(expected + at, source + start, size);
            HOLDS(to[ends % 3], expected, span);
        }
    }
}

static void fills(void) {
    static const size_t sizes[] = {1, 7, 4096, 65539, 4 * MIB + 5};
    char *expected = noise(SIZE, 3), *memory = uploaded(expected, SIZE);
    for (int i = 0; i < 15; i++) {
        size_t size = sizes[i % 5], at = i / 5 * 5, halves = size / 2 + 1, words = size / 4 + 1;
        HIP(hipMemset(memory + at, i, size));
        memset(expected + at, i, size);
        HOLDS(memory, expected, size + 64);
        HIP(hipMemsetD16(memory + 2 * at, 0x1200 + i, halves));
        while (halves--) ((uint16_t *)expected)[at + halves] = 0x1200 + i;
        HOLDS(memory, expected, size + 64);
        HIP(hipMemsetD32(memory + 4 * at, 0x12345600 + i, words));
        while (words--) ((uint32_t *)expected)[at + words] = 0x12345600 + i;
        HOLDS(memory, expected, size + 64);
    }
}

static void rectangles(void) {
    char *source = noise(MIB, 4), *expected = noise(MIB, 5);
    char *from = uploaded(source, MIB), *to = uploaded(expected, MIB);
    /* Elements of 1, 4 and 16 bytes. */
    for (size_t unit = 1; unit <= 16; unit *= 4) {
        size_t width = 37 * unit, to_pitch = 51 * unit, from_pitch = 43 * unit;
        HIP(hipMemcpy2D(to + unit, to_pitch, from + 3 * unit, from_pitch, width, 29, DEVICE_TO_DEVICE));
        for (int row = 0; row < 29; row++)
            memcpy(expected + unit + row * to_pitch, source + 3 * unit + row * from_pitch, width);
        HOLDS(to, expected, MIB);
        HIP(hipMemset2D(to + 5, to_pitch, unit, width, 19));
        for (int row = 0; row < 19; row++) memset(expected + 5 + row * to_pitch, unit, width);
        HOLDS(to, expected, MIB);
    }
}

/* The first stream waits for the host, and the second for an event of the first. */
static void streams(void) {
    char *expected = noise(SIZE, 6), *first = uploaded(expected, SIZE), *second = on_device(SIZE);
    stream_t writer, reader;
    event_t start, written;
    volatile uint64_t *flags;
    float milliseconds;
    HIP(hipHostMalloc(&flags, 4096, 0));
    flags[0] = flags[1] = flags[2] = 0;
    HIP(hipStreamCreateWithFlags(&writer, 1));
    HIP(hipStreamCreateWithFlags(&reader, 1));
    HIP(hipEventCreate(&start));
    HIP(hipEventCreate(&written));
    HIP(hipEventRecord(start, writer));
    HIP(hipEventSynchronize(start));
    HIP(hipStreamWaitValue32(writer, (void *)flags, 7, 1, ~0u));
    HIP(hipMemsetAsync(first + 1, 9, MIB, writer));
    HIP(hipEventRecord(written, writer));
    HIP(hipStreamWaitEvent(reader, written, 0));
    HIP(hipMemcpyAsync(second, first, SIZE, DEVICE_TO_DEVICE, reader));
    HIP(hipStreamWriteValue32(reader, (void *)&flags[1], 0x11223344, 0));
    HIP(hipStreamWriteValue64(reader, (void *)&flags[2], 0x1122334455667788, 0));
    usleep(50000);
    EQUAL(hipStreamQuery(reader), NOT_READY);
    flags[0] = 7;
    HIP(hipStreamSynchronize(reader));
    EQUAL(flags[1], 0x11223344);
    EQUAL(flags[2], 0x1122334455667788);
    memset(expected + 1, 9, MIB);
    HOLDS(second, expected, SIZE);
    HIP(hipEventElapsedTime(&milliseconds, start, written));
    CHECK(milliseconds >= 40 && milliseconds < 600000);
    HIP(hipStreamDestroy(writer));
    HIP(hipStreamDestroy(reader));
}

static void pools(void) {
    char *expected = noise(SIZE, 7), *usual, *own;
    stream_t stream;
    pool_t pool;
    HIP(hipStreamCreate(&stream));
    HIP(hipMemPoolCreate(&pool, &ON_GPU_0));
    for (size_t size = 1001; size < SIZE; size *= 8) {
        HIP(hipMallocAsync(&usual, size, stream));
        HIP(hipMallocFromPoolAsync(&own, size, pool, stream));
        HIP(hipMemcpyAsync(usual, expected, size, HOST_TO_DEVICE, stream));
        HIP(hipMemcpyAsync(own, usual, size, DEVICE_TO_DEVICE, stream));
        HIP(hipFreeAsync(usual, stream));
        HIP(hipStreamSynchronize(stream));
        HOLDS(own, expected, size);
        HIP(hipFreeAsync(own, stream));
    }
    HIP(hipStreamSynchronize(stream));
    HIP(hipMemPoolTrimTo(pool, 0));
    HIP(hipMemPoolDestroy(pool));
    HIP(hipStreamDestroy(stream));
}

static void managed(void) {
    char *expected = noise(SIZE, 8), *memory, *device = on_device(SIZE);
    HIP(hipMallocManaged(&memory, SIZE, 1));
    memcpy(memory, expected, SIZE);
    HIP(hipMemPrefetchAsync(memory, SIZE, 0, NULL));
    HIP(hipMemset(memory + 3, 5, MIB));
    HIP(hipMemcpy(device, memory, SIZE, ANY_DIRECTION));
    HIP(hipMemPrefetchAsync(memory, SIZE, CPU_DEVICE, NULL));
    HIP(hipDeviceSynchronize());
    memset(expected + 3, 5, MIB);
    EQUAL(memcmp(memory, expected, SIZE), 0);
    HOLDS(device, expected, SIZE);
    HIP(hipFree(memory));
    HIP(hipFree(device));
}

/* Two handles change places, and take their bytes with them. */
static void virtual_memory(void) {
    size_t size = 2 * MIB;
    char *expected = noise(size, 9), *range, *plain = on_device(size);
    handle_t handles[2];
    HIP(hipMemAddressReserve(&range, 2 * size, 0, NULL, 0));
    for (int i = 0; i < 2; i++) {
        HIP(hipMemCreate(&handles[i], size, &ON_GPU_0, 0));
        map_at(range + i * size, size, handles[i]);
    }
    HIP(hipMemcpy(range, expected, size, HOST_TO_DEVICE));
    HIP(hipMemset(range + size, 0x5c, size));
    HIP(hipDeviceSynchronize());
    for (int i = 0; i < 2; i++) HIP(hipMemUnmap(range + i * size, size));
    for (int i = 0; i < 2; i++) map_at(range + i * size, size, handles[1 - i]);
    HOLDS(range + size, expected, size);
    HIP(hipMemcpy(plain, range, size, DEVICE_TO_DEVICE));
    HOLDS(plain, memset(expected, 0x5c, size), size);
    for (int i = 0; i < 2; i++) HIP(hipMemUnmap(range + i * size, size));
    for (int i = 0; i < 2; i++) HIP(hipMemRelease(handles[i]));
    HIP(hipMemAddressFree(range, 2 * size));
}

/* Each process sees what the other wrote. They part before either starts HIP. */
static void ipc(void) {
    char *expected = noise(SIZE, 10), *memory;
    struct ipc_handle handle;
    int ends[2];
    EQUAL(pipe(ends), 0);
    pid_t child = fork();
    if (!child) {
        alarm(120);
        EQUAL(read(ends[0], &handle, sizeof handle), sizeof handle);
        HIP(hipIpcOpenMemHandle(&memory, handle, 1));
        HOLDS(memory, expected, SIZE);
        HIP(hipMemset(memory + 5, 0x77, MIB + 1));
        HIP(hipDeviceSynchronize());
        HIP(hipIpcCloseMemHandle(memory));
        exit(0);
    }
    memory = uploaded(expected, SIZE);
    HIP(hipIpcGetMemHandle(&handle, memory));
    EQUAL(write(ends[1], &handle, sizeof handle), sizeof handle);
    reap(child);
    memset(expected + 5, 0x77, MIB + 1);
    HOLDS(memory, expected, SIZE);
    HIP(hipFree(memory));
}

static void peers(void) {
    char *expected = noise(SIZE, 11), *near = uploaded(expected, SIZE);
    HIP(hipSetDevice(1));
    HIP(hipDeviceEnablePeerAccess(0, 0));
    char *far = on_device(SIZE);
    for (size_t size = 99; size < SIZE; size *= 200) {
        HIP(hipMemcpy(far, near + 1, size, DEVICE_TO_DEVICE));
        HOLDS(far, expected + 1, size);
    }
}

int main(int argc, char **argv) {
    alarm(120);
    CASE(allocation);
    CASE(copies);
    CASE(fills);
    CASE(rectangles);
    CASE(streams);
    CASE(pools);
    CASE(managed);
    CASE(virtual_memory);
    CASE(ipc);
    CASE(peers);
    return 2;
}
