/* Writing a file atomically and durably: a nameless file is filled and synced, renamed over the
 * final name, and then its directory is synced. A crash leaves the old file or the whole new one.
 */
#include "platform/error.h"
#include "platform/system.h"
#include "storage/file/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct file_draft {
    const struct file *target;
    struct file *contents;
    char name[32]; /* in the target's directory; a rename needs one to start from */
    bool has_name, replaces;
    mode_t old_mode;
};

struct file *file_of_draft(const void *draft)
{
    return ((const struct file_draft *)draft)->contents;
}

static tl_status cannot(const struct file_draft *draft, const char *action)
{
    tl_status status = status_from_errno();
    return FAIL(status, "cannot %s '%s': %m", action, draft->target->path);
}

static const char *final_name(const struct file *target)
{
    const char *slash = strrchr(target->path, '/');
    return slash ? slash + 1 : target->path;
}

static tl_status create(struct file_worker *worker, tl_job *job, struct file_draft *draft)
{
    const struct file *target = draft->target;
    uint64_t random;
    tl_status status = system_random(&random, sizeof random);
    if (status)
        return status;
    snprintf(draft->name, sizeof draft->name, ".towline-%016" PRIx64, random);
    struct file *contents = draft->contents;
    contents->is_direct = target->is_direct;
    contents->open_flags = target->open_flags & ~O_DSYNC;
    /* A private file stays private. The owner must be able to write until the draft is whole. */
    struct stat old;
    draft->replaces = fstatat(target->fd, final_name(target), &old, 0) == 0;
    draft->old_mode = draft->replaces ? old.st_mode & ACCESSPERMS : 0;
    mode_t mode = draft->replaces ? S_IRUSR | S_IWUSR : DEFFILEMODE;
    contents->fd = file_open_retrying(worker, job, target->fd, ".",
                                      O_TMPFILE | O_RDWR | contents->open_flags, mode);
    /* Network file systems have no nameless files, and a crash may leave the named draft behind. */
    if (contents->fd < 0 && errno == EOPNOTSUPP) {
        contents->fd = file_open_retrying(worker, job, target->fd, draft->name,
                                          O_CREAT | O_EXCL | O_RDWR | contents->open_flags, mode);
        draft->has_name = contents->fd >= 0;
    }
    return contents->fd < 0 ? cannot(draft, "create") : TL_OK;
}

tl_status file_begin(void *worker, tl_job *job, void *item, uint64_t size, uint64_t part_size,
                     void **result)
{
    (void)size;
    (void)part_size;
    struct file_draft *draft = calloc(1, sizeof *draft);
    if (!draft || !(draft->contents = file_new(((struct file *)item)->path))) {
        free(draft);
        return FAIL_NO_MEMORY("a file");
    }
    draft->target = item;
    tl_status status = create(worker, job, draft);
    if (status)
        file_end(worker, draft);
    else
        *result = draft;
    return status;
}

tl_status file_commit(void *worker, tl_job *job, void *argument)
{
    (void)worker;
    struct file_draft *draft = argument;
    int directory = draft->target->fd;
    /* A file system without permissions may refuse, and then there are none to keep. */
    if (draft->replaces)
        fchmod(draft->contents->fd, draft->old_mode);
    if (fsync(draft->contents->fd))
        return cannot(draft, "sync");
    if (job->is_cancelled(job))
        return FAIL(TL_ERR_CANCELLED, "it was cancelled");
    char link[FD_LINK_SIZE];
    file_link(draft->contents->fd, link);
    const char *final = final_name(draft->target);
    /* A new name can be given in one step, which no crash can leave half done. */
    if (draft->has_name || linkat(AT_FDCWD, link, directory, final, AT_SYMLINK_FOLLOW)) {
        if (!draft->has_name &&
            (errno != EEXIST || linkat(AT_FDCWD, link, directory, draft->name, AT_SYMLINK_FOLLOW)))
            return cannot(draft, "publish");
        draft->has_name = renameat(directory, draft->name, directory, final) != 0;
        if (draft->has_name)
            return cannot(draft, "publish");
    }
    return fsync(directory) ? cannot(draft, "sync the directory of") : TL_OK;
}

void file_end(void *worker, void *argument)
{
    (void)worker;
    struct file_draft *draft = argument;
    if (draft->has_name)
        unlinkat(draft->target->fd, draft->name, 0);
    file_close(draft->contents);
    free(draft);
}
