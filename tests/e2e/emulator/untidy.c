/* What a program sees of an untidy machine with 1 GiB of VRAM. */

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

int main(int argc, char **argv) {
    alarm(60);
    CASE(noise);
    return 2;
}
