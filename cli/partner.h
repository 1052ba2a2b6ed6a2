/* The second process. It takes orders on its standard input and answers on its standard output, so
 * it runs just as well behind ssh, kubectl exec or srun; it ends when its input does. */
#pragma once

#include "shape.h"

#include <sys/types.h>

#define OUR_SEED 1
#define PARTNER_SEED 2
#define POOL_NAME "pool"

/* A way for bytes to travel. */
struct path {
    const char *name, *transport;
    bool shareable;
};

#define PATH_NAMES "shm, shm-alloc, tcp, ucx, libfabric"
#define PATH_COUNT 5
extern const struct path paths[PATH_COUNT];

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
    uint64_t path, pool_size, is_local;                  /* SET_UP */
    uint64_t seed, block_size, layers, blocks_per_layer; /* SETTLE */
    uint64_t offset, size;                               /* STREAM */
    char host[TL_MAX_NAME + 1];                          /* LISTEN */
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

/* With up to four options. `is_local` keeps it on loopback, unless they say otherwise. */
tl_status side_create_agent(const char *name, const tl_option *options, size_t count, bool is_local,
                            tl_agent **agent);

/* An agent with a registered pool, as each side has. */
struct side {
    tl_agent *agent;
    struct pool pool;
    tl_region_id region;
};

tl_status side_create(struct side *side, const struct path *path, uint64_t pool_size, uint64_t seed,
                      bool is_local);
void side_destroy(struct side *side);

/* Makes a transfer, waits for it and releases it. */
tl_status move_layouts(tl_layout *from, tl_layout *to);

/* Blocking, and all or nothing. */
bool read_exactly(int fd, void *into, size_t size);
bool write_exactly(int fd, const void *from, size_t size);
