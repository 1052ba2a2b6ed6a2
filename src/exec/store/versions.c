/* A transfer that succeeds has read one version of each item, however many calls that took. */
#include "exec/store/store.h"

#include <string.h>

struct version {
    const void *item;
    UT_hash_handle hh;
    char name[];
};

tl_status versions_note(tl_transfer *transfer, const void *item, const char *name)
{
    struct store_state *state = EXECUTOR_STATE(transfer, struct store_state);
    struct version *version;
    HASH_FIND_PTR(state->versions, &item, version);
    if (version)
        return strcmp(version->name, name) ? TL_ERR_STALE : TL_OK;
    size_t size = strlen(name) + 1;
    if (!(version = malloc(sizeof *version + size)))
        return TL_ERR_NO_MEMORY;
    version->item = item;
    memcpy(version->name, name, size);
    HASH_ADD_PTR(state->versions, item, version);
    if (HASH_ADDED(version, hh))
        return TL_OK;
    free(version);
    return TL_ERR_NO_MEMORY;
}

void versions_forget(tl_transfer *transfer)
{
    struct store_state *state = EXECUTOR_STATE(transfer, struct store_state);
    HASH_DESTROY_ALL(hh, state->versions, free);
}
