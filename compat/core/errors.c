#include "agent.h"
#include "settings.h"

#include <stdarg.h>

static _Thread_local struct {
    tl_status cause;
    char message[TL_MAX_MESSAGE + 1];
} last;

static void (*log_callback)(tl_log_level level, const char *message);

const char *nx_status_name(nx_status status)
{
    static const char *const names[] = {
        "NIXL_IN_PROG",           "NIXL_SUCCESS",           "NIXL_ERR_NOT_POSTED",
        "NIXL_ERR_INVALID_PARAM", "NIXL_ERR_BACKEND",       "NIXL_ERR_NOT_FOUND",
        "NIXL_ERR_MISMATCH",      "NIXL_ERR_NOT_ALLOWED",   "NIXL_ERR_REPOST_ACTIVE",
        "NIXL_ERR_UNKNOWN",       "NIXL_ERR_NOT_SUPPORTED", "NIXL_ERR_REMOTE_DISCONNECT",
        "NIXL_ERR_CANCELED",      "NIXL_ERR_NO_TELEMETRY"};
    unsigned index = NX_IN_PROG - (unsigned)status;
    return index < COUNT_OF(names) ? names[index] : NULL;
}

nx_status status_for(tl_status cause)
{
    switch (cause) {
    case TL_ERR_INVALID:
        return NX_ERR_INVALID_PARAM;
    case TL_ERR_METADATA:
        return NX_ERR_MISMATCH;
    case TL_ERR_RANGE:
    case TL_ERR_NOT_FOUND:
    case TL_ERR_STALE:
        return NX_ERR_NOT_FOUND;
    case TL_ERR_DENIED:
        return NX_ERR_NOT_ALLOWED;
    case TL_ERR_BUSY:
        return NX_ERR_REPOST_ACTIVE;
    case TL_ERR_UNSUPPORTED:
        return NX_ERR_NOT_SUPPORTED;
    case TL_ERR_UNREACHABLE:
    case TL_ERR_DISCONNECTED:
    case TL_ERR_STALLED:
    case TL_ERR_PROTOCOL:
    case TL_ERR_OUTCOME_UNKNOWN:
        return NX_ERR_REMOTE_DISCONNECT;
    case TL_ERR_CANCELLED:
        return NX_ERR_CANCELED;
    default:
        return NX_ERR_BACKEND;
    }
}

/* The arguments may point into the message that is being replaced. */
void failure_set(tl_status cause, const char *format, ...)
{
    char message[sizeof last.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last.message, message, strlen(message) + 1);
    last.cause = cause;
}

const char *nx_last_error(void)
{
    return last.message;
}

tl_status nx_last_cause(void)
{
    return last.cause;
}

void nx_set_last_error(tl_status cause, const char *message)
{
    failure_set(cause, "%s", message);
}

void nx_log_set_callback(void (*callback)(tl_log_level level, const char *message))
{
    log_callback = callback;
}

static void print_line(tl_log_level level, const char *message)
{
    static const char *const names[] = {[TL_LOG_ERROR] = "ERROR", "WARNING", "INFO", "DEBUG"};
    if ((int)level <= settings_log_level())
        fprintf(stderr, "nixl (Towline) %s %s\n", names[level], message);
}

void log_line(tl_log_level level, const char *format, ...)
{
    char message[2 * TL_MAX_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    (log_callback ?: print_line)(level, message);
}

nx_status nx_report(nx_status status)
{
    if (status < 0)
        log_line(TL_LOG_ERROR, "%s: %s", nx_status_name(status) ?: "error", last.message);
    return status;
}

nx_status nx_refuse(nx_status status, const char *reason)
{
    return nx_report(REFUSE(status, "%s", reason));
}
