/* Spreading lanes over loops. A lane starts on its home loop, where a caller that polls can
 * drive it. While a loop is saturated, its lanes move to the least loaded one, and each goes
 * home once it has been quiet for a while. */
#pragma once

#include "loop/progress.h"

/* Records that a task which can move has worked for `time`. */
void balance_record(struct task *task, int64_t time, int64_t now);
void balance_forget(struct task *task);

/* The callback of `progress->balance_timer`. */
void balance_check(struct timer *timer);

/* The policy alone, for tests on made-up machines. Loads are in thousandths of a core. Gives the
 * loop that a task with that load should move to from loop `current`, or `current`. */
unsigned balance_choose(const unsigned *loads, unsigned loops, unsigned current, unsigned load);
