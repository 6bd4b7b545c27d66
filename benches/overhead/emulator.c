/* Prints the nanoseconds that the emulator takes to replace a buffer, among as many as asked. */
#include "../../tests/e2e/emulator/common.h"
#include "../../tests/e2e/emulator/kfd.h"
#include <time.h>

enum { MOST = 50000, SAMPLES = 4001 };
#define SIZE (2 * MIB)

static struct block {
    struct alloc_memory buffer;
    char *cpu;
} blocks[MOST];

/* The driver calls that the runtime makes for a block of VRAM. */
static void make(int index) {
    struct block *block = &blocks[index];
    block->buffer = new_buffer((index + 1) * SIZE, SIZE);
    CHECK((block->cpu = map_buffer(block->buffer, SIZE)) != MAP_FAILED);
    EQUAL(ioctl(kfd, MAP_MEMORY, &(struct map_memory){block->buffer.handle, &gpu_id, 1}), 0);
}

static void destroy(int index) {
    struct block *block = &blocks[index];
    EQUAL(ioctl(kfd, UNMAP_MEMORY, &(struct map_memory){block->buffer.handle, &gpu_id, 1}), 0);
    EQUAL(ioctl(kfd, FREE_MEMORY, &block->buffer.handle), 0);
    EQUAL(munmap(block->cpu, SIZE), 0);
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* The median time to replace a block chosen at random among `live`. */
static double median(int live) {
    static double times[SAMPLES];
    for (int i = 0; i < live; i++) make(i);
    for (int i = 0; i < SAMPLES; i++) {
        int index = rand() % live;
        double start = nanoseconds();
        destroy(index);
        make(index);
        times[i] = nanoseconds() - start;
    }
    for (int i = 0; i < live; i++) destroy(i);
    qsort(times, SAMPLES, sizeof *times, ascending);
    return times[SAMPLES / 2];
}

int main(int argc, char **argv) {
    int live = argc == 2 ? atoi(argv[1]) : 0;
    CHECK(live > 0 && live <= MOST);
    acquire();
    printf("%.0f\n", median(live));
    return 0;
}
