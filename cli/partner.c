/* Starting and asking the partner, and what both processes share. */
#include "partner.h"

#include "platform/error.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

const struct path paths[PATH_COUNT] = {
    {"shm", "shm", false}, {"shm-alloc", "shm", true},        {"tcp", "tcp", false},
    {"ucx", "ucx", false}, {"libfabric", "libfabric", false},
};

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

tl_status side_create_agent(const char *name, const tl_option *options, size_t count, bool is_local,
                            tl_agent **agent)
{
    /* Ports and addresses from the environment suit one agent on a host, not two. */
    enum { LOCAL = 4 };
    tl_option all[LOCAL + 4] = {
        {"interfaces", "lo"}, {"tcp_port", "0"}, {"advertise", ""}, {"metrics", "off"}};
    size_t first = is_local ? LOCAL : 0;
    memcpy(all + first, options, count * sizeof *options);
    return tl_agent_create(name, all, first + count, agent);
}

tl_status side_create(struct side *side, const struct path *path, uint64_t pool_size, uint64_t seed,
                      bool is_local)
{
    *side = (struct side){0};
    tl_status status =
        side_create_agent(seed == OUR_SEED ? "bench" : "partner",
                          &(tl_option){"transports", path->transport}, 1, is_local, &side->agent);
    if (!status)
        status = pool_create(&side->pool, pool_size, seed, path->shareable);
    if (!status)
        status = tl_register(side->agent, side->pool.bytes, pool_size, 0, POOL_NAME, &side->region);
    return status;
}

void side_destroy(struct side *side)
{
    tl_agent_release(side->agent);
    pool_destroy(&side->pool);
    side->agent = NULL;
}

tl_status move_layouts(tl_layout *from, tl_layout *to)
{
    tl_transfer *transfer = NULL;
    tl_status status = tl_transfer_create(from, to, &transfer);
    if (!status)
        status = tl_transfer_post(transfer);
    if (!status)
        status = tl_transfer_wait(transfer, TL_FOREVER);
    tl_transfer_release(transfer);
    return status;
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
