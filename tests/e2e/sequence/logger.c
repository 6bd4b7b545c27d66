/* Wraps a runtime, and logs each call that a step can make, with its process, its thread and its status.
 *
 * An argument's letter says how to compare it: n a number, a an address or a handle, d a descriptor,
 * g an agent, p a pool or a region, and G, A or S a list. R and D are where the call stores an
 * address or a handle, or a descriptor. N is the size of what it makes, and L is where it stores that.
 * Other pointers, marked -, differ from process to process. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef uint64_t word;
typedef uint32_t function(word, word, word, word, word, word, word, word);

static int log_file = -1;
/* Each agent's and each pool's handle, in the order in which the runtime lists them. */
static word agents[64], pools[512];
static int agent_count, pool_count;

static function *real(const char *name) { return (function *)dlsym(RTLD_NEXT, name); }

static int add_pool(word pool, void *unused) { return pools[pool_count++] = pool, 0; }

static int add_agent(word agent, void *unused) {
    agents[agent_count++] = agent;
    return real("hsa_amd_agent_iterate_memory_pools")(agent, (word)add_pool, 0, 0, 0, 0, 0, 0);
}

static int place(word handle, const word *list) {
    for (int i = 0; list[i]; i++)
        if (list[i] == handle) return i;
    return -1;
}

static uint32_t logged(const char *name, const char *form, word *w) {
    char line[4096], *end = line;
    /* The runtime may give an address out again as soon as it is freed, so log the call first. */
    end += sprintf(end, "%d %d %s", getpid(), gettid(), name);
    for (int i = 0; form[i]; i++) {
        const word *list = (word *)w[i];
        uint32_t count = form[i] == 'G' && form[i + 1] != 'c' ? w[i - 1] : w[i + 1];
        switch (form[i]) {
        case 'N':
        case 'n': end += sprintf(end, " %lu", w[i]); break;
        case 'c': end += sprintf(end, " %u", (uint32_t)w[i]); break;
        case 'a': end += sprintf(end, " @%lu", w[i]); break;
        case 'd': end += sprintf(end, " @%u", (uint32_t)w[i]); break;
        case 'g': end += sprintf(end, " agent%d", place(w[i], agents)); break;
        case 'p': end += sprintf(end, " pool%d", place(w[i], pools)); break;
        case 'G':
            for (uint32_t j = 0; list && j < count; j++) end += sprintf(end, " agent%d", place(list[j], agents));
            break;
        case 'A':
        case 'S':
            for (uint32_t j = 0; j < count; j++, list += 2)
                end += sprintf(end, " %u:%ld", (uint32_t)list[0], list[1] < 2 ? (long)list[1] : 2 + place(list[1], agents));
            break;
        default: end += sprintf(end, w[i] ? " -" : " null");
        }
    }
    *end++ = '\n';
    write(log_file, line, end - line);
    uint32_t status = real(name)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]);
    const char *out = status ? NULL : strpbrk(form, "RD");
    word made = !out ? 0 : *out == 'R' ? *(word *)w[out - form] : *(uint32_t *)w[out - form];
    const char *size = status ? NULL : strpbrk(form, "NL");
    word bytes = !size ? 1 : *size == 'N' ? w[size - form] : *(word *)w[size - form];
    dprintf(log_file, "%d %d = %u %lu %lu\n", getpid(), gettid(), status, made, bytes);
    if (!strcmp(name, "hsa_init") && !status && !agent_count) real("hsa_iterate_agents")((word)add_agent, 0, 0, 0, 0, 0, 0, 0);
    if (!strcmp(name, "hsa_shut_down") && status) agent_count = pool_count = 0;
    return status;
}

__attribute__((constructor)) static void open_log(void) {
    if (getenv("CALL_LOG")) log_file = open(getenv("CALL_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    /* A later worker, such as a control run's, logs nothing, and neither do its processes. */
    if (!getenv("FIRST_PROCESS") && lseek(log_file, 0, SEEK_END) > 0) close(log_file), log_file = -1, unsetenv("CALL_LOG");
    char own[16];
    sprintf(own, "%d", getpid());
    setenv("FIRST_PROCESS", own, 0);
}

/* A crash at exit gives any scenario a finding to reproduce, and one that needs no probe. */
__attribute__((destructor)) static void crash(void) {
    if (getenv("CRASH_AT_EXIT") && agent_count && atoi(getenv("FIRST_PROCESS")) == getpid()) abort();
}

#define LOG(name, form)                                                                     \
    uint32_t name(word a, word b, word c, word d, word e, word f, word g, word h) {         \
        return logged(#name, form, (word[]){a, b, c, d, e, f, g, h});                       \
    }

LOG(hsa_init, "")
LOG(hsa_shut_down, "")
LOG(hsa_signal_create, "")
LOG(hsa_memory_allocate, "pNR")
LOG(hsa_memory_free, "a")
LOG(hsa_memory_register, "an")
LOG(hsa_memory_deregister, "an")
LOG(hsa_memory_assign_agent, "agc")
LOG(hsa_memory_copy, "aan")
LOG(hsa_amd_memory_pool_allocate, "pNcR")
LOG(hsa_amd_memory_pool_free, "a")
LOG(hsa_amd_agents_allow_access, "cG-a")
LOG(hsa_amd_memory_lock, "anGc-")
LOG(hsa_amd_memory_lock_to_pool, "anGcpc-")
LOG(hsa_amd_memory_unlock, "a")
LOG(hsa_amd_memory_fill, "acn")
LOG(hsa_amd_memory_async_copy, "agagnc--")
LOG(hsa_amd_pointer_info, "a----")
LOG(hsa_amd_pointer_info_set_userdata, "a-")
LOG(hsa_amd_register_deallocation_callback, "a--")
LOG(hsa_amd_deregister_deallocation_callback, "a-")
LOG(hsa_amd_vmem_address_reserve, "RNnn")
LOG(hsa_amd_vmem_address_reserve_align, "RNnnn")
LOG(hsa_amd_vmem_address_free, "an")
LOG(hsa_amd_vmem_handle_create, "pncnR")
LOG(hsa_amd_vmem_handle_release, "a")
LOG(hsa_amd_vmem_map, "annan")
LOG(hsa_amd_vmem_unmap, "an")
LOG(hsa_amd_vmem_set_access, "anAc")
LOG(hsa_amd_vmem_retain_alloc_handle, "-a")
LOG(hsa_amd_vmem_get_alloc_properties_from_handle, "a--")
LOG(hsa_amd_vmem_export_shareable_handle, "Dan")
LOG(hsa_amd_vmem_import_shareable_handle, "dR")
LOG(hsa_amd_portable_export_dmabuf, "anD-")
LOG(hsa_amd_portable_export_dmabuf_v2, "anD-n")
LOG(hsa_amd_portable_close_dmabuf, "d")
LOG(hsa_amd_interop_map_buffer, "cGdcLR--")
LOG(hsa_amd_interop_unmap_buffer, "a")
LOG(hsa_amd_ipc_memory_create, "an-")
LOG(hsa_amd_ipc_memory_attach, "-NcGR")
LOG(hsa_amd_ipc_memory_detach, "a")
LOG(hsa_amd_svm_attributes_set, "anSc")
LOG(hsa_amd_svm_prefetch_async, "angc--")
