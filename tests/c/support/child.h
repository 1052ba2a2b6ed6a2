/* Another process with a node of its own.
 *
 * It is this program, started again: a fork without an exec could not start threads under
 * ThreadSanitizer. So a test can name any of its own functions, and have the child run that.
 */
#pragma once

#include "support/node.h"

#include <sys/types.h>

struct child {
    pid_t pid; /* 0 once it has ended */
    int channel;
    struct node node; /* a copy, as of the last call; its pointers are the child's */
};

/* The argument is copied to the child and back, so it holds no pointers. */
typedef void child_fn(struct node *node, void *argument);

#define CALL(child, function, argument) child_call(child, function, argument, sizeof *(argument))
#define DO(child, function) child_call(child, function, NULL, 0)

/* Call this first in main(). In a child it never returns. */
void serve_if_child(int argc, char **argv);

/* `wrapper` is NULL, or the words of a command to start the child under. It has no agent yet. */
void child_spawn(struct child *child, const char *const *wrapper);
void child_open(struct child *child, const struct config *config);

void child_call(struct child *child, child_fn *function, void *argument, size_t size);
/* The two halves of a call, so that the test can act while it runs. */
void child_begin(struct child *child, child_fn *function, const void *argument, size_t size);
void child_finish(struct child *child, void *argument, size_t size);

void child_freeze(struct child *child);
void child_thaw(struct child *child);
void child_kill(struct child *child);
/* Lets it close its agent and exit. False if it failed, as after a sanitizer's report. */
bool child_end(struct child *child);

struct blob child_metadata(struct child *child);
tl_agent_info child_info(struct child *child);
uint16_t child_port(struct child *child);
/* Compares its main pool, guards included. */
void assert_child_holds(struct child *child, const uint8_t *expected);
void assert_child_notified(struct child *child, const char *sender, const char *message);

/* For DO(). */
child_fn close_node, deregister_main, refill_main, check_main_untouched, check_guards;
