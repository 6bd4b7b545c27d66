/* What a program sees of an untidy machine with 1 GiB of VRAM. */
#include <time.h>

struct available_memory { uint64_t bytes; uint32_t gpu_id, pad; };

static long long available(void) {
    struct available_memory args = {.gpu_id = gpu_id};
    EQUAL(ioctl(kfd, KFD(0x23, args), &args), 0);
    return args.bytes;
}

/* Prints which counters move while this process does nothing. */
static void noise(void) {
    acquire();
    long long vram = vram_used(), gtt = read_figure(CARD "mem_info_gtt_used"), room = available();
    int vram_moved = 0, gtt_moved = 0, room_moved = 0;
    for (int i = 0; i < 20; i++) {
        usleep(5000);
        vram_moved |= vram_used() != vram;
        gtt_moved |= read_figure(CARD "mem_info_gtt_used") != gtt;
        room_moved |= available() != room;
    }
    printf("vram %d, gtt %d, available %d\n", vram_moved, gtt_moved, room_moved);
}

/* Counts the processes that hold `bytes`. None of them has the PID that this one knows. */
static int holders(long long bytes) {
    DIR *directory = opendir("/sys/class/kfd/kfd/proc");
    int count = 0;
    CHECK(directory);
    for (struct dirent *entry; (entry = readdir(directory));) {
        char path[320];
        if (entry->d_name[0] == '.') continue;
        CHECK(entry->d_type == DT_DIR && atoi(entry->d_name) != getpid());
        sprintf(path, "/sys/class/kfd/kfd/proc/%s/vram_%u", entry->d_name, gpu_id);
        count += read_figure(path) == bytes;
    }
    closedir(directory);
    return count;
}

/* The process finds its own counter by moving it. */
static void container(void) {
    EQUAL(count_entries("/sys/class/kfd/kfd/proc"), 3);
    acquire();
    EQUAL(count_entries("/sys/class/kfd/kfd/proc"), 4);
    struct alloc_memory buffer = new_buffer(0, 3 * MIB);
    EQUAL(holders(3 * MIB), 1);
    EQUAL(ioctl(kfd, FREE_MEMORY, &buffer.handle), 0);
    EQUAL(holders(3 * MIB), 0);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Needs a wipe rate of 2 GiB/s, at which the buffer takes 3/8 of a second. */
static void wipe(void) {
    size_t size = 768 * MIB;
    acquire();
    long long idle = vram_used(), room = available();
    struct alloc_memory buffer = new_buffer(0, size);
    double freed = seconds();
    EQUAL(ioctl(kfd, FREE_MEMORY, &buffer.handle), 0);
    EQUAL(available(), room);
    buffer = new_buffer(0, size);
    CHECK(seconds() - freed >= 0.375);
    freed = seconds();
    EQUAL(ioctl(kfd, FREE_MEMORY, &buffer.handle), 0);
    while (vram_used() != idle) usleep(1000);
    CHECK(seconds() - freed >= 0.375);
}

static void map_and_free(uint64_t va, uint64_t size) {
    uint64_t handle = new_gpu_mapping(va, size).handle;
    EQUAL(ioctl(kfd, UNMAP_MEMORY, &(struct map_memory){handle, &gpu_id, 1}), 0);
    EQUAL(ioctl(kfd, FREE_MEMORY, &handle), 0);
}

/* Prints the VRAM that a small block leaves behind, and then a large one at the same address. */
static void page_tables(void) {
    acquire();
    long long idle = vram_used(), room = available();
    map_and_free(4 * MIB, 4096);
    printf("%lld, ", vram_used() - idle);
    map_and_free(4 * MIB, 4 * MIB);
    printf("%lld bytes\n", vram_used() - idle);
    EQUAL(available(), room);
}

int main(int argc, char **argv) {
    alarm(60);
    CASE(noise); CASE(container); CASE(wipe); CASE(page_tables);
    return 2;
}
