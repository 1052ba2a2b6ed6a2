/* Resolves an address without blocking its caller. The resolver cannot be interrupted, and waits
 * many seconds for a silent server, so a name is looked up on a thread that may be left behind. */
#pragma once

#include "platform/address.h"

#include <sched.h>

struct lookup;

tl_status lookup_start(const char *text, const cpu_set_t *cores, struct lookup **lookup);
/* TL_PENDING at the time `until`. Otherwise as ports_resolve(), and a success replaces the list. */
tl_status lookup_wait(struct lookup *lookup, int64_t until, struct address_list *addresses);
void lookup_release(struct lookup *lookup);
