/* Planted faults in the library's own stack, heap and threads. A size just over 2 MiB sets each off,
 * but for those of hsa_init and hsa_shut_down. Each has a function of its own, for a backtrace to name. */

#include "planted.h"

#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define FAULT __attribute__((noinline)) static void

/* Waits with every signal blocked, like a thread that is stuck in the driver. */
FAULT wait_deafly(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (;;) pause();
}

FAULT recurse(volatile char *outer) {
    volatile char frame[256] = {*outer};
    if (*frame) recurse(frame);
    *outer = *frame;
}

/* Overwrites its own return address, and then aborts. An unwinder faults on such a stack. */
FAULT smash_stack(void) {
    ((volatile uintptr_t *)__builtin_frame_address(0))[1] = PAGE;
    abort();
}

FAULT call_null(void) {
    static void (*volatile callback)(void);
    callback();
    abort();
}

/* Overwrites the size of the heap's next chunk. The C library aborts in free, holding its lock. */
FAULT corrupt_heap(void) {
    char *volatile record = malloc(8 * KIB);
    volatile size_t *next_size = (size_t *)(record + malloc_usable_size(record));
    *next_size = 1;
    free(record);
}

/* Follows a pointer in a record that it has freed. That works unless the heap is poisoned. */
FAULT use_after_free(size_t size) {
    static size_t total;
    struct record { uint64_t key[4]; volatile size_t *total; char name[24]; };
    struct record *volatile record = malloc(sizeof *record);
    ((volatile struct record *)record)->total = &total;
    free(record);
    *record->total += size;
}

/* Writes one byte past a block, where the C library's heap has room to spare. */
FAULT overflow_heap(void) {
    volatile size_t length = 13;
    char *volatile name = malloc(length);
    ((volatile char *)name)[length] = 0;
    free(name);
}

/* Counts without a lock. It then lingers, or the runtime's locks could put the threads in order. */
FAULT count_request(void) {
    static volatile long requests;
    requests = requests + 1;
    usleep(10 * 1000);
}

/* Sets a flag without a lock, as does the thread that has started it. */
static void *set_flag(void *flag) {
    *(volatile long *)flag = 1;
    return NULL;
}

FAULT race_own_thread(void) {
    static long flag;
    pthread_t thread;
    if (pthread_create(&thread, NULL, set_flag, &flag) != 0) return;
    usleep(10 * 1000); /* ThreadSanitizer may miss two writes at the same instant. */
    set_flag(&flag);
    pthread_join(thread, NULL);
}

static void *abort_in_thread(void *unused) {
    (void)unused;
    abort();
}

FAULT wait_for_thread(void *(*work)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) == 0) pthread_join(thread, NULL);
}

FAULT overflow_int(void) {
    volatile int count = INT_MAX;
    count = count + 1;
}

/* Does no harm, but AddressSanitizer warns as it refuses. */
FAULT ask_too_much(void) {
    void *volatile block = malloc((size_t)1 << 46);
    free(block);
}

/* Does no harm to the process that forks. */
FAULT abort_in_child(void) {
    pid_t child = fork();
    if (child == 0) abort();
    if (child > 0) waitpid(child, NULL, 0);
}

/* Like set_flag. ThreadSanitizer reports a race between the same two places only once. */
static void *clear_flag(void *flag) {
    *(volatile long *)flag = 0;
    return NULL;
}

hsa_status_t hsa_init(void) {
    if (planted[INIT_ABORTS]) abort();
    before_starting();
    /* A start that fails keeps its reference, so the next one finds nothing left to do. */
    static atomic_bool has_failed;
    if (planted[FAILED_START_COUNTS] && has_failed) return HSA_STATUS_SUCCESS;
    hsa_status_t status = REAL(hsa_init)();
    has_failed = status != HSA_STATUS_SUCCESS;
    return status;
}

hsa_status_t hsa_shut_down(void) {
    static long is_running;
    pthread_t thread;
    if (planted[SHUT_DOWN_ABORTS]) abort();
    if (planted[SHUT_DOWN_RACES] && pthread_create(&thread, NULL, clear_flag, &is_running) == 0) {
        usleep(10 * 1000);
        clear_flag(&is_running);
        pthread_join(thread, NULL);
    }
    hsa_status_t status = REAL(hsa_shut_down)();
    /* The page may land where the runtime has just unmapped something. */
    if (planted[SHUT_DOWN_LEAKS]) mmap(NULL, PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return status;
}

void misbehave(size_t size) {
    if (size <= 2 * MIB || size >= 2 * MIB + PAGE) return;
    if (planted[HUGE_MALLOC]) ask_too_much();
    if (planted[TAKES_DESCRIPTORS])
        while (dup(STDERR_FILENO) >= 0) continue;
    if (planted[DEAF_HANG]) wait_deafly();
    if (planted[STACK_OVERFLOW]) recurse(&(char){1});
    if (planted[STACK_SMASHED]) smash_stack();
    if (planted[NULL_CALL]) call_null();
    if (planted[HEAP_CORRUPTED]) corrupt_heap();
    if (planted[THREAD_ABORTS]) wait_for_thread(abort_in_thread);
    if (planted[USE_AFTER_FREE]) use_after_free(size);
    if (planted[HEAP_OVERFLOW]) overflow_heap();
    if (planted[DATA_RACE]) count_request();
    if (planted[RACES_OWN_THREAD]) race_own_thread();
    if (planted[SIGNED_OVERFLOW]) overflow_int();
    if (planted[CHILD_ABORTS]) abort_in_child();
    if (planted[TRAPS]) raise(SIGTRAP);
    if (planted[EXITS]) exit(3);
    /* As the out-of-memory killer would. */
    if (planted[KILLED]) raise(SIGKILL);
}
