/* The executor for transfers to and from stores. */
#pragma once

#include "gpu/gpus.h"
#include "transfer/executor.h"

struct stores {
    struct executor executor;
    struct dispatcher *dispatcher;
    struct gpus *gpus;
    struct store *list;
};

struct executor *stores_init(struct stores *stores, struct dispatcher *dispatcher,
                             struct gpus *gpus);

/* tl_store_open(). Called without the lock. */
tl_status stores_open(struct stores *stores, const char *kind, const tl_option *options,
                      size_t option_count, tl_peer **store);
