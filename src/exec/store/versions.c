/* A transfer that succeeds has read one version of each item, however many calls that took. */
#include "exec/store/store.h"

#include <string.h>

struct version {
    const void *item;
    UT_hash_handle hh;
    char name[];
};

static struct version **versions_of(const struct store_batch *batch, const void *handle)
{
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->items[i]->handle == handle && batch->items[i]->has_one_version)
            return &batch->items[i]->versions;
    }
    return &EXECUTOR_STATE(batch_transfer(batch), struct store_state)->versions;
}

tl_status versions_note(const struct store_batch *batch, const void *handle, const char *name)
{
    if (!batch_transfer(batch))
        return TL_OK;
    struct version **versions = versions_of(batch, handle), *version;
    HASH_FIND_PTR(*versions, &handle, version);
    if (version)
        return strcmp(version->name, name) ? TL_ERR_STALE : TL_OK;
    size_t size = strlen(name) + 1;
    if (!(version = malloc(sizeof *version + size)))
        return TL_ERR_NO_MEMORY;
    version->item = handle;
    memcpy(version->name, name, size);
    HASH_ADD_PTR(*versions, item, version);
    if (HASH_ADDED(version, hh))
        return TL_OK;
    free(version);
    return TL_ERR_NO_MEMORY;
}

void versions_forget(struct version **versions)
{
    HASH_DESTROY_ALL(hh, *versions, free);
}
