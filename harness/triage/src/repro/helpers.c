/* The helpers of generated programs. Each starts at a `//# NAME` line, and is copied into a
 * program that mentions NAME. A helper may use only those above it. */

//# poison_stack
/* Makes a variable that the next call never sets wrong each time, and not by chance. */
__attribute__((noinline)) static void poison_stack(void) {
    char stack[4096];
    for (volatile char *byte = stack; byte < stack + sizeof stack; byte++) *byte = 0x5a;
}

//# in_blamed_call
/* Above 0 while a failure would be the one that this program looks for. */
static _Atomic int in_blamed_call;
//# BLAMED
#define BLAMED(call) ({ in_blamed_call++; __auto_type value_ = (call); in_blamed_call--; value_; })

//# SETUP
/* A call that only prepares the test. */
#define SETUP(call) do { \
    int status_ = (call); \
    if (status_) printf("cannot test: %s returned %#x\n", #call, status_), _exit(125); \
} while (0)

//# HSA load_runtime reload_runtime
#include <dlfcn.h>
#include <stdlib.h>
/* Every call goes through dlsym, since a library that the program is linked to cannot be unloaded. */
#define RUNTIME (getenv("HSA_RUNTIME_LIBRARY") ?: "libhsa-runtime64.so.1")
#define HSA(name) ({ __typeof__(name) *found_ = dlsym(runtime, #name); poison_stack(); found_; })
static void *runtime;
static void load_runtime(void) { SETUP(!(runtime = dlopen(RUNTIME, RTLD_NOW))); }
static void reload_runtime(void) {
    SETUP(dlclose(runtime));
    load_runtime();
}

//# CHECK
#define CHECK(actual, relation, expected) do { \
    long long actual_ = (long long)(actual), expected_ = (long long)(expected); \
    if (actual_ relation expected_) break; \
    printf("BUG: %s\n  expected: %s %lld (%#llx)\n  actual:   %lld (%#llx)\n", \
           #actual, #relation, expected_, expected_, actual_, actual_); \
    _exit(1); \
} while (0)

//# EXPECT expect
/* A call that must return one of the statuses given. */
#define EXPECT(call, ...) expect(#call, (call), #__VA_ARGS__, (int[]){__VA_ARGS__, -1})
static int expect(const char *call, int status, const char *names, const int *allowed) {
    const char *name = "";
    for (; *allowed != -1; allowed++)
        if (status == *allowed) return status;
    hsa_status_string(status, &name);
    printf("BUG: %s\n  expected: %s\n  actual:   %#x %s\n", call, names, status, name);
    _exit(1);
}

//# MUST_WORK
#define MUST_WORK(call) expect(#call, (call), "HSA_STATUS_SUCCESS", (int[]){0, -1})

//# find_emulator arm_fault
#include <dlfcn.h>
/* The emulated driver's hooks. A fault is written CALL:NTH[+][:ERRNO], and counts the driver calls
 * that are made inside a scope. */
static int (*arm_fault)(const char *fault);
static void (*set_scope)(const char *name);
static uint64_t (*count_faults)(void);
static void find_emulator(const char *arm, const char *scope, const char *count) {
    void *process = dlopen(NULL, RTLD_NOW);
    arm_fault = dlsym(process, arm);
    set_scope = dlsym(process, scope);
    count_faults = dlsym(process, count);
    if (arm_fault && set_scope && count_faults) return;
    puts("cannot test: run this under `hsa-stress emulate`, which can fail a driver call");
    _exit(125);
}

//# MAY_FAULT
/* A call in which the armed fault may fail a driver call. */
#define MAY_FAULT(call) ({ \
    set_scope("step"); \
    int returned_ = (call); \
    set_scope(NULL); \
    returned_; \
})

//# IS_REFUSED
/* A call that the fault makes fail, as what follows assumes. */
#define IS_REFUSED(call) do { \
    if ((call) == HSA_STATUS_SUCCESS) printf("cannot test: %s succeeded\n", #call), _exit(125); \
} while (0)

//# EXPECT_UNLESS_FAULTED
/* A call that may return any error if a driver call failed beneath it. */
#define EXPECT_UNLESS_FAULTED(call, ...) ({ \
    uint64_t faults_ = count_faults(); \
    int got_ = (call); \
    count_faults() > faults_ ? got_ : expect(#call, got_, #__VA_ARGS__, (int[]){__VA_ARGS__, -1}); \
})

//# UNCHANGED
#define UNCHANGED(value) do { \
    static size_t first; \
    if (!first) first = (value); \
    CHECK(value, ==, first); \
} while (0)
//# ROUNDS
/* How often the program goes through steps whose failure is a leak or a race. */
#ifndef ROUNDS
#define ROUNDS 20
#endif
//# now_ms
#include <time.h>
static long long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

//# WITHIN_MS
#define WITHIN_MS(limit, call) ({ \
    long long start_ms = now_ms(); \
    int result_ = (call); \
    CHECK(now_ms() - start_ms, <=, limit); \
    result_; \
})

//# catch_signals
#include <signal.h>
#include <string.h>
static int sought_signal;
static void died(int number) {
    const char *what = number == SIGALRM ? "one is still running" : strsignal(number);
    if (number != sought_signal || !in_blamed_call)
        printf("cannot test: another failure came first: %s\n", what), _exit(125);
    printf("BUG\n  expected: every call returns\n  actual:   %s\n", what);
    _exit(1);
}
/* Only the signal `sought` is the bug, and none is if that is 0. */
static void catch_signals(int sought) {
    int fatal[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP, SIGSYS, sought};
    static char spare_stack[1 << 16]; /* In case the main one has overflowed. */
    struct sigaction action = {.sa_handler = died, .sa_flags = SA_ONSTACK};
    sought_signal = sought;
    sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL);
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++) sigaction(fatal[i], &action, NULL);
}

//# catch_reports
#include <dlfcn.h>
#include <string.h>
/* A sanitizer calls the functions that start with __, if the program was linked with -rdynamic. */
static const char *sought_report;
static _Atomic int is_reported;
void __sanitizer_report_error_summary(const char *summary) {
    if (!is_reported) return;
    printf("BUG\n  expected: no report\n  actual:   %s\n", summary);
    _exit(1);
}
void __sanitizer_on_print(const char *text) {
    if (!sought_report || !in_blamed_call || !strstr(text, sought_report)) return;
    is_reported = 1;
    /* A report of undefined behaviour may have no summary. */
    if (strstr(text, ": runtime error: ")) __sanitizer_report_error_summary(text);
}
/* Other reports must not change the exit code. */
const char *__tsan_default_options(void) { return "exitcode=0"; }
static void ended_by_sanitizer(void) {
    __sanitizer_report_error_summary(sought_report);
    puts("cannot test: the sanitizer ended the process for another failure");
    _exit(125);
}
/* Only a report that has the words `sought` is the bug. */
static void catch_reports(const char *sought) {
    void (*at_death)(void (*)(void)) = dlsym(dlopen(NULL, RTLD_NOW), "__sanitizer_set_death_callback");
    if (!at_death) puts("cannot test: the runtime was built without a sanitizer"), _exit(125);
    sought_report = sought;
    at_death(ended_by_sanitizer);
}

//# poison_heap
#include <malloc.h>
#include <stdlib.h>
/* Makes a use after free likely to crash. glibc poisons a small block only if its thread cache was
 * off when the program started, so this starts the program again, unless you have set tunables. */
extern char *program_invocation_name;
static void poison_heap(void) {
    mallopt(M_PERTURB, 0xa5);
    if (getenv("GLIBC_TUNABLES")) return;
    setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0", 1);
    execlp(program_invocation_name, program_invocation_name, NULL);
}

//# exited_early
#include <stdlib.h>
static void exited_early(void) {
    if (!in_blamed_call) puts("cannot test: another call ended the process"), _exit(125);
    puts("BUG\n  expected: every call returns\n  actual:   one ended the process");
    _exit(1);
}

//# find_agent
struct agent_search { hsa_device_type_t type; int index; hsa_agent_t found; };
static hsa_status_t visit_agent(hsa_agent_t agent, void *data) {
    struct agent_search *search = data;
    hsa_device_type_t type;
    SETUP(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    if (type == search->type && search->index-- == 0) search->found = agent;
    return HSA_STATUS_SUCCESS;
}
static hsa_agent_t find_agent(hsa_device_type_t type, int index) {
    struct agent_search search = {type, index, {0}};
    SETUP(hsa_iterate_agents(visit_agent, &search));
    SETUP(!search.found.handle);
    return search.found;
}

//# find_pool
enum grain { GROUP = 0, KERNARG = 1, FINE = 2, COARSE = 4, EXTENDED_FINE = 8 };
struct pool_search { enum grain grain; hsa_amd_memory_pool_t found; };
static hsa_status_t visit_pool(hsa_amd_memory_pool_t pool, void *data) {
    struct pool_search *search = data;
    uint32_t flags = 0;
    hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
    if (flags & (KERNARG | EXTENDED_FINE)) flags &= ~FINE;
    if (flags == search->grain && !search->found.handle) search->found = pool;
    return HSA_STATUS_SUCCESS;
}
static hsa_amd_memory_pool_t find_pool(hsa_agent_t agent, enum grain grain) {
    struct pool_search search = {grain, {0}};
    SETUP(hsa_amd_agent_iterate_memory_pools(agent, visit_pool, &search));
    SETUP(!search.found.handle);
    return search.found;
}

//# REGION
/* ROCr gives a pool and its region the same handle. */
#define REGION(pool) ((hsa_region_t){(pool).handle})

//# pool_info
static size_t pool_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute) {
    size_t value = 0;
    SETUP(hsa_amd_memory_pool_get_info(pool, attribute, &value));
    return value;
}

//# free_bytes
static long long free_bytes(hsa_agent_t agent) {
    uint64_t bytes;
    SETUP(hsa_agent_get_info(agent, 0xA015 /* HSA_AMD_AGENT_INFO_MEMORY_AVAIL */, &bytes));
    return bytes;
}

//# AS_REPORTED
/* A request that may be granted only if `least` is reported free, and refused only if `ample` is not. */
#define AS_REPORTED(gpu, least, ample, call) ({ \
    long long reported_free = free_bytes(gpu); \
    int answer_ = (call); \
    if (answer_ == HSA_STATUS_SUCCESS) CHECK(reported_free, >=, least); \
    if (answer_ == HSA_STATUS_ERROR_OUT_OF_RESOURCES) CHECK(reported_free, <, ample); \
    answer_; \
})

//# check_free_memory_falls
/* The block is too large for any cache. Page tables may add up to 2 MiB. */
static void check_free_memory_falls(hsa_agent_t gpu, hsa_amd_memory_pool_t pool) {
    long long size = 6 << 20, before = free_bytes(gpu);
    void *block;
    SETUP(hsa_amd_memory_pool_allocate(pool, size, 0, &block));
    long long fall_in_free_memory = before - free_bytes(gpu);
    CHECK(fall_in_free_memory, >=, size);
    CHECK(fall_in_free_memory, <=, size + (2 << 20));
    SETUP(hsa_amd_memory_pool_free(block));
}

//# percent
static size_t percent(double share, size_t whole) {
    return (size_t)(whole * share / 100) / 4096 * 4096;
}

//# map_pages
#include <sys/mman.h>
static void *map_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SETUP(pages == MAP_FAILED);
    return pages;
}

//# limit
#include <sys/resource.h>
static void limit(int resource, rlim_t most) {
    struct rlimit both = {most, most};
    SETUP(setrlimit(resource, &both));
}

//# run_threads
#include <pthread.h>
static void run_threads(void *(*work)(void *), size_t count) {
    pthread_t threads[count];
    for (size_t i = 0; i < count; i++) SETUP(pthread_create(&threads[i], NULL, work, (void *)i));
    for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

//# new_signal done
/* The signal of this thread's latest asynchronous call. */
static _Thread_local hsa_signal_t done;
static hsa_signal_t new_signal(void) {
    SETUP(hsa_signal_create(1, 0, NULL, &done));
    return done;
}
//# wait_for
/* Returns 0 if the call that lowers a signal has worked. */
static long wait_for(hsa_signal_t signal) {
    long value = 1;
    while (value > 0) value = hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_LT, 1, -1, HSA_WAIT_STATE_BLOCKED);
    return value;
}
//# await_signal
/* The same for this thread's latest call, if one was made. */
static long await_signal(void) {
    long value = done.handle ? wait_for(done) : 0;
    if (done.handle) SETUP(hsa_signal_destroy(done));
    done.handle = 0;
    return value;
}
//# after_a_moment
static long after_a_moment(hsa_signal_t signal) { return usleep(20000), hsa_signal_load_scacquire(signal); }
//# fcntl
#include <fcntl.h>
//# new_staging
/* A block of the host's memory that some GPUs can reach. */
static void *new_staging(size_t size, int count, const hsa_agent_t *gpus) {
    hsa_amd_memory_pool_t pool = find_pool(find_agent(HSA_DEVICE_TYPE_CPU, 0), FINE);
    void *block;
    SETUP(hsa_amd_memory_pool_allocate(pool, size, 0, &block));
    SETUP(hsa_amd_agents_allow_access(count, gpus, NULL, block));
    return block;
}

//# transfer
#include <string.h>
/* Moves bytes between `local` and memory that the agent `by` can reach. */
static void transfer(hsa_agent_t by, void *memory, void *local, size_t size, int write) {
    hsa_agent_t host = find_agent(HSA_DEVICE_TYPE_CPU, 0);
    void *staging = by.handle == host.handle ? memory : new_staging(size, 1, &by);
    if (write) memcpy(staging, local, size);
    if (staging != memory) {
        if (write) SETUP(hsa_amd_memory_async_copy(memory, by, staging, host, size, 0, NULL, new_signal()));
        else SETUP(hsa_amd_memory_async_copy(staging, host, memory, by, size, 0, NULL, new_signal()));
        SETUP(await_signal());
    }
    if (!write) memcpy(local, staging, size);
    if (staging != memory) SETUP(hsa_amd_memory_pool_free(staging));
}

//# word_at
static uint32_t word_at(hsa_agent_t by, void *memory, size_t offset) {
    uint32_t word;
    transfer(by, (char *)memory + offset, &word, sizeof word, 0);
    return word;
}

//# pattern
/* Writes or checks the bytes from `start` to `end`, each of which depends on `tag` and its offset.
 * Of more than 64 MiB, it leaves the middle out. */
enum action { VERIFY, WRITE };
static void pattern(enum action action, hsa_agent_t by, void *memory, size_t start, size_t end, size_t tag) {
    unsigned char chunk[1 << 18];
    for (size_t at = start; at < end; at += sizeof chunk) {
        if (at > (32 << 20) && end - at > (32 << 20)) continue;
        size_t size = end - at < sizeof chunk ? end - at : sizeof chunk;
        if (action == VERIFY) transfer(by, (char *)memory + at, chunk, size, 0);
        for (size_t i = 0; i < size; i++) {
            unsigned char byte = (tag * 31 + at + i + 1) * 0x9E3779B97F4A7C15u >> 56;
            if (action == VERIFY) CHECK(chunk[i], ==, byte);
            chunk[i] = byte;
        }
        if (action == WRITE) transfer(by, (char *)memory + at, chunk, size, 1);
    }
}

//# cache_a_block
/* The runtime keeps the buffer of a small block, and cuts later ones from it with no driver call. */
static void cache_a_block(hsa_amd_memory_pool_t pool) {
    void *block;
    SETUP(hsa_amd_memory_pool_allocate(pool, 4096, 0, &block));
    SETUP(hsa_amd_memory_pool_free(block));
}

//# start_ipc
/* At the first IPC handle, the runtime starts a thread that serves them. */
static void start_ipc(hsa_amd_memory_pool_t pool) {
    void *block;
    SETUP(hsa_amd_memory_pool_allocate(pool, 4 << 20, 0, &block));
    SETUP(hsa_amd_ipc_memory_create(block, 4 << 20, &(hsa_amd_ipc_memory_t){{0}}));
    SETUP(hsa_amd_memory_pool_free(block));
}

//# check_first_copy
static void check_first_copy(hsa_agent_t gpu, hsa_amd_memory_pool_t pool) {
    void *block;
    SETUP(hsa_amd_memory_pool_allocate(pool, 4096, 0, &block));
    pattern(WRITE, gpu, block, 0, 64, 0);
    pattern(VERIFY, gpu, block, 0, 64, 0);
    SETUP(hsa_amd_memory_pool_free(block));
}

//# catch_gpu_faults faulted_page
/* Without a handler, a GPU's page fault aborts the process. */
static _Atomic uint64_t fault_address;
static hsa_status_t on_event(const hsa_amd_event_t *event, void *data) {
    if (event->event_type != HSA_AMD_GPU_MEMORY_FAULT_EVENT) return HSA_STATUS_ERROR;
    if (!fault_address) fault_address = event->memory_fault.virtual_address;
    return HSA_STATUS_SUCCESS;
}
static void catch_gpu_faults(void) { SETUP(hsa_amd_register_system_event_handler(on_event, NULL)); }
/* Waits for a fault, and returns its page, or 0 if none comes. */
static uint64_t faulted_page(void) {
    for (int ms = 0; ms < 3000 && !fault_address; ms += 10) usleep(10000);
    return fault_address & ~4095UL;
}

//# svm_attribute
static hsa_amd_svm_attribute_pair_t svm_attribute(void *start, size_t size, uint64_t attribute, uint64_t value) {
    hsa_amd_svm_attribute_pair_t pair = {attribute, value};
    SETUP(hsa_amd_svm_attributes_get(start, size, &pair, 1));
    return pair;
}

//# track
#include <pthread.h>
/* Records a live range, or with size 0 forgets it. Returns a live one that it overlaps, if any. */
static char *track(char *start, size_t size) {
    static struct { char *start, *end; } live[1 << 20];
    static size_t count;
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char *overlapped = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) {
        if (size && start < live[i].end && live[i].start < start + size) overlapped = live[i].start;
        if (!size && start == live[i].start) live[i] = live[--count];
    }
    if (size && count < 1 << 20) live[count].start = start, live[count++].end = start + size;
    pthread_mutex_unlock(&lock);
    return overlapped;
}

//# info_at
static hsa_amd_pointer_info_t info_at(void *address) {
    hsa_amd_pointer_info_t info = {.size = sizeof info};
    SETUP(hsa_amd_pointer_info(address, &info, NULL, NULL, NULL));
    return info.type == HSA_EXT_POINTER_TYPE_UNKNOWN ? (hsa_amd_pointer_info_t){0} : info;
}
//# is_listed
#include <stdlib.h>
static void *room_for(size_t size) { return malloc(size + 1); }
static int is_listed(void *block, hsa_agent_t agent) {
    hsa_amd_pointer_info_t info = {.size = sizeof info};
    hsa_agent_t *agents = NULL;
    uint32_t count = 0, found = 0;
    SETUP(hsa_amd_pointer_info(block, &info, room_for, &count, &agents));
    while (count--) found |= agents[count].handle == agent.handle;
    free(agents);
    return found;
}

//# access_at
/* An address that the runtime does not know has no access. Any other error gives -1. */
static int access_at(void *address, hsa_agent_t agent) {
    hsa_access_permission_t permission;
    hsa_status_t status = hsa_amd_vmem_get_access(address, &permission, agent);
    if (status == HSA_STATUS_ERROR_INVALID_ALLOCATION) return HSA_ACCESS_PERMISSION_NONE;
    return status == HSA_STATUS_SUCCESS ? (int)permission : -1;
}

//# properties_of
struct properties { hsa_amd_memory_pool_t pool; hsa_amd_memory_type_t type; };
static struct properties properties_of(hsa_amd_vmem_alloc_handle_t handle) {
    struct properties found;
    SETUP(hsa_amd_vmem_get_alloc_properties_from_handle(handle, &found.pool, &found.type));
    return found;
}

//# lists_pool
static hsa_status_t stop_at_pool(hsa_amd_memory_pool_t pool, void *wanted) {
    return pool.handle == *(uint64_t *)wanted ? HSA_STATUS_INFO_BREAK : HSA_STATUS_SUCCESS;
}
static int lists_pool(hsa_agent_t agent, hsa_amd_memory_pool_t pool) {
    return hsa_amd_agent_iterate_memory_pools(agent, stop_at_pool, &pool.handle) == HSA_STATUS_INFO_BREAK;
}

//# is_mapped
#include <sys/mman.h>
/* Whether every page is in the process's memory map, whatever its protection. */
static int is_mapped(void *start, size_t size) { return msync(start, size, MS_ASYNC) == 0; }

//# plug_hole
#include <sys/mman.h>
/* Some releases unmap part of a reservation when the CPU's access ends. Nothing else may land there. */
static void plug_hole(void *start, size_t size) {
    mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
}

//# cpu_can
#include <fcntl.h>
/* The kernel makes the access, so that a refusal is an error and no crash. */
static int cpu_can(int mode, void *at) {
    int ends[2];
    SETUP(pipe(ends));
    int worked = write(ends[1], at, 1) == 1 && (mode == R_OK || read(ends[0], at, 1) == 1);
    close(ends[0]), close(ends[1]);
    return worked;
}

//# on_free
/* The data of this thread's latest deallocation callback, and how often that has run. */
static _Thread_local void *callback_data;
static _Thread_local int callbacks;
static void on_free(void *block, void *data) {
    callbacks = data == callback_data ? callbacks + 1 : 1;
    callback_data = data;
}
//# take_callbacks
static int take_callbacks(void *data) {
    int count = data == callback_data ? callbacks : 0;
    callback_data = NULL;
    return count;
}
//# do_nothing
static hsa_status_t do_nothing(void) { return HSA_STATUS_SUCCESS; }

//# number_in
static long long number_in(const char *path) {
    long long number;
    FILE *file = fopen(path, "r");
    SETUP(!file || fscanf(file, "%lld", &number) != 1);
    fclose(file);
    return number;
}

//# gpu_memory_used
/* The driver's figure, for all GPUs and all processes. */
static long long gpu_memory_used(const char *kind) {
    long long bytes = 0, gpus = 0;
    for (int node = 128; node < 256; node++) {
        char path[80];
        snprintf(path, sizeof path, "/sys/class/drm/renderD%d/device/mem_info_%s_used", node, kind);
        if (access(path, R_OK) == 0) bytes += number_in(path), gpus++;
    }
    SETUP(gpus == 0);
    return bytes;
}

//# entries_in
#include <dirent.h>
/* The folder stays open, since a leak may leave no descriptor to open it with. */
static long long entries_in(const char *path) {
    static DIR *folder;
    long long count = 0;
    if (!folder) folder = opendir(path);
    SETUP(!folder);
    for (rewinddir(folder); readdir(folder);) count++;
    return count;
}

//# lines_in
static long long lines_in(const char *path) {
    long long count = 0;
    FILE *file = fopen(path, "r");
    SETUP(!file);
    for (int c; (c = getc(file)) != EOF;) count += c == '\n';
    fclose(file);
    return count;
}

//# mallopt
#include <malloc.h>

//# heap_used
#include <dlfcn.h>
/* A sanitizer has a heap of its own, in place of the C library's. */
static long long heap_used(void) {
    static void *process;
    static size_t (*sanitized)(void);
    if (!process) sanitized = dlsym(process = dlopen(NULL, RTLD_NOW), "__sanitizer_get_current_allocated_bytes");
    return sanitized ? sanitized() : mallinfo2().uordblks + mallinfo2().hblkhd;
}

//# setenv
#include <stdlib.h>
