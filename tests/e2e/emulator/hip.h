/* The part of HIP that the tests use. It is declared here so that no HIP compiler or header is needed. */
#define HIP(call) EQUAL(call, 0)

typedef void *stream_t, *event_t, *pool_t, *handle_t;
enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, ANY_DIRECTION };
enum { PINNED = 1, ON_DEVICE = 1, READ_WRITE = 3, CPU_DEVICE = -1, OUT_OF_MEMORY = 2, NOT_READY = 600 };
struct location { int type, id; };
struct allocation { int type, handle_type; struct location location; char rest[72]; };
struct access { struct location location; int flags; };
struct ipc_handle { char bytes[64]; };

int hipGetDeviceCount(int *), hipSetDevice(int), hipDeviceSynchronize(void), hipMemGetInfo(size_t *, size_t *);
int hipDeviceEnablePeerAccess(int, unsigned);
int hipMalloc(void *, size_t), hipMallocManaged(void *, size_t, unsigned), hipFree(void *);
int hipHostMalloc(void *, size_t, unsigned), hipHostFree(void *);
int hipMemcpy(void *, const void *, size_t, int), hipMemcpyAsync(void *, const void *, size_t, int, stream_t);
int hipMemcpy2D(void *, size_t, const void *, size_t, size_t, size_t, int);
int hipMemset(void *, int, size_t), hipMemsetAsync(void *, int, size_t, stream_t);
int hipMemsetD16(void *, unsigned short, size_t), hipMemsetD32(void *, int, size_t);
int hipMemset2D(void *, size_t, int, size_t, size_t);
int hipStreamCreateWithFlags(stream_t *, unsigned), hipStreamCreate(stream_t *), hipStreamDestroy(stream_t);
int hipStreamSynchronize(stream_t), hipStreamQuery(stream_t), hipStreamWaitEvent(stream_t, event_t, unsigned);
int hipStreamWriteValue32(stream_t, void *, uint32_t, unsigned);
int hipStreamWriteValue64(stream_t, void *, uint64_t, unsigned);
int hipStreamWaitValue32(stream_t, void *, uint32_t, unsigned, uint32_t);
int hipEventCreate(event_t *), hipEventRecord(event_t, stream_t), hipEventSynchronize(event_t);
int hipEventElapsedTime(float *, event_t, event_t), hipEventDestroy(event_t);
int hipMallocAsync(void *, size_t, stream_t), hipFreeAsync(void *, stream_t);
int hipMemPoolCreate(pool_t *, const struct allocation *), hipMemPoolDestroy(pool_t);
int hipMallocFromPoolAsync(void *, size_t, pool_t, stream_t), hipMemPoolTrimTo(pool_t, size_t);
int hipMemPrefetchAsync(const void *, size_t, int, stream_t);
int hipMemAddressReserve(void *, size_t, size_t, void *, unsigned long long), hipMemAddressFree(void *, size_t);
int hipMemCreate(handle_t *, size_t, const struct allocation *, unsigned long long), hipMemRelease(handle_t);
int hipMemMap(void *, size_t, size_t, handle_t, unsigned long long), hipMemUnmap(void *, size_t);
int hipMemSetAccess(void *, size_t, const struct access *, size_t);
int hipIpcGetMemHandle(struct ipc_handle *, void *), hipIpcCloseMemHandle(void *);
int hipIpcOpenMemHandle(void *, struct ipc_handle, unsigned);
int hipModuleLoadData(void **, const void *), hipModuleGetFunction(void **, void *, const char *);
int hipModuleLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          stream_t, void **, void **);
int hiprtcCreateProgram(void **, const char *, const char *, int, const char **, const char **);
int hiprtcCompileProgram(void *, int, const char **), hiprtcGetCodeSize(void *, size_t *);
int hiprtcGetCode(void *, char *);

static const struct allocation ON_GPU_0 = {PINNED, 0, {ON_DEVICE, 0}};

static inline char *on_device(size_t size) {
    char *memory;
    HIP(hipMalloc(&memory, size));
    return memory;
}

/* Maps a handle at an address, for GPU 0 to read and write. */
static inline void map_at(char *address, size_t size, handle_t handle) {
    HIP(hipMemMap(address, size, 0, handle, 0));
    HIP(hipMemSetAccess(address, size, &(struct access){{ON_DEVICE, 0}, READ_WRITE}, 1));
}
