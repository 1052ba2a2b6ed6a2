#include "partner.h"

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

static int spawn(pid_t *pid, const char *command, int input, int output)
{
    char *line = NULL;
    if (command && asprintf(&line, "%s partner", command) < 0)
        return ENOMEM;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    char *here[] = {"towline", "partner", NULL}, *there[] = {"sh", "-c", line, NULL};
    int error = posix_spawn(pid, command ? "/bin/sh" : "/proc/self/exe", &actions, NULL,
                            command ? there : here, environ);
    posix_spawn_file_actions_destroy(&actions);
    free(line);
    return error;
}

tl_status partner_start(struct partner *partner, const char *command)
{
    int orders[2], answers[2];
    if (pipe2(orders, O_CLOEXEC) || pipe2(answers, O_CLOEXEC))
        return FAIL(TL_ERR_SYSTEM, "cannot make a pipe: %m");
    *partner = (struct partner){.orders = orders[1], .answers = answers[0], .is_local = !command};
    int error = spawn(&partner->pid, command, orders[0], answers[1]);
    close(orders[0]);
    close(answers[1]);
    errno = error;
    return error ? FAIL(TL_ERR_SYSTEM, "cannot start a second process: %m") : TL_OK;
}

void partner_stop(struct partner *partner)
{
    close(partner->orders);
    close(partner->answers);
    waitpid(partner->pid, NULL, 0);
}

tl_status partner_ask(struct partner *partner, const struct order *order, struct answer *answer)
{
    struct answer unwanted;
    answer = answer ? answer : &unwanted;
    if (!write_exactly(partner->orders, order, sizeof *order) ||
        !read_exactly(partner->answers, answer, offsetof(struct answer, bytes)))
        return FAIL(TL_ERR_DISCONNECTED, "the second process has ended");
    if (answer->size >= sizeof answer->bytes ||
        !read_exactly(partner->answers, answer->bytes, answer->size))
        return FAIL(TL_ERR_PROTOCOL, "the peer command printed something that is not Towline's");
    answer->bytes[answer->size] = '\0';
    return answer->status ? FAIL((tl_status)answer->status, "the peer: %s", answer->bytes) : TL_OK;
}

tl_status partner_set_up(struct partner *partner, const struct side_plan *plan, tl_agent *agent,
                         tl_peer **peer, tl_region_id *region)
{
    struct order order = {ORDER_SET_UP,    (uint64_t)(plan->path - paths),
                          plan->pool_size, partner->is_local,
                          plan->number,    plan->streams};
    struct answer answer = {0};
    tl_region_info pool = {0};
    tl_status status = partner_ask(partner, &order, &answer);
    if (!status)
        status = tl_peer_add(agent, answer.bytes, answer.size, peer);
    if (!status)
        status = tl_region_find(*peer, POOL_NAME, &pool, sizeof pool);
    *region = pool.id;
    return status;
}

tl_status partner_settle(struct partner *partner, const struct shape *shape, uint64_t seed,
                         uint64_t first_block)
{
    struct order order = {ORDER_SETTLE,
                          .seed = seed,
                          shape->block_size,
                          shape->layers,
                          shape->blocks_per_layer,
                          .first_block = first_block};
    return partner_ask(partner, &order, NULL);
}
