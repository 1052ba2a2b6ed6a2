#include "platform/libraries.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

struct search {
    const char *stem;
    char path[PATH_MAX];
};

static int match(struct dl_phdr_info *object, size_t size, void *argument)
{
    (void)size;
    struct search *search = argument;
    const char *slash = strrchr(object->dlpi_name, '/');
    const char *name = slash ? slash + 1 : object->dlpi_name;
    size_t length = strlen(search->stem);
    if (strncmp(name, search->stem, length) != 0)
        return 0;
    const char *rest = name + length;
    if (*rest == '-')
        rest += 1 + strspn(rest + 1, "0123456789abcdef");
    if (strncmp(rest, ".so", 3) != 0)
        return 0;
    snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
    return 1;
}

void *library_loaded(const char *stem)
{
    struct search search;
    search.stem = stem;
    return dl_iterate_phdr(match, &search) ? dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

void *library_load(const char *const *names, const char **problem)
{
    static _Thread_local char message[200];
    *problem = message;
    for (const char *const *name = names; *name; name++) {
        void *library = dlopen(*name, RTLD_LAZY | RTLD_LOCAL);
        if (library)
            return library;
        /* An error that begins with another name is about a file that was found, so it says
         * more. */
        const char *error = dlerror();
        if (error && (name == names || strncmp(error, *name, strlen(*name)) != 0))
            snprintf(message, sizeof message, "%s", error);
    }
    return NULL;
}

const char *library_path(void *library)
{
    struct link_map *object = NULL;
    return dlinfo(library, RTLD_DI_LINKMAP, &object) == 0 ? object->l_name : "";
}

bool library_bind(void *library, const char *name, void *slot)
{
    char prefixed[128];
    snprintf(prefixed, sizeof prefixed, "towline_%s", name);
    void *function = dlsym(library, name) ?: dlsym(library, prefixed);
    memcpy(slot, &function, sizeof function);
    return function != NULL;
}
