/* A second process, and a socket to it. */
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>

/* Where a spawned process finds its end of the socket. */
#define PEER 9
#define KFD_PROCESSES "/sys/class/kfd/kfd/proc"

static const char *program;

/* Runs a case of this program in a new process, and gives our end of its socket. */
static inline pid_t spawn(const char *name, int *socket) {
    int ends[2];
    pid_t child;
    posix_spawn_file_actions_t actions;
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], PEER);
    EQUAL(posix_spawn(&child, program, &actions, NULL, (char *[]){(char *)program, (char *)name, NULL}, environ), 0);
    close(ends[1]);
    *socket = ends[0];
    return child;
}

static inline void tell(int socket) { EQUAL(write(socket, "", 1), 1); }
static inline void await(int socket) { EQUAL(read(socket, &(char){0}, 1), 1); }

static inline void kill_and_wait(pid_t child) {
    int status;
    EQUAL(kill(child, SIGKILL), 0);
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, SIGKILL);
}

/* Sends `fd`, or receives a descriptor if it is -1. */
static inline int pass_descriptor(int socket, int fd) {
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof fd)]; } control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {NULL, 0, &byte, 1, &control, sizeof control};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    EQUAL(fd < 0 ? recvmsg(socket, &message, MSG_CMSG_CLOEXEC) : sendmsg(socket, &message, 0), 1);
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    return fd;
}
