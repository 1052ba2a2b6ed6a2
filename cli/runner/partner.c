#include "runner/partner.h"

#include "platform/error.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

bool read_exactly(int fd, void *into, size_t size)
{
    for (ssize_t got; size; size -= (size_t)got, into = (char *)into + got) {
        if ((got = TEMP_FAILURE_RETRY(read(fd, into, size))) <= 0)
            return false;
    }
    return true;
}

bool write_exactly(int fd, const void *from, size_t size)
{
    for (ssize_t put; size; size -= (size_t)put, from = (const char *)from + put) {
        if ((put = TEMP_FAILURE_RETRY(write(fd, from, size))) <= 0)
            return false;
    }
    return true;
}

tl_status partner_start(struct partner *partner, const char *command)
{
    int input[2], output[2];
    char *line = NULL;
    if (pipe2(input, O_CLOEXEC) || pipe2(output, O_CLOEXEC))
        return FAIL(TL_ERR_SYSTEM, "cannot make a pipe: %m");
    if (command && asprintf(&line, "%s partner", command) < 0)
        return FAIL_NO_MEMORY("a command");
    *partner = (struct partner){.send_fd = input[1], .receive_fd = output[0]};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    char *here[] = {"towline", "partner", NULL}, *there[] = {"sh", "-c", line, NULL};
    int error = posix_spawn(&partner->pid, command ? "/bin/sh" : "/proc/self/exe", &actions, NULL,
                            command ? there : here, environ);
    posix_spawn_file_actions_destroy(&actions);
    free(line);
    close(input[0]);
    close(output[1]);
    errno = error;
    return error ? FAIL(TL_ERR_SYSTEM, "cannot start a second process: %m") : TL_OK;
}

void partner_stop(struct partner *partner)
{
    close(partner->send_fd);
    close(partner->receive_fd);
    waitpid(partner->pid, NULL, 0);
}
