#include "platform/error.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define KEPT (TL_MAX_MESSAGE / 2 - 2)

static _Thread_local char last_error[TL_MAX_MESSAGE + 1];

void error_set(const char *format, ...)
{
    char message[sizeof last_error + PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    /* A long path is cut in the middle, because the cause follows it. */
    size_t length = strlen(message);
    if (length < sizeof last_error)
        memcpy(last_error, message, length + 1);
    else
        snprintf(last_error, sizeof last_error, "%.*s...%.*s", KEPT, message, KEPT,
                 message + length - KEPT);
}

const char *tl_last_error(void)
{
    return last_error;
}

const char *tl_status_name(tl_status status)
{
    static const char *const names[] = {
        [-TL_OK] = "ok",
        [-TL_ERR_INVALID] = "invalid",
        [-TL_ERR_NO_MEMORY] = "no_memory",
        [-TL_ERR_SYSTEM] = "system",
        [-TL_ERR_LIMIT] = "limit",
        [-TL_ERR_UNSUPPORTED] = "unsupported",
        [-TL_ERR_NOT_FOUND] = "not_found",
        [-TL_ERR_RANGE] = "range",
        [-TL_ERR_DENIED] = "denied",
        [-TL_ERR_STALE] = "stale",
        [-TL_ERR_METADATA] = "metadata",
        [-TL_ERR_BUSY] = "busy",
        [-TL_ERR_UNREACHABLE] = "unreachable",
        [-TL_ERR_DISCONNECTED] = "disconnected",
        [-TL_ERR_STALLED] = "stalled",
        [-TL_ERR_DEADLINE] = "deadline",
        [-TL_ERR_CANCELLED] = "cancelled",
        [-TL_ERR_OUTCOME_UNKNOWN] = "outcome_unknown",
        [-TL_ERR_PROTOCOL] = "protocol",
        [-TL_ERR_CLOSED] = "closed",
        [-TL_ERR_IO] = "io",
        [-TL_ERR_LEASE_ENDED] = "lease_ended",
    };
    if (status == TL_PENDING)
        return "pending";
    size_t index = (size_t)(-(int64_t)status);
    return index < sizeof names / sizeof *names ? names[index] : "unknown";
}
