#include "platform/loader.h"

#include "platform/text.h"
#include "platform/util.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PACKAGES(debian, fedora) debian " (Debian, Ubuntu) or " fedora " (Fedora, RHEL)"

static const struct needs {
    const char *plugin;
    const char *to_build;
    const char *to_load; /* NULL if the plugin links only libc */
} all_needs[] = {
    {"tls", PACKAGES("libssl-dev", "openssl-devel"), PACKAGES("libssl3", "openssl-libs")},
    {"objects",
     PACKAGES("libcurl4-openssl-dev libssl-dev libexpat1-dev",
              "libcurl-devel openssl-devel expat-devel") ", let pip download awscrt,",
     PACKAGES("libcurl4 libexpat1", "libcurl expat")},
    {"etcd",
     PACKAGES("libcurl4-openssl-dev libssl-dev libjansson-dev",
              "libcurl-devel openssl-devel jansson-devel"),
     PACKAGES("libcurl4 libjansson4", "libcurl jansson")},
    {"safetensors", PACKAGES("libjansson-dev", "jansson-devel"),
     PACKAGES("libjansson4", "jansson")},
    {"http", PACKAGES("libevent-dev", "libevent-devel"), PACKAGES("libevent-2.1-7", "libevent")},
    {"uring", PACKAGES("liburing-dev", "liburing-devel"), PACKAGES("liburing2", "liburing")},
    {"ucx", PACKAGES("libucx-dev", "ucx-devel")},
    {"libfabric", PACKAGES("libfabric-dev", "libfabric-devel")},
};

/* How far an attempt got. The error describes the first attempt that got furthest. */
enum stage { NOT_TRIED, NO_FOLDER, NO_FILE, NO_LIBRARY, NO_DESCRIPTOR, WRONG_FILE };

struct search {
    const char *name;
    size_t table_size;
    const tl_plugin *found;
    enum stage stage;
    char reason[TL_MAX_MESSAGE + 1];
};

static void note_failure(struct search *search, enum stage stage, const char *path,
                         const char *reason)
{
    if (stage <= search->stage)
        return;
    search->stage = stage;
    *search->reason = '\0';
    /* dlerror() begins with the path, unless it is about a library that the plugin needs. */
    if (strncmp(reason, path, strlen(path)) != 0)
        text_append(search->reason, sizeof search->reason, "%s: ", path);
    text_append(search->reason, sizeof search->reason, "%s", reason);
}

/* dlopen() does not set errno, so its reason has to be read. */
static enum stage stage_of(const char *folder, const char *path, const char *reason)
{
    if (access(path, F_OK) != 0)
        return access(folder, F_OK) == 0 ? NO_FILE : NO_FOLDER;
    if (strstr(reason, strerror(EMFILE)) || strstr(reason, strerror(ENFILE)))
        return NO_DESCRIPTOR;
    bool is_about_library = strncmp(reason, path, strlen(path)) != 0;
    return is_about_library || strstr(reason, "undefined symbol") ? NO_LIBRARY : WRONG_FILE;
}

static void look_in(struct search *search, const char *directory, const char *below)
{
    if (search->found)
        return;
    char folder[2 * PATH_MAX], path[sizeof folder + 64], symbol[64];
    snprintf(folder, sizeof folder, "%s%s", directory, below);
    snprintf(path, sizeof path, "%s/towline-%s.so", folder, search->name);
    snprintf(symbol, sizeof symbol, "tl_%s_plugin", search->name);
    void *object = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!object) {
        const char *reason = dlerror() ?: "cannot open it";
        note_failure(search, stage_of(folder, path, reason), path, reason);
        return;
    }
    const tl_plugin *table = dlsym(object, symbol);
    if (table && table->size >= search->table_size)
        search->found = table;
    else
        note_failure(search, WRONG_FILE, path,
                     table ? "it is from an older Towline" : "it exports no table");
}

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

static void look_near_origin(struct search *search)
{
    struct origin origin;
    if (origin_find(&origin)) {
        note_failure(search, NO_FOLDER, "", tl_last_error());
        return;
    }
    look_in(search, origin.directory, "/plugins"); /* a build folder, or the Python package */
    if (!origin.is_program && !strcmp(basename(origin.directory), "nixl"))
        look_in(search, origin.directory, "/.."); /* NIXL's libraries lie below the plugins */
    glob_t packages;
    origin_match_packages(&origin, "towline/plugins", &packages);
    for (size_t i = 0; i < packages.gl_pathc; i++)
        look_in(search, packages.gl_pathv[i], "");
    globfree(&packages);
    look_in(search, origin.directory,
            origin.is_program ? "/" LIBRARIES_FROM_PROGRAMS "/towline" : "/towline");
}

static tl_status fail_with_remedy(const struct search *search)
{
    const char *name = search->name, *reason = search->reason;
    struct needs needs = {.to_build = "what it needs"};
    for (size_t i = 0; i < COUNT_OF(all_needs); i++) {
        if (strcmp(all_needs[i].plugin, name) == 0)
            needs = all_needs[i];
    }
    if (search->stage == NO_DESCRIPTOR)
        return FAIL(TL_ERR_SYSTEM, "cannot load the %s plugin: raise `ulimit -n`; %s", name,
                    reason);
    if (search->stage == NO_LIBRARY && needs.to_load)
        return FAIL(TL_ERR_UNSUPPORTED, "cannot load the %s plugin: install %s; %s", name,
                    needs.to_load, reason);
    if (search->stage >= NO_LIBRARY)
        return FAIL(TL_ERR_UNSUPPORTED, "cannot load the %s plugin: install Towline again; %s",
                    name, reason);
    return FAIL(TL_ERR_UNSUPPORTED,
                "cannot load the %s plugin: install %s and build Towline again, or set "
                "TOWLINE_PLUGIN_DIR to the plugin's folder; %s",
                name, needs.to_build, reason);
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
    return search.found ? TL_OK : fail_with_remedy(&search);
}

tl_status plugin_result(const tl_plugin *plugin, tl_status status)
{
    return status < 0 ? FAIL(status, "%s", plugin->last_error()) : status;
}
