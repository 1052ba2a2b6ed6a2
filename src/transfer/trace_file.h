/* A trace's file: a JSON array with one event on each line, which any number of agents append to.
 *
 * Each append opens and locks the file, and leaves the array closed. So the file is whole between
 * appends, and removing it starts a new trace. These calls wait for the disk.
 */
#pragma once

#include <towline/towline.h>

/* Makes the absolute path that the `trace` option stands for, to free; or NULL if it is off. This
 * call alone does not touch the disk. */
tl_status trace_file_path(const char *option, char **path);

/* `events` is whole lines, each of which begins with a comma. A file that is not a trace is never
 * changed. Errors: TL_ERR_IO, TL_ERR_LIMIT. */
tl_status trace_file_append(const char *path, const char *events, size_t size);

/* Whether an append is likely to work. Makes no file, and changes none. */
tl_status trace_file_check(const char *path);
