/* Each family of a page is a HELP line, a TYPE line, and its samples. */
#include "metrics/merge.h"

#include <stdlib.h>
#include <string.h>

static const char *samples_of(const char *family)
{
    return strchr(strchr(family, '\n') + 1, '\n') + 1;
}

static const char *end_of(const char *family)
{
    const char *next = strstr(family, "\n# HELP ");
    return next ? next + 1 : strchr(family, '\0');
}

/* The page's family with the same header, or NULL. */
static const char *find(const char *page, const char *family)
{
    size_t header_size = (size_t)(samples_of(family) - family);
    while (*page && strncmp(page, family, header_size) != 0)
        page = end_of(page);
    return *page ? page : NULL;
}

static char *append(char *to, const char *from, const char *end)
{
    return mempcpy(to, from, (size_t)(end - from));
}

char *metrics_merge(char *first, char *second)
{
    char *page = malloc(strlen(first) + strlen(second) + 1), *end = page;
    for (const char *family = first; page && *family; family = end_of(family)) {
        const char *twin = find(second, family);
        end = append(end, family, end_of(family));
        end = twin ? append(end, samples_of(twin), end_of(twin)) : end;
    }
    for (const char *family = second; page && *family; family = end_of(family))
        end = find(first, family) ? end : append(end, family, end_of(family));
    if (page)
        *end = '\0';
    free(first);
    free(second);
    return page;
}
