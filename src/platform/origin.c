#include "platform/origin.h"

#include "platform/text.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

tl_status origin_find(struct origin *origin)
{
    static const char landmark;
    Dl_info ignored;
    struct link_map *object = NULL;
    /* For a program, dladdr() would give argv[0], which its caller chooses. */
    dladdr1(&landmark, &ignored, (void **)&object, RTLD_DL_LINKMAP);
    origin->is_program = !object || !*object->l_name;
    const char *path = origin->is_program ? "/proc/self/exe" : object->l_name;
    if (!realpath(path, origin->directory))
        return FAIL(TL_ERR_UNSUPPORTED, "cannot tell where Towline is installed: %s: %m", path);
    *strrchr(origin->directory, '/') = '\0';
    return TL_OK;
}

void origin_match_packages(const struct origin *origin, const char *pattern, glob_t *matches)
{
    *matches = (glob_t){0};
    const char *prefix_end = strrchr(origin->directory, '/');
    if (!origin->is_program || !prefix_end)
        return;
    char full[2 * PATH_MAX] = "";
    for (const char *next = origin->directory; next < prefix_end; next++)
        text_append(full, sizeof full, "%s%c", strchr("\\*?[{},", *next) ? "\\" : "", *next);
    text_append(full, sizeof full, "/{lib,lib64}/python3*/{site,dist}-packages/%s", pattern);
    glob(full, GLOB_BRACE, NULL, matches);
}
