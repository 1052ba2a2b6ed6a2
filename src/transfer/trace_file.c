#include "transfer/trace_file.h"

#include "platform/fd.h"
#include "platform/text.h"
#include "platform/util.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILE_SIZE GIB /* a forgotten trace must not fill the disk */
#define MAX_LINE_SIZE (16 * KIB)
#define NAME_IN_FOLDER "towline-trace.json"

static const char first_line[] =
    "[{\"ph\":\"M\",\"name\":\"towline_trace\",\"pid\":0,\"args\":{}}\n";

tl_status trace_file_path(const char *option, char **path)
{
    bool is_on = option != NULL;
    *path = NULL;
    if (is_on && !text_to_switch(option, &is_on) && is_on)
        return FAIL(TL_ERR_INVALID, "trace: '%s' does not say where; give a path, as in trace.json",
                    option);
    if (!is_on)
        return TL_OK;
    char folder[PATH_MAX] = "", *absolute;
    if (*option != '/' && !getcwd(folder, sizeof folder))
        return FAIL(TL_ERR_INVALID, "trace: cannot place '%s': %m", option);
    if (asprintf(&absolute, "%s%s%s", folder, *folder ? "/" : "", option) < 0)
        return FAIL_NO_MEMORY("a path");
    *path = absolute;
    return TL_OK;
}

static tl_status system_failure(const char *path)
{
    return FAIL(TL_ERR_IO, "cannot write the trace '%s': %m", path);
}

/* -1 with errno. */
static int open_file(const char *path, int flags)
{
    char inside[PATH_MAX + sizeof NAME_IN_FOLDER];
    struct stat status;
    bool is_folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    snprintf(inside, sizeof inside, "%s%s", path, is_folder ? "/" NAME_IN_FOLDER : "");
    return FD_OPEN_BLOCKING(open(inside, flags | O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666));
}

/* Finds the end of the last whole line. What follows is the closing bracket, or part of a line
 * whose writer was killed. */
static tl_status find_end(const char *path, int fd, off_t *end)
{
    struct stat status;
    char text[MAX_LINE_SIZE];
    if (fstat(fd, &status))
        return system_failure(path);
    if (!S_ISREG(status.st_mode))
        return FAIL(TL_ERR_IO, "cannot write the trace '%s': it is not a regular file", path);
    if (status.st_size >= (off_t)MAX_FILE_SIZE)
        return FAIL(TL_ERR_LIMIT, "the trace '%s' is full at 1 GiB; move it away to go on", path);
    if (!(*end = status.st_size))
        return TL_OK;
    ssize_t size = pread(fd, text, strlen(first_line), 0);
    bool is_trace = size == sizeof first_line - 1 && !memcmp(text, first_line, (size_t)size);
    off_t from = MAX(status.st_size - (off_t)sizeof text, 0);
    if (size < 0 || (size = pread(fd, text, sizeof text, from)) < 0)
        return system_failure(path);
    const char *newline = memrchr(text, '\n', (size_t)size);
    if (!is_trace || !newline)
        return FAIL(TL_ERR_IO, "'%s' holds something else than a trace; name another file", path);
    *end = from + (newline + 1 - text);
    return TL_OK;
}

static bool put(int fd, const char *text, size_t size, off_t *end)
{
    for (ssize_t wrote = 0; size; text += wrote, size -= (size_t)wrote, *end += wrote) {
        if ((wrote = pwrite(fd, text, size, *end)) <= 0)
            return false;
    }
    return true;
}

static tl_status append_at(const char *path, int fd, off_t start, const char *events, size_t size)
{
    off_t end = start;
    tl_status status = TL_OK;
    if ((!start && !put(fd, first_line, strlen(first_line), &end)) ||
        !put(fd, events, size, &end) || !put(fd, "]", 1, &end)) {
        status = system_failure(path);
        if ((end = start)) /* the events of a full disk are taken back */
            put(fd, "]", 1, &end);
    }
    return ftruncate(fd, end) && !status ? system_failure(path) : status;
}

tl_status trace_file_append(const char *path, const char *events, size_t size)
{
    int fd = open_file(path, O_CREAT);
    if (fd < 0)
        return system_failure(path);
    flock(fd, LOCK_EX); /* a file system without locks still serves one agent */
    off_t end = 0;
    tl_status status = find_end(path, fd, &end) ?: append_at(path, fd, end, events, size);
    fd_close(&fd);
    return status;
}

tl_status trace_file_check(const char *path)
{
    int fd = open_file(path, 0);
    if (fd >= 0) {
        tl_status status = find_end(path, fd, &(off_t){0});
        fd_close(&fd);
        return status;
    }
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    if (errno != ENOENT)
        return system_failure(path);
    bool is_folder = access(path, F_OK) == 0 || path[strlen(path) - 1] == '/';
    return access(is_folder ? path : dirname(copy), W_OK) ? system_failure(path) : TL_OK;
}
