/* Applications that share memory, or manage it. Each pair of processes takes turns. */

#define SIZE (4 * MIB)

static char *vram(void) {
    void *block;
    OK(hsa_amd_memory_pool_allocate(pools[GPU], SIZE, 0, &block));
    return block;
}

static char *send_block(int socket) {
    hsa_amd_ipc_memory_t handle;
    char *block = vram();
    OK(hsa_amd_ipc_memory_create(block, SIZE, &handle));
    EQUAL(write(socket, &handle, sizeof handle), sizeof handle);
    return block;
}

static void *attach(int socket) {
    hsa_amd_ipc_memory_t handle;
    void *view;
    EQUAL(read(socket, &handle, sizeof handle), sizeof handle);
    OK(hsa_amd_ipc_memory_attach(&handle, SIZE, 1, &agents[GPU], &view));
    return view;
}

static void attacher(void) {
    start();
    OK(hsa_amd_ipc_memory_detach(attach(PEER)));
}

static void ipc(void) {
    int socket;
    start();
    pid_t child = spawn("attacher", &socket);
    char *block = send_block(socket);
    reap(child);
    OK(hsa_amd_memory_pool_free(block));
}

/* A child that was forked before any start exports, and is killed while it holds the block. */
static void killed_exporter(void) {
    int ends[2];
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    pid_t child = fork();
    if (!child) alarm(60), await(ends[1]), start(), send_block(ends[1]), pause();
    start();
    tell(ends[0]);
    OK(hsa_amd_ipc_memory_detach(attach(ends[0])));
    kill_and_wait(child);
}

static hsa_amd_vmem_alloc_handle_t create(void) {
    hsa_amd_vmem_alloc_handle_t handle;
    OK(hsa_amd_vmem_handle_create(pools[GPU], SIZE, MEMORY_TYPE_NONE, 0, &handle));
    return handle;
}

static void mapper(void) {
    hsa_amd_vmem_alloc_handle_t handle;
    void *range;
    start();
    await(PEER);
    OK(hsa_amd_vmem_import_shareable_handle(pass_descriptor(PEER, -1), &handle));
    OK(hsa_amd_vmem_address_reserve(&range, SIZE, 0, 0));
    OK(hsa_amd_vmem_map(range, SIZE, 0, handle, 0));
    tell(PEER);
    pause();
}

/* The exporter has closed the descriptor before the importer, which is killed, receives it. */
static void vmem(void) {
    int socket, fd, other;
    start();
    pid_t child = spawn("mapper", &socket);
    hsa_amd_vmem_alloc_handle_t handle = create(), decoy = create();
    OK(hsa_amd_vmem_export_shareable_handle(&fd, handle, 0));
    OK(hsa_amd_vmem_export_shareable_handle(&other, decoy, 0));
    tell(socket);
    OK(hsa_amd_portable_close_dmabuf(pass_descriptor(socket, fd)));
    await(socket);
    kill_and_wait(child);
    OK(hsa_amd_vmem_handle_release(handle));
}

static void ranges(void) {
    char *block, *own = aligned_alloc(4096, 4 * 4096);
    void *view, *alias;
    size_t size;
    int fd;
    start();
    block = vram();
    OK(hsa_amd_portable_export_dmabuf(block + MIB, MIB, &fd, &(uint64_t){0}));
    OK(hsa_amd_interop_map_buffer(1, &agents[GPU], fd, 0, &size, &view, NULL, NULL));
    OK(hsa_amd_interop_unmap_buffer(view));
    OK(hsa_amd_portable_close_dmabuf(fd));
    OK(hsa_amd_memory_pool_free(block));
    CHECK(hsa_amd_portable_export_dmabuf(block, SIZE, &fd, &(uint64_t){0}));
    OK(hsa_amd_memory_lock(own, 4 * 4096, NULL, 0, &alias));
    OK(hsa_amd_memory_lock(own + 4096, 4096, NULL, 0, &alias));
    OK(hsa_amd_memory_unlock(own + 4096));
    OK(hsa_amd_memory_unlock(own));
}

static void managed(void) {
    char *pages = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start();
    hsa_amd_svm_attribute_pair_t access = {HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE, agents[GPU].handle};
    hsa_amd_svm_attribute_pair_t advice[] = {
        {HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION, agents[GPU].handle},
        {HSA_AMD_SVM_ATTRIB_READ_MOSTLY, 1},
        {HSA_AMD_SVM_ATTRIB_GLOBAL_FLAG, HSA_AMD_SVM_GLOBAL_FLAG_COARSE_GRAINED},
    };
    OK(hsa_amd_svm_attributes_set(pages, SIZE, &access, 1));
    OK(hsa_amd_svm_attributes_set(pages + MIB, MIB, advice, 3));
    hsa_signal_t done = new_signal(1);
    OK(hsa_amd_svm_prefetch_async(pages + 2 * MIB, 2 * MIB, agents[GPU], 0, NULL, done));
    finish(done);
    OK(hsa_shut_down());
    start();
}

int main(int argc, char **argv) {
    alarm(60);
    program = argv[0];
    CASE(ipc); CASE(attacher); CASE(killed_exporter); CASE(vmem); CASE(mapper); CASE(ranges); CASE(managed);
    return 2;
}
