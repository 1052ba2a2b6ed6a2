/* One line on standard error per event. */
#pragma once

#include "platform/error.h"

enum log_level { LOG_OFF, LOG_ERROR, LOG_WARN, LOG_INFO, LOG_DEBUG };

struct log {
    enum log_level level;
    const char *agent_name;
};

PRINTF_LIKE(3)
void log_write(const struct log *log, enum log_level level, const char *format, ...);
