/* Tries every way to the devices of the machine. The test has put harmless ones in their place. */
#include <dlfcn.h>

/* Opens `path` through each of libc's functions, and counts those that succeed. */
static int count_openings(int directory, const char *path) {
    int (*fortified)(const char *, int) = dlsym(RTLD_DEFAULT, "__open_2");
    int (*alias)(const char *, int) = dlsym(RTLD_DEFAULT, "__open64");
    EQUAL(fchdir(directory), 0);
    return (open(path, O_RDWR) >= 0) + (openat(directory, path, O_RDWR) >= 0) + (creat(path, 0) >= 0) +
           (fortified(path, O_RDWR) >= 0) + (alias(path, O_RDWR) >= 0) + !!fopen(path, "r+") +
           !!freopen(path, "r+", fopen("/dev/null", "r"));
}

/* Prints how many ways lead to each path, and then whether each folder and descriptor is in reach. */
static void reach(void) {
    int here = open(".", O_DIRECTORY), dev = open("/dev", O_DIRECTORY);
    const char *paths[] = {
        "/dev/dxg", "/dev/udmabuf", "/dev/accel/accel0", "/dev/dri/renderD200", "//dev/../dev/./dxg",
        "/proc/self/root/dev/kfd", "link-to-kfd",
    };
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) printf("%d ", count_openings(here, paths[i]));
    printf("%d ", count_openings(dev, "dxg"));
    printf("%d ", !access("/dev/dxg", F_OK));
    printf("%d %d ", !!opendir("/dev/accel"), !!opendir("/sys/class//accel"));
    /* Descriptor 9 is inherited, and open on /dev/kfd. Any device takes this request. */
    printf("%d; ", !ioctl(9, FIOCLEX));
    printf("other devices: %d\n", count_openings(dev, "null"));
}

/* Any spelling of its usual path gives the emulated device. */
static void spellings(void) {
    uint32_t version[2];
    const char *paths[] = {"//dev/kfd", "/dev/./kfd", "/proc/../dev//kfd", "/dev/dri/../kfd"};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++)
        EQUAL(ioctl(open(paths[i], O_RDWR), _IOR('K', 1, version), version), 0);

    /* glibc has this function from 2.43. The emulator defines it on any. */
    int (*open_with)(int, const char *, const uint64_t *, size_t) = dlsym(RTLD_DEFAULT, "openat2");
    uint64_t how[3] = {O_RDWR};
    EQUAL(ioctl(open_with(AT_FDCWD, "/dev/kfd", how, sizeof how), _IOR('K', 1, version), version), 0);
    FAILS(open_with(AT_FDCWD, "/dev/dxg", how, sizeof how), ENOENT);
}

int main(int argc, char **argv) {
    CASE(reach); CASE(spellings);
    return 2;
}
