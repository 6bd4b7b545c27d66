/* What the emulator costs for each buffer, with few and with many alive. See docs/emulator.md. */
#include "../../tests/e2e/emulator/common.h"
#include "../../tests/e2e/emulator/kfd.h"
#include <time.h>

enum { FEW = 100, MANY = 50000, ROUNDS = 5, SAMPLES = 4001 };
#define SIZE (2 * MIB)

static struct block {
    struct alloc_memory buffer;
    char *cpu;
} blocks[MANY];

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

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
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
        double start = microseconds();
        destroy(index);
        make(index);
        times[i] = microseconds() - start;
    }
    for (int i = 0; i < live; i++) destroy(i);
    qsort(times, SAMPLES, sizeof *times, ascending);
    return times[SAMPLES / 2];
}

int main(void) {
    acquire();
    for (int round = 0; round < ROUNDS; round++) {
        double few = median(FEW), many = median(MANY);
        printf("%d live: %.1f us   %d live: %.1f us   ratio %.2f\n", FEW, few, MANY, many, many / few);
    }
    return 0;
}
