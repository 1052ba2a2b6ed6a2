/* Finding a load's tensors in safetensors files. */
#pragma once

#include "weights/memory.h"
#include "weights/safetensors.h"

struct checkpoint {
    /* Given. */
    tl_agent *agent;
    tl_peer *store;
    bool is_on_disk;
    const char *path;
    const struct safetensors_table *parser;
    const struct shards *wanted;

    /* Found: the wanted names that the files have, in their order, each in its file's region. */
    struct shards held;

    struct checkpoint_file *files; /* by path */
    struct checkpoint_name *names, *name_pool;
    struct checkpoint_file *current; /* that is being parsed */
    bool has_index;
    tl_status status; /* of the visits so far */
};

/* Waits for the store, and touches no tensor. Close the checkpoint after any result. */
tl_status checkpoint_open(struct checkpoint *checkpoint);
/* Errors: TL_ERR_STALE if a file was written in place. One that was replaced is still open. */
tl_status checkpoint_check_unchanged(const struct checkpoint *checkpoint);
void checkpoint_close(struct checkpoint *checkpoint);
