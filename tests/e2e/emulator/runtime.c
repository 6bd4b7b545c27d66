/* Drives the emulator through the real runtime. */
#include <malloc.h>

/* Host to the first GPU, to the last if there are several, and back; before and after a restart. */
static void round_trip(void) {
    size_t size = 9 * MIB + 13;
    for (int round = 0; round < 3; round++) {
        start();
        int last = agent_count - 1;
        char *sent = allocate(CPU, size), *received = allocate(GPU - 1, size);
        char *near = allocate(GPU, size), *far = last == GPU ? near : allocate(last, size);
        memset(received, 1, size);
        copy(received, CPU, near, GPU, size);
        CHECK(received[0] == 0 && !memcmp(received, received + 1, size - 1));
        scribble(sent, size, round);
        copy(near, GPU, sent, CPU, size);
        if (far != near) copy(far, last, near, GPU, size);
        copy(received, CPU, far, last, size);
        EQUAL(memcmp(sent, received, size), 0);
        if (far != near) OK(hsa_amd_memory_pool_free(far));
        OK(hsa_amd_memory_pool_free(near));
        OK(hsa_amd_memory_pool_free(sent));
        OK(hsa_amd_memory_pool_free(received));
        OK(hsa_shut_down());
    }
}

/* Passes a block from the first GPU to the second, many times. */
static void peers(void) {
    size_t size = MIB + 13;
    start();
    char *sent = allocate(CPU, size), *received = allocate(CPU, size);
    char *near = allocate(GPU, size), *far = allocate(GPU + 1, size);
    for (int round = 0; round < 20; round++) {
        scribble(sent, size, round);
        copy(near, GPU, sent, CPU, size);
        copy(far, GPU + 1, near, GPU, size);
        copy(received, CPU, far, GPU + 1, size);
        EQUAL(memcmp(sent, received, size), 0);
    }
}

static void *copy_in_batches(void *seed) {
    enum { COPIES = 2500, BYTES = 40 };
    char *sent = allocate(CPU, COPIES * BYTES), *received = allocate(CPU, COPIES * BYTES);
    char *vram = allocate(GPU, COPIES * BYTES);
    for (int round = 0; round < 10; round++) {
        scribble(sent, COPIES * BYTES, (uintptr_t)seed + round);
        hsa_signal_t there = new_signal(COPIES), back = new_signal(1);
        for (int at = 0; at < COPIES * BYTES; at += BYTES)
            OK(hsa_amd_memory_async_copy(vram + at, agents[GPU], sent + at, agents[CPU], BYTES, 0, NULL, there));
        OK(hsa_amd_memory_async_copy(received, agents[CPU], vram, agents[GPU], COPIES * BYTES, 1, &there, back));
        finish(back);
        finish(there);
        EQUAL(memcmp(sent, received, COPIES * BYTES), 0);
    }
    return NULL;
}

/* More packets than the runtime's ring holds, from several threads. */
static void batches(void) {
    pthread_t threads[4];
    start();
    for (uintptr_t i = 0; i < 4; i++) EQUAL(pthread_create(&threads[i], NULL, copy_in_batches, (void *)(i << 8)), 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}

static void rectangle(void) {
    start();
    char *host = allocate(CPU, 4096), *vram = allocate(GPU, 4096), *back = allocate(CPU, 4096);
    scribble(host, 4096, 1);
    hsa_pitched_ptr_t to = {vram, 128, 1024}, from = {host, 64, 512};
    hsa_dim3_t to_origin = {8, 1, 0}, from_origin = {4, 2, 1}, box = {20, 3, 2};
    hsa_signal_t done = new_signal(1);
    OK(hsa_amd_memory_async_copy_rect(&to, &to_origin, &from, &from_origin, &box, agents[GPU], hsaHostToDevice, 0, NULL, done));
    finish(done);
    copy(back, CPU, vram, GPU, 4096);
    char expected[4096] = {0};
    for (int z = 0; z < 2; z++)
        for (int y = 0; y < 3; y++)
            memcpy(expected + 8 + (1 + y) * 128 + z * 1024, host + 4 + (2 + y) * 64 + (1 + z) * 512, 20);
    EQUAL(memcmp(back, expected, 4096), 0);
}

static void locked(void) {
    size_t size = 3 * MIB + 5;
    char *sent = malloc(size), *received = malloc(size);
    void *sent_view, *received_view;
    start();
    scribble(sent, size, 2);
    OK(hsa_amd_memory_lock(sent, size, NULL, 0, &sent_view));
    OK(hsa_amd_memory_lock(received, size, NULL, 0, &received_view));
    char *vram = allocate(GPU, size);
    copy(vram, GPU, sent_view, CPU, size);
    copy(received_view, CPU, vram, GPU, size);
    EQUAL(memcmp(sent, received, size), 0);
    OK(hsa_amd_memory_unlock(sent));
    OK(hsa_amd_memory_unlock(received));
}

static uint64_t svm_attribute(void *memory, size_t size, uint64_t attribute) {
    hsa_amd_svm_attribute_pair_t pair = {attribute, 0};
    OK(hsa_amd_svm_attributes_get(memory, size, &pair, 1));
    return pair.value;
}

static char *map_anonymous(void *at, size_t size) {
    return mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
}

static void managed(void) {
    start();
    char *memory = map_anonymous(NULL, 2 * MIB), *vram = allocate(GPU, MIB);
    hsa_amd_svm_attribute_pair_t access = {HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE, agents[GPU].handle};
    OK(hsa_amd_svm_attributes_set(memory, 2 * MIB, &access, 1));
    hsa_signal_t done = new_signal(1);
    OK(hsa_amd_svm_prefetch_async(memory, MIB, agents[GPU], 0, NULL, done));
    finish(done);
    EQUAL(svm_attribute(memory, MIB, HSA_AMD_SVM_ATTRIB_PREFETCH_LOCATION), agents[GPU].handle);
    EQUAL(svm_attribute(memory, 2 * MIB, HSA_AMD_SVM_ATTRIB_PREFETCH_LOCATION), 0);
    scribble(memory, MIB, 3);
    copy(vram, GPU, memory, CPU, MIB);
    copy(memory + MIB, CPU, vram, GPU, MIB);
    EQUAL(memcmp(memory, memory + MIB, MIB), 0);
    map_anonymous(memory, MIB);
    EQUAL(svm_attribute(memory, MIB, HSA_AMD_SVM_ATTRIB_PREFETCH_LOCATION), 0);
}

static hsa_status_t report_fault(const hsa_amd_event_t *event, void *base) {
    EQUAL(event->event_type, HSA_AMD_GPU_MEMORY_FAULT_EVENT);
    printf("fault at +%td, reason %u\n", (char *)event->memory_fault.virtual_address - (char *)base,
           event->memory_fault.fault_reason_mask);
    fflush(stdout);
    _exit(0);
}

/* Copies into two pages, of which the GPU may write only the first. */
static void fault(int second_is_read_only) {
    start();
    char *memory = map_anonymous(NULL, 8192), *vram = allocate(GPU, 8192);
    hsa_amd_svm_attribute_pair_t access = {HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE, agents[GPU].handle};
    hsa_amd_svm_attribute_pair_t read_only = {HSA_AMD_SVM_ATTRIB_READ_ONLY, 1};
    OK(hsa_amd_svm_attributes_set(memory, second_is_read_only ? 8192 : 4096, &access, 1));
    if (second_is_read_only) OK(hsa_amd_svm_attributes_set(memory + 4096, 4096, &read_only, 1));
    OK(hsa_amd_register_system_event_handler(report_fault, memory));
    copy(memory, CPU, vram, GPU, 8192);
    CHECK(!"the copy finished");
}

static void unmapped_page(void) { fault(0); }
static void read_only_page(void) { fault(1); }

/* Fills the first GPU twice, and prints how much it took. */
static void exhaust(void) {
    static void *blocks[4096];
    size_t size, first = 0;
    start();
    OK(hsa_amd_memory_pool_get_info(pools[GPU], HSA_AMD_MEMORY_POOL_INFO_SIZE, &size));
    for (int round = 0; round < 2; round++) {
        size_t count = 0, total = 0;
        for (size_t block = 1024 * MIB; block >= 2 * MIB; block /= 2) {
            hsa_status_t status = HSA_STATUS_ERROR_OUT_OF_RESOURCES;
            while (block <= size && !(status = hsa_amd_memory_pool_allocate(pools[GPU], block, 0, &blocks[count])))
                count++, total += block;
            EQUAL(status, HSA_STATUS_ERROR_OUT_OF_RESOURCES);
        }
        while (count) OK(hsa_amd_memory_pool_free(blocks[--count]));
        if (round == 0) first = total;
        EQUAL(total, first);
    }
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    CHECK(usage.ru_maxrss < 128 << 10);
    printf("%zu of %zu MiB\n", first / MIB, size / MIB);
}

static int count_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (int c; (c = getc(maps)) != EOF;) count += c == '\n';
    fclose(maps);
    return count;
}

/* A change in a device-wide figure, without the few page tables that came or went. */
static long long less_tables(long long bytes) { return (bytes + MIB / 4) & -(MIB / 2); }

/* The figures move through descriptors kept open, and nothing of the emulator's grows. */
static void counters(void) {
    char path[96];
    void *blocks[500];
    /* Or each thread of the runtime maps a heap of its own, whenever it first allocates. */
    mallopt(M_ARENA_MAX, 1);
    start();
    int device = open(CARD "mem_info_vram_used", O_RDONLY);
    long long id = figure(open("/sys/class/kfd/kfd/topology/nodes/1/gpu_id", O_RDONLY));
    sprintf(path, "/sys/class/kfd/kfd/proc/%d/vram_%lld", getpid(), id);
    FILE *process = fopen(path, "r");
    long long device_before = figure(device), process_before, process_after;
    EQUAL(fscanf(process, "%lld", &process_before), 1);
    int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
    int mappings = count_mappings();
    for (int i = 0; i < 500; i++) blocks[i] = allocate(GPU, 4 * MIB);
    EQUAL(less_tables(figure(device) - device_before), 2000 * MIB);
    fflush(process);
    rewind(process);
    EQUAL(fscanf(process, "%lld", &process_after), 1);
    EQUAL(process_after - process_before, 2000 * MIB);
    EQUAL(count_entries("/proc/self/fd"), descriptors);
    for (int i = 0; i < 500; i++) OK(hsa_amd_memory_pool_free(blocks[i]));
    EQUAL(less_tables(figure(device) - device_before), 0);
    /* One of the runtime's own threads may have ended meanwhile. */
    CHECK(count_mappings() <= mappings);
    CHECK(count_entries("/proc/self/task") <= threads);
}

static void shared_memory(void) {
    char line[512];
    start();
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);) CHECK(!strstr(line, "/dev/shm"));
}

static void barrier(void) {
    hsa_queue_t *queue;
    start();
    OK(hsa_queue_create(agents[GPU], 64, HSA_QUEUE_TYPE_SINGLE, NULL, NULL, UINT32_MAX, UINT32_MAX, &queue));
    for (int i = 0; i < 100; i++) {
        hsa_signal_t gate = new_signal(1), done = new_signal(1);
        uint64_t index = hsa_queue_add_write_index_relaxed(queue, 1);
        hsa_barrier_and_packet_t *packet = (hsa_barrier_and_packet_t *)queue->base_address + index % queue->size;
        /* The GPU may look at the header at any time, so it is written once, and last. */
        hsa_barrier_and_packet_t body = {.dep_signal = {gate}, .completion_signal = done};
        memcpy((char *)packet + 2, (char *)&body + 2, sizeof body - 2);
        __atomic_store_n(&packet->header, HSA_PACKET_TYPE_BARRIER_AND, __ATOMIC_RELEASE);
        hsa_signal_store_screlease(queue->doorbell_signal, index);
        usleep(500);
        EQUAL(hsa_signal_load_scacquire(done), 1);
        hsa_signal_store_screlease(gate, 0);
        finish(done);
        OK(hsa_signal_destroy(gate));
    }
    OK(hsa_queue_destroy(queue));
}

/* Prints the status with which a block of VRAM is offered to other processes. */
static void ipc(void) {
    hsa_amd_ipc_memory_t handle;
    start();
    printf("status %#x\n", hsa_amd_ipc_memory_create(allocate(GPU, 4 * MIB), 4 * MIB, &handle));
}

/* A copy is accepted, and never begins. */
static void stuck_copy(void) {
    start();
    char *host = allocate(CPU, MIB), *vram = allocate(GPU, MIB);
    hsa_signal_t done = new_signal(1);
    *host = 1;
    OK(hsa_amd_memory_async_copy(host, agents[CPU], vram, agents[GPU], MIB, 0, NULL, done));
    usleep(200000);
    EQUAL(hsa_signal_load_scacquire(done), 1);
    EQUAL(*host, 1);
}

/* The C library unmaps a large block without the emulator's knowledge. The GPU has read it before. */
static void freed_page(void) {
    hsa_queue_t *queue;
    void *for_gpu;
    /* Or a thread of the runtime's could be given an arena where the block was. */
    mallopt(M_ARENA_MAX, 1);
    start();
    OK(hsa_queue_create(agents[GPU], 64, HSA_QUEUE_TYPE_SINGLE, NULL, NULL, UINT32_MAX, UINT32_MAX, &queue));
    char *block = calloc(64, MIB);
    OK(hsa_amd_memory_lock(block, 64 * MIB, &agents[GPU], 1, &for_gpu));
    uint64_t page = ((uint64_t)for_gpu / 4096 + 1) * 4096;
    OK(hsa_amd_register_system_event_handler(report_fault, (void *)page));
    for (int index = 0; index < 2; index++) {
        hsa_signal_t done = new_signal(1);
        hsa_barrier_and_packet_t *packet = (hsa_barrier_and_packet_t *)queue->base_address + index;
        hsa_barrier_and_packet_t body = {.dep_signal = {{page}}, .completion_signal = done};
        memcpy((char *)packet + 2, (char *)&body + 2, sizeof body - 2);
        __atomic_store_n(&packet->header, HSA_PACKET_TYPE_BARRIER_AND, __ATOMIC_RELEASE);
        hsa_signal_store_screlease(queue->doorbell_signal, hsa_queue_add_write_index_relaxed(queue, 1));
        finish(done);
        if (index == 0) free(block);
    }
    CHECK(!"the barrier finished");
}

/* ROCr's three kernels, at sizes that end in each of their phases. */
static void blits(void) {
    static const size_t sizes[] = {4, 252, 4100, 3 * MIB + 268};
    size_t span = 4 * MIB;
    start();
    char *source = allocate(CPU, span), *expected = allocate(CPU, span), *found = allocate(CPU, span);
    char *from = allocate(GPU, span), *to = allocate(GPU, span);
    scribble(source, span, 1);
    scribble(expected, span, 2);
    copy(from, GPU, source, CPU, span);
    copy(to, GPU, expected, CPU, span);
    for (int i = 0; i < 12; i++) {
        size_t size = sizes[i % 4], at = 4 * i + 4;
        if (i < 4) {
            OK(hsa_amd_memory_fill(to + at, 0x11223300 + i, size / 4));
            for (size_t word = 0; word < size / 4; word++) ((uint32_t *)(expected + at))[word] = 0x11223300 + i;
        } else {
            size_t skew = i < 8 ? 1 : 2;
            OK(hsa_memory_copy(to + at + 1, from + skew, size + 2));
            memcpy(expected + at + 1, source + skew, size + 2);
        }
        copy(found, CPU, to, GPU, span);
        EQUAL(memcmp(found, expected, span), 0);
    }
}

/* Clearing 8 GiB of VRAM adds next to nothing to the RAM that the device's file takes. */
static void clears(void) {
    struct stat status;
    start();
    OK(hsa_amd_memory_fill(allocate(GPU, 8192 * MIB), 0, 2048 * MIB));
    EQUAL(stat("/proc/self/fd/240", &status), 0);
    CHECK(status.st_size >= 8192 * MIB && status.st_blocks * 512 < 64 * MIB);
}

/* Twice dispatches a kernel that is laid out as ROCr's are, and only ends. */
static void kernel(void) {
    hsa_queue_t *queue;
    start();
    uint64_t *code = memset(allocate(CPU, 4096), 0, 4096);
    code[2] = 256, code[32] = 0xbf810000;
    OK(hsa_queue_create(agents[GPU], 64, HSA_QUEUE_TYPE_SINGLE, NULL, NULL, UINT32_MAX, UINT32_MAX, &queue));
    for (int i = 0; i < 2; i++) {
        hsa_kernel_dispatch_packet_t *packet = (hsa_kernel_dispatch_packet_t *)queue->base_address + i;
        hsa_signal_t done = packet->completion_signal = new_signal(1);
        packet->kernel_object = (uintptr_t)code;
        packet->private_segment_size = 64 * i;
        packet->workgroup_size_x = packet->workgroup_size_y = packet->workgroup_size_z = 1;
        packet->grid_size_x = packet->grid_size_y = packet->grid_size_z = 1;
        hsa_queue_add_write_index_relaxed(queue, 1);
        __atomic_store_n(&packet->header, HSA_PACKET_TYPE_KERNEL_DISPATCH, __ATOMIC_RELEASE);
        hsa_signal_store_screlease(queue->doorbell_signal, i);
        finish(done);
    }
}

#if HSA_AMD_INTERFACE_VERSION_MAJOR > 1 || HSA_AMD_INTERFACE_VERSION_MINOR >= 4
/* The whole vmem cycle. A descriptor that is left open keeps the memory. */
static void vmem(void) {
    size_t size = 4 * MIB;
    hsa_amd_vmem_alloc_handle_t handle;
    void *address;
    int exported, device = open(CARD "mem_info_vram_used", O_RDONLY);
    start();
    char *host = allocate(CPU, size);
    copy(host, CPU, allocate(GPU, size), GPU, size);
    long long before = figure(device);
    OK(hsa_amd_vmem_address_reserve(&address, size, 0, 0));
    OK(hsa_amd_vmem_handle_create(pools[GPU], size, MEMORY_TYPE_NONE, 0, &handle));
    OK(hsa_amd_vmem_map(address, size, 0, handle, 0));
    hsa_amd_memory_access_desc_t access[] = {{HSA_ACCESS_PERMISSION_RW, agents[GPU]}, {HSA_ACCESS_PERMISSION_RW, agents[CPU]}};
    OK(hsa_amd_vmem_set_access(address, size, access, 2));
    scribble(address, size, 4);
    copy(host, CPU, address, GPU, size);
    EQUAL(memcmp(host, address, size), 0);
    OK(hsa_amd_vmem_export_shareable_handle(&exported, handle, 0));
    OK(hsa_amd_vmem_unmap(address, size));
    OK(hsa_amd_vmem_handle_release(handle));
    OK(hsa_amd_vmem_address_free(address, size));
    int duplicate = dup(exported);
    close(exported);
    long long held = figure(device);
    EQUAL(less_tables(held - before), size);
    close(duplicate);
    EQUAL(held - figure(device), size);
}

/* A block exported as a dmabuf shows the same bytes at the address where it is imported. */
static void interop(void) {
    size_t size = 4 * MIB, imported_size;
    uint64_t offset;
    void *imported;
    int exported;
    start();
    char *sent = allocate(CPU, size), *received = allocate(CPU, size), *vram = allocate(GPU, size);
    scribble(sent, size, 5);
    copy(vram, GPU, sent, CPU, size);
    OK(hsa_amd_portable_export_dmabuf(vram, size, &exported, &offset));
    OK(hsa_amd_interop_map_buffer(1, &agents[GPU], exported, 0, &imported_size, &imported, NULL, NULL));
    OK(hsa_amd_portable_close_dmabuf(exported));
    OK(hsa_amd_memory_pool_free(vram));
    EQUAL(imported_size, size);
    copy(received, CPU, imported, GPU, size);
    EQUAL(memcmp(sent, received, size), 0);
    OK(hsa_amd_interop_unmap_buffer(imported));
}
#else
static void vmem(void) { CHECK(!"this release has vmem"); }
static void interop(void) { CHECK(!"this release exports dmabufs"); }
#endif

int main(int argc, char **argv) {
    alarm(60);
    CASE(round_trip); CASE(batches); CASE(rectangle); CASE(locked); CASE(managed); CASE(unmapped_page);
    CASE(read_only_page); CASE(exhaust); CASE(counters); CASE(barrier); CASE(kernel); CASE(vmem);
    CASE(shared_memory); CASE(interop); CASE(peers); CASE(ipc); CASE(stuck_copy); CASE(freed_page);
    CASE(blits); CASE(clears);
    return 2;
}
