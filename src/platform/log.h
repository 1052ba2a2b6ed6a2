/* The process's log: a bounded queue of lines, and a thread that exists while there are any.
 *
 * log_write() never blocks, so it may be called under any lock. Starting the thread maps its stack,
 * which can block, so log_write() only rings the agent's doorbell, and whoever answers that calls
 * log_start_writer() without a lock.
 */
#pragma once

#include "platform/error.h"

enum log_level { LOG_OFF, LOG_ERROR, LOG_WARN, LOG_INFO, LOG_DEBUG };

struct log {
    enum log_level level;
    const char *agent_name;
    int doorbell; /* an eventfd; with -1, log_write() starts the thread itself */
};

PRINTF_LIKE(3)
void log_write(const struct log *log, enum log_level level, const char *format, ...);

/* Costs one load unless lines are waiting for a thread. */
void log_start_writer(void);

/* Stops using the doorbell, which is about to be closed. */
void log_forget_doorbell(struct log *log);

#define LOG_LINGER SECOND /* for queued lines, when an agent closes or the process exits */
