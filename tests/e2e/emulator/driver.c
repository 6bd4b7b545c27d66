/* The calls that the newest runtimes make, on Linux 7.2 and on 6.12, and what Linux refuses. */
#include <time.h>

#define DRM(number, type) _IOWR('d', number, type)

struct drm_version { int major, minor, patch; uint64_t strings[6]; };
struct prime { uint32_t handle, flags; int fd; };
struct info { void *out; uint32_t size, query, kind, rest[3]; };
struct gem_va {
    uint32_t handle, pad, operation, flags;
    uint64_t va, offset, size, point;
    uint32_t syncobj, input_count, *inputs;
};
struct gem_metadata { uint32_t handle, op; uint64_t flags, tiling; uint32_t size; char data[256]; };
struct gem_op { uint32_t handle, op; void *out; uint32_t entries, padding; };
struct create_info { uint64_t size, alignment, domains, flags; };
struct syncobj { uint32_t handle, flags; };
struct timeline_wait {
    uint32_t *handles;
    uint64_t *points;
    int64_t timeout;
    uint32_t count, flags, first, pad;
    uint64_t deadline;
};
struct dmabuf_info { uint64_t size; char *metadata; uint32_t metadata_size, gpu_id, flags, fd; };
struct profiler { uint32_t op, first, second, third; };
struct create_queue {
    uint64_t ring, write_pointer, read_pointer, doorbell;
    uint32_t ring_size, gpu_id, type, percentage, priority, id;
    uint64_t eop, eop_size, save_area;
    uint32_t save_area_size, control_stack_size, engine, metadata_ring_size;
};

#define DRM_VERSION DRM(0x00, struct drm_version)
#define FD_TO_HANDLE DRM(0x2e, struct prime)
#define INFO DRM(0x45, struct info)
#define GEM_METADATA DRM(0x46, struct gem_metadata)
#define GEM_VA DRM(0x48, struct gem_va)
#define GEM_OP DRM(0x50, struct gem_op)
#define SYNCOBJ_CREATE DRM(0xbf, struct syncobj)
#define SYNCOBJ_DESTROY DRM(0xc0, struct syncobj)
#define TIMELINE_WAIT DRM(0xca, struct timeline_wait)
#define CREATE_QUEUE KFD(0x02, struct create_queue)
#define DMABUF_INFO KFD(0x1c, struct dmabuf_info)
#define PROFILER KFD(0x28, struct profiler)

enum { VA_MAP = 1, VA_UNMAP = 2, DELAY_UPDATE = 1, READ_WRITE = 6 };
enum { WAIT_ALL = 1, WAIT_FOR_SUBMIT = 2 };
enum { SET_METADATA = 1, GET_METADATA = 2 };
enum { QUEUE_PM4 = 0, QUEUE_SDMA = 1, QUEUE_AQL = 2, QUEUE_SDMA_BY_ENGINE = 4 };
enum { GTT = 2, USER_PAGES = 4, PUBLIC = 1 << 29 };

static int new_dmabuf(uint32_t flags) {
    struct alloc_memory buffer = {.size = MIB, .gpu_id = gpu_id, .flags = flags};
    EQUAL(ioctl(kfd, ALLOC_MEMORY, &buffer), 0);
    struct export_dmabuf exported = {buffer.handle};
    EQUAL(ioctl(kfd, EXPORT_DMABUF, &exported), 0);
    return exported.fd;
}

static uint32_t import(int node, int dmabuf) {
    struct prime args = {.fd = dmabuf};
    EQUAL(ioctl(node, FD_TO_HANDLE, &args), 0);
    return args.handle;
}

static uint32_t new_syncobj(int signalled) {
    struct syncobj args = {.flags = signalled};
    EQUAL(ioctl(render, SYNCOBJ_CREATE, &args), 0);
    return args.handle;
}

static int wait_for(uint32_t syncobj, uint64_t point, uint32_t flags, int64_t timeout) {
    return ioctl(render, TIMELINE_WAIT, &(struct timeline_wait){&syncobj, &point, timeout, 1, flags});
}

/* Maps a new buffer, and asks for `point` of a new timeline to be signalled. */
static struct gem_va map_with_timeline(uint64_t point) {
    struct gem_va args = {import(render, new_dmabuf(WRITABLE_VRAM)), 0, VA_MAP, READ_WRITE, MIB, 0, MIB, point, new_syncobj(0)};
    EQUAL(ioctl(render, GEM_VA, &args), 0);
    return args;
}

static void versions(void) {
    uint32_t interface[2];
    struct drm_version drm = {0};
    acquire();
    EQUAL(ioctl(kfd, KFD(0x01, interface), interface), 0);
    EQUAL(ioctl(render, DRM_VERSION, &drm), 0);
    printf("KFD %u.%u, DRM %d.%d\n", interface[0], interface[1], drm.major, drm.minor);
}

static void *change_later(void *args) {
    usleep(20000);
    EQUAL(ioctl(render, GEM_VA, args), 0);
    return NULL;
}

static void timeline(void) {
    pthread_t thread;
    acquire();
    struct gem_va args = map_with_timeline(5);
    uint32_t timeline = args.syncobj;
    EQUAL(wait_for(timeline, 5, WAIT_FOR_SUBMIT, INT64_MAX), 0);
    EQUAL(wait_for(timeline, 4, 0, 0), 0);
    FAILS(wait_for(timeline, 6, 0, INT64_MAX), EINVAL);

    /* A change that is refused signals nothing. */
    args.point = 6;
    FAILS(ioctl(render, GEM_VA, &args), EINVAL);
    FAILS(wait_for(timeline, 6, WAIT_FOR_SUBMIT, 0), ETIME);

    /* Nor is a change made if its fences are wrong: the unmap that follows still has work to do. */
    args.operation = VA_UNMAP;
    struct gem_va wrong = args;
    wrong.syncobj = 99;
    FAILS(ioctl(render, GEM_VA, &wrong), ENOENT);
    wrong = args, wrong.flags = DELAY_UPDATE;
    FAILS(ioctl(render, GEM_VA, &wrong), EINVAL);
    wrong = args, wrong.input_count = 1, wrong.inputs = &(uint32_t){new_syncobj(0)};
    FAILS(ioctl(render, GEM_VA, &wrong), EINVAL);

    args.input_count = 1, args.inputs = &(uint32_t){new_syncobj(1)};
    EQUAL(pthread_create(&thread, NULL, change_later, &args), 0);
    EQUAL(wait_for(timeline, 6, WAIT_FOR_SUBMIT, INT64_MAX), 0);
    pthread_join(thread, NULL);

    /* An earlier point does not turn a timeline back, but point 0 replaces it. */
    args.operation = VA_MAP, args.point = 2;
    EQUAL(ioctl(render, GEM_VA, &args), 0);
    EQUAL(wait_for(timeline, 6, 0, 0), 0);
    args.operation = VA_UNMAP, args.point = 0;
    EQUAL(ioctl(render, GEM_VA, &args), 0);
    EQUAL(wait_for(timeline, 0, 0, 0), 0);
    FAILS(wait_for(timeline, 1, 0, 0), EINVAL);
}

/* Linux 6.12 makes the change but never signals, so a runtime that waits for that hangs. */
static void ignored_timeline(void) {
    struct timespec now;
    acquire();
    uint32_t timeline = map_with_timeline(1).syncobj;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t deadline = now.tv_sec * 1000000000 + now.tv_nsec + 20000000;
    FAILS(wait_for(timeline, 1, WAIT_FOR_SUBMIT, deadline), ETIME);
    clock_gettime(CLOCK_MONOTONIC, &now);
    CHECK(now.tv_sec * 1000000000 + now.tv_nsec >= deadline);
}

static void syncobjs(void) {
    acquire();
    FAILS(ioctl(render, SYNCOBJ_CREATE, &(struct syncobj){.flags = 2}), EINVAL);
    uint32_t empty = new_syncobj(0), handles[] = {empty, new_syncobj(1)};
    struct timeline_wait any = {handles, NULL, 0, 2, WAIT_FOR_SUBMIT}, all = any;
    EQUAL(ioctl(render, TIMELINE_WAIT, &any), 0);
    EQUAL(any.first, 1);
    all.flags |= WAIT_ALL;
    FAILS(ioctl(render, TIMELINE_WAIT, &all), ETIME);
    FAILS(wait_for(handles[1], 0, 16, 0), EINVAL);
    FAILS(ioctl(open("/dev/dri/renderD128", O_RDWR), TIMELINE_WAIT, &any), ENOENT);
    EQUAL(ioctl(render, SYNCOBJ_DESTROY, &(struct syncobj){empty}), 0);
    FAILS(ioctl(render, SYNCOBJ_DESTROY, &(struct syncobj){empty}), EINVAL);
    FAILS(wait_for(empty, 0, 0, 0), ENOENT);
}

static struct gem_metadata get_metadata(int node, int dmabuf) {
    struct gem_metadata args = {import(node, dmabuf), GET_METADATA};
    EQUAL(ioctl(node, GEM_METADATA, &args), 0);
    return args;
}

/* Needs two GPUs. Metadata stays with a buffer, but another GPU imports a buffer as a new object. */
static void metadata(void) {
    char text[8] = "";
    acquire();
    int dmabuf = new_dmabuf(WRITABLE_VRAM);
    EQUAL(get_metadata(render, dmabuf).size, 0);
    struct gem_metadata set = {import(render, dmabuf), SET_METADATA, 3, 4, 257, "token"};
    FAILS(ioctl(render, GEM_METADATA, &set), EINVAL);
    set.size = 6;
    EQUAL(ioctl(render, GEM_METADATA, &set), 0);
    struct gem_metadata got = get_metadata(open("/dev/dri/renderD128", O_RDWR), dmabuf);
    CHECK(got.flags == 3 && got.tiling == 4 && got.size == 6 && !strcmp(got.data, "token"));
    EQUAL(get_metadata(open("/dev/dri/renderD129", O_RDWR), dmabuf).size, 0);

    struct dmabuf_info info = {.metadata = text, .metadata_size = 5, .fd = dmabuf};
    FAILS(ioctl(kfd, DMABUF_INFO, &info), EINVAL);
    EQUAL(info.metadata_size, 6);
    EQUAL(ioctl(kfd, DMABUF_INFO, &info), 0);
    EQUAL(strcmp(text, "token"), 0);

    set.size = 0;
    EQUAL(ioctl(render, GEM_METADATA, &set), 0);
    EQUAL(get_metadata(render, dmabuf).size, 0);
    set.handle = 99;
    FAILS(ioctl(render, GEM_METADATA, &set), ENOENT);
}

/* Prints the domain and flags of VRAM and of GTT. */
static void create_info(void) {
    struct create_info info;
    acquire();
    for (int i = 0; i < 2; i++) {
        uint32_t handle = import(render, new_dmabuf(i ? GTT : WRITABLE_VRAM | PUBLIC));
        EQUAL(ioctl(render, GEM_OP, &(struct gem_op){handle, 0, &info}), 0);
        CHECK(info.size == MIB && info.alignment == 4096);
        printf("%lu/%#lx ", info.domains, info.flags);
        FAILS(ioctl(render, GEM_OP, &(struct gem_op){handle, 0, NULL}), EFAULT);
    }
    FAILS(ioctl(render, GEM_OP, &(struct gem_op){99, 0, &info}), ENOENT);
}

static void engines(void) {
    uint32_t compute, sdma, core[8];
    acquire();
    EQUAL(ioctl(render, INFO, &(struct info){&compute, 4, 3, 1}), 0);
    EQUAL(ioctl(render, INFO, &(struct info){&sdma, 4, 3, 2}), 0);
    FAILS(ioctl(render, INFO, &(struct info){&sdma, 4, 3, 99}), EINVAL);
    EQUAL(ioctl(render, INFO, &(struct info){core, sizeof core, 2, 0}), 0);
    printf("%u compute, %u SDMA, gfx%u.%u, core %#x\n", compute, sdma, core[0], core[1], core[7]);
}

static void profiler(void) {
    struct profiler version = {2};
    acquire();
    EQUAL(ioctl(kfd, PROFILER, &version), 0);
    EQUAL(version.first, 1);
    FAILS(ioctl(kfd, PROFILER, &(struct profiler){0, gpu_id, 1}), EPERM);
    FAILS(ioctl(kfd, PROFILER, &(struct profiler){3, gpu_id, 0}), EOPNOTSUPP);
    FAILS(ioctl(kfd, PROFILER, &(struct profiler){1}), EINVAL);
}

static void no_profiler(void) {
    acquire();
    FAILS(ioctl(kfd, PROFILER, &(struct profiler){2}), ENOTTY);
}

/* Only AMD's own driver has these two, to import and export. Linux does not read their argument. */
static void no_legacy_ipc(void) {
    acquire();
    FAILS(ioctl(kfd, KFD(0x80, char[48]), NULL), ENOTTY);
    FAILS(ioctl(kfd, KFD(0x81, char[32]), NULL), ENOTTY);
}

static uint32_t *ring;

/* Maps a ring of two pages, and a page for its pointers. */
static struct create_queue prepare_queue(uint32_t type) {
    acquire();
    ring = (uint32_t *)map_buffer(new_gpu_mapping(MIB, 8192), 8192);
    new_gpu_mapping(2 * MIB, 4096);
    return (struct create_queue){MIB, 2 * MIB, 2 * MIB + 8, 0, 8192, gpu_id, type, 100};
}

/* Needs a gfx1030. */
static void compute_queues(void) {
    struct create_queue queue = prepare_queue(QUEUE_AQL);
    queue.control_stack_size = 0x7000, queue.save_area_size = 0x17ee000;
    FAILS(ioctl(kfd, CREATE_QUEUE, &queue), EINVAL);
    queue.control_stack_size = 0x8000, queue.save_area_size = 0x17ef000;
    FAILS(ioctl(kfd, CREATE_QUEUE, &queue), EINVAL);
    queue.control_stack_size = 0x7000;
    EQUAL(ioctl(kfd, CREATE_QUEUE, &queue), 0);

    /* A ring of metadata shares the mapping of the ring. */
    queue.metadata_ring_size = 4096;
    FAILS(ioctl(kfd, CREATE_QUEUE, &queue), EINVAL);
    queue.ring_size = 4096;
    EQUAL(ioctl(kfd, CREATE_QUEUE, &queue), 0);
    queue.metadata_ring_size = 4095;
    FAILS(ioctl(kfd, CREATE_QUEUE, &queue), EINVAL);
}

/* Needs a gfx1030. Submits a packet, and waits for the emulator to end the process. */
static void submit(uint32_t type, uint32_t header) {
    struct create_queue queue = prepare_queue(type);
    queue.control_stack_size = 0x7000, queue.save_area_size = 0x17ef000;
    EQUAL(ioctl(kfd, CREATE_QUEUE, &queue), 0);
    /* An AQL packet of PM4 points to its commands, which here follow it. */
    ring[0] = header, ring[2] = MIB + 64, ring[16] = 0xc0033700;
    volatile uint64_t *doorbells = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, kfd, queue.doorbell);
    *doorbells = 64;
    pause();
}

static void unknown_sdma(void) { submit(QUEUE_SDMA, 0x7e); }
static void unknown_aql(void) { submit(QUEUE_AQL, 0x7e); }
static void unknown_pm4(void) { submit(QUEUE_PM4, 0xc0004900); }
static void unknown_pm4_in_aql(void) { submit(QUEUE_AQL, 0x10000); }

/* Needs a GPU with 16 engines of 8 queues. */
static void queues_by_engine(void) {
    struct create_queue queue = prepare_queue(QUEUE_SDMA_BY_ENGINE);
    queue.engine = 14;
    for (int i = 0; i < 8; i++) EQUAL(ioctl(kfd, CREATE_QUEUE, &queue), 0);
    FAILS(ioctl(kfd, CREATE_QUEUE, &queue), ENOMEM);
    queue.engine = 15;
    EQUAL(ioctl(kfd, CREATE_QUEUE, &queue), 0);
    queue.engine = 16;
    FAILS(ioctl(kfd, CREATE_QUEUE, &queue), EINVAL);
}

static void private_mapping(void) {
    acquire();
    uint64_t offset = new_buffer(0, MIB).mmap_offset;
    FAILS(mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE, render, offset), EINVAL);
    FAILS(mmap(NULL, MIB, PROT_READ, MAP_PRIVATE, new_dmabuf(GTT), 0), EINVAL);
    CHECK(mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE, render, offset) != MAP_FAILED);
}

static int pin(char *pages, size_t size) {
    return ioctl(kfd, ALLOC_MEMORY, &(struct alloc_memory){MIB, size, 0, (uintptr_t)pages, gpu_id, USER_PAGES});
}

static void user_pointers(void) {
    size_t size = 64 * MIB;
    acquire();
    FAILS(pin(map_buffer(new_buffer(0, MIB), MIB), MIB), EFAULT);
    char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EQUAL(pin(pages, size), 0);
    mprotect(pages + size - 4096, 4096, PROT_NONE);
    FAILS(pin(pages, size), EFAULT);
    EQUAL(pin(pages, size - 4096), 0);
    mprotect(pages + 5 * 4096, 4096, PROT_NONE);
    FAILS(pin(pages, 64 * 4096), EFAULT);
    FAILS(pin(pages + 5 * 4096, 4096), EFAULT);
}

int main(int argc, char **argv) {
    alarm(60);
    CASE(versions); CASE(timeline); CASE(ignored_timeline); CASE(syncobjs); CASE(metadata);
    CASE(create_info); CASE(engines); CASE(profiler); CASE(no_profiler); CASE(compute_queues);
    CASE(queues_by_engine); CASE(private_mapping); CASE(user_pointers); CASE(no_legacy_ipc);
    CASE(unknown_sdma); CASE(unknown_aql); CASE(unknown_pm4); CASE(unknown_pm4_in_aql);
    return 2;
}
