/* More helpers, in the form of `helpers.c`: for other processes. */

//# run_processes work_if_spawned
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
/* A spawned process is this program again. A file tells it which function to run, and gives it the
 * variables that this uses. */
extern char *program_invocation_name;
static void pass_variables(void (*move)(void *, size_t));
static size_t process;
static int briefing;
static void tell(void *bytes, size_t size) { SETUP(write(briefing, bytes, size) != size); }
static void learn(void *bytes, size_t size) { SETUP(read(briefing, bytes, size) != size); }
static void work_if_spawned(void) {
    long distance;
    if (!getenv("BRIEFING")) return;
    briefing = atoi(getenv("BRIEFING"));
    learn(&distance, sizeof distance), learn(&process, sizeof process), pass_variables(learn);
    ((void (*)(void))((char *)learn + distance))();
    exit(0);
}
static void spawn(void (*work)(void)) {
    long distance = (char *)work - (char *)learn;
    char number[16];
    sprintf(number, "%d", briefing = fileno(tmpfile()));
    tell(&distance, sizeof distance), tell(&process, sizeof process), pass_variables(tell);
    lseek(briefing, 0, SEEK_SET);
    setenv("BRIEFING", number, 1);
    SETUP(execlp(program_invocation_name, program_invocation_name, NULL));
}
/* A process that fails ends the program with its own code. */
enum start { SPAWN, FORK };
static void run_processes(void (*work)(void), size_t count, enum start start) {
    for (size_t i = 0; i < count; i++) {
        pid_t pid = fork();
        SETUP(pid < 0);
        if (pid) continue;
        if (count > 1) process = i;
        if (start == SPAWN) spawn(work);
        work(), _exit(0);
    }
    for (int status; count && wait(&status) > 0; count--) {
        if (WIFEXITED(status) && WEXITSTATUS(status)) _exit(WEXITSTATUS(status));
        SETUP(WIFSIGNALED(status) && WTERMSIG(status) != SIGKILL);
    }
}
