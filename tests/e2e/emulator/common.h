/* What the C programs that exercise the emulator share. Each runs the case named by its argument. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define CARD "/sys/class/drm/renderD128/device/"

#define EQUAL(actual, expected) equal((actual), (expected), #actual, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define FAILS(call, error) EQUAL((long)(call) == -1 ? errno : 0, error)
#define CASE(name) if (argc == 2 && !strcmp(argv[1], #name)) return name(), 0

static inline void equal(long long actual, long long expected, const char *what, int line) {
    if (actual == expected) return;
    fprintf(stderr, "line %d: %s is %lld, not %lld\n", line, what, actual, expected);
    _exit(1);
}

/* The number in a file that is already open. */
static inline long long figure(int fd) {
    char text[32] = {0};
    CHECK(pread(fd, text, sizeof text - 1, 0) > 0);
    return atoll(text);
}

static inline long long read_figure(const char *path) {
    int fd = open(path, O_RDONLY);
    long long value = figure(fd);
    close(fd);
    return value;
}

static inline long long vram_used(void) { return read_figure(CARD "mem_info_vram_used"); }

static inline int count_entries(const char *path) {
    DIR *directory = opendir(path);
    int count = -2;
    CHECK(directory);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static inline void reap(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static inline void scribble(char *memory, size_t size, unsigned seed) {
    for (size_t i = 0; i < size; i++) memory[i] = rand_r(&seed);
}
