/* The plain ways to move a request's bytes, beside which Towline's speed is shown. */
#include "bench.h"
#include "platform/address.h"
#include "platform/fd.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

static char *block_of(const struct block_list *list, size_t index)
{
    return list->pool->bytes + block_list_offset(list, index);
}

static tl_status copy_blocks(struct node *node, enum operation operation, void *context)
{
    (void)operation, (void)context;
    const struct block_list to = node->requests->ends[INITIATOR],
                            from = node->requests->ends[TARGET];
    for (size_t i = 0; i < to.count; i++)
        memcpy(block_of(&to, i), block_of(&from, i), to.block_size);
    return TL_OK;
}

const struct mover memcpy_mover = {"memcpy", {copy_blocks}};

static tl_status call_file(struct node *node, enum operation operation, void *context)
{
    (void)context;
    const struct block_list *memory = &node->requests->ends[INITIATOR];
    size_t size = memory->block_size;
    for (size_t i = 0; i < memory->count; i++) {
        off_t offset = (off_t)block_list_offset(&node->requests->ends[TARGET], i);
        ssize_t done = operation == OP_READ
                           ? pread(node->store.fds[0], block_of(memory, i), size, offset)
                           : pwrite(node->store.fds[0], block_of(memory, i), size, offset);
        if (done != (ssize_t)size)
            return FAIL(TL_ERR_IO, "pwrite or pread failed: %m");
    }
    return TL_OK;
}

const struct mover file_movers[2] = {{"pread", {call_file}}, {"pwrite", {call_file}}};

/* The initiator asks with one byte, and the target answers with its block. */
static tl_status stream_block(struct node *node, enum operation operation, void *context)
{
    (void)operation;
    const struct block_list *ours = &node->requests->ends[node->ours.role];
    int fd = *(int *)context;
    char ask = 0;
    bool moved =
        node->ours.role == INITIATOR
            ? write_exactly(fd, &ask, 1) && read_exactly(fd, block_of(ours, 0), ours->block_size)
            : read_exactly(fd, &ask, 1) && write_exactly(fd, block_of(ours, 0), ours->block_size);
    return moved ? TL_OK : FAIL(TL_ERR_DISCONNECTED, "the plain socket broke");
}

/* The target listens on a free port, and tells the initiator which. */
static tl_status accept_plain(struct team *team, union ip_address *address, int *fd)
{
    socklen_t size = address_size(address);
    address_set_port(address, 0);
    int listener = address_listen(address, size, SOCK_STREAM);
    char text[ADDRESS_TEXT_SIZE];
    address_format(address, size, text);
    tl_status status;
    if (listener < 0 || getsockname(listener, &address->any, &size))
        status = FAIL(TL_ERR_SYSTEM, "cannot listen at %s: %m", text);
    else
        status = team_gather(team, address, sizeof *address, NULL) ?: team_broadcast(team, NULL, 0);
    if (!status && (poll(&(struct pollfd){listener, POLLIN}, 1, 1000) < 0 ||
                    (*fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) < 0))
        status = FAIL(TL_ERR_SYSTEM, "cannot accept the plain socket: %m");
    fd_close(&listener);
    return status;
}

tl_status socket_mover_open(struct runner *runner, int *fd, struct mover *mover)
{
    struct team *team = &runner->team;
    tl_peer_info info = {0};
    union ip_address address = {0}, by_rank[2];
    *mover = (struct mover){"plain TCP", {stream_block, stream_block}, fd};
    if (team->rank)
        return team_broadcast(team, &address, sizeof address) ?: accept_plain(team, &address, fd);
    tl_status status = tl_peer_describe(runner->node.peers[1], &info, sizeof info)
                           ?: address_resolve(info.address, 0, &address, 1, &(size_t){0})
                           ?: team_broadcast(team, &address, sizeof address)
                           ?: team_gather(team, &address, sizeof address, by_rank);
    if (status)
        return status;
    *fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*fd < 0 || connect(*fd, &by_rank[1].any, address_size(&address)))
        return FAIL(TL_ERR_UNREACHABLE, "cannot open a plain socket beside %s: %m", info.address);
    return team_broadcast(team, NULL, 0);
}
