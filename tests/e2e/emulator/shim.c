/* Uses the libc shim as no well-behaved runtime would. */
#include <dlfcn.h>

static void malformed(void) {
    acquire();
    char *guarded = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(guarded + 4096, 4096, PROT_NONE);
    FAILS(ioctl(kfd, ALLOC_MEMORY, NULL), EFAULT);
    FAILS(ioctl(kfd, ALLOC_MEMORY, guarded + 4090), EFAULT);
    FAILS(ioctl(kfd, KFD(0x01, uint64_t), guarded), EFAULT);
    struct alloc_memory buffer = new_buffer(MIB, MIB);
    FAILS(ioctl(kfd, MAP_MEMORY, &(struct map_memory){buffer.handle, (uint32_t *)8, 1}), EFAULT);
    /* An argument may be unaligned, and may span two pages. */
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int at = 4091; at <= 4092; at++) {
        EQUAL(ioctl(kfd, KFD(0x01, uint64_t), pages + at), 0);
        CHECK(pages[at] == 1 && pages[at + 4] == 23);
    }
    FAILS(ioctl(kfd, ALLOC_MEMORY, guarded + 4088), EFAULT);
    FAILS(ioctl(kfd, KFD(0x7f, uint64_t), guarded), ENOTTY);
    FAILS(map_buffer(buffer, MIB + 1), EINVAL);
    FAILS(mremap(map_buffer(buffer, MIB), MIB, 2 * MIB, MREMAP_MAYMOVE), EFAULT);
}

static void last_reference(void) {
    acquire();
    long long idle = vram_used();
    struct alloc_memory buffer = new_buffer(0, MIB);
    struct export_dmabuf exported = {buffer.handle};
    EQUAL(ioctl(kfd, EXPORT_DMABUF, &exported), 0);
    EQUAL(lseek(exported.fd, 0, SEEK_END), MIB);
    char *first = map_buffer(buffer, MIB);
    first[4096] = 42;
    munmap(first, MIB);
    EQUAL(ioctl(kfd, FREE_MEMORY, &buffer.handle), 0);
    int duplicate = fcntl(exported.fd, F_DUPFD_CLOEXEC, 100);
    dup2(STDERR_FILENO, exported.fd);
    char *second = mmap(NULL, 4096, PROT_READ, MAP_SHARED, duplicate, 4096);
    EQUAL(*second, 42);
    close(duplicate);
    EQUAL(vram_used() - idle, MIB);
    mmap(second, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    EQUAL(vram_used(), idle);
}

static void *read_for_ever(void *fd) {
    char byte;
    EQUAL(read(*(int *)fd, &byte, 1), -2);
    return NULL;
}

static void other_files(void) {
    int ends[2], waiting;
    struct stat status;
    pthread_t reader;
    void *result;
    acquire();
    EQUAL(pipe(ends), 0);
    EQUAL(pthread_create(&reader, NULL, read_for_ever, ends), 0);
    usleep(10000);
    pthread_cancel(reader);
    pthread_join(reader, &result);
    CHECK(result == PTHREAD_CANCELED);
    EQUAL(write(ends[1], "abc", 3), 3);
    EQUAL(ioctl(ends[0], FIONREAD, &waiting), 0);
    EQUAL(waiting, 3);
    FAILS(ioctl(ends[0], ALLOC_MEMORY, &status), ENOTTY);
    FAILS(open("/dev/kfd2", O_RDONLY), ENOENT);
    FAILS(fstat(AT_FDCWD, &status), EBADF);
    CHECK(!fstat(ends[0], &status) && S_ISFIFO(status.st_mode));
    CHECK(!fstat(render, &status) && S_ISCHR(status.st_mode));
}

/* The numbers of descriptors closed behind the shim's back come to mean the program's own files. */
static void closed_descriptors(void) {
    struct stat status;
    acquire();
    struct alloc_memory buffer = new_buffer(0, MIB);
    int kept = fcntl(kfd, F_DUPFD, 100);
    for (int fd = 3; fd < 100; fd++) syscall(SYS_close, fd);
    while (memfd_create("mine", 0) < 20) {}
    FAILS(ioctl(kfd, FREE_MEMORY, &buffer.handle), ENOTTY);
    EQUAL(ioctl(kept, FREE_MEMORY, &buffer.handle), 0);
    for (int fd = 3; fd <= 20; fd++) CHECK(!fstat(fd, &status) && S_ISREG(status.st_mode) && !status.st_size);
}

/* The first call finds no descriptor free, and a later one does. */
static void no_descriptors(void) {
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, before.rlim_max});
    FAILS(open("/dev/kfd", O_RDWR), EMFILE);
    setrlimit(RLIMIT_NOFILE, &before);
    acquire();
}

static void *churn(void *unused) {
    for (;;) EQUAL(ioctl(kfd, FREE_MEMORY, &(uint64_t){new_buffer(0, 4096).handle}), 0);
    return NULL;
}

/* Children may be made while another thread is in the driver, and leave their parent's memory alone. */
static void children(void) {
    pthread_t thread;
    acquire();
    char *bytes = map_buffer(new_buffer(0, MIB), MIB);
    *bytes = 1;
    EQUAL(pthread_create(&thread, NULL, churn, NULL), 0);
    for (int i = 0; i < 20; i++) {
        pid_t child = fork();
        if (!child) {
            acquire();
            *map_buffer(new_buffer(0, MIB), MIB) = 2;
            _exit(0);
        }
        reap(child);
    }
    pid_t child = vfork();
    if (!child) {
        close(kfd);
        _exit(execlp("grep", "grep", "-q", "live", "/sys/module/amdgpu/initstate", NULL));
    }
    reap(child);
    new_buffer(0, MIB);
    EQUAL(*bytes, 1);
}

static void scoped_fault(void) {
    int (*inject)(const char *) = dlsym(RTLD_DEFAULT, "hsa_stress_driver_inject");
    void (*scope)(const char *) = dlsym(RTLD_DEFAULT, "hsa_stress_driver_scope");
    uint64_t (*injected)(void) = dlsym(RTLD_DEFAULT, "hsa_stress_driver_injected");
    EQUAL(inject("nonsense"), -1);
    EQUAL(inject("mmap:2+:EIO"), 0);
    acquire();
    struct alloc_memory buffer = new_buffer(0, MIB);
    CHECK(map_buffer(buffer, MIB) != MAP_FAILED);
    scope("step 7");
    CHECK(map_buffer(buffer, MIB) != MAP_FAILED);
    FAILS(map_buffer(buffer, MIB), EIO);
    EQUAL(injected(), 1);
    EQUAL(inject(NULL), 0);
    CHECK(map_buffer(buffer, MIB) != MAP_FAILED);
}

int main(int argc, char **argv) {
    alarm(60);
    CASE(malformed); CASE(last_reference); CASE(other_files); CASE(closed_descriptors); CASE(children);
    CASE(scoped_fault); CASE(no_descriptors);
    return 2;
}
