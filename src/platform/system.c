#include "platform/system.h"

#include "platform/containers.h"
#include "platform/error.h"
#include "platform/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define UUID_LENGTH 36

tl_status system_random(void *into, size_t size)
{
    const size_t most = 256; /* in one call */
    for (size_t done = 0; done < size; done += most) {
        if (getentropy((char *)into + done, MIN(most, size - done)))
            return FAIL(TL_ERR_SYSTEM, "cannot get random bytes: %m");
    }
    return TL_OK;
}

char *system_read_text(const char *folder, const char *name, char *text, size_t capacity)
{
    char path[PATH_MAX];
    int fd = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path
                 ? FD_OPEN(open(path, O_RDONLY | O_CLOEXEC))
                 : -1;
    ssize_t size = fd < 0 ? 0 : read(fd, text, capacity - 1);
    text[MAX(size, 0)] = '\0';
    fd_close(&fd);
    return text;
}

struct place system_place(void)
{
    struct place place = {0};
    char boot_id[UUID_LENGTH + 1];
    system_read_text("/proc/sys/kernel/random", "boot_id", boot_id, sizeof boot_id);
    if (strlen(boot_id) == UUID_LENGTH)
        place.host = XXH3_64bits(boot_id, UUID_LENGTH);
    struct stat network;
    if (stat("/proc/thread-self/ns/net", &network) == 0)
        place.network = network.st_ino;
    return place;
}

tl_distance place_distance(struct place here, struct place there)
{
    if (here.host && there.host && here.host != there.host)
        return TL_OTHER_HOST;
    if (!here.host || !there.host || !here.network || !there.network)
        return TL_UNKNOWN_DISTANCE;
    return here.network == there.network ? TL_SAME_NETWORK : TL_SAME_HOST;
}

unsigned system_cores(cpu_set_t *cores)
{
    if (sched_getaffinity(0, sizeof *cores, cores))
        CPU_ZERO(cores);
    return (unsigned)MAX(CPU_COUNT(cores), 1);
}

struct start {
    void *(*run)(void *);
    void *argument;
};

/* Naming another thread takes a descriptor, which may be lacking, and which a forked child could
 * inherit. */
static void *begin(void *argument)
{
    struct start start = *(struct start *)argument;
    free(argument);
    prctl(PR_SET_NAME, "towline");
    return start.run(start.argument);
}

tl_status system_start_thread(pthread_t *thread, const cpu_set_t *cores, void *(*run)(void *),
                              void *argument)
{
    struct start *start = malloc(sizeof *start);
    if (!start)
        return FAIL_NO_MEMORY("a thread");
    *start = (struct start){run, argument};
    sigset_t all, before;
    sigfillset(&all);
    /* Faults stay deliverable, so that the program's crash handlers see them. */
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, begin, start);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        free(start);
        errno = error;
        return FAIL(TL_ERR_SYSTEM, "cannot start a thread: %m");
    }
    pthread_setaffinity_np(*thread, sizeof *cores, cores);
    return TL_OK;
}
