/* Processes that keep this host's cores busy, as an inference engine's threads do. */
#include "bench.h"
#include "platform/system.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t spinners[CPU_SETSIZE * MOST_SPINNERS_PER_CORE];
static size_t spinner_count;

/* The kernel ends a spinner with its parent, even if that is killed. */
static _Noreturn void spin(pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
        _exit(1);
    for (volatile uint64_t turns = 0;;)
        turns = turns + 1;
}

static tl_status start_on(int core)
{
    pid_t parent = getpid(), child = fork();
    if (child < 0)
        return FAIL(TL_ERR_SYSTEM, "--busy: cannot start a spinner: %m; ask for fewer");
    if (!child)
        spin(parent);
    spinners[spinner_count++] = child;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    if (sched_setaffinity(child, sizeof only, &only))
        return FAIL(TL_ERR_SYSTEM, "--busy: cannot pin a spinner to core %d: %m", core);
    return TL_OK;
}

tl_status spinners_start(int per_core)
{
    cpu_set_t cores;
    system_cores(&cores);
    tl_status status = TL_OK;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        for (int i = 0; i < per_core && CPU_ISSET(core, &cores) && !status; i++)
            status = start_on(core);
    }
    return status;
}

void spinners_stop(void)
{
    for (size_t i = 0; i < spinner_count; i++)
        kill(spinners[i], SIGKILL);
    while (spinner_count)
        waitpid(spinners[--spinner_count], NULL, 0);
}
