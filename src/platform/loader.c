#include "platform/loader.h"

#include "platform/origin.h"
#include "platform/text.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

struct search {
    const char *name;
    size_t table_size;
    const tl_plugin *found;
    char tried[TL_MAX_MESSAGE + 1];
};

static void note_failure(struct search *search, const char *reason)
{
    text_append(search->tried, sizeof search->tried, "%s%s", *search->tried ? "; " : "", reason);
}

static void look_in(struct search *search, const char *directory, const char *below)
{
    if (search->found)
        return;
    char path[2 * PATH_MAX], symbol[64];
    snprintf(path, sizeof path, "%s%s/towline-%s.so", directory, below, search->name);
    snprintf(symbol, sizeof symbol, "tl_%s_plugin", search->name);
    void *object = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const tl_plugin *table = object ? dlsym(object, symbol) : NULL;
    if (table && table->size >= search->table_size) {
        search->found = table;
        return;
    }
    /* dlerror() begins with the path, unless it is about a library that the plugin needs. */
    const char *reason = table ? "it is from an older Towline" : dlerror();
    if (!reason || *reason != *path) {
        note_failure(search, path);
        text_append(search->tried, sizeof search->tried, ": %s", reason ? reason : "no table");
    } else {
        note_failure(search, reason);
    }
}

static void look_near_origin(struct search *search)
{
    struct origin origin;
    if (origin_find(&origin)) {
        note_failure(search, tl_last_error());
        return;
    }
    look_in(search, origin.directory, "/plugins"); /* a build folder, or the Python package */
    glob_t packages;
    origin_match_packages(&origin, "towline/plugins", &packages);
    for (size_t i = 0; i < packages.gl_pathc; i++)
        look_in(search, packages.gl_pathv[i], "");
    globfree(&packages);
    look_in(search, origin.directory,
            origin.is_program ? "/" LIBRARIES_FROM_PROGRAMS "/towline" : "/towline");
}

tl_status plugin_load(const char *name, size_t table_size, const tl_plugin **plugin)
{
    struct search search = {.name = name, .table_size = table_size};
    char *chosen = text_trimmed(secure_getenv("TOWLINE_PLUGIN_DIR"));
    if (!chosen)
        return FAIL_NO_MEMORY("a plugin's path");
    if (*chosen)
        look_in(&search, chosen, "");
    else
        look_near_origin(&search);
    free(chosen);
    *plugin = search.found;
    if (search.found)
        return TL_OK;
    return FAIL(TL_ERR_UNSUPPORTED,
                "cannot load the %s plugin; build Towline with it, or set TOWLINE_PLUGIN_DIR to "
                "its folder. Tried %s",
                name, search.tried);
}

tl_status plugin_result(const tl_plugin *plugin, tl_status status)
{
    return status < 0 ? FAIL(status, "%s", plugin->last_error()) : status;
}
