/* The far end of a sweep over storage. Blocks are dealt to the files in turn, or are each an
 * object. */
#pragma once

#include "sweep/options.h"
#include "sweep/stream.h"

struct sweep_store {
    const struct sweep_options *options;
    tl_peer *peer;
    bool holds_user_data; /* it is only read, as it is */
    int fds[MAX_FILES];
    size_t fd_count;
    tl_region_id *items; /* the files, or this step's objects */
    size_t item_count;
};

/* Close it afterwards, even if this fails. */
tl_status sweep_store_open(struct sweep_store *store, tl_agent *agent,
                           const struct sweep_options *options);

/* Its agent has been closed. */
void sweep_store_close(struct sweep_store *store);

tl_status sweep_store_begin_step(struct sweep_store *store, struct step step);

/* Blocks are numbered through the streams. */
struct block sweep_store_block(const struct sweep_store *store, struct step step, size_t number);
