/* Two processes share memory through the real runtime. */
#include <dlfcn.h>

#define SIZE (64 * MIB)
#define SAMPLE (MIB + 13)

/* Checks that `vram` holds the pattern `expected`, unless that is 0, and writes the next. */
static void take_turn(char *vram, unsigned expected) {
    static char *host, *pattern;
    if (!host) host = allocate(CPU, SAMPLE), pattern = malloc(SAMPLE);
    copy(host, CPU, vram + SIZE - SAMPLE, GPU, SAMPLE);
    scribble(pattern, SAMPLE, expected);
    if (expected) EQUAL(memcmp(host, pattern, SAMPLE), 0);
    scribble(host, SAMPLE, expected + 1);
    copy(vram + SIZE - SAMPLE, GPU, host, CPU, SAMPLE);
}

static int blocks_in_use(long long idle) { return (vram_used() - idle + SIZE / 2) / SIZE; }

static void attacher(void) {
    hsa_amd_ipc_memory_t handle;
    void *vram;
    start();
    EQUAL(read(PEER, &handle, sizeof handle), sizeof handle);
    OK(hsa_amd_ipc_memory_attach(&handle, SIZE, 1, &agents[GPU], &vram));
    take_turn(vram, 1);
    tell(PEER), await(PEER);
    take_turn(vram, 3);
    OK(hsa_amd_ipc_memory_detach(vram));
    tell(PEER), await(PEER);
}

/* Prints how many blocks are in use after the exporter's free, the detach, and the importer's death. */
static void ipc(void) {
    hsa_amd_ipc_memory_t handle;
    int socket;
    start();
    long long idle = vram_used();
    char *vram = allocate(GPU, SIZE);
    pid_t child = spawn("attacher", &socket);
    take_turn(vram, 0);
    OK(hsa_amd_ipc_memory_create(vram, SIZE, &handle));
    EQUAL(write(socket, &handle, sizeof handle), sizeof handle);
    await(socket);
    take_turn(vram, 2);
    OK(hsa_amd_memory_pool_free(vram));
    int freed = blocks_in_use(idle);
    tell(socket), await(socket);
    int detached = blocks_in_use(idle);
    kill_and_wait(child);
    printf("blocks: %d %d %d\n", freed, detached, blocks_in_use(idle));
}

static void importer(void) {
    void *vram;
    size_t size;
    start();
    int dmabuf = pass_descriptor(PEER, -1);
    OK(hsa_amd_interop_map_buffer(1, &agents[GPU], dmabuf, 0, &size, &vram, NULL, NULL));
    close(dmabuf);
    EQUAL(size, SIZE);
    take_turn(vram, 1);
    tell(PEER);
    pause();
}

/* The importer is killed while it holds the last reference. */
static void dmabuf(void) {
    int (*export)(const void *, size_t, int *, uint64_t *) = dlsym(RTLD_DEFAULT, "hsa_amd_portable_export_dmabuf");
    int socket, fd;
    start();
    long long idle = vram_used();
    char *vram = allocate(GPU, SIZE);
    pid_t child = spawn("importer", &socket);
    take_turn(vram, 0);
    OK(export(vram, SIZE, &fd, &(uint64_t){0}));
    close(pass_descriptor(socket, fd));
    await(socket);
    take_turn(vram, 2);
    OK(hsa_amd_memory_pool_free(vram));
    EQUAL(blocks_in_use(idle), 1);
    kill_and_wait(child);
    EQUAL(blocks_in_use(idle), 0);
}

/* A child starts a runtime of its own, after its parent has stopped one. */
static void restart_in_child(void) {
    start();
    OK(hsa_shut_down());
    long long idle = vram_used();
    pid_t child = fork();
    if (!child) {
        start();
        char *vram = allocate(GPU, SIZE);
        take_turn(vram, 0), take_turn(vram, 1);
        EQUAL(blocks_in_use(idle), 1);
        _exit(0);
    }
    reap(child);
    EQUAL(vram_used(), idle);
}

int main(int argc, char **argv) {
    alarm(60);
    program = argv[0];
    CASE(ipc); CASE(attacher); CASE(dmabuf); CASE(importer); CASE(restart_in_child);
    return 2;
}
