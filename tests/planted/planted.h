/* Planted faults: bugs that we wrote on purpose, to test that the suite finds them.
 * None of them is a defect of the runtime underneath.
 *
 * The library overrides some of a real runtime's functions and passes the calls on to it.
 * HSA_STRESS_PLANTED names the active faults, with commas between them. Without it,
 * nothing is changed. A library that is built with -DPLANTED='"LIST"' has those faults instead. */

#ifndef PLANTED_H
#define PLANTED_H

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

/* Each is described where it is planted. */
#define FAULTS(X)                                           \
    X(NULL_RESULT, "null-result")                           \
    X(TABLE_FULL, "table-full")                             \
    X(SIZE_WRAPS, "size-wraps")                             \
    X(SIZE_TRUNCATED, "size-truncated")                     \
    X(MISALIGNED_KERNARG, "misaligned-kernarg")             \
    X(ALIGNMENT_CAPPED, "alignment-capped")                 \
    X(GIVEN_TWICE, "given-twice")                           \
    X(STRAY_WORD, "stray-word")                             \
    X(SHORT_COPY, "short-copy")                             \
    X(FILL_OVERRUN, "fill-overrun")                         \
    X(INTERIOR_BASE, "interior-base")                       \
    X(CALLBACK_STAYS, "callback-stays")                     \
    X(FREE_OVERSTATED, "free-overstated")                   \
    X(FREE_UNDERSTATED, "free-understated")                 \
    X(GRANT_DROPPED, "grant-dropped")                       \
    X(NEVER_REVOKES, "never-revokes")                       \
    X(READ_ONLY_WRITABLE, "read-only-writable")             \
    X(ACCESS_LEAKS_DMABUF, "access-leaks-dmabuf")           \
    X(FREED_AT_UNRESERVE, "freed-at-unreserve")             \
    X(HANDLE_HOLDS_DESCRIPTOR, "handle-holds-descriptor")   \
    X(RELEASE_DROPPED, "release-dropped")                   \
    X(RANGES_STAY, "ranges-stay")                           \
    X(REFUSAL_LEAKS, "refusal-leaks")                       \
    X(RESERVE_RACES, "reserve-races")                       \
    X(RARE_VRAM_LEAK, "rare-vram-leak")                     \
    X(LEAKS_ONCE, "leaks-once")                             \
    X(GUARD_PAGE_LEAK, "guard-page-leak")                   \
    X(LOCK_LEAKS_HEAP, "lock-leaks-heap")                   \
    X(DOUBLE_CHARGE, "double-charge")                       \
    X(STALL, "stall")                                       \
    X(SLOW_FREE, "slow-free")                               \
    X(CRASH, "crash")                                       \
    X(ABORT, "abort")                                       \
    X(HANG, "hang")                                         \
    X(DEAF_HANG, "deaf-hang")                               \
    X(STACK_OVERFLOW, "stack-overflow")                     \
    X(STACK_SMASHED, "stack-smashed")                       \
    X(NULL_CALL, "null-call")                               \
    X(HEAP_CORRUPTED, "heap-corrupted")                     \
    X(THREAD_ABORTS, "thread-aborts")                       \
    X(TAKES_DESCRIPTORS, "takes-descriptors")               \
    X(USE_AFTER_FREE, "use-after-free")                     \
    X(HEAP_OVERFLOW, "heap-overflow")                       \
    X(DATA_RACE, "data-race")                               \
    X(RACES_OWN_THREAD, "races-own-thread")                 \
    X(SIGNED_OVERFLOW, "signed-overflow")                   \
    X(HUGE_MALLOC, "huge-malloc")                           \
    X(EXITS, "exits")                                       \
    X(TRAPS, "traps")                                       \
    X(CHILD_ABORTS, "child-aborts")                         \
    X(INIT_ABORTS, "init-aborts")                           \
    X(LOCK_LEAKS_DESCRIPTOR, "lock-leaks-descriptor")       \
    X(SHUT_DOWN_RACES, "shut-down-races")                   \
    X(SHUT_DOWN_LEAKS, "shut-down-leaks")                   \
    X(SHUT_DOWN_ABORTS, "shut-down-aborts")                 \
    X(ATTACH_DROPS_OFFSET, "attach-drops-offset")           \
    X(OFFSET_STAYS_IN_EXPORTER, "offset-stays-in-exporter") \
    X(ATTACH_COPIES, "attach-copies")                       \
    X(HANDLES_COLLIDE, "handles-collide")                   \
    X(STALE_HANDLE_WORKS, "stale-handle-works")             \
    X(IMPORTER_LEAKS_VRAM, "importer-leaks-vram")           \
    X(IMPORTER_LEAKS_DESCRIPTOR, "importer-leaks-descriptor") \
    X(DETACH_DOES_NOTHING, "detach-does-nothing")           \
    X(DEAD_IMPORTER_COUNTS, "dead-importer-counts")         \
    X(FREE_AWAITS_EXPORTER, "free-awaits-exporter")         \
    X(IMPORTER_CRASHES, "importer-crashes")                 \
    X(IMPORTER_HANGS, "importer-hangs")                     \
    X(EXPORT_OFFSET_IN_BLOCK, "export-offset-in-block")     \
    X(EXPORT_DOUBLES, "export-doubles")                     \
    X(CLOSE_DEFERRED, "close-deferred")                     \
    X(RELEASE_DEFERRED, "release-deferred")                 \
    X(LOCK_GIVES_PAGE, "lock-gives-page")                   \
    X(LOCK_HIDES_PAGES, "lock-hides-pages")                 \
    X(COPY_DROPS_OFFSET, "copy-drops-offset")               \
    X(FILL_UNDERRUN, "fill-underrun")                       \
    X(COPY_NEVER_WAITS, "copy-never-waits")                 \
    X(KERNEL_MISSES_REMAP, "kernel-misses-remap")           \
    X(SVM_DROPS_ATTRIBUTE, "svm-drops-attribute")           \
    X(SVM_SPILLS, "svm-spills")                             \
    X(PREFETCH_DOES_NOTHING, "prefetch-does-nothing")       \
    X(PREFETCH_SPILLS, "prefetch-spills")                   \
    X(ATTACH_MAPS_EVERYWHERE, "attach-maps-everywhere")     \
    X(UNMAP_TRUSTS_POINTER, "unmap-trusts-pointer")         \
    X(REFUSED_RETAIN_LEAKS, "refused-retain-leaks")         \
    X(DETACH_FREES_BLOCK, "detach-frees-block")             \
    X(RELEASE_HITS_BYSTANDER, "release-hits-bystander")     \
    X(FAILED_START_COUNTS, "failed-start-counts")           \
    X(UNLOAD_LEAKS, "unload-leaks")                         \
    X(KILLED, "killed")

#define ENUMERATOR(symbol, name) symbol,
enum fault { FAULTS(ENUMERATOR) FAULT_COUNT };

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define PAGE (4 * KIB)

/* Whether the headers are of at least this minor version of AMD's interface. */
#define HAS_INTERFACE(minor) (HSA_AMD_INTERFACE_VERSION_MAJOR > 1 || HSA_AMD_INTERFACE_VERSION_MINOR >= (minor))

/* The real runtime's function of this name. */
#define REAL(function)                                      \
    ({                                                      \
        static void *_Atomic found;                         \
        if (!found) found = dlsym(RTLD_NEXT, #function);    \
        (__typeof__(function) *)(void *)found;              \
    })

/* True every `n`th time that this place in the code is reached. */
#define EVERY(n)                                            \
    ({                                                      \
        static atomic_ulong reached;                        \
        ++reached % (n) == 0;                               \
    })

#pragma GCC visibility push(hidden)

/* The address of the latest mapping that was removed. */
extern void *_Atomic last_unmapped;

/* Which faults are active. */
extern bool planted[FAULT_COUNT];

/* A fault's own notes, a value for each key. Any thread may use them. */
void note(uint64_t key, uint64_t value);

/* Removes a note whose key is in [first, first + count), and gives its value. */
bool take_note(uint64_t first, uint64_t count, uint64_t *value);

/* What the real runtime knows of an address. */
hsa_amd_pointer_info_t info_of(const void *address);

/* Takes a block from the real runtime's coarse-grained pool of a GPU. */
hsa_status_t allocate_vram(hsa_agent_t gpu, size_t size, void **block);

/* The faults of ipc.c: as the runtime starts, as a block has been allocated, and as one is about
 * to be freed. The last returns whether the block's memory is to stay. */
void before_starting(void);
void retire_exports(void *block);
void export_again(void *block, size_t size);
bool end_export(void *block);

/* The faults of native.c, as a block of `size` bytes is asked for. */
void misbehave(size_t size);

#pragma GCC visibility pop

#endif
