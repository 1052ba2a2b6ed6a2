/* The second process. It takes orders on its standard input and answers on its standard output, so
 * it runs just as well behind ssh, kubectl exec or srun; it ends when its input does. */
#pragma once

#include "shape.h"
#include "side.h"

#include <sys/types.h>

enum order_type {
    ORDER_SET_UP, /* makes an agent and a pool; answers with the metadata */
    ORDER_SETTLE, /* checks the blocks that a WRITE has changed */
    ORDER_AUDIT,  /* checks the whole pool */
    ORDER_LISTEN, /* opens a plain socket at `host`; answers with its address */
    ORDER_STREAM, /* sends part of the pool on that socket, when a byte comes on it */
    ORDER_SWEEP   /* the last: from here on, it is a rank of a team */
};

struct order {
    uint64_t type;
    uint64_t path, pool_size, is_local, number, streams; /* SET_UP */
    uint64_t seed, block_size, layers, blocks_per_layer; /* SETTLE */
    uint64_t offset, size;                               /* STREAM */
    uint64_t first_block;       /* SETTLE: where the source's blocks begin in its pool */
    char host[TL_MAX_NAME + 1]; /* LISTEN */
};

struct answer {
    int64_t status;
    uint64_t size;
    char bytes[4096]; /* or the error message */
};

struct partner {
    pid_t pid;
    int orders, answers;
    bool is_local;
};

/* `command` is a shell command that runs `towline` somewhere; NULL runs this program here. */
tl_status partner_start(struct partner *partner, const char *command);
void partner_stop(struct partner *partner);

/* `answer` may be NULL. */
tl_status partner_ask(struct partner *partner, const struct order *order, struct answer *answer);

/* Has the partner make its side, and adds that to `agent` as a peer with the pool's `region`. The
 * partner's own place stands for the plan's `is_local`. */
tl_status partner_set_up(struct partner *partner, const struct side_plan *plan, tl_agent *agent,
                         tl_peer **peer, tl_region_id *region);
/* Has the partner check and restore the blocks that a WRITE of that seed's draw has changed. */
tl_status partner_settle(struct partner *partner, const struct shape *shape, uint64_t seed,
                         uint64_t first_block);

/* Blocking, and all or nothing. */
bool read_exactly(int fd, void *into, size_t size);
bool write_exactly(int fd, const void *from, size_t size);
