/* Network namespaces, and links between them. Where the machine forbids one, the test is skipped.
 */
#pragma once

#include "support/child.h"

#define COMMAND(...) ((const char *const[]){__VA_ARGS__, NULL})

bool succeeds(const char *const *command);

/* Runs a line of the shell's in the child's namespace, or with NULL, in ours. It must succeed. */
__attribute__((format(printf, 2, 3))) void run_in(struct child *child, const char *format, ...);

/* Each has its loopback interface up. */
void enter_new_network(void);
void spawn_in_own_network(struct child *child);

/* Both ends get the same name. */
void add_veth(struct child *child, const char *name, const char *our_address,
              const char *their_address);
