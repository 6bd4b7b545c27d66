/* Just enough of the kernel's interface to allocate and map a buffer with no runtime in between. */

#define KFD(number, type) _IOWR('K', number, type)

struct acquire_vm { uint32_t drm_fd, gpu_id; };
struct alloc_memory { uint64_t va, size, handle, mmap_offset; uint32_t gpu_id, flags; };
struct map_memory { uint64_t handle; uint32_t *gpu_ids; uint32_t devices, done; };
struct export_dmabuf { uint64_t handle; uint32_t flags, fd; };

#define ACQUIRE_VM KFD(0x15, struct acquire_vm)
#define ALLOC_MEMORY KFD(0x16, struct alloc_memory)
#define FREE_MEMORY KFD(0x17, uint64_t)
#define MAP_MEMORY KFD(0x18, struct map_memory)
#define UNMAP_MEMORY KFD(0x19, struct map_memory)
#define EXPORT_DMABUF KFD(0x24, struct export_dmabuf)
#define WRITABLE_VRAM 0x80000001u

static int kfd, render;
static uint32_t gpu_id;

/* Acquires the first GPU, whose node follows those of the CPUs. */
static void acquire(void) {
    gpu_id = 0;
    for (int node = 0; !gpu_id; node++) {
        char path[80];
        sprintf(path, "/sys/class/kfd/kfd/topology/nodes/%d/gpu_id", node);
        gpu_id = read_figure(path);
    }
    kfd = open("/dev/kfd", O_RDWR);
    render = open("/dev/dri/renderD128", O_RDWR);
    EQUAL(ioctl(kfd, ACQUIRE_VM, &(struct acquire_vm){render, gpu_id}), 0);
}

static inline struct alloc_memory new_buffer(uint64_t va, uint64_t size) {
    struct alloc_memory args = {.va = va, .size = size, .gpu_id = gpu_id, .flags = WRITABLE_VRAM};
    EQUAL(ioctl(kfd, ALLOC_MEMORY, &args), 0);
    return args;
}

static inline struct alloc_memory new_gpu_mapping(uint64_t va, uint64_t size) {
    struct alloc_memory buffer = new_buffer(va, size);
    EQUAL(ioctl(kfd, MAP_MEMORY, &(struct map_memory){buffer.handle, &gpu_id, 1}), 0);
    return buffer;
}

static inline char *map_buffer(struct alloc_memory buffer, size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, render, buffer.mmap_offset);
}
