/* More helpers, in the form of `helpers.c`: for other processes. */

//# run_processes work_if_spawned
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
/* This process's number among those that it races, after the numbers of its ancestors that race. */
static size_t process[16], races;
/* A pipe that reaches its end when all of those have closed it. */
static int gate[2];
static void await_siblings(void) {
    close(gate[1]);
    SETUP(read(gate[0], &(char){0}, 1));
    close(gate[0]);
}

/* A spawned process is this program again. A file tells it which function to run, and gives it the
 * variables that this uses. */
extern char *program_invocation_name;
static void pass_variables(void (*move)(void *, size_t));
static int briefing;
static void tell(void *bytes, size_t size) { SETUP(write(briefing, bytes, size) != size); }
static void learn(void *bytes, size_t size) { SETUP(read(briefing, bytes, size) != size); }
static void brief(void (*move)(void *, size_t), long *work) {
    move(work, sizeof *work), move(process, sizeof process), move(&races, sizeof races), move(gate, sizeof gate);
    pass_variables(move);
}
static void work_if_spawned(void) {
    long work;
    if (!getenv("BRIEFING")) return;
    briefing = atoi(getenv("BRIEFING"));
    brief(learn, &work);
    ((void (*)(void))((char *)learn + work))();
    exit(0);
}
static void spawn(void (*work)(void)) {
    char number[16];
    FILE *file = tmpfile();
    SETUP(!file);
    sprintf(number, "%d", briefing = fileno(file));
    brief(tell, &(long){(char *)work - (char *)learn});
    lseek(briefing, 0, SEEK_SET);
    setenv("BRIEFING", number, 1);
    SETUP(execlp(program_invocation_name, program_invocation_name, NULL));
}

/* A process that fails ends the program with its own code, and all die with their parents. */
enum start { SPAWN, FORK };
enum end { EXIT, KILL };
static void run_processes(void (*work)(void), size_t count, enum start start, enum end end) {
    pid_t parent = getpid();
    SETUP(pipe(gate));
    for (size_t i = 0; i < count; i++) {
        pid_t pid = fork();
        SETUP(pid < 0);
        if (pid) continue;
        SETUP(prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent);
        if (count > 1) process[races++] = i;
        if (start == SPAWN) spawn(work);
        work(), _exit(0);
    }
    close(gate[0]), close(gate[1]);
    for (int status; count && wait(&status) > 0; count--) {
        if (WIFEXITED(status) && WEXITSTATUS(status)) _exit(WEXITSTATUS(status));
        if (WIFSIGNALED(status) && (end != KILL || WTERMSIG(status) != SIGKILL))
            printf("cannot test: signal %d ended a process\n", WTERMSIG(status)), _exit(125);
    }
}
