#include "platform/environment.h"

#include "platform/error.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Copies of `environ`. Another thread may still be reading one, so they are reused, and never
 * freed. */
static struct copy {
    struct copy *next;
    size_t count;
    char *entries[];
} *copies;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t count_entries(const char *const *entries)
{
    size_t count = 0;
    while (entries && entries[count])
        count++;
    return count;
}

static char **intern(struct copy *fresh)
{
    for (struct copy *copy = copies; copy; copy = copy->next) {
        if (copy->count == fresh->count &&
            !memcmp((void *)copy->entries, (void *)fresh->entries, copy->count * sizeof(char *))) {
            free(fresh);
            return copy->entries;
        }
    }
    fresh->next = copies;
    copies = fresh;
    return fresh->entries;
}

tl_status overlay_begin(struct overlay *overlay, const char *const *settings)
{
    pthread_mutex_lock(&lock);
    *overlay = (struct overlay){.before = environ, .settings = count_entries(settings)};
    size_t count = overlay->settings + count_entries((const char *const *)overlay->before);
    struct copy *copy = calloc(1, sizeof *copy + (count + 1) * sizeof(char *));
    if (!copy) {
        pthread_mutex_unlock(&lock);
        return FAIL_NO_MEMORY("the environment");
    }
    copy->count = count;
    for (size_t i = 0; i < count; i++) /* getenv() takes the first entry of a name */
        copy->entries[i] =
            i < overlay->settings ? (char *)settings[i] : overlay->before[i - overlay->settings];
    environ = overlay->during = intern(copy);
    return TL_OK;
}

void overlay_end(const struct overlay *overlay)
{
    if (environ == overlay->during) {
        environ = overlay->before;
    } else {
        /* A call of setenv() has copied our entries, and may have freed the old array. */
        char **next = environ;
        do
            *next = next[overlay->settings];
        while (*next++);
    }
    pthread_mutex_unlock(&lock);
}
