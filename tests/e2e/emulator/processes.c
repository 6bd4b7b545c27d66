/* Several processes on one device, with no runtime in between. */

struct import_dmabuf { uint64_t va, handle; uint32_t gpu_id, fd; };
#define IMPORT_DMABUF KFD(0x1d, struct import_dmabuf)

#define SIZE (64 * MIB)
/* In whole mebibytes, which leaves out page tables. */
#define IN_USE(bytes) EQUAL((vram_used() - idle) / MIB, (bytes) / MIB)

static long long idle;

static void begin(void) {
    acquire();
    idle = vram_used();
}

/* A dmabuf whose second page begins with 42, and which alone keeps its buffer alive. */
static int lone_dmabuf(uint32_t flags) {
    struct alloc_memory buffer = new_buffer(0, SIZE);
    struct export_dmabuf exported = {buffer.handle, flags};
    EQUAL(ioctl(kfd, EXPORT_DMABUF, &exported), 0);
    char *bytes = map_buffer(buffer, SIZE);
    bytes[4096] = 42;
    munmap(bytes, SIZE);
    EQUAL(ioctl(kfd, FREE_MEMORY, &buffer.handle), 0);
    return exported.fd;
}

/* Checks that the second page begins with `expected`, and adds one to that. */
static void increment(int dmabuf, int expected) {
    struct stat status;
    char path[32], link[32] = "";
    EQUAL(lseek(dmabuf, 0, SEEK_END), SIZE);
    CHECK(!fstat(dmabuf, &status) && status.st_size == SIZE);
    sprintf(path, "/proc/self/fd/%d", dmabuf);
    CHECK(readlink(path, link, sizeof link - 1) > 0 && !strcmp(link, "/dmabuf:"));
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, dmabuf, 4096);
    EQUAL((*page)++, expected);
    munmap(page, 4096);
}

static void importer(void) {
    int dmabuf = pass_descriptor(PEER, -1);
    increment(dmabuf, 42);
    acquire();
    EQUAL(ioctl(kfd, IMPORT_DMABUF, &(struct import_dmabuf){SIZE, 0, gpu_id, dmabuf}), 0);
    pass_descriptor(PEER, dmabuf);
    close(dmabuf);
    await(PEER);
}

static void sockets(void) {
    int socket, ends[2];
    begin();
    pid_t child = spawn("importer", &socket);
    int dmabuf = lone_dmabuf(O_CLOEXEC);
    pass_descriptor(socket, dmabuf);
    close(dmabuf);
    dmabuf = pass_descriptor(socket, -1);
    increment(dmabuf, 43);
    close(dmabuf);
    IN_USE(SIZE);
    tell(socket);
    reap(child);
    IN_USE(0);

    /* A message that nobody reads keeps a buffer alive until its socket is closed. */
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    close(pass_descriptor(ends[0], lone_dmabuf(0)));
    IN_USE(SIZE);
    close(ends[1]);
    IN_USE(0);
}

static void heir(void) { increment(PEER, 43); }

static void inheritance(void) {
    begin();
    int dmabuf = lone_dmabuf(O_CLOEXEC);
    pid_t child = fork();
    if (!child) {
        increment(dmabuf, 42);
        acquire();
        new_buffer(0, SIZE);
        dup2(dmabuf, PEER);
        closefrom(PEER + 1);
        execl(program, program, "heir", NULL);
    }
    reap(child);
    IN_USE(SIZE);
    increment(dmabuf, 44);
    close(dmabuf);
    IN_USE(0);
}

static void forked_mappings(void) {
    int ends[2];
    begin();
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    struct alloc_memory kept = new_buffer(0, SIZE), withheld = new_buffer(0, 2 * SIZE);
    char *bytes = map_buffer(kept, SIZE), *absent = map_buffer(withheld, 2 * SIZE);
    EQUAL(madvise(absent, 2 * SIZE, MADV_DONTFORK), 0);
    FAILS(madvise(absent, 2 * SIZE, MADV_DOFORK), EINVAL);
    *bytes = 42;
    pid_t child = fork();
    if (!child) {
        await(ends[1]);
        EQUAL(*bytes, 42);
        FAILS(msync(absent, 4096, MS_ASYNC), ENOMEM);
        IN_USE(SIZE);
        munmap(bytes, SIZE);
        IN_USE(0);
        _exit(0);
    }
    munmap(bytes, SIZE), munmap(absent, 2 * SIZE);
    EQUAL(ioctl(kfd, FREE_MEMORY, &kept.handle) | ioctl(kfd, FREE_MEMORY, &withheld.handle), 0);
    tell(ends[0]);
    reap(child);
}

static void forked_devices(void) {
    begin();
    struct alloc_memory buffer = new_buffer(0, SIZE);
    pid_t child = fork();
    if (!child) {
        FAILS(ioctl(kfd, FREE_MEMORY, &buffer.handle), EBADF);
        FAILS(mmap(NULL, 4096, PROT_READ, MAP_SHARED, kfd, 2ul << 62), EBADF);
        *map_buffer(buffer, SIZE) = 42;
        kfd = open("/dev/kfd", O_RDWR);
        FAILS(ioctl(kfd, ACQUIRE_VM, &(struct acquire_vm){render, gpu_id}), EINVAL);
        acquire();
        FAILS(ioctl(kfd, FREE_MEMORY, &buffer.handle), EINVAL);
        _exit(0);
    }
    reap(child);
    EQUAL(*map_buffer(buffer, SIZE), 42);

    /* A child that is made behind the C library's back starts afresh, on the same device. */
    child = syscall(SYS_fork);
    if (!child) {
        acquire();
        new_buffer(0, SIZE);
        IN_USE(2 * SIZE);
        _exit(0);
    }
    reap(child);
    IN_USE(SIZE);
}

static void holder(void) {
    acquire();
    new_gpu_mapping(SIZE, 3 * SIZE);
    tell(PEER);
    pause();
}

static long long process_vram(pid_t process) {
    char path[80];
    sprintf(path, KFD_PROCESSES "/%d/vram_%u", process, gpu_id);
    return access(path, R_OK) ? -1 : read_figure(path);
}

/* Needs a GPU of 256 MiB. */
static void budget(void) {
    int socket;
    begin();
    pid_t child = spawn("holder", &socket);
    await(socket);
    IN_USE(3 * SIZE);
    EQUAL(process_vram(child), 3 * SIZE);
    EQUAL(process_vram(getpid()), 0);
    FAILS(ioctl(kfd, ALLOC_MEMORY, &(struct alloc_memory){0, SIZE, 0, 0, gpu_id, WRITABLE_VRAM}), ENOMEM);
    kill_and_wait(child);
    new_buffer(0, 2 * SIZE);
    EQUAL(vram_used() - idle, 2 * SIZE);
    EQUAL(process_vram(child), -1);
}

static void churn(int shared) {
    acquire();
    for (;;) {
        struct import_dmabuf import = {SIZE, 0, gpu_id, shared};
        EQUAL(ioctl(kfd, IMPORT_DMABUF, &import), 0);
        close(lone_dmabuf(0));
        EQUAL(ioctl(kfd, FREE_MEMORY, &import.handle), 0);
        vram_used();
    }
}

/* Kills processes in the middle of their calls, while others go on. */
static void kills(void) {
    pid_t children[3] = {0};
    begin();
    int shared = lone_dmabuf(0), descriptors = count_entries("/proc/self/fd");
    for (int i = 0; i < 600; i++) {
        pid_t *child = &children[i % 3];
        if (*child) kill_and_wait(*child);
        if (i < 597 && !(*child = fork())) churn(shared);
        usleep(rand() % 1000);
    }
    EQUAL(vram_used() - idle, SIZE);
    EQUAL(count_entries(KFD_PROCESSES), 1);
    EQUAL(count_entries("/proc/self/fd"), descriptors);
    increment(shared, 42);
    close(shared);
    EQUAL(vram_used(), idle);
}

/* Holds memory until its input ends. */
static void server(void) {
    acquire();
    new_buffer(0, SIZE);
    printf("%d\n", getpid());
    fflush(stdout);
    while (getchar() != EOF) {}
}

/* Inherits a dmabuf of another device. */
static void stranger(void) {
    acquire();
    FAILS(ioctl(kfd, IMPORT_DMABUF, &(struct import_dmabuf){SIZE, 0, gpu_id, PEER}), EINVAL);
}

static void other_device(void) {
    begin();
    dup2(lone_dmabuf(0), PEER);
    setenv("HSA_STRESS_DRIVER_DEVICE", "", 1);
    execl(program, program, "stranger", NULL);
    CHECK(0);
}

static void print_usage(void) { printf("%lld MiB, %d processes\n", vram_used() / MIB, count_entries(KFD_PROCESSES)); }

/* Closes every descriptor where the shim cannot see it. */
static void print_usage_after_closing(void) {
    for (int fd = 3; fd < 1024; fd++) syscall(SYS_close, fd);
    execl(program, program, "print_usage", NULL);
}

int main(int argc, char **argv) {
    alarm(60);
    program = argv[0];
    CASE(sockets); CASE(importer); CASE(inheritance); CASE(heir); CASE(forked_mappings); CASE(forked_devices);
    CASE(budget); CASE(holder); CASE(kills); CASE(server); CASE(print_usage); CASE(print_usage_after_closing);
    CASE(other_device); CASE(stranger);
    return 2;
}
