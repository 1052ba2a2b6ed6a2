/* How much of the machine this process may use, and whether others are using it too. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <towline/towline.h>

/* A list such as "0-3,8". Each item must be a core that the process may be given. */
tl_status cores_from_text(const char *text, cpu_set_t *cores);

/* The tightest CPU quota of the process's control groups, in whole cores and rounded up; UINT_MAX
 * for none. `root` stands for "/". */
unsigned cores_in_quota(const char *root);

/* Asks for short time slices for the calling thread. The thread gets no larger share, but from
 * Linux 6.12 it preempts a computing thread as soon as it wakes. */
void cores_wake_promptly(bool is_wanted);
