/* A lane's extensions. Most lanes have none, and none has more than a few. */
#include "net/lane.h"

void *lane_extension(const struct lane *lane, const struct lane_extension_ops *ops)
{
    struct lane_extension *extension;
    LL_SEARCH_SCALAR(lane->extensions, extension, ops, ops);
    return extension;
}

void *lane_add_extension(struct lane *lane, const struct lane_extension_ops *ops, size_t size)
{
    struct lane_extension *extension = calloc(1, size);
    if (extension) {
        *extension = (struct lane_extension){ops, lane};
        LL_APPEND(lane->extensions, extension);
    }
    return extension;
}

void lane_drop_extension(struct lane_extension *extension)
{
    assert(extension->lane->extensions);
    LL_DELETE(extension->lane->extensions, extension);
    free(extension);
}

struct lane_extension *lane_ready_extension(const struct lane *lane)
{
    struct lane_extension *extension = lane->extensions;
    while (extension && !extension->ops->has_frame(extension))
        extension = extension->next;
    return extension;
}

bool lane_has_busy_extension(const struct lane *lane)
{
    const struct lane_extension *extension = lane->extensions;
    while (extension && !(extension->ops->is_busy && extension->ops->is_busy(extension)))
        extension = extension->next;
    return extension;
}
