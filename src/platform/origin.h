/* Where the file that holds this code is installed: the library, the extension or a program. */
#pragma once

#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <towline/towline.h>

struct origin {
    char directory[PATH_MAX]; /* absolute, with links resolved */
    bool is_program;
};

tl_status origin_find(struct origin *origin);

/* Matches `pattern` in the site-packages of the Python environment whose bin/ holds the program.
 * Give the matches to globfree(), even if there are none. */
void origin_match_packages(const struct origin *origin, const char *pattern, glob_t *matches);
