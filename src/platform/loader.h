/* Loads plugins, which keep heavy libraries out of the core. plugin.h says what one exports.
 *
 * A plugin is never unloaded, so its table stays valid, and loading it again gives the same table.
 * Its symbols, and those of its libraries, stay out of the program's way.
 */
#pragma once

#include <glob.h>
#include <limits.h>
#include <towline/plugin.h>

/* Finds towline-NAME.so, whose table must have at least `table_size` bytes. It reads the
 * environment. Errors: TL_ERR_UNSUPPORTED, in one line that names the packages to install;
 * TL_ERR_SYSTEM if no descriptor is free. */
tl_status plugin_load(const char *name, size_t table_size, const tl_plugin **plugin);

/* Wraps each call into a plugin: returns `status`, and makes a failure's message this thread's. */
tl_status plugin_result(const tl_plugin *plugin, tl_status status);

/* Where the file that holds this code is installed: the library, the extension or a program. */
struct origin {
    char directory[PATH_MAX]; /* absolute, with links resolved */
    bool is_program;
};

tl_status origin_find(struct origin *origin);

/* Matches `pattern` in the site-packages of the Python environment whose bin/ holds the program.
 * Give the matches to globfree(), even if there are none. */
void origin_match_packages(const struct origin *origin, const char *pattern, glob_t *matches);
