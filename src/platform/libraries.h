/* Finding a vendor's library, and above all the copy that the process already uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The first loaded library whose file name is `stem`, then ".so" or a wheel's "-HASH.so"; or NULL.
 * That library is never unloaded afterwards. */
void *library_loaded(const char *stem);

/* Loads the first of `names`, which end with NULL, that can be loaded. Otherwise returns NULL, and
 * `*problem` is the most telling dlerror(), until this thread's next call. */
void *library_load(const char *const *names, const char **problem);

const char *library_path(void *library);

/* Stores a function's address in the function pointer at `slot`. Also finds the function in a
 * library that the wheel carries, where every name has the prefix "towline_". */
bool library_bind(void *library, const char *name, void *slot);
