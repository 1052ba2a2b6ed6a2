#include "platform/log.h"

#include <stdarg.h>
#include <stdio.h>

void log_write(const struct log *log, enum log_level level, const char *format, ...)
{
    static const char *const labels[] = {"", "error", "warning", "info", "debug"};
    if (level > log->level)
        return;
    char message[2 * TL_MAX_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "towline %s: %s: %s\n", labels[level], log->agent_name, message);
}
