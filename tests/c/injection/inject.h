/* Making the Nth allocation or system call of the library fail, on whichever thread makes it. The
 * linker routes the calls here; see suites.cmake. Plugins and libc's own calls are out of reach. */
#pragma once

enum injected { ALLOCATIONS, SYSTEM_CALLS };

/* Counts from 1. */
void inject_at(enum injected kind, long number);

/* Stops, and gives the name of the call that failed, or NULL if there were fewer. */
const char *inject_stop(void);
