/* Metadata by address, from this process and in children. */
#pragma once

#include "support/child.h"

#define SECRET "secret=correct-horse-battery-staple"
#define PATIENTLY (&(tl_patience){.timeout = PATIENCE})

struct address {
    char text[64];
};

struct address address_of(const char *host, uint16_t port);

/* Returns the port. */
uint16_t child_listen(struct child *child, const char *address);

/* Skips the test if the build has no tls plugin. */
void need_tls(void);

/* Fetches and announces, moves data each way, and withdraws. */
void assert_meets(struct node *node, struct child *listening, struct address address);

/* Each of the three calls fails in this way. */
void assert_refused(tl_agent *agent, struct address address, tl_status status, const char *words);
